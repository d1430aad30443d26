"""A function of a few numbers as straight-line code, which each backend compiles from its own primitives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")

Primitive = Literal[
    "constant", "add", "subtract", "multiply", "divide", "fma", "negate", "exp", "log", "sqrt", "minimum", "maximum",
    "if_negative",
]  # fmt: skip
"""`minimum` and `maximum` pass on a NaN in their first argument. `if_negative(x, a, b)` is `a` if x < 0, else `b`."""


class Instruction(NamedTuple):
    primitive: Primitive
    arguments: tuple[int, ...]  # the operands are numbered first, then the results of the instructions
    constant: float = 0.0


class Expression(NamedTuple):
    """Its value is the last instruction's, or with no instructions, the only operand."""

    operands: int = 1
    instructions: tuple[Instruction, ...] = ()

    def evaluate(self, primitives: Mapping[Primitive, Callable[..., T]], operands: Sequence[T]) -> T:
        values = list(operands)
        for primitive, arguments, constant in self.instructions:
            function = primitives[primitive]
            values.append(function(*(values[index] for index in arguments)) if arguments else function(constant))
        return values[-1]

    def reordered(self, order: Sequence[int]) -> "Expression":
        """The same function, whose operand `i` is this one's operand `order[i]`."""
        moved = {old: new for new, old in enumerate(order)}
        instructions = (
            each._replace(arguments=tuple(moved.get(index, index) for index in each.arguments))
            for each in self.instructions
        )
        return Expression(self.operands, tuple(instructions))

    def ends_with(self, primitive: Primitive, operand: int) -> bool:
        """Whether it applies `primitive` to `operand` and something that does not depend on that operand."""
        uses = [each for each in self.instructions for index in each.arguments if index == operand]
        return len(uses) == 1 and uses[0] is self.instructions[-1] and uses[0].primitive == primitive


IDENTITY = Expression()
