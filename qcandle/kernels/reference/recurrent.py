"""What the ops with recurrent state compute, a token at a time."""

from collections.abc import Callable

import numpy as np

from qcandle.kernels.backend import NO_BLOCK, Batch
from qcandle.kernels.reference.attention import Blocks
from qcandle.kernels.reference.stateless import Values
from qcandle.program.ops import Activations, Convolution, DecayingAverage, LinearAttention
from qcandle.program.state import State

Step = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]
"""From the state before a row, and the row's number, to the state after it and the row's output."""


def _scan(state: State, shape: tuple[int, ...], step: Step, batch: Batch, blocks: Blocks) -> np.ndarray:
    outs = []
    for span, first in batch.placed_spans():
        current = np.zeros(shape, np.float32) if span.states[0] == NO_BLOCK else blocks[span.states[0]][state]
        for row, target in enumerate(span.states[1:], first):
            current, out = step(current, row)
            blocks[target][state] = current
            outs.append(out.ravel())
    return np.array(outs)


def convolution(op: Convolution, values: Values, batch: Batch, blocks: Blocks) -> np.ndarray:
    def step(history: np.ndarray, row: int) -> tuple[np.ndarray, np.ndarray]:
        inputs = np.vstack([history, values[op.x][row]])
        return inputs[1:], (inputs * op.weight).sum(0)

    return _scan(op.state, op.weight[1:].shape, step, batch, blocks)


def linear_attention(op: LinearAttention, values: Values, batch: Batch, blocks: Blocks) -> list[np.ndarray]:
    heads = np.arange(op.heads)
    key_heads = heads % op.key_heads if op.tiled else heads // (op.heads // op.key_heads)

    def by_head(x: np.ndarray) -> np.ndarray:
        return x.reshape(-1, op.key_heads, 1, op.key_size)[:, key_heads]

    q, k, *removal = (by_head(values[x]) for x in (op.q, op.k, *(op.removal or ())))

    def step(old: np.ndarray, row: int) -> tuple[np.ndarray, np.ndarray]:
        v = values[op.v][row].reshape(op.heads, 1, -1)
        decay = values[op.decay][row] if isinstance(op.decay, Activations) else op.decay
        new = old * decay.reshape(op.heads, -1, 1)
        if op.beta:
            v = values[op.beta][row, :, None, None] * (v - k[row] @ new)
        if removal:
            a, b = (x[row] for x in removal)
            new = new - b.transpose(0, 2, 1) * (a @ old)
        new = new + k[row].transpose(0, 2, 1) * v
        return new, q[row] @ (old if op.delayed else new)

    out = _scan(op.state, (op.heads, op.key_size, op.value_size), step, batch, blocks)
    return [out] if op.bonus is None else [out, (q * by_head(op.bonus) * k).sum((2, 3))]


def decaying_average(op: DecayingAverage, values: Values, batch: Batch, blocks: Blocks) -> np.ndarray:
    """The state is the sum of the weighted values, that of the weights, and the log of the unit that both are in."""

    def joined(state: np.ndarray, fall: np.ndarray | float, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        unit = np.where(state[1] == 0, -np.inf, state[2] - fall)
        peak = np.maximum(unit, k)
        old, new = np.exp(unit - peak), np.exp(k - peak)
        return np.stack([old * state[0] + new * v, old * state[1] + new, peak])

    def step(state: np.ndarray, row: int) -> tuple[np.ndarray, np.ndarray]:
        k, v = values[op.k][row], values[op.v][row]
        total, weight, _ = joined(state, 0, k + op.bonus, v)
        return joined(state, op.decay, k, v), total / weight

    return _scan(op.state, (3, op.k.width), step, batch, blocks)
