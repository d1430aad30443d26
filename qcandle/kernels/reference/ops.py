"""What each op computes, in float32 throughout."""

from collections.abc import Callable, Mapping

import numpy as np

from qcandle.kernels.backend import PAGE, Batch, KVType
from qcandle.program import ops
from qcandle.program.ops import Activation, Activations, Normalization, Op
from qcandle.quant.tensor import Tensor

Matmul = Callable[[np.ndarray, Tensor, int | None], np.ndarray]
"""(x, matrix, expert or None) to x @ matrix.T. Calibration supplies its own to see each matrix's inputs."""


def matmul(x: np.ndarray, matrix: Tensor, expert: int | None = None) -> np.ndarray:
    if expert is not None:
        matrix = matrix.slice(expert * matrix.shape[1], (expert + 1) * matrix.shape[1])
    return np.hstack([x @ matrix.floats(start, stop).T for start, stop in matrix.slabs()])


def normalize(x: np.ndarray, norm: Normalization) -> np.ndarray:
    runs = x.reshape(-1, len(norm.weight))
    if norm.center:
        runs = runs - runs.mean(-1, keepdims=True)
    runs = runs / np.sqrt(np.square(runs).mean(-1, keepdims=True) + np.float32(norm.eps)) * norm.weight
    return (runs if norm.bias is None else runs + norm.bias).reshape(x.shape)


def activate(x: np.ndarray, activation: Activation | None) -> np.ndarray:
    if activation is None:
        return x
    return x / (1 + np.exp(-x if activation == "silu" else -1.5957691216 * (x + 0.044715 * x * x * x)))


def soft_cap(x: np.ndarray, cap: float) -> np.ndarray:
    return np.tanh(x / np.float32(cap)) * np.float32(cap) if cap else x


def softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def linear(op: ops.Linear, x: np.ndarray, residual: np.ndarray | None, multiply: Matmul) -> list[np.ndarray]:
    x = normalize(x, op.norm) if op.norm else x
    ys = [multiply(x, layer.weight, None) + (0 if layer.bias is None else layer.bias) for layer in op.layers]
    ys = [activate(ys[0], op.activation) * ys[1]] if op.gated else [activate(y, op.activation) for y in ys]
    return [soft_cap(y, op.cap) + (0 if residual is None else residual) for y in ys]


def experts(op: ops.Experts, x: np.ndarray, scores: np.ndarray, multiply: Matmul) -> np.ndarray:
    chosen = np.argsort(-scores, kind="stable")[:, : op.used]
    weights = np.take_along_axis(softmax(scores), chosen, 1)
    if op.normalize:
        weights /= weights.sum(-1, keepdims=True)
    out = np.zeros_like(x)
    for expert in np.unique(chosen).tolist():
        rows, ranks = np.nonzero(chosen == expert)
        inputs = x[rows]
        hidden = activate(multiply(inputs, op.gate, expert), op.activation) * multiply(inputs, op.up, expert)
        out[rows] += weights[rows, ranks, None] * multiply(hidden, op.down, expert)
    return out


def rotate(x: np.ndarray, op: ops.Attention, positions: np.ndarray) -> np.ndarray:
    """[tokens, width] to rotated [tokens, heads, head size]."""
    heads = x.reshape(len(x), -1, op.head_size).copy()
    if op.rope:
        pairs, table = len(op.rope.frequencies), op.rope.table(positions)
        cos, sin = table[:, None, 0], table[:, None, 1]
        if op.rope.interleaved:
            a, b = heads[..., 0 : 2 * pairs : 2], heads[..., 1 : 2 * pairs : 2]
        else:
            a, b = heads[..., :pairs], heads[..., pairs : 2 * pairs]
        a[:], b[:] = a * cos - b * sin, a * sin + b * cos
    return heads


def as_cached(heads: np.ndarray, kv_type: KVType) -> np.ndarray:
    """The values that the cache gives back. Overflow becomes NaN, which reaches the logits and is reported."""
    if kv_type == "f16":
        stored = heads.astype(np.float16).astype(np.float32)
    else:
        runs = np.split(heads, range(32, heads.shape[-1], 32), axis=-1)
        steps = [np.abs(run).max(-1, keepdims=True) / 127 for run in runs]
        rounded = (
            np.rint(run / np.maximum(step, 1e-30)) * step.astype(np.float16)
            for run, step in zip(runs, steps, strict=True)
        )
        stored = np.concatenate(list(rounded), -1)
    return np.where(np.isinf(stored), np.float32("nan"), stored)


def attention_weights(op: ops.Attention, q: np.ndarray, k: np.ndarray) -> np.ndarray:
    """[key heads, query heads of each, queries, keys]"""
    grouped = q.reshape(len(q), k.shape[1], -1, op.head_size).transpose(1, 2, 0, 3)
    scores = soft_cap(grouped @ k.transpose(1, 2, 0)[:, None] * np.float32(op.scale), op.cap)
    distance = np.subtract.outer(np.arange(len(k) - len(q), len(k)), np.arange(len(k)))
    return softmax(np.where((distance >= 0) & (distance < (op.window or len(k))), scores, -np.inf))


def attend(op: ops.Attention, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Each is [positions, heads, head size], and `q` holds the last of the positions of `k` and `v`."""
    return (attention_weights(op, q, k) @ v.transpose(1, 0, 2)[:, None]).transpose(2, 0, 1, 3).reshape(len(q), -1)


def attention(op: ops.Attention, qkv: list[np.ndarray], batch: Batch, kv_type: KVType) -> np.ndarray:
    positions = np.array(batch.positions)
    q, k = rotate(qkv[0], op, positions), rotate(qkv[1], op, positions)
    entries, outs = as_cached(np.stack([k, qkv[2].reshape(k.shape)], 1), kv_type), []
    for span, row in zip(batch.spans, batch.first_rows, strict=True):
        pages, end = span.pages[op.window], span.start + len(span.tokens)
        for i, position in enumerate(range(span.start, end)):
            pages[position // PAGE][op][position % PAGE] = entries[row + i].reshape(2, -1)
        first = max(0, span.start + 1 - (op.window or end)) // PAGE
        kept = np.concatenate([page[op] for page in pages[first:]])[: end - first * PAGE].reshape(
            -1, *entries.shape[1:]
        )
        outs.append(attend(op, q[row : row + len(span.tokens)], kept[:, 0], kept[:, 1]))
    return np.concatenate(outs)


@np.errstate(all="ignore")  # non-finite values are reported once, at the logits
def run(
    op: Op, values: Mapping[Activations, np.ndarray], batch: Batch, kv_type: KVType = "f16", multiply: Matmul = matmul
) -> list[np.ndarray]:
    """The op's outputs, given the `values` of its inputs."""
    match op:
        case ops.Embed():
            rows = batch.tokens if op.index == "token" else batch.positions
            return [np.vstack([op.table.floats(row, row + 1) for row in rows]) * np.float32(op.scale)]
        case ops.Norm():
            return [normalize(values[op.x], op.norm)]
        case ops.Add():
            return [values[op.x] + values[op.y]]
        case ops.Select():
            return [values[op.x][batch.output_rows]]
        case ops.Linear():
            return linear(op, values[op.x], values[op.residual] if op.residual else None, multiply)
        case ops.Attention():
            return [attention(op, [values[op.q], values[op.k], values[op.v]], batch, kv_type)]
        case ops.Experts():
            return [experts(op, values[op.x], values[op.scores], multiply)]
    raise TypeError(op)
