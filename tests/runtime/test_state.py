"""On the CPU, no way of reaching a state changes a bit of the logits, in any family."""

import numpy as np
import pytest

from qcandle import models
from qcandle.runtime.devices import create_engine
from qcandle.runtime.engine import Feed
from qcandle.runtime.sequence import Sequence, thinned
from tests.support import tiny

TOKENS = np.random.default_rng(0).integers(0, 256, 300).tolist()


def engine_of(architecture, threads=1):
    return create_engine(*models.build(tiny.tiny_model(architecture, "Q8_0")), device="cpu", threads=threads)


def rest(engine, sequence, stop, **settings):
    """The logits after `stop` tokens, from whatever the sequence holds."""
    return engine.step([Feed(sequence, TOKENS[len(sequence.tokens) : stop], **settings)])[0][-1]


@pytest.mark.parametrize("architecture", tiny.DECODERS)
def test_splits_batches_threads_forks_and_rollbacks(architecture):
    whole, engine = engine_of(architecture).logits(TOKENS), engine_of(architecture, threads=3)
    sequence, other, rows = Sequence(), Sequence(), []
    for count in (1, 2, 60, 1, 70, 1, 5):
        feed = Feed(sequence, TOKENS[len(sequence.tokens) :][:count], count, checkpoints=[65])
        rows.append(engine.step([Feed(other, [7, 8, 9]), feed])[1])
    assert np.array_equal(np.concatenate(rows), whole[:140])

    engine.step([Feed(sequence, [TOKENS[140], TOKENS[141], 5, 5, 5], rollback=4)])
    sequence.truncate(142)
    twins = sequence.fork(65), sequence.fork(142)
    assert [len(each.tokens) for each in (sequence, *twins)] == [142, 65, 142]
    engine.step([Feed(sequence, [6] * 70)])
    assert all(np.array_equal(rest(engine, twin, 300), whole[299]) for twin in twins)


@pytest.fixture(scope="module")
def hybrid():
    return engine_of("qwen35")


def test_recurrent_state_goes_back_to_the_last_checkpoint(hybrid):
    whole, sequence = hybrid.logits(TOKENS), Sequence()
    rest(hybrid, sequence, 280, checkpoints=[10, 100, 256])
    for length, kept in [(280, 280), (279, 256), (255, 100), (100, 100), (99, 10), (9, 0)]:
        twin = sequence.fork(length)
        assert len(twin.tokens) == sequence.reusable(TOKENS[:length]) == kept
        assert np.array_equal(rest(hybrid, twin, length + 2), whole[length + 1])


def test_decoding_updates_the_state_in_place(hybrid):
    sequence = Sequence()
    rest(hybrid, sequence, 1)
    block = sequence.recent[1]
    for stop in range(2, 9):
        rest(hybrid, sequence, stop)
    assert sequence.recent == {8: block} and not sequence.checkpoints


def test_an_interrupted_step_leaves_no_half_written_state(hybrid, monkeypatch):
    sequence, run = Sequence(), hybrid.backend.run
    rest(hybrid, sequence, 30, checkpoints=[20])

    def interrupted(batch):
        run(batch)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(hybrid.backend, "run", interrupted)
        rest(hybrid, sequence, 40)
    assert len(sequence.tokens) == 20
    assert np.array_equal(rest(hybrid, sequence, 40), hybrid.logits(TOKENS[:40])[-1])


def test_a_sequence_keeps_few_checkpoints_and_most_of_them_near_its_end(hybrid):
    sequence = Sequence()
    for stop in range(1, 300):
        rest(hybrid, sequence, stop, checkpoints=[stop])
    assert len(sequence.checkpoints) <= hybrid.store.most_checkpoints + 1
    kept = thinned(range(10, 1000, 10), 1000, 8)
    gaps = np.diff([0, *kept, 1000])
    assert len(kept) == 8 and gaps[-1] <= 20 and gaps[0] > 200
