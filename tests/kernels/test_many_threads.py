"""How work is split for more cores than a test machine has."""

import itertools

import numpy as np
import pytest

from qcandle import QcandleError
from qcandle.kernels.backend import Batch, Span
from qcandle.kernels.cpu import CpuBackend
from qcandle.kernels.cpu.threads import ThreadChoice
from qcandle.program.state import StateLayout
from tests.support import programs

ONE_KV_HEAD = {"head_size": 64, "heads": 8, "kv_heads": 1}


def tasks(monkeypatch, program, pieces):
    """For each label, the most tasks of a step in the last piece on 64 threads. The results are those of one thread."""
    monkeypatch.setenv("QCANDLE_DECODE_THREADS", "64")
    backend = CpuBackend(program, threads=64)
    results = programs.run(program, backend, pieces)
    assert np.array_equal(results, programs.run(program, CpuBackend(program, threads=1), pieces))
    counts = np.diff(backend._pool.schedule.table[1:-1, :2]).ravel()
    labels = [step.label for step in backend._plan.steps]
    backend.close()
    return {label: max(itertools.compress(counts, (each == label for each in labels))) for label in labels}


@pytest.mark.parametrize(("pieces", "least"), [([256], 128), ([20, 1], 8), ([600, 1], 24), ([600, 4], 48)])
def test_a_single_kv_head(monkeypatch, pieces, least):
    assert tasks(monkeypatch, programs.attention(**ONE_KV_HEAD), pieces)["attention"] >= least


def test_a_prompt_fills_the_cache_of_a_single_kv_head_in_parallel(monkeypatch):
    assert tasks(monkeypatch, programs.attention(**ONE_KV_HEAD), [256])["rope and cache"] >= 16


def test_recurrent_layers_of_the_smallest_qwen35(monkeypatch):
    counts = tasks(monkeypatch, programs.recurrent(128, 128, 16, 16, 4), [3, 1])
    assert min(counts["convolution"], counts["linear attention"]) >= 64


def test_small_steps_between_products_share_one_barrier():
    steps = CpuBackend(programs.recurrent(**programs.RECURRENCES["delta rule"]))._plan.steps
    leaders = [step.label for step in steps if not step.follows]
    assert leaders == ["embed", "convolution", "slice", "linear attention"]


def chosen(program, *spans):
    return ThreadChoice(program, StateLayout(program.states), 64, 1)(Batch([Span([0] * n, at, 1) for n, at in spans]))


def test_decoding_a_small_model_leaves_threads_idle_until_its_context_is_long():
    program = programs.model(layers=1)
    assert chosen(program, (1, 10)) == 8 < chosen(program, (1, 4000)) < chosen(program, (256, 0)) == 64


def test_the_threads_for_decoding_can_be_set(monkeypatch):
    program = programs.model(layers=1)
    monkeypatch.setenv("QCANDLE_DECODE_THREADS", "3")
    assert (chosen(program, (1, 10), (4, 10)), chosen(program, (1, 10), (100, 0))) == (3, 64)
    pieces = [70, 1, 1, 30, 2]
    assert np.array_equal(*(programs.run(program, CpuBackend(program, threads=n), pieces) for n in (1, 5)))
    monkeypatch.setenv("QCANDLE_DECODE_THREADS", "none")
    with pytest.raises(QcandleError, match="QCANDLE_DECODE_THREADS"):
        CpuBackend(program)
