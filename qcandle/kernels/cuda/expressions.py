"""Generates the C++ for an expression."""

from collections.abc import Callable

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
    lines: list[str] = []

    def primitive(form: str) -> Callable[..., str]:
        def emit(*arguments: object) -> str:
            lines.append(f"const float t{len(lines)} = {form.format(*arguments)};")
            return f"t{len(lines) - 1}"

        return emit

    primitives = {key: primitive(form) for key, form in _FORMS.items()}
    result = expression.evaluate(primitives, [f"v[{index}]" for index in range(expression.operands)])
    head = f"struct {name} {{ static constexpr int OPERANDS = {expression.operands};"
    return "\n".join([head, "static INLINE float of(const float* v) {", *lines, f"return {result}; }} }};"])
