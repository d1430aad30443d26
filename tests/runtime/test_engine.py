import os
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qcandle import QcandleError
from qcandle.base import system
from qcandle.base.errors import OutOfMemoryError
from qcandle.kernels.cpu import blocks
from qcandle.program.graph import Graph
from qcandle.program.ops import Dense
from qcandle.program.state import Group, KVCache
from qcandle.quant.formats import Q8_0
from qcandle.quant.tensor import Tensor
from qcandle.runtime.devices import create_engine
from qcandle.runtime.engine import Feed
from qcandle.runtime.sequence import Sequence
from tests.support import programs
from tests.support.blocks import random_tensor
from tests.support.oracles import relative_error
from tests.support.programs import TOKENS

PROGRAM = programs.model()  # its first layer has a window of 90
LOCAL, GLOBAL = Group(paged=True, window=90), Group(paged=True)


@pytest.fixture(scope="module")
def engine():
    return create_engine(PROGRAM, 700, device="cpu", threads=2)


@pytest.fixture(scope="module")
def whole(engine):
    return engine.logits(TOKENS)


def last(engine, sequence, stop):
    return engine.step([Feed(sequence, TOKENS[len(sequence.tokens) : stop])])[0][0]


def test_prefill_equals_decoding_for_each_length(engine):
    sequence = Sequence()
    for length in range(1, 71):
        assert np.array_equal(last(engine, Sequence(), length), last(engine, sequence, length))


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_split_on_any_threads_gives_the_same_bits(whole, threads):
    cuts = np.sort(np.random.default_rng(threads).choice(np.arange(1, 700), 60, replace=False))
    backend = create_engine(PROGRAM, 700, device="cpu", threads=threads).backend
    assert np.array_equal(programs.run(PROGRAM, backend, np.diff([0, *cuts, 700]).tolist()), whole)


def test_sequences_in_one_step_do_not_affect_each_other(engine):
    """No two share a prefix, so a page of the wrong sequence would show."""
    texts = [TOKENS[start : start + length] for start, length in enumerate((3, 302, 66, 515, 66))]
    sequences = [Sequence() for _ in texts]
    engine.step([Feed(sequence, text[:-2], 0) for sequence, text in zip(sequences, texts, strict=True)])
    results = engine.step([Feed(sequence, text[-2:], 2) for sequence, text in zip(sequences, texts, strict=True)])
    assert all(np.array_equal(result, engine.logits(text)[-2:]) for result, text in zip(results, texts, strict=True))


def test_logits_take_little_more_memory_than_their_result():
    g = Graph()
    program = g.finish(out=g.linear(g.embed(random_tensor(Q8_0, (71, 32))), Dense(random_tensor(Q8_0, (2000, 32)))))
    engine = create_engine(program, 4000, device="cpu")
    tracemalloc.start()
    try:
        assert engine.logits([1] * 4000).nbytes > tracemalloc.get_traced_memory()[1] / 1.2
    finally:
        tracemalloc.stop()


def test_named_inputs_and_outputs():
    g, random = Graph(), np.random.default_rng(0)
    a, b = g.input("a", 32), g.input("b", 1)
    engine = create_engine(g.finish(product=a * b, mixed=g.attention(a, a, a, KVCache(1, 32, 32))), 700, device="cpu")
    inputs = {"a": random.random((300, 32), np.float32), "b": random.random((300, 1), np.float32)}
    (outputs,) = engine.run([Feed(Sequence(), [0] * 300, 300, inputs=inputs)])
    assert np.array_equal(outputs["product"], inputs["a"] * inputs["b"])
    assert outputs["mixed"][0] == pytest.approx(inputs["a"][0], rel=1e-3)
    with pytest.raises(QcandleError, match=r"input b must have the shape \(300, 1\)"):
        engine.run([Feed(Sequence(), [0] * 300, inputs={"a": inputs["a"]})])


@pytest.mark.parametrize("length", [0, 1, 64, 100, 128, 139, 140])
def test_a_fork_and_its_parent_stay_apart(engine, whole, length):
    parent = Sequence()
    last(engine, parent, 140)
    child, other = parent.fork(length), parent.fork(length)
    engine.step([Feed(other, [5] * 70)])
    assert np.array_equal(last(engine, parent, 150), whole[149])
    parent.truncate(3)
    engine.step([Feed(parent, [6] * 150)])
    assert len(child.tokens) == length and np.array_equal(last(engine, child, 160), whole[159])


def test_a_window_holds_little_and_rolling_back_stays_right(engine, whole):
    sequence = Sequence()
    last(engine, sequence, 650)
    assert sum(page is not None for page in sequence.pages[LOCAL]) <= 4 < len(sequence.pages[GLOBAL])
    for length in range(0, 650, 13):
        twin = sequence.fork(length)
        assert len(twin.tokens) == sequence.reusable(TOKENS[:length]) == (length if length > 536 else 0)
        assert np.array_equal(last(engine, twin, length + 2), whole[length + 1])


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([71], "71 is out of range"),
        ([-1], "-1 is out of range"),
        ([1.5], "integers"),
        (None, "a list of integers"),
        ([1] * 701, "701 .* 700"),
    ],
)
def test_bad_tokens(engine, tokens, message):
    with pytest.raises(QcandleError, match=message):
        engine.logits(tokens)


def test_pages_that_leave_a_window_are_reused_and_memory_is_given_back(monkeypatch):
    monkeypatch.setattr(blocks, "_ARENA", 2 * 64 * 2 * 64 * 2)  # two pages
    engine, sequence = create_engine(PROGRAM, 700, device="cpu"), Sequence()
    for stop in range(1, 700, 20):
        last(engine, sequence, stop)
    assert engine.store.held <= engine.backend.layout.sequence_bytes(700, 20) < 0.8 * 2 * 11 * 64 * 2 * 64 * 2
    memory = weakref.ref(engine.backend.blocks._memory[sequence.pages[GLOBAL][0].id].base)
    del sequence
    engine.trim()
    assert memory() is None and engine.store.held == 0


def test_a_cache_that_outgrows_free_memory_is_refused_and_loses_nothing(whole, monkeypatch):
    engine, sequence = create_engine(PROGRAM, 700, device="cpu"), Sequence()
    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError, match=r"needs [\d.]+ kB .* only 2 kB"):
        patch.setattr(system, "available_memory", lambda: 2000)
        last(engine, sequence, 5)
    assert np.array_equal(last(engine, sequence, 5), whole[4])


def test_no_tokens_give_no_logits(engine):
    assert engine.logits([]).shape == (0, programs.VOCABULARY)


def large_activations(through_cache):
    g, large = Graph(), 1e20 if through_cache else 1e6  # an int16 cache has scales, and so a wider range than float16
    x = g.embed(
        Tensor.from_floats(
            np.random.default_rng(0).normal(0, 1, (71, 64)) * np.where(np.arange(71) == 9, large, 1)[:, None]
        )
    )
    return g.finish(
        out=g.linear(
            g.attention(x, x, x, KVCache(2, 32, 32)) if through_cache else x, Dense(random_tensor(Q8_0, (71, 64)))
        )
    )


def test_activations_beyond_float16_are_right_outside_the_cache():
    program = large_activations(through_cache=False)
    actual, expected = (create_engine(program, 9, device=device).logits([9, 9]) for device in ("cpu", "numpy"))
    assert relative_error(actual, expected) < 0.02


@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_overflow_in_the_cache_is_an_error_that_leaves_nothing_behind(device):
    engine, sequence = create_engine(large_activations(through_cache=True), 9, device=device), Sequence()
    with pytest.raises(QcandleError, match="non-finite"):
        engine.step([Feed(sequence, [1, 9, 2])])
    assert np.array_equal(engine.step([Feed(sequence, [1])])[0], engine.logits([1]))


def test_threads_share_an_engine(engine):
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda length: engine.logits(TOKENS[length : 2 * length]), range(10, 350, 30)))
    assert all(np.array_equal(result, engine.logits(TOKENS[len(result) : 2 * len(result)])) for result in results)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_computes(engine, whole):
    if not (child := os.fork()):
        os._exit(0 if np.array_equal(engine.logits(TOKENS[:40]), whole[:40]) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_closing_ends_the_workers():
    before, engine = set(threading.enumerate()), create_engine(PROGRAM, 9, device="cpu", threads=4)
    engine.logits([1])
    workers = set(threading.enumerate()) - before
    time.sleep(0.05)
    engine.close()
    for worker in workers:
        worker.join(30)
    assert len(workers) == 3 and not any(worker.is_alive() for worker in workers)
    with pytest.raises(QcandleError, match="closed"):
        engine.logits([1])


def test_a_model_larger_than_free_memory_is_refused_with_both_sizes(monkeypatch):
    monkeypatch.setattr(system, "available_memory", lambda: 2000)
    with pytest.raises(QcandleError, match=r"needs [\d.]+ kB .* only 2 kB"):
        create_engine(PROGRAM, 9, device="cpu")


@pytest.mark.parametrize("setting", [{"device": "tpu"}, {"threads": 0}, {"kv_type": "q4"}, {"gpu_layers": -1}])
def test_bad_settings_are_named(setting):
    with pytest.raises(QcandleError, match=str(*setting.values())):
        create_engine(PROGRAM, 9, **setting)
