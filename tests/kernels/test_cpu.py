"""Every CPU kernel, on every instruction set, against the numpy backend."""

from types import SimpleNamespace

import numpy as np
import pytest

from qcandle.base import system
from qcandle.kernels.cpu import CpuBackend, blocks
from qcandle.kernels.cpu.encoding import encoding_for
from qcandle.kernels.reference import ReferenceBackend
from qcandle.program import functions
from qcandle.quant.formats import F16, F32, FORMATS, Q4_0, Q4_K, Q6_K, BlockFormat
from tests.support import programs
from tests.support.oracles import relative_error

each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=str)


pytestmark = pytest.mark.usefixtures("instruction_set")


def check(program, pieces, tolerance, kv_type="f16", tokens=programs.TOKENS, **settings):
    """Close to the numpy backend, and the same bits at once on one thread as in pieces on three."""
    whole = programs.run(program, CpuBackend(program, kv_type, 1, sum(pieces), **settings), [sum(pieces)], tokens)
    assert relative_error(whole, programs.expected(program, sum(pieces), kv_type, tokens)) < tolerance
    backend = CpuBackend(program, kv_type, 3, max(pieces), **settings)
    assert np.array_equal(programs.run(program, backend, pieces, tokens), whole)


@each_format
def test_embedding(format):
    check(programs.embedding(format), [71], 1e-7, tokens=list(range(71)))


def test_lookups():
    check(programs.lookups(Q6_K), [1, 2, 20], 1e-7)


@each_format
def test_product(format, instruction_set):
    program = programs.product(format, limits=encoding_for(format, instruction_set).limits)
    check(program, [1, 1, 2, 3, 5, 8, 9, 13, 29], 2e-6, tokens=list(range(71)))


@pytest.mark.parametrize("format", [f for f in FORMATS.values() if isinstance(f, BlockFormat)], ids=str)
def test_extreme_codes_do_not_overflow(format, instruction_set):
    program = programs.product(format, programs.extreme_codes(format), encoding_for(format, instruction_set).limits)
    check(program, [1, 1, 8, 10], 1e-5, tokens=list(range(20)))


def test_scaled_products():
    check(programs.scaled_products(), [1, 2, 40], 1e-5)


@pytest.mark.parametrize(("center", "activation"), [(False, "silu"), (True, "gelu_tanh")])
def test_norms_activations_and_sums(center, activation):
    check(programs.feed_forward(center, activation), [1, 4, 20], 1e-5)


PIECES = [1, 2, 60, 1, 1, 189, 5, 1, 300, 1, 7, 30]


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("name", programs.ATTENTIONS)
def test_attention(name, kv_type):
    check(programs.attention(**programs.ATTENTIONS[name]), PIECES, 2e-4, kv_type)


@pytest.mark.parametrize("name", ["grouped", "window and cap", "ragged head", "narrow values and sinks"])
def test_attention_in_int16(name):
    check(programs.attention(**programs.ATTENTIONS[name]), PIECES, 8e-4, words=True)


@pytest.mark.parametrize("backend", [ReferenceBackend, CpuBackend])
def test_a_shared_cache_is_read_only_for_the_tokens_that_want_an_output(backend):
    program = programs.attention(**programs.ATTENTIONS["wide values, shared"], window=40)
    assert [op.outs[0].selected for op in program.ops if op.states] == [False, True]
    steps = [[(count, count) for count in counts] for counts in ((9, 70, 3), (1, 2, 1), (1, 66, 1))]
    wanted = programs.last_rows(program, backend(program), steps)[np.r_[7:9, 79:82, 86, 133:153]]
    assert relative_error(programs.last_rows(program, backend(program)), wanted) <= 1e-6 * (backend is not CpuBackend)


@pytest.mark.parametrize(("name", "tolerance"), [("latent", 2e-4), ("ragged head", 8e-4)])
def test_attention_ignores_what_new_pages_hold(monkeypatch, name, tolerance):
    monkeypatch.setattr(blocks, "system", SimpleNamespace(**vars(system) | {"allocate": _full_of_nan}))
    check(programs.attention(**programs.ATTENTIONS[name]), [1, 2, 60, 1, 7], tolerance, words=True)


def _full_of_nan(size):
    memory = system.allocate(size)
    memory[:] = 255
    return memory


@pytest.mark.parametrize("router", programs.ROUTERS)
def test_experts(router):
    check(programs.experts(router), [1, 2, 40], 1e-5)


def test_experts_with_biases_and_no_gate():
    check(programs.experts("softmax", (F32, F32)), [1, 2, 17], 1e-5)


@pytest.mark.parametrize("name", ["sigmoid", "softplus", "tanh", "gelu", "relu"])
def test_elementwise_functions(name):
    check(programs.elementwise(getattr(functions, name)), [1, 70], 1e-6, tokens=list(range(71)))


@pytest.mark.parametrize(("format", "inputs", "tolerance"), [(F32, 45, 1e-5), (Q4_0, 288, 0.01)], ids=str)
def test_head_products(format, inputs, tolerance):
    check(programs.head_products(format, inputs), [1, 3, 20], tolerance)


def test_broadcasts_slices_and_epilogues():
    check(programs.broadcasts_and_slices(), [1, 3, 20], 1e-5)


@pytest.mark.parametrize("name", programs.RECURRENCES)
def test_convolution_and_linear_attention(name):
    check(programs.recurrent(**programs.RECURRENCES[name]), [1, 2, 60, 1, 300, 5], 1e-5)


@pytest.mark.parametrize("name", programs.RWKV_RECURRENCES)
def test_rwkv_recurrences(name):
    check(programs.RWKV_RECURRENCES[name](), [1, 2, 60, 1, 300, 5], 1e-5)


def test_bidirectional_attention_over_packed_texts():
    program, lengths = programs.attention(32, 4, 2, causal=False), [5, 1, 70, 290, 24, 25]
    actual = programs.packed(program, CpuBackend(program, threads=3, max_tokens=300), lengths)
    assert relative_error(actual, programs.packed(program, ReferenceBackend(program), lengths)) < 2e-4


def test_quantized_experts():
    check(programs.experts("normalized", (Q4_K, Q6_K, Q4_0), 256, 96), [1, 2, 40], 0.02)


@pytest.mark.parametrize(("format", "tolerance"), [(F16, 5e-4), (None, 0.07)], ids=["floats", "mixed"])
def test_whole_model(format, tolerance):
    check(programs.model(format=format), [1, 3, 70, 1, 200, 1], tolerance)
