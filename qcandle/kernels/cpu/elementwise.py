"""Compiles expressions: as a kernel of their own, and for the epilogue of a product."""

import operator
from collections.abc import Callable, Sequence

from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, Value
from qcandle.kernels.cpu.rows import row_stride
from qcandle.program.expression import Expression, Primitive


def evaluate(k: Machine, expression: Expression, operands: Sequence[Value]) -> Value:
    primitives: dict[Primitive, Callable[..., Value]] = {
        "constant": lambda number: k.constant(k.floats, number),
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "divide": operator.truediv,
        "fma": k.fma,
        "negate": operator.neg,
        "exp": k.exp,
        "log": k.log,
        "sqrt": Value.sqrt,
        "minimum": lambda x, bound: bound.min(x),
        "maximum": lambda x, bound: bound.max(x),
        "if_negative": lambda x, a, b: (x < 0.0).where(a, b),
    }
    return expression.evaluate(primitives, operands)


def _load_repeated(k: Machine, row: Value, column: Value, repeat: int) -> Value:
    if repeat == 1:
        return k.load(row + column * 4, k.floats)
    if repeat % k.lanes == 0:
        return k.load(row + column // repeat * 4, F32).spread(k.lanes)
    return k.vector([k.load(row + (column + lane) // repeat * 4, F32) for lane in range(k.lanes)])


@Kernel
def elementwise(
    k: Machine, expression: Expression, width: int, repeats: tuple[int, ...], /, first: Value, last: Value,
    scratch: Value, *, operands: Value, out: Value,
) -> None:  # fmt: skip
    """Tasks are rows. Each value of operand `i` serves `repeats[i]` columns."""
    table = [k.load_row(operands, index, 2) for index in range(len(repeats))]
    with k.loop(first, last) as row:
        rows = [address + row * stride for address, stride in table]
        with k.loop(0, width, k.lanes) as column:
            values = [_load_repeated(k, start, column, repeat) for start, repeat in zip(rows, repeats, strict=True)]
            k.store(out + row * row_stride(width) + column * 4, evaluate(k, expression, values))
