"""The worker pool: its barriers, and threads that do not all start."""

import threading

import numpy as np
import pytest

from qcandle.jit import isa
from qcandle.jit.compiler import Kernel
from qcandle.kernels.backend import run_rows
from qcandle.kernels.cpu import CpuBackend
from qcandle.kernels.cpu.pool import Pool
from qcandle.kernels.cpu.schedule import Step
from qcandle.program.ops import Activations, Dense, Linear, Projection
from qcandle.program.program import Program
from qcandle.quant.tensor import Tensor

WEIGHTS, ROWS = np.random.default_rng(0).integers(-4, 5, (2, 64, 64)).astype(np.float32)


@pytest.mark.parametrize("failure", [RuntimeError("can't start new thread"), KeyboardInterrupt()])
def test_the_workers_that_started_do_the_work_and_end_with_the_pool(monkeypatch, caplog, failure):
    source = Activations(64)
    product = Linear((Activations(64),), source, (Projection((Dense(Tensor.from_floats(WEIGHTS)),)),))
    backend, workers, start = CpuBackend(Program.of(product), threads=4), [], threading.Thread.start

    def start_only_one(thread):
        if workers:
            raise failure
        workers.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_only_one)
    if isinstance(failure, KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            run_rows(backend, [ROWS])[0]
    for _ in range(2):
        assert np.array_equal(run_rows(backend, [ROWS])[0], ROWS @ WEIGHTS.T)
    assert caplog.text.count("2 of 4 threads") == isinstance(failure, RuntimeError)
    backend.close()
    workers[0].join(30)
    assert not workers[0].is_alive()


@Kernel
def _accumulate(k, /, first, last, scratch, *, source, out, count):
    """Each task adds to its cell a sum over another step's cells, so one that runs twice, never or early shows."""
    with k.loop(first, last) as task, k.loop(0, count) as index:
        k.store(out + task * 8, k.load(out + task * 8) + k.load(source + index * 8) % 1009 + 1)


def test_every_task_runs_once_and_after_its_barrier_while_counts_and_threads_change():
    random, kernel, cells = np.random.default_rng(0), _accumulate(isa.current()), np.zeros((7, 40), np.int64)
    sources, waits = [6, 0, 0, 2, 2, 1, 5], [True, True, False, True, False, True, True]
    tables = [kernel.table(source=cells[source], out=cells[index], count=40) for index, source in enumerate(sources)]
    steps = [Step("", kernel, table, index, 1, waits[index]) for index, table in enumerate(tables)]
    pool, expected = Pool(isa.current(), 6, steps, 64), cells.copy()
    for counts in random.choice([0, 1, 2, 7, 40], (3000, 7)).tolist():
        pool.run(counts, int(random.integers(1, 7)))
        for index, count in enumerate(counts):
            expected[index, :count] += (expected[sources[index]] % 1009 + 1).sum()
    pool.close()
    assert np.array_equal(cells, expected)
