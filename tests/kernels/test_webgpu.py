"""What is particular to the WebGPU backend: its limits, its pools of state, its submissions and its errors."""

import importlib.util

import numpy as np
import pytest

from qcandle import QcandleError
from qcandle.base.errors import NonFiniteError, OutOfMemoryError, UnavailableError
from qcandle.cli import main
from qcandle.kernels.gpu import self_check
from qcandle.kernels.reference import ReferenceBackend
from qcandle.kernels.webgpu import WebGpuBackend
from qcandle.program.functions import silu
from qcandle.program.graph import Graph
from qcandle.program.ops import Dense
from qcandle.program.state import PAGE, KVCache
from qcandle.quant.formats import F16, F32
from qcandle.quant.tensor import Tensor
from qcandle.runtime import devices
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence
from tests.support import programs, webgpu
from tests.support.blocks import random_tensor
from tests.support.oracles import relative_error

ONE_HEAD = {"head_size": 32, "heads": 2, "kv_heads": 1, "pairs": 16}


def error_of(program, backend, pieces, tokens=programs.TOKENS):
    actual = programs.run(program, backend, pieces, tokens)
    return max(map(relative_error, actual, programs.expected(program, sum(pieces), tokens=tokens)))


def small(program, max_tokens=512):
    """On a device with bindings of 4 MiB and no optional feature."""
    return WebGpuBackend(program, webgpu.device(minimal=True), max_tokens=max_tokens)


def test_matrices_beyond_the_binding_limit_are_split():
    """The gate is in three pieces and its partner in two, which end elsewhere. A step's size is lowered to fit."""
    g, table = Graph(), random_tensor(F32, (4200, 256))
    x = g.embed(table, 16.0)
    gate, up = g.linears(x, Dense(random_tensor(F32, (8300, 256), 1)), Dense(random_tensor(F16, (8300, 256), 2)))
    wide, narrow = g.linears(x, Dense(table), Dense(random_tensor(F32, (40, 256), 3)))
    program = g.finish(out=g.concatenate(g.concatenate(silu(gate) * up, wide, 1), narrow, 1))
    backend = small(program)
    assert sorted(len(matrix.pieces) for matrix in backend._space.matrices.values()) == [1, 2, 2, 3]
    assert backend.max_tokens == 83
    assert error_of(program, backend, [1, 17], [4199, *range(4090, 4107)]) < 1e-5


def test_a_piece_may_end_within_an_expert():
    program = programs.experts("softmax", width=256, hidden=352)
    backend = small(program, 32)
    assert max(len(matrix.pieces) for matrix in backend._space.matrices.values()) == 2
    assert error_of(program, backend, [2, 17]) < 1e-5


def test_a_cache_spans_several_bindings_and_ends_in_an_error():
    """A page takes 2 MiB, so each of the four bindings that are left holds two."""
    g, tokens = Graph(), programs.TOKENS
    x = g.embed(random_tensor(F32, (programs.VOCABULARY, 8192)), 30.0)
    program = g.finish(out=g.attention(x, x, x, KVCache(64, 128, 128, window=3)))
    engine, sequences = Engine(program, small(program, 8), 100), [Sequence() for _ in range(8)]
    reference, copies = Engine(program, ReferenceBackend(program), 100), [Sequence() for _ in range(8)]
    for step in range(2):
        actual, expected = (
            np.concatenate(each.step([Feed(sequence, [tokens[8 * step + i]]) for i, sequence in enumerate(own)]))
            for each, own in ((engine, sequences), (reference, copies))
        )
        assert max(map(relative_error, actual, expected)) < 1e-3
    assert len(engine.backend.blocks.locate(program.states[0]).segments) == 4
    with pytest.raises(OutOfMemoryError, match="KV cache"):
        engine.step([Feed(Sequence(), [1])])


def test_a_text_that_must_be_read_at_once_and_cannot_is_refused():
    with pytest.raises(QcandleError, match=r"up to 8192 tokens at once.*only 4095.*--context"):
        small(programs.attention(**ONE_HEAD, causal=False), 8192)


def test_a_long_context_is_split_among_workgroups():
    program = programs.attention(**ONE_HEAD, window=500, sinks=np.float32([1, 3]))
    backend = WebGpuBackend(program, webgpu.device())
    assert error_of(program, backend, [257, 1, 2, 400, 1, 3]) < 2e-3
    assert {shape.splits for shape in backend._launches} >= {4}


def test_pools_grow_and_shrink_with_their_contents():
    program = programs.attention(**ONE_HEAD)
    engine, kept = Engine(program, WebGpuBackend(program, webgpu.device()), 700), Sequence()
    pool = engine.backend.blocks.locate(program.states[0])
    engine.step([Feed(kept, programs.TOKENS[:20])])
    engine.step([Feed(Sequence(), programs.TOKENS[: 5 * PAGE], 0)])
    assert pool.segments[0].size == 8 * pool.size
    engine.store.trim()
    assert pool.segments[0].size <= 4 * pool.size
    (actual,) = engine.step([Feed(kept, programs.TOKENS[20:21])])
    assert relative_error(actual, programs.expected(program, 21)[-1:]) < 1e-3


def test_a_decode_step_is_one_submission_of_prepared_dispatches(monkeypatch):
    device, program = webgpu.device(), programs.model(format=F16)
    engine, sequence = Engine(program, WebGpuBackend(program, device), 100), Sequence()
    engine.step([Feed(sequence, [1])])
    monkeypatch.setattr(device, "dispatch", None)
    before = np.array([device.submissions, device.dispatches])
    engine.step([Feed(sequence, [2])])
    layers, others = 2 * 5, 4  # the embedding, two selections of rows, and the output matrix
    assert list([device.submissions, device.dispatches] - before) == [1, layers + others]


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_a_key_that_the_cache_cannot_hold_is_an_error(kv_type):
    g = Graph()
    x = g.embed(Tensor.from_floats(np.full((2, 32), 1e7)))
    program = g.finish(out=g.attention(x * 0.0, x, x, KVCache(1, 32, 32)))
    with pytest.raises(NonFiniteError):
        programs.run(program, WebGpuBackend(program, webgpu.device(), kv_type), [1], [0])


def test_a_lost_device_is_a_clear_error():
    device, program = webgpu.new_device(), programs.embedding(F32)
    engine, sequence = Engine(program, WebGpuBackend(program, device), 100), Sequence()
    engine.step([Feed(sequence, [1])])
    device._device.destroy()
    for _ in range(2):
        with pytest.raises(UnavailableError, match=r"webgpu:0\) was lost.*Load the model again"):
            engine.step([Feed(sequence, [2])])
    engine.close()


def test_experts_may_stay_on_the_cpu(monkeypatch):
    webgpu.use(monkeypatch)
    program = programs.experts("softmax")
    backend = devices.create_engine(program, 100, device="webgpu", cpu_experts=True).backend
    assert backend.device == "cpu+webgpu:0"
    assert error_of(program, backend, [1, 1, 17]) < 1e-5


def test_auto_does_not_take_it():
    webgpu.device()
    assert devices.create_engine(programs.embedding(F32), 100).backend.device == "cpu"


def test_an_adapter_that_fails_the_self_check_is_refused(monkeypatch):
    def fail(kind, device):
        raise QcandleError("its results differ")

    webgpu.device()
    monkeypatch.setattr(self_check, "check", fail)
    with pytest.raises(QcandleError, match=r"failed its check: its results differ.*--device cpu"):
        devices.create_engine(programs.embedding(F32), 100, device="webgpu")


def test_an_adapter_that_is_not_there():
    webgpu.device()
    with pytest.raises(QcandleError, match=r"no WebGPU adapter 99.*qcandle info"):
        devices.create_engine(programs.embedding(F32), 100, device="webgpu:99")


def test_without_wgpu_the_error_names_the_extra(monkeypatch, capsys):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: name != "wgpu" and find(name, *more))
    with pytest.raises(QcandleError, match=r"pip install.*\[webgpu\]"):
        devices.create_engine(programs.embedding(F32), 100, device="webgpu")
    assert main(["info"]) == 0
    assert "[webgpu]" in capsys.readouterr().out


def test_info_lists_the_adapters(capsys):
    name = webgpu.device().description.partition(",")[0]
    assert main(["info"]) == 0
    assert f"webgpu:0 {name}" in capsys.readouterr().out
