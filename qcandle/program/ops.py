"""The ops that a model is made of. `kernels/reference/` says exactly what each one computes.

They are never changed once made. They are not frozen, and have no `repr`, since generating those slows every start.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from qcandle.program.expression import IDENTITY, Expression
from qcandle.program.state import KVCache, RecurrentState, State
from qcandle.quant.tensor import Tensor

MAX_OPERANDS = 8  # of an elementwise op
MAX_EPILOGUE_OPERANDS = 2  # beside the products

MAIN_ROWS = 2
"""A value of `selected`: of the selected tokens, only those that want the main output. CUDA does not run it."""


@dataclass(eq=False, repr=False)
class Activations:
    """float32 [rows, width]: a row for each token of the step, or, if `selected`, for each that wants an output."""

    width: int
    selected: int = False


Operand = Activations | np.ndarray
"""Of an expression. An array is a float32 vector that every row shares."""


def width_of(operand: Operand) -> int:
    return operand.width if isinstance(operand, Activations) else operand.size


@dataclass(eq=False, repr=False)
class Dense:
    """x @ weight.T * scale + bias, with a scale and a bias for each row. For experts, all have a first axis of them."""

    weight: Tensor
    bias: np.ndarray | None = None
    scale: np.ndarray | None = None

    def slice(self, start: int, stop: int) -> "Dense":
        """A range of rows, which count over all the experts."""
        bias, scale = (None if vector is None else vector.ravel()[start:stop] for vector in (self.bias, self.scale))
        return replace(self, weight=self.weight.slice(start, stop), bias=bias, scale=scale)


@dataclass(eq=False, repr=False)
class Projection:
    """One output of a linear op: `epilogue` of the products with one or two layers, and then of `operands`."""

    layers: tuple[Dense, ...]
    epilogue: Expression = IDENTITY
    operands: tuple[Operand, ...] = ()  # as wide as the output


@dataclass(eq=False, repr=False)
class Normalization:
    """RMS norm, or LayerNorm if `center`, over each run of `len(weight)` values: a whole row, or one head."""

    weight: np.ndarray
    eps: float
    bias: np.ndarray | None = None
    center: bool = False


@dataclass(eq=False, repr=False)
class Rope:
    """Turns pair `i` of each head by `position * frequencies[i]`. The rest of a longer head is left as it is."""

    frequencies: np.ndarray  # float32
    interleaved: bool  # pairs are (2i, 2i + 1), as in Llama's GGUF files; otherwise (i, i + len(frequencies))
    magnitude: float = 1.0  # multiplies the cosines and sines
    axes: np.ndarray | None = None  # for each pair, which of a token's three coordinates is its position

    def table(self, positions: np.ndarray) -> np.ndarray:
        """float32 [positions, 2, pairs]: cosines and sines. Angles round to float32, as in training.

        `positions` is [tokens], or [tokens, 3] coordinates.
        """
        of_pairs = positions[:, None] if positions.ndim == 1 else positions[:, [0] if self.axes is None else self.axes]
        angles = (of_pairs.astype(np.float32) * self.frequencies.astype(np.float32)).astype(float)
        return (np.stack([np.cos(angles), np.sin(angles)], 1) * self.magnitude).astype(np.float32)


@dataclass(eq=False, repr=False)
class Op:
    """Its inputs, matrices and states are whatever its fields hold of those types."""

    outs: tuple[Activations, ...]
    layer: int = field(default=-1, kw_only=True)  # -1 before the first; what follows the last counts as one more

    needs_every_row: ClassVar[bool] = False  # it cannot be run for only the tokens that want an output

    inputs: tuple[Activations, ...] = field(init=False)
    matrices: tuple[Tensor, ...] = field(init=False)
    states: tuple[State, ...] = field(init=False)

    def __post_init__(self) -> None:
        held: dict[str, list] = {"inputs": [], "matrices": [], "states": []}
        _sort_by_kind([value for name, value in vars(self).items() if name != "outs"], held)
        vars(self).update({name: tuple(values) for name, values in held.items()})

    def substituted(self, change: Callable[[Any], Any]) -> Self:
        """A copy with `change(value)` in place of each value that it holds, such as an input, output or matrix."""
        fields = {name: value for name, value in vars(self).items() if name not in ("inputs", "matrices", "states")}
        return replace(self, **{name: _substituted(value, change) for name, value in fields.items()})


def _sort_by_kind(values: Iterable[Any], held: dict[str, list]) -> None:
    for value in values:
        if (kind := type(value)) in (tuple, Projection, Dense):
            _sort_by_kind(value if kind is tuple else vars(value).values(), held)
        elif kind is Activations:
            held["inputs"].append(value)
        elif isinstance(value, Tensor):
            held["matrices"].append(value)
        elif isinstance(value, State):
            held["states"].append(value)


def _substituted(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is tuple:
        return tuple(_substituted(item, change) for item in value)
    if isinstance(value, Projection | Dense):
        return replace(value, **{name: _substituted(item, change) for name, item in vars(value).items()})
    return change(value)


@dataclass(eq=False, repr=False)
class Embed(Op):
    table: Tensor
    index: Literal["token", "position"]
    scale: float

    needs_every_row = True


@dataclass(eq=False, repr=False)
class Lookup(Op):
    """Rows that the host makes from the tokens' ids or positions before each step, so a backend holds no table."""

    rows: Callable[[list[int]], np.ndarray]  # float32 [tokens, width]
    index: Literal["token", "position"]

    needs_every_row = True


@dataclass(eq=False, repr=False)
class OnHost(Op):
    """Stands for an op that a GPU leaves to the host. No model records one, and only GPUs run it."""

    operands: tuple[Activations, ...]
    function: Callable[..., np.ndarray]  # from the rows of each operand, those of the output


@dataclass(eq=False, repr=False)
class Norm(Op):
    x: Activations
    norm: Normalization


@dataclass(eq=False, repr=False)
class Elementwise(Op):
    """An operand that is narrower than the output has each of its values repeated, as one for each head is."""

    expression: Expression
    operands: tuple[Operand, ...]


@dataclass(eq=False, repr=False)
class Slice(Op):
    """Columns [start, start + count) of every `period` columns."""

    x: Activations
    start: int
    count: int
    period: int


@dataclass(eq=False, repr=False)
class Concatenate(Op):
    """Each head of the output is that head of `a`, then of `b`."""

    a: Activations
    b: Activations
    heads: int


@dataclass(eq=False, repr=False)
class Select(Op):
    """Keeps the rows of the tokens that want an output; or, of those, the `MAIN_ROWS`."""

    x: Activations


@dataclass(eq=False, repr=False)
class Linear(Op):
    """An output for each projection. They share an input, which is quantized once."""

    x: Activations
    projections: tuple[Projection, ...]
    norm: Normalization | None = None  # of whole rows of x, first


@dataclass(eq=False, repr=False)
class HeadLinear(Op):
    """Multiplies each head of x by a matrix of its own."""

    x: Activations
    weight: Tensor  # [heads, outputs, inputs]

    def head(self, index: int) -> Dense:
        rows = self.weight.shape[1]
        return Dense(self.weight.slice(index * rows, (index + 1) * rows))


@dataclass(eq=False, repr=False)
class Attention(Op):
    """Rotates q and k, appends k and v to the cache, and attends. With no k, an earlier op has filled it.

    On a fixed cache it does one or the other: with k it only appends, and has no output; without, it sees every key.
    """

    q: Activations
    k: Activations | None
    v: Activations | None
    cache: KVCache
    scale: float
    rope: Rope | None = None
    cap: float = 0.0  # of the scaled scores: cap * tanh(score / cap)
    causal: bool = True  # otherwise a token sees its whole sequence, which must come in one step
    sinks: np.ndarray | None = None  # a score for each query head, which joins the softmax and has no value
    # [query heads, 2 * reach + 1], added to the scores by the key's position less the query's. Its ends go on for ever.
    bias: np.ndarray | None = None
    lookahead: int = 0  # if not 0, a token of an image sees to the image's end. An image has at most this many

    @property
    def needs_every_row(self) -> bool:  # type: ignore[override]
        return self.k is not None

    @property
    def heads(self) -> int:
        return self.q.width // self.cache.key_size


@dataclass(eq=False, repr=False)
class Convolution(Op):
    """Causal and depthwise. The state is the last `taps - 1` inputs."""

    x: Activations
    weight: np.ndarray  # [taps, channels]; the last tap multiplies the token's own input
    state: RecurrentState

    needs_every_row = True


@dataclass(eq=False, repr=False)
class LinearAttention(Op):
    """Each head keeps a matrix S [key size, value size]. For each token, S = decay * S + outer(k, v); out = q @ S.

    With `beta` this is the gated delta rule (Yang et al., "Gated Delta Networks", 2024): v becomes
    beta * (v - k @ (decay * S)). Without, it is Mamba-2's selective scan. With a decay for each key dimension, which
    is a row of S, it is RWKV's from version 5 on (Peng et al., "Eagle and Finch", 2024, and "RWKV-7 Goose", 2025).
    """

    q: Activations
    k: Activations
    v: Activations
    decay: Operand  # one value for each head, or for each key dimension of each head
    beta: Activations | None
    key_size: int
    tiled: bool  # head h has the queries and keys of key head h % key_heads; otherwise h // (heads / key_heads)
    state: RecurrentState
    heads: int
    removal: tuple[Activations, Activations] | None = None  # a and b, shaped as k: S also loses outer(b, a @ old S)
    delayed: bool = False  # out = q @ old S
    bonus: np.ndarray | None = None  # shaped as k. A second output has sum(q * bonus * k) for each head

    needs_every_row = True

    @property
    def decays_by_key(self) -> bool:
        return width_of(self.decay) > self.heads

    @property
    def key_heads(self) -> int:
        return self.k.width // self.key_size

    @property
    def value_size(self) -> int:
        return self.v.width // self.heads


@dataclass(eq=False, repr=False)
class DecayingAverage(Op):
    """RWKV-4's WKV (Peng et al., 2023): for each channel, the weighted mean of the values so far.

    The log of a token's weight is its k + `bonus` at that token, k at the next, and `decay` less at each after that.
    """

    k: Activations
    v: Activations
    decay: np.ndarray
    bonus: np.ndarray
    state: RecurrentState

    needs_every_row = True


@dataclass(frozen=True)
class Router:
    """How scores choose experts. Ties go to the lower number."""

    used: int
    function: Literal["softmax", "sigmoid"] = "softmax"  # turns scores into weights
    normalize: bool = True  # the chosen experts' weights are scaled to sum to 1
    groups: int = 1  # the experts are in this many runs,
    groups_used: int = 1  # of which only the best may be chosen from,
    group_top: int = 1  # by the sum of this many of their best


@dataclass(eq=False, repr=False)
class Route(Op):
    """Outputs the numbers of each token's experts, best first, and their weights."""

    scores: Activations
    router: Router
    bias: np.ndarray | None  # added to the weights for choosing only
    scales: np.ndarray | None  # of each expert's final weight


@dataclass(eq=False, repr=False)
class Experts(Op):
    """The weighted sum of the chosen experts' feed-forward networks."""

    x: Activations
    chosen: Activations
    weights: Activations
    up: Projection  # of matrices [experts, hidden, width], with no operands
    down: Dense  # [experts, width, hidden]

    @property
    def experts(self) -> int:
        return self.down.weight.shape[0]

    @property
    def used(self) -> int:
        return self.chosen.width

    def expert(self, index: int) -> tuple[Projection, Dense]:
        """`up` and `down` of one expert."""

        def part(layer: Dense) -> Dense:
            rows = layer.weight.shape[1]
            return layer.slice(index * rows, (index + 1) * rows)

        return Projection(tuple(map(part, self.up.layers)), self.up.epilogue), part(self.down)
