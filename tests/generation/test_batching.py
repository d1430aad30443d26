"""Batching, caching, threads and interruptions never change a text."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qcandle
from qcandle.base.errors import ContextError, NonFiniteError
from qcandle.runtime.scheduler import SHARED_CHUNK
from qcandle.tasks.generation.job import Job
from tests.support.scripted import random_model, record_steps

SEEDED = {"max_tokens": 12, "seed": 5, "repeat_penalty": 1.2}
PROMPTS = [(f"Prompt {number}. " * 30)[:length] for number, length in enumerate([1, 9, 70, 200, 64, 65, 3, 130, 20])]


@pytest.fixture(scope="module")
def alone(random_path):
    """Each prompt's tokens from a model that has seen nothing else."""

    def tokens(prompt):
        with qcandle.load(random_path, "cpu", threads=1) as model:
            return model.generate(prompt, **SEEDED).tokens

    return [tokens(prompt) for prompt in PROMPTS]


def test_a_batch_is_decoded_together_and_equals_single_runs(load, random_path, alone):
    model = load(random_path, parallel=4)
    steps = record_steps(model)
    assert [result.tokens for result in model.generate_batch(PROMPTS, **SEEDED)] == alone
    assert max(map(len, steps)) == 4
    assert max(max(step) for step in steps if len(step) > 1) == SHARED_CHUNK
    assert model.generate_batch([]) == []


def test_the_seed_decides_the_text_with_the_cache_cold_or_warm(model, alone):
    cold, warm = (model.generate(PROMPTS[3], **SEEDED) for _ in range(2))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 199)
    assert cold.tokens == warm.tokens == alone[3] != model.generate(PROMPTS[3], **SEEDED | {"seed": 6}).tokens
    assert model.generate("x", max_tokens=30).tokens != model.generate("x", max_tokens=30).tokens


def test_a_shared_prefix_is_processed_once(model):
    steps = record_steps(model)
    results = model.generate_batch([PROMPTS[3] + ending for ending in "abc"], max_tokens=4)
    assert [result.cached_tokens for result in results] == [0, 200, 200]
    assert sum(map(sum, steps)) == 200 + 3 * 4


def test_conversations_keep_their_caches_up_to_a_bound(load, random_path):
    model = load(random_path, parallel=2)
    cached = [model.generate(letter * 100, max_tokens=2).cached_tokens for letter in "abacab"]
    assert cached == [0, 0, 99, 0, 99, 0]


def test_a_sliding_window_model_reuses_only_what_it_still_holds(load, tmp_path):
    path = random_model(tmp_path / "window.gguf", "gemma2", endless=False, window=8)
    model, long, short = load(path), "abcdefghij" * 30, "abcdefghij" * 3
    model.generate(long, **SEEDED)
    for prompt, cached in [(long + "k", 300), (short, 0)]:
        result = model.generate(prompt, **SEEDED)
        assert result.cached_tokens >= cached if cached else result.cached_tokens == 0
        assert result.tokens == load(path).generate(prompt, **SEEDED).tokens


def test_threads_share_a_model(model, alone):
    def work(number):
        if number % 2:
            return "".join(model.stream(PROMPTS[number], **SEEDED))
        return model.generate(PROMPTS[number], **SEEDED).text

    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(work, range(len(PROMPTS)), timeout=60)) == list(map(model.tokenizer.decode, alone))


def test_abandoned_streams_neither_block_nor_lose_their_place(load, random_path, alone):
    model, settings = load(random_path, parallel=1), SEEDED | {"max_tokens": 150}
    kept, dropped = model.stream("kept", **settings), model.stream("dropped", **settings)
    first = next(kept)
    next(dropped)
    del dropped
    steps = record_steps(model)
    assert model.generate(PROMPTS[1], **SEEDED).tokens == alone[1]
    assert len(steps) < 30
    assert first + "".join(kept) == model.generate("kept", **settings).text
    assert not model._loaded.scheduler.running


def test_jobs_that_leave_a_blocked_queue_do_not_pile_up(load, random_path):
    model = load(random_path, parallel=1)
    generator, running = model._loaded.generator, model.stream("x")
    next(running)
    for _ in range(50):
        generator.scheduler.submit(job := generator.job_from_ids([121], generator.defaults))
        job.cancel()
        next(running)
    assert len(generator.scheduler.waiting) < 5


@pytest.mark.parametrize("place", ["backend", "job"])
@pytest.mark.parametrize("call", [0, 3])
def test_ctrl_c_leaves_the_model_usable(model, alone, monkeypatch, place, call):
    owner, name = (model._loaded.engine.backend, "run") if place == "backend" else (Job, "_write")
    original, calls = getattr(owner, name), iter(range(10**6))

    def interrupted(*arguments):
        result = original(*arguments)
        if next(calls) == call:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.generate_batch(PROMPTS, **SEEDED)
    assert [result.tokens for result in model.generate_batch(PROMPTS, **SEEDED)] == alone


def test_non_finite_logits_fail_only_their_own_job(model, alone, monkeypatch):
    run = model._loaded.engine.backend.run

    def poisoned(batch):
        outputs = run(batch)
        if batch.spans[-1].tokens[-1] == ord("!") and len(batch.spans[-1].tokens) > 1:
            outputs["logits"][-1] = np.nan
        return outputs

    monkeypatch.setattr(model._loaded.engine.backend, "run", poisoned)
    stream = model.stream(PROMPTS[1], **SEEDED)
    first = next(stream)
    with pytest.raises(NonFiniteError):
        model.generate("bad!")
    assert first + "".join(stream) == model.tokenizer.decode(alone[1])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fork_after_load(random_path, alone):
    with qcandle.load(random_path, "cpu", threads=2) as model:
        model.generate("warm", max_tokens=2)
        if not (child := os.fork()):
            signal.alarm(30)
            try:
                os._exit(int(model.generate(PROMPTS[2], **SEEDED).tokens != alone[2]))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert model.generate(PROMPTS[2], **SEEDED).tokens == alone[2]


def test_a_closed_model_says_so(model):
    stream = model.stream("text")
    next(stream)
    model.close()
    for action in (lambda: list(stream), lambda: model.generate("text")):
        with pytest.raises(qcandle.QcandleError, match="closed"):
            action()


def test_a_long_chat_drops_its_oldest_turns_and_keeps_the_system_prompt(model, caplog):
    messages, processed = [{"role": "system", "content": "Be brief."}], []
    for turn in range(30):
        messages.append({"role": "user", "content": f"Question {turn}"})
        prompt = model.tokenizer.decode(model.tokenizer.encode(model.render(messages)))
        assert prompt.startswith("system\nBe brief.\nuser\nQuestion ")
        assert prompt.endswith(f"Question {turn}\nassistant\n")
        assert len(prompt) <= 0.75 * model.context
        result = model.chat(messages, max_tokens=1)
        processed.append(result.prompt_tokens - result.cached_tokens)
        messages.append({"role": "assistant", "content": "Yes"})
    assert "Question 0" not in prompt
    assert "Dropped the oldest" in caplog.text
    assert sum(count > 60 for count in processed) < 8  # most turns still find their cache
    with pytest.raises(ContextError, match=r"\d+ tokens.* 512"):
        model.chat([*messages, {"role": "user", "content": "x" * 600}])
