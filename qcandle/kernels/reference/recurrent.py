"""What the ops with recurrent state compute, a token at a time."""

from collections.abc import Callable

import numpy as np

from qcandle.kernels.backend import NO_BLOCK, Batch
from qcandle.kernels.reference.attention import Blocks
from qcandle.kernels.reference.stateless import Values
from qcandle.program.ops import Convolution, LinearAttention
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


def linear_attention(op: LinearAttention, values: Values, batch: Batch, blocks: Blocks) -> np.ndarray:
    heads = np.arange(op.heads)
    key_heads = heads % op.key_heads if op.tiled else heads // (op.heads // op.key_heads)

    def step(matrices: np.ndarray, row: int) -> tuple[np.ndarray, np.ndarray]:
        q, k = (values[x][row].reshape(-1, 1, op.key_size)[key_heads] for x in (op.q, op.k))
        v = values[op.v][row].reshape(op.heads, 1, -1)
        matrices = matrices * values[op.decay][row, :, None, None]
        if op.beta:
            v = values[op.beta][row, :, None, None] * (v - k @ matrices)
        matrices = matrices + k.transpose(0, 2, 1) * v
        return matrices, q @ matrices

    return _scan(op.state, (op.heads, op.key_size, op.value_size), step, batch, blocks)
