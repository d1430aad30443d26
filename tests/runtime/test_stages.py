"""A model in stages, with no Ray: the split, the steps in flight, and recovery."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import qcandle
from qcandle import models
from qcandle.api.loaded import load_model
from qcandle.api.model import Model
from qcandle.api.staging import Staging
from qcandle.base.errors import StateLostError, UnavailableError
from qcandle.runtime.devices import create_backend, create_engine
from qcandle.runtime.encoder_input import EncoderInput
from qcandle.runtime.engine import Feed
from qcandle.runtime.pipelining import StagedEngine
from qcandle.runtime.sequence import Sequence
from qcandle.runtime.stages import Pipeline, Stage, balanced_cuts, split_at
from tests.support.scripted import random_model
from tests.support.stages import ThreadWorkers
from tests.support.tiny import SOURCE, TOKENS, tiny_model

PROMPTS = [[seed, *TOKENS[: 9 + 13 * seed]] for seed in range(6)]
SETTINGS = {"max_tokens": 12, "seed": 1, "logprobs": 1}


def staged_engine(program, context, cuts):
    def order(part):
        return SimpleNamespace(load=lambda *_: Stage(create_backend(part, context, device="cpu", whole=program)))

    return StagedEngine(Pipeline(program, ThreadWorkers(list(map(order, split_at(program, cuts))))), context)


def load_staged(path, stages=3, **options):
    model = Model(load_model(path, "cpu", staging=Staging(stages, ThreadWorkers), **options))
    return model, model._loaded.engine.pipeline._workers


def answers(model, prompts=PROMPTS):
    return [(each.text, each.logprobs) for each in model.generate_batch(prompts, **SETTINGS)]


def stop_at(workers, steps):
    """The second stage fails at these steps."""
    count = itertools.count()

    def before_step(index, work):
        if index == 1 and work.spans and next(count) in steps:
            raise OSError("gone")

    workers.before_step = before_step


@pytest.fixture(scope="module", params=["llama", "qwen35"])
def path(request, tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("stages") / "model.gguf", request.param, layers=4)


@pytest.fixture(scope="module")
def expected(path):
    with qcandle.load(path, "cpu") as model:
        return answers(model)


@pytest.mark.parametrize("family", ["qwen3moe", "qwen35", "gemma4", "rwkv7", "deepseek2", "bert"])
def test_logits_are_bit_identical_at_every_split(family):
    file = tiny_model(
        family, "Q8_0", layers=4, settings={"attention.shared_kv_layers": 1} if family == "gemma4" else {}
    )
    program, context = models.build(file, None, models.main_program(file))
    engines = create_engine(program, context, device="cpu"), staged_engine(program, context, program.split_points())
    assert engines[1].stages == (2 if family == "gemma4" else 4)
    results = []
    for engine in engines:
        first, second = Sequence(), Sequence()
        rows = engine.step([Feed(first, TOKENS[:70], 70), Feed(second, TOKENS[5:9], 1)])
        if engine.causal:
            rows += engine.step([Feed(first.fork(70), TOKENS[70:], 2), Feed(first, [7], 1), Feed(second, [8], 1)])
        results.append(np.concatenate(rows))
        engine.close()
    np.testing.assert_array_equal(*results)


def test_a_stage_of_only_f32_matrices_computes_as_the_whole_does():
    file = tiny_model(format=lambda name, shape: "Q8_0" if name.startswith("blk.1.") else "F32")
    program, context = models.build(file)
    whole = create_engine(program, context, device="cpu").logits(TOKENS)
    np.testing.assert_array_equal(staged_engine(program, context, [1]).logits(TOKENS), whole)


def test_each_stage_fills_its_own_cross_attention():
    file, results = tiny_model("t5"), []
    for make in (lambda *built: create_engine(*built, device="cpu"), lambda *built: staged_engine(*built, [1])):
        engine, engine.encoder = (make(*models.build(file, None, name)) for name in ("decoder", "encoder"))
        results += engine.step([Feed(Sequence(), TOKENS[:9], 9, source=EncoderInput(SOURCE))])
    np.testing.assert_array_equal(*results)


def test_the_stages_share_out_the_weights_and_the_state():
    program, _ = models.build(tiny_model(layers=8, vocabulary=2048))  # each table weighs nearly two layers
    assert balanced_cuts(program, 3) == [2, 6]
    parts = split_at(program, [2, 6])
    assert sum(part.weight_bytes for part in parts) == program.weight_bytes
    assert [len(part.states) for part in parts] == [2, 4, 2]
    with pytest.raises(qcandle.QcandleError, match="at most 8 stages, not 9"):
        balanced_cuts(program, 9)


def test_several_sequences_keep_a_step_in_every_stage(path, expected):
    model, workers = load_staged(path)
    with model:
        assert answers(model) == expected
        in_flight = np.cumsum(workers.events)[np.array(workers.events) < 0] + 1  # whenever one is waited for
        assert np.mean(in_flight >= 3) > 0.75
        assert answers(model) == expected  # from the prefix cache
        assert answers(model, PROMPTS[-1:]) == expected[-1:]  # alone, with draft tokens


def test_one_prompt_is_read_by_all_stages_at_once(path):
    model, workers = load_staged(path)
    with model, qcandle.load(path, "cpu") as whole:
        assert answers(model, [TOKENS * 4]) == answers(whole, [TOKENS * 4])
        assert workers.events[:3] == [1, 1, 1]


def test_stages_free_the_state_of_sequences_that_are_gone(path):
    model, workers = load_staged(path)
    with model:
        model.logits(TOKENS)
    assert [stage._sizes for stage in workers.stages] == [{}] * 3


def test_requests_take_turns_when_memory_is_short(path, expected):
    model, _ = load_staged(path)
    with model:
        engine = model._loaded.engine
        engine.store.limit = 2 * engine.backend.layout.sequence_bytes(128)
        assert answers(model) == expected


def test_answers_are_the_same_after_a_stage_stops(path, expected):
    model, workers = load_staged(path)
    with model:
        stop_at(workers, {11})
        assert answers(model) == expected
        assert workers.starts == 2


def test_a_request_that_keeps_stopping_a_stage_fails_and_the_next_runs(path, expected):
    model, workers = load_staged(path)
    with model:
        stop_at(workers, range(1000))
        with pytest.raises(UnavailableError, match="3 times"):
            answers(model, PROMPTS[:1])
        stop_at(workers, ())
        assert answers(model) == expected


def test_state_from_before_a_stop_is_never_read(path):
    model, workers = load_staged(path)
    with model:
        engine, sequence, before = model._loaded.engine, Sequence(), model.logits(TOKENS)
        engine.step([Feed(sequence, TOKENS[:20])])
        stop_at(workers, {0})
        np.testing.assert_array_equal(model.logits(TOKENS), before)
        with pytest.raises(StateLostError):
            engine.step([Feed(sequence, TOKENS[20:21])])


def test_a_stage_refuses_another_file_under_the_same_name(tmp_path):
    model, workers = load_staged(random_model(tmp_path / "model.gguf"), 2)
    model.close()
    order = workers.orders[1]
    other = type(order)(**vars(order) | {"model": random_model(tmp_path / "other.gguf", seed=1)})
    with pytest.raises(qcandle.QcandleError, match="another model there"):
        other.load("cpu", 1)
