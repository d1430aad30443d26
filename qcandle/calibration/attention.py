"""Which errors in queries, keys and values reach attention's output.

Random vectors are backpropagated through the one op, and the outer products of their gradients estimate its
Gauss-Newton Hessian (Hutchinson's estimator). That shows which tokens matter: the first is an attention sink, whose
value's error reaches every token. It also shows which directions in a head do, since an error in a query counts only
where the keys differ.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qcandle.calibration.samples import spans
from qcandle.calibration.stream import Stream
from qcandle.calibration.workers import Workers, runs
from qcandle.kernels.reference.attention import attention_weights, rotate
from qcandle.kernels.reference.stateless import normalize
from qcandle.program.ops import Activations, Attention, Elementwise, Linear, Norm, Op
from qcandle.program.program import Program

_QUERIES = 64  # per block, which skips the keys after it
FLOOR = 0.1  # every token, and every row of a head, also counts for this share of the median one


@dataclass(frozen=True)
class OutputHessian:
    """What the errors in one matrix's output cost. With neither field, they all count alike."""

    tokens: Sequence[np.ndarray] | None = None  # [length, length] for each sample: its errors `e` cost `|tokens @ e|^2`
    heads: np.ndarray | None = None  # [heads, size, size]: a head's errors cost `e @ heads @ e`

    def weigh(self, x: np.ndarray, workers: Workers) -> np.ndarray:
        """Inputs whose errors all count alike. Those of samples that were not measured are left out."""
        if (tokens := self.tokens) is None:
            return x
        places = spans(map(len, tokens))
        out = np.empty((places[-1].stop, x.shape[1]), np.float32)
        workers.map(lambda costs, rows: np.matmul(costs, x[rows], out=out[rows]), tokens, places)
        return out


def gradients(op: Attention, outer: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> list[np.ndarray]:
    """Of `(output * outer).sum()`, for one sample. A soft cap's slope is taken to be one."""
    positions = np.arange(len(q))
    q, k = rotate(q, op, positions), rotate(k, op, positions)
    keys, values = k.transpose(1, 0, 2), v.reshape(k.shape).transpose(1, 0, 2)
    to_q, to_k, to_v = np.empty_like(q), np.zeros_like(keys), np.zeros_like(values)

    def by_head(rows: np.ndarray) -> np.ndarray:
        """[key heads, query heads of each * rows, head size]"""
        grouped = rows.reshape(len(rows), len(keys), -1, op.cache.key_size)
        return grouped.transpose(1, 2, 0, 3).reshape(len(keys), -1, op.cache.key_size)

    for block in runs(len(q), _QUERIES if op.causal else len(q)):
        seen = slice(block.stop)
        weights, given = attention_weights(op, q[block], k[seen]), by_head(outer[block])
        weights = weights.reshape(len(keys), -1, weights.shape[-1])
        scores = given @ values[:, seen].transpose(0, 2, 1)
        scores -= np.einsum("hqk,hqk->hq", scores, weights)[..., None]
        scores *= weights
        to_q[block] = (scores @ keys[:, seen]).reshape(q.shape[1], -1, op.cache.key_size).transpose(1, 0, 2)
        to_k[:, seen] += scores.transpose(0, 2, 1) @ by_head(q[block])
        to_v[:, seen] += weights.transpose(0, 2, 1) @ given
    turned = (rotate(x * np.float32(op.scale), op, -positions) for x in (to_q, to_k.transpose(1, 0, 2)))
    return [x.reshape(len(q), -1) for x in (*turned, to_v.transpose(1, 0, 2))]


def _floored(costs: np.ndarray, own: float = 0) -> np.ndarray:
    """A stack of covariances, made positive definite."""
    costs, size = np.nan_to_num(costs.astype(float), posinf=0, neginf=0), costs.shape[-1]
    power = costs.diagonal(axis1=1, axis2=2)
    typical = np.maximum(np.median(power, 1), 1e-4 * power.mean(1))[:, None] + 1e-30
    return costs + np.eye(size) * (own * power + FLOOR * typical)[:, None]


def _token_costs(gradient: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(_floored((gradient @ gradient.T)[None])[0]).T.astype(np.float32)


def _head_costs(gradient: np.ndarray, size: int) -> np.ndarray:
    """Large tokens count as ordinary ones here, since the inputs' covariance already looks after them."""
    power = np.square(gradient).sum(1, keepdims=True)
    heads = (gradient / np.sqrt(power + np.median(power) + 1e-30)).reshape(len(gradient), -1, size)
    return heads.transpose(1, 2, 0) @ heads.transpose(1, 0, 2)


def measure(op: Op, program: Program, stream: Stream, workers: Workers) -> list[OutputHessian] | None:
    """For each matrix of an op that `stream` has just run, if it makes the inputs of an attention."""
    norms = {other.outs[0]: other for other in program.ops if isinstance(other, Norm) and other.x in op.outs}
    by_position = {other.outs[0] for other in program.lookups}  # scales of the queries, which are taken to be one
    scaled = (other for other in program.ops if isinstance(other, Elementwise) and by_position & set(other.inputs))
    unscaled = {other.outs[0]: other.inputs[0] for other in scaled}
    for attention in program.ops:
        if not (
            isinstance(attention, Attention) and attention.k and attention.v and attention.k.width == attention.v.width
        ):
            continue
        inputs = unscaled.get(attention.q, attention.q), attention.k, attention.v
        if isinstance(op, Linear) and op.outs == tuple(norms[x].x if x in norms else x for x in inputs):
            break
    else:
        return None

    def value(x: Activations, chunk: slice) -> np.ndarray:
        return normalize(stream.values[norms[x].x][chunk], norms[x].norm) if x in norms else stream.values[x][chunk]

    def work(chunk: slice) -> tuple[np.ndarray, ...]:
        shape = chunk.stop - chunk.start, attention.q.width
        noise = np.random.default_rng(chunk.start).random(shape, np.float32) - 0.5
        found = gradients(attention, noise, *(value(x, chunk) for x in inputs))
        q, k, v = (
            gradient * np.resize(norms[x].norm.weight, x.width) if x in norms else gradient
            for x, gradient in zip(inputs, found, strict=True)
        )
        return (
            _head_costs(q, attention.cache.key_size),
            _head_costs(k, attention.cache.key_size),
            *map(_token_costs, (k, v)),
        )

    q_heads, k_heads, k_tokens, v_tokens = zip(*workers.map(work, stream.spans(attention.q)), strict=True)
    return [
        OutputHessian(heads=_floored(np.sum(q_heads, 0), FLOOR)),
        OutputHessian(k_tokens, _floored(np.sum(k_heads, 0), FLOOR)),
        OutputHessian(v_tokens),
    ]
