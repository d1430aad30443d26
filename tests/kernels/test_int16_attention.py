"""Attention in int16 on inputs that strain it, against float64."""

import numpy as np
import pytest

from qcandle.kernels.cpu import CpuBackend
from qcandle.program.graph import Graph
from qcandle.program.state import KVCache
from qcandle.quant.tensor import Tensor
from tests.support import programs
from tests.support.oracles import relative_error

LENGTH, SIZE = 600, 128


def errors(q, k, v):
    """In int16, and with the keys, values and queries in float16, as llama.cpp has them."""

    def exact(q, k, v):
        scores = np.where(np.tri(LENGTH, dtype=bool), q.astype(float) @ k.T.astype(float) / SIZE**0.5, -np.inf)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return weights @ v / weights.sum(1, keepdims=True)

    g, (q, k, v) = Graph(), (np.float32(x) for x in (q, k, v))
    program = g.finish(out=g.attention(*(g.embed(Tensor.from_floats(x)) for x in (q, k, v)), KVCache(1, SIZE, SIZE)))
    actual = programs.run(program, CpuBackend(program, threads=1, words=True), [LENGTH], list(range(LENGTH)))
    return [relative_error(each, exact(q, k, v)) for each in (actual, exact(*np.float16([q, k, v])))]


def normal():
    return np.random.default_rng(0).normal(0, 1, (3, LENGTH, SIZE))


def test_plain_inputs_are_as_precise_as_in_float16():
    words, halves = errors(*normal())
    assert words < halves


def test_outlier_channels_like_qwen2s():
    q, k, v = normal()
    q[:, :4] += [20, -35, 8, 50]
    k[:, :4] += [150, 400, -90, 220]
    words, halves = errors(q, k, v)
    assert words < halves


def test_an_attention_sink_with_a_small_value_does_not_drown_the_others():
    q, k, v = normal()
    q[:, 0], k[:, 0], k[0, 0], v[0] = 8, 0, 14, v[0] / 100
    assert errors(q, k, v)[0] < 1e-3


@pytest.mark.parametrize("size", [1e-6, 1.0, 3e4])
def test_the_largest_sums_do_not_overflow(size):
    """Every query is parallel to every key, all the weights are equal, and every value is at its limit."""
    ones = np.ones((LENGTH, SIZE))
    assert errors(ones, ones, -size * ones)[0] < 5e-4


def test_zeros():
    q, k, v = normal()
    q[::2], k[::3], v[::5] = 0, 0, 0
    assert errors(q, k, v)[0] < 1e-3
