"""What attention computes. A page is float32 [positions, heads, the key and then any value]."""

from collections.abc import Mapping

import numpy as np

from qcandle.kernels.backend import Batch
from qcandle.kernels.reference.stateless import Values, softmax
from qcandle.program.ops import Attention
from qcandle.program.state import PAGE, KVType, State

Blocks = Mapping[int, dict[State, np.ndarray]]


def rotate(x: np.ndarray, op: Attention, positions: np.ndarray) -> np.ndarray:
    """[tokens, width] to rotated [tokens, heads, key size]."""
    heads = x.reshape(len(x), -1, op.cache.key_size).copy()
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


def attention_weights(op: Attention, q: np.ndarray, k: np.ndarray, ahead: np.ndarray | int = 0) -> np.ndarray:
    """[KV heads, query heads of each, queries, keys]. `q` holds the last of the positions of `k`.

    `ahead` is [queries, 1]: how many later keys each sees.
    """
    grouped = q.reshape(len(q), k.shape[1], -1, k.shape[2]).transpose(1, 2, 0, 3)
    scores = grouped @ k.transpose(1, 2, 0)[:, None] * np.float32(op.scale)
    if op.cap:
        scores = np.tanh(scores / np.float32(op.cap)) * np.float32(op.cap)
    distance = np.subtract.outer(np.arange(len(k) - len(q), len(k)), np.arange(len(k)))
    if op.bias is not None:
        scores += op.bias.take(op.bias.shape[1] // 2 - distance, axis=1, mode="clip").reshape(scores.shape)
    if op.causal:
        scores = np.where((distance >= -ahead) & (distance < (op.cache.window or len(k))), scores, -np.inf)
    if op.sinks is None:
        return softmax(scores)
    sinks = np.broadcast_to(op.sinks.reshape(k.shape[1], -1, 1, 1), (*scores.shape[:-1], 1))
    return softmax(np.concatenate([scores, sinks], -1))[..., :-1]


def run(op: Attention, values: Values, batch: Batch, blocks: Blocks, kv_type: KVType) -> list[np.ndarray]:
    batch = batch.selected() if op.q.selected else batch
    batch = batch.at_fixed_end() if op.cache.fixed and not op.k else batch
    if not batch.spans:
        return [np.empty((0, op.outs[0].width), np.float32)]
    cache, positions, outs = op.cache, batch.rope_positions(), []
    q, entries = rotate(values[op.q], op, positions), None
    if op.k:
        entries = as_cached(rotate(values[op.k], op, positions), kv_type)
        if op.v:
            entries = np.concatenate([entries, as_cached(values[op.v].reshape(len(q), cache.heads, -1), kv_type)], -1)
    for span, row in batch.placed_spans():
        pages = span.pages[cache.group]
        if entries is not None:
            for position, entry in enumerate(entries[row : row + len(span.tokens)], span.start):
                page = blocks[pages[position // PAGE]].setdefault(cache, np.zeros((PAGE, *entry.shape), np.float32))
                page[position % PAGE] = entry
        if not op.outs:
            continue
        first = max(0, span.start + 1 - (cache.window or span.end)) // PAGE
        kept = np.concatenate([blocks[page][cache] for page in pages[first:]])[: span.end - first * PAGE]
        ahead = (span.horizons() - np.arange(span.start, span.end))[:, None] if op.lookahead else 0
        weights = attention_weights(op, q[row : row + len(span.tokens)], kept[..., : cache.key_size], ahead)
        mixed = weights @ kept[..., -cache.value_size :].transpose(1, 0, 2)[:, None]
        outs.append(mixed.transpose(2, 0, 1, 3).reshape(len(span.tokens), -1))
    return [np.concatenate(outs)] if op.outs else []
