"""Generates the C++ for an expression."""

from qcandle.kernels.gpu.source import statements
from qcandle.program.expression import Expression, Primitive

_FORMS: dict[Primitive, str] = {
    "constant": "(float){0!r}",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "fma": "fmaf({0}, {1}, {2})",
    "negate": "-{0}",
    "exp": "expf({0})",
    "log": "logf({0})",
    "sqrt": "sqrtf({0})",
    "minimum": "{1} < {0} ? {1} : {0}",
    "maximum": "{1} > {0} ? {1} : {0}",
    "if_negative": "{0} < 0 ? {1} : {2}",
}


def struct(name: str, expression: Expression) -> str:
    """It has the number of `OPERANDS`, and the function `of` an array of them."""
    head = f"struct {name} {{ static constexpr int OPERANDS = {expression.operands};"
    body = statements(expression, _FORMS, "const float")
    return "\n".join([head, "static INLINE float of(const float* v) {", *body, "} };"])
