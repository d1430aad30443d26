"""A worker pool whose threads do not all start."""

import threading

import numpy as np
import pytest

from qcandle.kernels.backend import run_rows
from qcandle.kernels.cpu import CpuBackend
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
