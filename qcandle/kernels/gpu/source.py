"""Names a file of kernels and what it is specialized for. Each backend generates the text in its own language."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from qcandle.kernels.layout import Term
from qcandle.program.expression import Expression, Primitive
from qcandle.quant.formats import BlockFormat, FloatFormat


@dataclass(frozen=True)
class KernelSource:
    """A file with its formats (F0, F1, ...), its constants and its expressions (E0, E1, ...).

    The constructors name the files that every backend has, with the kernels that `Lowering` launches.
    """

    file: str
    formats: tuple[FloatFormat | BlockFormat, ...] = ()
    constants: tuple[tuple[str, int], ...] = ()
    expressions: tuple[Expression, ...] = ()

    suffix: ClassVar[str]

    @classmethod
    def rows(cls) -> Self:
        return cls("rows" + cls.suffix)

    @classmethod
    def matrix(cls, format: FloatFormat | BlockFormat) -> Self:
        return cls("matrix" + cls.suffix, (format,))

    @classmethod
    def elementwise(cls, expression: Expression) -> Self:
        return cls("elementwise" + cls.suffix, expressions=(expression,))

    @classmethod
    def route(cls, experts: int, groups: int) -> Self:
        return cls("route" + cls.suffix, (), (("EXPERTS", experts), ("GROUPS", groups)))

    @classmethod
    def recurrent(
        cls, size: int, by_key: bool = False, removal: bool = False, delayed: bool = False, bonus: bool = False
    ) -> Self:
        rule = (("BY_KEY", by_key), ("REMOVAL", removal), ("DELAYED", delayed), ("BONUS", bonus))
        return cls("recurrent" + cls.suffix, (), (("SIZE", size), *rule))


def gather_bits(terms: list[Term], word: str = "w[{}]") -> str:
    """The shifts and masks of `terms` as an expression, which is both C++ and WGSL."""
    shifted = (
        f"({word.format(t.word)} {'<<' if t.shift >= 0 else '>>'} {abs(t.shift)}u) & {t.mask:#x}u" for t in terms
    )
    return "(" + " | ".join(f"({term})" for term in shifted) + ")"


def statements(expression: Expression, forms: Mapping[Primitive, str], declaration: str) -> list[str]:
    """The body of a function of an array `v`. `declaration` is the keyword or type that introduces a variable."""
    lines: list[str] = []

    def primitive(form: str) -> Callable[..., str]:
        def emit(*arguments: object) -> str:
            lines.append(f"{declaration} t{len(lines)} = {form.format(*arguments)};")
            return f"t{len(lines) - 1}"

        return emit

    primitives = {key: primitive(form) for key, form in forms.items()}
    result = expression.evaluate(primitives, [f"v[{index}]" for index in range(expression.operands)])
    return [*lines, f"return {result};"]
