"""What the recorder and its passes make of a model's code."""

import math

import numpy as np
import pytest

from qcandle import QcandleError
from qcandle.kernels.cpu import CpuBackend
from qcandle.program import functions, ops
from qcandle.program.graph import Graph
from qcandle.program.state import KVCache, RecurrentState, StateLayout
from qcandle.quant.formats import F32
from tests.support import programs
from tests.support.blocks import random_tensor


def mish(x):
    """No backend has heard of it."""
    return x * functions.tanh(functions.softplus(x))


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (functions.gelu, lambda x: x * math.erfc(-x / 2**0.5) / 2),
        (functions.gelu_tanh, lambda x: x * (1 + math.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2),
        (functions.softplus, lambda x: math.log1p(math.exp(x))),
        (lambda x: functions.log(functions.sqrt(x * x + 1e-3)), lambda x: math.log(x * x + 1e-3) / 2),
        (mish, lambda x: x * math.tanh(math.log1p(math.exp(x)))),
    ],
)
def test_functions_against_pythons_own(function, exact):
    program, tokens = programs.elementwise(function), list(range(programs.VOCABULARY))
    expected = np.vectorize(exact)(program.ops[0].table.dequantize().astype(float))
    for actual in (
        programs.expected(program, 71, tokens=tokens),
        programs.run(program, CpuBackend(program), [71], tokens),
    ):
        assert actual == pytest.approx(expected, rel=1e-5, abs=2e-6)


def dense(rows=32):
    return ops.Dense(random_tensor(F32, (rows, 32)))


def kinds(program):
    return [type(op).__name__ for op in program.ops]


def test_a_new_function_becomes_a_products_epilogue():
    g = Graph()
    gate, up = g.linears(g.rms_norm(g.input("x", 32), np.ones(32, np.float32), 1e-5), dense(), dense())
    assert kinds(g.finish(out=mish(gate) * up)) == ["Linear"]


def test_a_product_that_is_read_twice_is_stored():
    g = Graph()
    y = g.linear(g.input("x", 32), dense())
    assert kinds(g.finish(y=y, out=mish(y))) == ["Linear", "Elementwise"]


def test_rows_are_dropped_only_after_the_last_op_that_mixes_them():
    g = Graph()
    x = g.input("x", 32)
    x = g.convolution(g.linear(g.attention(x, x, x, KVCache(1, 32, 32)), dense()), np.ones((32, 2), np.float32))
    assert kinds(g.finish(out=g.linear(x, dense()))) == ["Attention", "Linear", "Convolution", "Select", "Linear"]


def test_layers_that_share_a_cache_are_not_split():
    g, caches = Graph(), [KVCache(1, 32, 32) for _ in range(3)]
    x = g.input("x", 32)
    for layer in g.layers([0, 1, None, 2]):
        x = g.attention(x, None, None, caches[1]) if layer is None else g.attention(x, x, x, caches[layer])
    assert g.finish(out=x).split_points() == [1, 3]


def test_shapes_that_disagree_are_refused():
    g = Graph()
    x = g.input("x", 48)
    for record in (lambda: g.linear(x, dense()), lambda: x * g.input("y", 32), lambda: g.split(x, 5, 5)):
        with pytest.raises(QcandleError, match="shapes disagree"):
            record()


def test_the_size_of_a_sequences_state():
    states = [KVCache(2, 64, 32), KVCache(1, 64, 64, window=100), RecurrentState(1024)]
    assert StateLayout(states).sequence_bytes(1000) == 1024 * 2 * 96 * 2 + 256 * 128 * 2 + 4096
    assert StateLayout(states[:1], "q8_0").sequence_bytes(64) == 64 * 2 * 96 * 34 // 32
