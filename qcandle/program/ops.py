"""A model as a flat list of ops. `reference/ops.py` says exactly what each one computes."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Literal

import numpy as np

from qcandle.quant.tensor import Tensor

Activation = Literal["silu", "gelu"]  # gelu is the tanh form


@dataclass(frozen=True, eq=False)
class Activations:
    """float32 [rows, width]: a row for each token of the step, or, if `selected`, for each that wants logits."""

    width: int
    selected: bool = False


@dataclass(frozen=True, eq=False)
class Dense:
    """x @ weight.T + bias"""

    weight: Tensor
    bias: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Normalization:
    """RMS norm, or LayerNorm if `center`, over each run of `len(weight)` values: a whole row, or one head."""

    weight: np.ndarray
    eps: float
    bias: np.ndarray | None = None
    center: bool = False


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns pair `i` of each head by `position * frequencies[i]`. The rest of a longer head is left as it is."""

    frequencies: np.ndarray  # float32
    interleaved: bool  # pairs are (2i, 2i + 1), as in Llama's GGUF files; otherwise (i, i + len(frequencies))
    magnitude: float = 1.0  # multiplies the cosines and sines

    def table(self, positions: np.ndarray) -> np.ndarray:
        """float32 [positions, 2, pairs]: cosines and sines. Angles round to float32, as in training."""
        angles = np.multiply.outer(positions.astype(np.float32), self.frequencies.astype(np.float32)).astype(float)
        return (np.stack([np.cos(angles), np.sin(angles)], 1) * self.magnitude).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Op:
    outs: tuple[Activations, ...]

    @property
    def inputs(self) -> dict[str, Activations]:
        return {
            field.name: value for field in fields(self) if isinstance(value := getattr(self, field.name), Activations)
        }

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Embed(Op):
    table: Tensor
    index: Literal["token", "position"]
    scale: float

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return (self.table,)


@dataclass(frozen=True, eq=False)
class Norm(Op):
    x: Activations
    norm: Normalization


@dataclass(frozen=True, eq=False)
class Add(Op):
    x: Activations
    y: Activations


@dataclass(frozen=True, eq=False)
class Select(Op):
    """Keeps the rows of the tokens that want logits."""

    x: Activations


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """An output per layer, or, if `gated`, the single output `activation(first layer) * second layer`."""

    x: Activations
    layers: tuple[Dense, ...]
    activation: Activation | None = None
    gated: bool = False
    cap: float = 0.0  # cap * tanh(y / cap)
    norm: Normalization | None = None  # of whole rows of x, first
    residual: Activations | None = None  # added to the only output, last

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return tuple(layer.weight for layer in self.layers)


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Rotates q and k, appends k and v to the cache, and attends causally."""

    q: Activations
    k: Activations
    v: Activations
    head_size: int
    scale: float
    rope: Rope | None
    window: int | None  # a token sees this many positions, its own included
    cap: float  # of the scaled scores


@dataclass(frozen=True, eq=False)
class Experts(Op):
    """Sums the gated feed-forward networks of each token's `used` best experts, weighted by softmax(`scores`)."""

    x: Activations
    scores: Activations
    gate: Tensor  # [experts, hidden, width]
    up: Tensor
    down: Tensor  # [experts, width, hidden]
    used: int
    normalize: bool  # the chosen experts' weights are scaled to sum to 1
    activation: Activation

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return self.gate, self.up, self.down


@dataclass(frozen=True, eq=False)
class Program:
    ops: tuple[Op, ...]
    source: Activations | None = None  # hidden states that come from an earlier part of the model, on another device

    @property
    def result(self) -> Activations:
        return self.ops[-1].outs[0]

    @property
    def attentions(self) -> list[Attention]:
        return [op for op in self.ops if isinstance(op, Attention)]

    @property
    def windows(self) -> list[int | None]:
        """Layers with one window share cache pages."""
        return list(dict.fromkeys(op.window for op in self.attentions))

    @property
    def matrices(self) -> list[Tensor]:
        """Each once, so a tied embedding counts once."""
        return list(dict.fromkeys(matrix for op in self.ops for matrix in op.matrices))

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.running_bytes for matrix in self.matrices)

    def bytes_per_token(self, depth: int = 0, cache_bits: float = 16) -> int:
        """What a decode step reads at context depth `depth`."""
        total = 0.0
        for op in self.ops:
            if isinstance(op, Attention):
                total += min(depth, op.window or depth) * 2 * op.k.width * cache_bits / 8
            elif not isinstance(op, Embed):
                share = op.used / op.scores.width if isinstance(op, Experts) else 1
                total += share * sum(matrix.running_bytes for matrix in op.matrices)
        return round(total)

    def live_values(self) -> Iterator[tuple[Op, list[Activations]]]:
        """Each op, with the values that later ops still need once it has run."""
        last_use = {value: op for op in self.ops for value in op.inputs.values()}
        live = [self.source] if self.source else []
        for op in self.ops:
            live = [value for value in (*live, *op.outs) if last_use.get(value, op) is not op]
            yield op, live

    def plan_buffers(self) -> dict[Activations, int]:
        """A buffer number for each value. Values share one only if they have one width and are never live together."""
        plan = {self.source: 0} if self.source else {}
        widths, busy = [value.width for value in plan], set(plan.values())
        for op, live in self.live_values():
            for value in op.outs:
                free = (number for number, width in enumerate(widths) if width == value.width and number not in busy)
                plan[value] = next(free, len(widths))
                if plan[value] == len(widths):
                    widths.append(value.width)
                busy.add(plan[value])
            busy = {plan[value] for value in live}
        return plan

    def split(self, layers: int) -> tuple["Program", "Program"]:
        """The first `layers` layers, and the rest."""
        first_of_rest, cuts = self.attentions[layers], []
        for index, (op, live) in enumerate(self.live_values()):
            if op is first_of_rest:
                break
            if live == list(op.outs[:1]):
                cuts.append(index + 1)
        head = Program(self.ops[: cuts[-1]], self.source)
        return head, Program(self.ops[cuts[-1] :], head.result)
