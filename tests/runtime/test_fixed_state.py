"""Cross-attention's state: what it computes, who shares it, and when it is given back."""

import functools

import numpy as np
import pytest

from qcandle.base.errors import ContextError, NonFiniteError, OutOfMemoryError, QcandleError
from qcandle.kernels.cpu import CpuBackend
from qcandle.kernels.reference import ReferenceBackend
from qcandle.program.state import FIXED
from qcandle.runtime.encoder_input import EncoderInput
from qcandle.runtime.engine import Feed
from qcandle.runtime.request import Request
from qcandle.runtime.scheduler import Scheduler
from qcandle.runtime.sequence import Sequence
from tests.support import programs
from tests.support.oracles import relative_error
from tests.support.programs import TOKENS


class Greedy(Request):
    paused = False

    def __init__(self, source, prompt=(1,), count=5):
        super().__init__(list(prompt))
        self.source, self.count, self.rows, self.cached = source, count, [], None

    @property
    def done(self):
        return bool(self.error) or len(self.rows) == self.count

    def start(self, sequence):
        super().start(sequence)
        self.cached = len(sequence.tokens)

    def advance(self, rows, draft):
        self.rows += list(rows)
        self.tokens += rows.argmax(1).tolist()


def on_cpu(threads=1, max_tokens=300, kv_type="f16"):
    return programs.encoder_decoder(lambda program: CpuBackend(program, kv_type, threads, max_tokens))


@pytest.fixture
def engine():
    """`encoded` lists the length of each input that its encoder reads."""
    engine = on_cpu()
    engine.encoded, run = [], engine.encoder.backend.run
    engine.encoder.backend.run = lambda batch: engine.encoded.extend(len(s.tokens) for s in batch.spans) or run(batch)
    return engine


def finish(engine, *requests):
    scheduler = Scheduler(engine, 8)
    for request in requests:
        scheduler.submit(request)
    scheduler.run_until(lambda: all(request.done for request in requests))
    return [np.array(request.rows) for request in requests]


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_the_cpu_agrees_with_numpy_and_alone_with_a_batch(kv_type):
    lengths = [1, 64, 300, 5, 257]
    together = programs.translated(on_cpu(3, 300, kv_type), lengths)
    expected = programs.translated(
        programs.encoder_decoder(functools.partial(ReferenceBackend, kv_type=kv_type)), lengths
    )
    assert relative_error(together, expected) < (2e-3 if kv_type == "f16" else 2e-2)
    engine = on_cpu(1, 512, kv_type)
    assert np.array_equal(together, np.concatenate([programs.translated(engine, [length]) for length in lengths]))


def test_a_prefix_and_an_encoder_run_serve_only_the_same_input(engine):
    def request(first):
        return Greedy(EncoderInput([first, *TOKENS[:20]]), TOKENS[:100])

    first, other, twin, later, unrelated = map(request, (1, 2, 1, 2, 3))
    rows = finish(engine, first, other, twin) + finish(engine, later, unrelated)
    assert [each.cached for each in (first, other, twin, later, unrelated)] == [0, 0, 99, 99, 0]
    assert engine.encoded == [21] * 3
    assert np.array_equal(rows[0], rows[2]) and np.array_equal(rows[1], rows[3])
    assert not np.array_equal(rows[0], rows[1])


def test_arrays_match_by_identity_and_leave_the_cache_with_their_input(engine):
    def source():
        return EncoderInput(TOKENS[:70], {"features": np.zeros((70, 1))})

    window = source()
    held = engine.encode([window])
    engine.step([Feed(Sequence(), [3], source=window)])
    finish(engine, Greedy(window), Greedy(window, [2]))
    assert engine.encoded == [70]
    del held, window
    sizes = [finish(engine, Greedy(source())) and engine.store.held for _ in range(4)]
    assert engine.encoded == [70] * 5 and len(set(sizes[1:])) == 1


def test_requests_that_do_not_fit_together_are_preempted(engine):
    def requests():
        return [Greedy(EncoderInput(TOKENS[start : start + 130]), count=70) for start in range(3)]

    expected = finish(on_cpu(), *requests())
    engine.store.limit = 9 * engine.backend.layout.block_bytes[FIXED]
    assert all(map(np.array_equal, finish(engine, *requests()), expected))
    assert len(engine.encoded) > 3
    engine.store.prefixes.clear()
    engine.trim()
    assert engine.store.held == engine.encoder.store.held == 0
    engine.store.limit //= 3
    finish(engine, large := requests()[0])
    assert isinstance(large.error, OutOfMemoryError) and "131 tokens" in str(large.error)


def test_an_input_that_overflows_fails_alone(engine):
    run = engine.encoder.backend.run

    def poisoned(batch):
        return {"hidden": np.where(np.array(batch.tokens)[:, None] == 7, np.nan, run(batch)["hidden"])}

    engine.encoder.backend.run = poisoned
    finish(engine, bad := Greedy(EncoderInput([7, 8])), good := Greedy(EncoderInput([8, 9])))
    assert isinstance(bad.error, NonFiniteError) and good.error is None


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        (None, QcandleError, "encoder-decoder"),
        ([], QcandleError, "empty"),
        ([programs.VOCABULARY], QcandleError, "out of range"),
        (TOKENS[:301], ContextError, "301"),
    ],
)
def test_inputs_are_checked(engine, tokens, error, message):
    with pytest.raises(error, match=message):
        engine.step([Feed(Sequence(), [1], source=None if tokens is None else EncoderInput(tokens))])
