"""The values that a model's code handles. Arithmetic on them builds an expression, which becomes one op when used."""

from collections.abc import Callable
from typing import cast

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.program.expression import Expression, Instruction, Primitive
from qcandle.program.ops import Activations, Operand


def check_equal(what: str, *sizes: int) -> None:
    """Native kernels check no bounds, so every shape is checked as it is recorded."""
    if len(set(sizes)) > 1:
        raise QcandleError(f"The model's shapes disagree in {what}: {sizes}. Download or convert it again.")


def _operator(primitive: Primitive, swap: bool = False) -> Callable[["Node", "Term"], "Node"]:
    return lambda self, other: apply(primitive, other, self) if swap else apply(primitive, self, other)


class Node:
    """An op's output, or a primitive of other terms that no op has computed yet."""

    __array_ufunc__ = None  # so that `vector * node` comes here

    def __init__(
        self,
        width: int,
        store: Callable[["Node"], Activations],
        value: Activations | None = None,
        formula: "tuple[Primitive, tuple[Term, ...]] | None" = None,
    ) -> None:
        """`store` records the op that computes a node."""
        self.width, self.store, self.stored, self.formula = width, store, value, formula

    @property
    def value(self) -> Activations:
        if self.stored is None:
            self.stored = self.store(self)
        return self.stored

    def __add__(self, other: "Term") -> "Node":
        total = apply("add", self, other)
        if self.stored and isinstance(other, Node) and other.stored:  # a residual connection, which is read again
            total.stored = total.value
        return total

    __radd__ = _operator("add", swap=True)
    __sub__ = _operator("subtract")
    __rsub__ = _operator("subtract", swap=True)
    __mul__ = _operator("multiply")
    __rmul__ = _operator("multiply", swap=True)
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("divide", swap=True)

    def __neg__(self) -> "Node":
        return apply("negate", self)

    def expression(self) -> tuple[Expression, tuple[Operand, ...]]:
        """The function that gives this node from stored values and vectors, and those operands."""
        terms: dict[int, Term] = {}
        _collect(self, terms)
        operands = {key: operand for key, term in terms.items() if (operand := _operand(term)) is not None}
        computed = {key: term for key, term in terms.items() if key not in operands}
        numbers = {key: number for number, key in enumerate([*operands, *computed])}
        instructions = (
            Instruction(term.formula[0], tuple(numbers[_key(argument)] for argument in term.formula[1]))
            if isinstance(term, Node) and term.formula
            else Instruction("constant", (), float(cast(float, term)))
            for term in computed.values()
        )
        return Expression(len(operands), tuple(instructions)), tuple(operands.values())


Term = Node | np.ndarray | float
"""An array is a vector that every row shares. A narrower term has each of its values repeated."""


def _operand(term: Term) -> Operand | None:
    return term.stored if isinstance(term, Node) else term if isinstance(term, np.ndarray) else None


def _key(term: Term) -> int:
    return id(term.stored or term) if isinstance(term, Node) else id(term)


def _collect(term: Term, terms: dict[int, Term]) -> None:
    """Adds a term after those that it is computed from."""
    if _key(term) not in terms:
        for argument in term.formula[1] if isinstance(term, Node) and term.formula and not term.stored else ():
            _collect(argument, terms)
        terms[_key(term)] = term


def apply(primitive: Primitive, *terms: Term) -> Node:
    widths = [term.width if isinstance(term, Node) else np.size(term) for term in terms]
    check_equal("the terms of an elementwise function", 0, *(max(widths) % width for width in widths))
    store = next(term.store for term in terms if isinstance(term, Node))
    return Node(max(widths), store, formula=(primitive, terms))
