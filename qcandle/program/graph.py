"""The ops that an architecture's `forward` calls. They compute nothing: they record a program."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.program import ops
from qcandle.program.ops import Activation, Activations, Dense, Normalization, Op, Program, Rope
from qcandle.quant.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Node:
    """A value in a graph. `a + b` records an addition."""

    graph: "Graph"
    value: Activations

    def __add__(self, other: "Node") -> "Node":
        _agree("the two sides of a sum", self.value.width, other.value.width)
        return self.graph.record(ops.Add, [self.value.width], self.value, other.value)[0]


def _agree(what: str, *sizes: int) -> None:
    """Native kernels check no bounds, so every shape is checked as it is recorded."""
    if len(set(sizes)) > 1:
        raise QcandleError(f"The model's shapes disagree in {what}: {sizes}. Download or convert it again.")


class Graph:
    def __init__(self) -> None:
        self._ops: list[Op] = []

    def record(self, kind: type[Op], widths: list[int], *args: Any, **settings: Any) -> list[Node]:
        self._ops.append(kind(tuple(Activations(width) for width in widths), *args, **settings))
        return [Node(self, value) for value in self._ops[-1].outs]

    def embed(self, table: Tensor, scale: float = 1.0) -> Node:
        return self.record(ops.Embed, [table.columns], table, "token", scale)[0]

    def embed_positions(self, table: Tensor) -> Node:
        return self.record(ops.Embed, [table.columns], table, "position", 1.0)[0]

    def rms_norm(self, x: Node, weight: np.ndarray, eps: float) -> Node:
        """Normalizes each head on its own when `weight` is as long as a head."""
        return self._norm(x, Normalization(weight, eps))

    def layer_norm(self, x: Node, weight: np.ndarray, bias: np.ndarray | None, eps: float) -> Node:
        return self._norm(x, Normalization(weight, eps, bias, center=True))

    def linear(self, x: Node, layer: Dense, activation: Activation | None = None, cap: float = 0.0) -> Node:
        return self._linear(x, (layer,), [layer.weight.rows], activation=activation, cap=cap)[0]

    def linears(self, x: Node, *layers: Dense) -> list[Node]:
        """Several layers that read one input, which is then quantized once."""
        return self._linear(x, layers, [layer.weight.rows for layer in layers])

    def gated(self, x: Node, gate: Dense, up: Dense, activation: Activation = "silu") -> Node:
        """activation(gate(x)) * up(x)"""
        _agree("the gate and up matrices", gate.weight.rows, up.weight.rows)
        return self._linear(x, (gate, up), [up.weight.rows], activation=activation, gated=True)[0]

    def attention(
        self,
        q: Node,
        k: Node,
        v: Node,
        head_size: int,
        *,
        rope: Rope | None = None,
        window: int | None = None,
        scale: float | None = None,
        cap: float = 0.0,
    ) -> Node:
        """Head counts follow from the widths. `scale` defaults to head_size ** -0.5."""
        _agree("keys and values", k.value.width, v.value.width)
        _agree("attention heads", 0, k.value.width % head_size, q.value.width % k.value.width)
        _agree("rotary dimensions", head_size, max(head_size, 2 * len(rope.frequencies) if rope else 0))
        scale = head_size**-0.5 if scale is None else scale
        return self.record(
            ops.Attention, [q.value.width], q.value, k.value, v.value, head_size, scale, rope, window, cap
        )[0]

    def experts(
        self,
        x: Node,
        router: Dense,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        *,
        used: int,
        normalize: bool = True,
        activation: Activation = "silu",
    ) -> Node:
        """`gate` and `up` are [experts, hidden, width]; `down` is [experts, width, hidden]."""
        _agree("the number of experts", router.weight.rows, gate.shape[0], up.shape[0], down.shape[0])
        _agree("the experts used", used, min(max(used, 1), router.weight.rows))
        _agree("the experts' width", x.value.width, gate.columns, up.columns, down.shape[1])
        _agree("the experts' hidden size", gate.shape[1], up.shape[1], down.columns)
        scores = self.linear(x, router).value
        return self.record(ops.Experts, [x.value.width], x.value, scores, gate, up, down, used, normalize, activation)[
            0
        ]

    def finish(self, logits: Node) -> Program:
        """The program whose result is `logits`, which must be the last thing recorded."""
        assert self._ops[-1].outs == (logits.value,)
        return Program(_select_outputs(_fuse(self._ops)))

    def _norm(self, x: Node, norm: Normalization) -> Node:
        _agree("a norm", 0, x.value.width % len(norm.weight))
        _agree("a norm's bias", len(norm.weight), len(norm.weight if norm.bias is None else norm.bias))
        return self.record(ops.Norm, [x.value.width], x.value, norm)[0]

    def _linear(self, x: Node, layers: tuple[Dense, ...], widths: list[int], **settings: Any) -> list[Node]:
        _agree("a matrix and its input", x.value.width, *(layer.weight.columns for layer in layers))
        for layer in layers:
            if layer.bias is not None:
                _agree("a matrix and its bias", layer.weight.rows, len(layer.bias))
        return self.record(ops.Linear, widths, x.value, layers, **settings)


def _fuse(recorded: list[Op]) -> list[Op]:
    """Folds a norm into the linear op after it, and a sum into the linear op before it."""
    uses = Counter(value for op in recorded for value in op.inputs.values())
    fused = recorded[:1]
    for op in recorded[1:]:
        last = fused[-1]
        private = len(last.outs) == 1 and uses[last.outs[0]] == 1 and last.outs[0] in op.inputs.values()
        if (
            private
            and isinstance(last, ops.Norm)
            and isinstance(op, ops.Linear)
            and len(last.norm.weight) == op.x.width
        ):
            fused[-1] = replace(op, x=last.x, norm=last.norm)
        elif private and isinstance(last, ops.Linear) and isinstance(op, ops.Add) and last.residual is None:
            fused[-1] = replace(last, outs=op.outs, residual=op.y if op.x is last.outs[0] else op.x)
        else:
            fused.append(op)
    return fused


def _select_outputs(recorded: list[Op]) -> tuple[Op, ...]:
    """Nothing mixes rows after the last attention, so from there on only the tokens that want logits are computed."""
    cut = max((index for index, op in enumerate(recorded) if isinstance(op, ops.Attention | ops.Embed)), default=0) + 1
    result, selected = recorded[:cut], dict[Activations, Activations]()
    for op in recorded[cut:]:
        for value in op.inputs.values():
            if value not in selected:
                selected[value] = Activations(value.width, selected=True)
                result.append(ops.Select((selected[value],), value))
        selected |= {value: Activations(value.width, selected=True) for value in op.outs}
        inputs: dict[str, Any] = {name: selected[value] for name, value in op.inputs.items()}
        result.append(replace(op, outs=tuple(selected[value] for value in op.outs), **inputs))
    return tuple(result)
