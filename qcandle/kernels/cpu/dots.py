"""Ways to take a tile's integer dot products over one span of columns. All give exactly the same integers.

Each yields ((panel, token), sums), panel by panel. Some leave in the sums an excess that depends on the weights
alone. That is what they give for `EXCESS`, a token of zeros.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from qcandle.jit.isa import Machine
from qcandle.jit.vector import I8, I32, I64, Value

Key = tuple[int, int]  # (panel, token)
Dots = Iterator[tuple[Key, Value]]
EXCESS = -1


class Span(NamedTuple):
    k: Machine
    panels: range
    tokens: Sequence[int]
    quads: range
    weights: Callable[[int, str, int], Value]  # (panel, name, quad)
    inputs: Callable[[int, int], Value]  # (token, quad): an address
    starts: dict[int, Value]  # what each token's sums start from
    pairs: int  # for `winograd`
    products: Callable[[int], Value]  # for `multiplied`: the address of a panel's int32 [token][row]

    def operands(self, quad: int, name: str = "codes") -> list[Value]:
        return [self.weights(panel, name, quad) for panel in self.panels]

    def values(self, token: int, quad: int) -> Value:
        """A token's four bytes, in every lane."""
        if token == EXCESS:
            return self.k.constant(self.k.ints, 0)
        return self.k.load(self.inputs(token, quad), I32).spread(self.k.lanes)

    def fresh(self) -> dict[Key, Value]:
        return {(panel, token): start for panel in self.panels for token, start in self.starts.items()}

    def add(self, dots: dict[Key, Value], quad: int, step: Callable[[Value, Value, Value], Value]) -> None:
        """`step(sums, codes, values)` for one quad."""
        codes = self.operands(quad)
        for token in self.tokens:
            values = self.values(token, quad)
            for panel in self.panels:
                dots[panel, token] = self.k.pin(step(dots[panel, token], codes[panel], values))


def direct(span: Span) -> Dots:
    dots = span.fresh()
    for quad in span.quads:
        span.add(dots, quad, span.k.dot)
    yield from dots.items()


def winograd(span: Span) -> Dots:
    """Winograd's inner product (1968) trades a multiplication for two additions, which other ports can run:

    (w0 + 128 + a1) * (w1 + a0) = w0 * a0 + w1 * a1 + (w0 + 128) * w1 + (a1 + 128) * a0

    The codes of a pair's first quad come with their 128. The last term is in the starts, and the other is the excess.
    """
    k, dots = span.k, span.fresh()
    plain = list(span.quads[2 * span.pairs :])
    for quad in span.quads[: 2 * span.pairs : 2]:
        first, second = span.operands(quad), span.operands(quad + 1)
        for token in span.tokens:
            a0, a1 = (span.values(token, each).view(I8) for each in (quad, quad + 1))
            for panel in span.panels:
                factors = (first[panel].view(I8) + a1).view(I32), (second[panel].view(I8) + a0).view(I32)
                dots[panel, token] = k.pin(k.dot(dots[panel, token], *factors))
        if plain:
            span.add(dots, plain.pop(0), k.dot)
    for quad in plain:
        span.add(dots, quad, k.dot)
    yield from dots.items()


def moved_signs(span: Span) -> Dots:
    """Signed codes without VNNI: their sizes times the inputs with their signs."""
    k, dots = span.k, span.fresh()
    for quad in span.quads:
        span.add(dots, quad, lambda total, codes, values: total + k.join_pairs(k.signed_pairs(codes, values)))
    yield from dots.items()


def complemented(span: Span) -> Dots:
    """As `moved_signs`, but by XOR, which needs no multiplier's port. The codes come as sizes and `signs` masks.

    A complement is the negative minus one, so the excess is the sum of the negative codes.
    """
    k, dots = span.k, span.fresh()
    for quad in span.quads:
        sizes, signs = span.operands(quad), span.operands(quad, "signs")
        for token in span.tokens:
            values = span.values(token, quad)
            for panel in span.panels:
                pairs = k.dot(k.constant(k.ints, 0), sizes[panel], values ^ signs[panel])
                dots[panel, token] = k.pin(dots[panel, token] + k.join_pairs(pairs))
    yield from dots.items()


def two_by_two(span: Span) -> Dots:
    """Arm's i8mm: two tokens by two rows, over two quads. The codes come as `paired_rows` makes them."""
    k, halves = span.k, (0, 1)
    sums = {
        (panel, token, half): k.join(span.starts[token], span.starts[token + 1]).pick((0, 1, 4, 5))
        for panel in span.panels
        for token in span.tokens[::2]
        for half in halves
    }
    for quad in span.quads[::2]:
        values = {
            token: k.vector([k.load(span.inputs(token + half, quad), I64) for half in halves]).view(I32)
            for token in span.tokens[::2]
        }
        for panel in span.panels:
            for half in halves:
                codes = span.weights(panel, "codes", quad + half)
                for token, both in values.items():
                    sums[panel, token, half] = k.pin(k.dot_two_by_two(sums[panel, token, half], both, codes))
    for panel in span.panels:
        for token in span.tokens:
            both = k.join(*(sums[panel, token & ~1, half] for half in halves))
            yield (panel, token), both.pick(2 * (token % 2) + lane for lane in (0, 1, 4, 5))


def multiplied(span: Span) -> Dots:
    """AMX has taken the whole block's products already."""
    for (panel, token), start in span.fresh().items():
        yield (panel, token), span.k.load(span.products(panel) + 4 * span.k.lanes * token, span.k.ints) + start


def paired_rows(k: Machine, first: Value, second: Value, half: int) -> Value:
    """Eight codes of each of two rows, from two quads of four rows."""
    return k.join(first, second).pick(2 * half + lane for lane in (0, 4, 1, 5))
