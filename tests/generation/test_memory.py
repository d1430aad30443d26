"""When state does not fit, cached prefixes go first, then requests wait, and only one that cannot fit alone fails."""

import gc

import pytest

from qcandle.base.errors import OutOfMemoryError
from qcandle.runtime.scheduler import SHARED_CHUNK
from qcandle.tasks.generation.job import Job
from tests.support.scripted import random_model, record_steps

SEEDED = {"max_tokens": 40, "seed": 5}
PROMPTS = [f"{number} is next. " * 12 for number in range(5)]


@pytest.fixture(scope="module", params=["llama", "qwen35"])
def path(request, tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("memory") / "model.gguf", request.param, context=4096)


@pytest.fixture
def tight(load, path, request):
    """Its budget is about that of one sequence of 256 tokens. No block may wait for the garbage collector."""
    gc.disable()
    request.addfinalizer(gc.enable)
    model = load(path)
    engine = model._loaded.engine
    engine.store.limit = engine.backend.layout.sequence_bytes(256) + engine.backend.layout.sequence_bytes(1)
    return model


def test_requests_that_do_not_fit_together_take_turns(load, path, tight):
    expected = [load(path).generate(prompt, **SEEDED).tokens for prompt in PROMPTS]
    assert [result.tokens for result in tight.generate_batch(PROMPTS, **SEEDED)] == expected
    store = tight._loaded.engine.store
    assert 0 < store.held <= store.limit


def test_cached_prefixes_are_evicted(tight):
    """The newest always stays cached, so the next request fits only if it goes."""
    store = tight._loaded.engine.store
    for letter in "aba":
        assert tight.generate(letter * 200, max_tokens=2).cached_tokens == 0
        assert store.limit / 2 < store.held <= store.limit


@pytest.mark.parametrize(("prompt", "tokens"), [("x" * 3000, 1), ("x" * 200, 2000)], ids=["prompt", "answer"])
def test_only_the_request_that_cannot_fit_fails(load, path, tight, prompt, tokens):
    stream = tight.stream(PROMPTS[0], **SEEDED | {"max_tokens": 100})
    first, steps = next(stream), record_steps(tight)
    with pytest.raises(OutOfMemoryError, match=r"need.* [\d.]+ [kM]B.* only [\d.]+ kB"):
        tight.generate(prompt, max_tokens=tokens)
    assert tokens > 1 or len(steps) <= 1  # refused before any of it is read
    assert first + "".join(stream) == load(path).generate(PROMPTS[0], **SEEDED | {"max_tokens": 100}).text
    assert tight.generate(PROMPTS[1], **SEEDED).tokens == load(path).generate(PROMPTS[1], **SEEDED).tokens


def test_a_kept_error_holds_no_state(tight, monkeypatch):
    engine = tight._loaded.engine
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError) as kept:
        patch.setattr(Job, "advance", lambda *_: 1 / 0)
        tight.generate("a" * 200)
    tight.generate("b" * 200, max_tokens=2)
    engine.store.prefixes.clear()
    engine.trim()
    assert kept.value.__traceback__ and engine.store.held == 0


def test_an_allocation_that_the_system_refuses_fails_only_its_request(load, path, monkeypatch):
    model = load(path)

    def refuse(block, group):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError):
        patch.setattr(model._loaded.engine.backend.blocks, "allocate", refuse)
        model.generate("x")
    assert model.generate("x", max_tokens=2).completion_tokens == 2


def test_the_prefix_cache_keeps_to_a_quarter_of_the_devices_budget(load, random_path, monkeypatch):
    model = load(random_path)
    engine = model._loaded.engine
    budget = 4 * 2 * engine.backend.layout.sequence_bytes(128)
    monkeypatch.setattr(engine.backend.blocks, "free_memory", lambda: budget - engine.store.held)
    cached = [model.generate(letter * 100, max_tokens=2).cached_tokens for letter in "abacb"]
    assert cached == [0, 0, 99, 0, 0]


def test_a_short_request_does_not_wait_for_a_long_prompt(load, path):
    model = load(path)
    generator, steps = model._loaded.generator, record_steps(model)
    long = generator.job_from_ids([120] * 3000, generator.defaults.updated({"max_tokens": 1}))
    generator.scheduler.submit(long)
    generator.scheduler.run_until(lambda: steps)
    assert model.generate("Hello", max_tokens=3).completion_tokens == 3
    assert len(steps) == 4 and steps[1][1] == 5 and sorted(steps[2]) == [1, SHARED_CHUNK] and not long.done
