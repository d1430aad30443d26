import asyncio
import threading

import numpy as np
import pytest

import qcandle
from qcandle.base.errors import ContextError
from tests.support.scripted import HELLO, random_model, record_steps


@pytest.fixture
def model(tmp_path, request):
    path = random_model(tmp_path / "random.gguf", getattr(request, "param", "llama"), context=1024)
    with qcandle.load(path, "cpu", threads=1, parallel=2) as model:
        yield model


def logprobs(model, ids):
    """Of each token after the first, from the logits."""
    logits = model.logits(ids).astype(np.float64)
    return (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[np.arange(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("model", ["llama", "qwen35"], indirect=True)
def test_scores_are_those_of_the_logits_and_the_prompt_is_read_once(model):
    prompt, endings = "The answer is " * 20, ["yes", "no, never", "", "y", [1, 2], "z" * 150]
    start = model.tokenizer.encode(prompt)
    whole = [start + (model.tokenizer.encode(each) if isinstance(each, str) else each) for each in endings]
    expected = [logprobs(model, ids)[len(start) - 1 :].sum() for ids in whole]
    steps = record_steps(model)
    scores = model.score(prompt, endings)
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, expected, rtol=1e-5)
    assert sum(map(sum, steps)) <= len(start) + sum(map(len, endings)) + len(endings)
    assert model.score(prompt, endings).tolist() == scores.tolist()  # with the cache warm


def test_a_prompt_gets_log_probabilities_even_if_it_is_cached(model):
    ids = list(range(200))
    plain = model.generate(ids, max_tokens=3, temperature=0)
    first, *_, reply = model.events(ids, max_tokens=3, temperature=0, prompt_logprobs=True, logprobs=2)
    assert (first.type, reply.tokens) == ("prompt_logprobs", plain.tokens)
    np.testing.assert_allclose([entry.logprob for entry in first.entries], logprobs(model, ids), rtol=1e-4)
    assert {len(entry.top) for entry in first.entries} == {2}


def test_a_failing_item_of_a_batch_is_named_by_its_index(model):
    with pytest.raises(ContextError, match=r"^prompts\[2\]: The text has 2000 tokens"):
        model.generate_batch(["a", HELLO, "x" * 2000])
    with pytest.raises(qcandle.QcandleError, match=r"^continuations\[1\]: A token id"):
        model.score("a", ["b", [-1]])
    with pytest.raises(qcandle.QcandleError, match=r"^top_k"):
        model.generate_batch(["a"], top_k="x")


def test_the_async_methods_give_what_the_others_do(model):
    settings = {"max_tokens": 20, "seed": 1, "logprobs": 1}

    async def collect(stream):
        return [item async for item in stream]

    async def main():
        streams = (collect(method(HELLO, **settings)) for method in (model.astream, model.aevents))
        return await asyncio.gather(model.achat(HELLO, **settings), model.agenerate(HELLO, **settings), *streams)

    expected, (chatted, generated, pieces, events) = model.chat(HELLO, **settings), asyncio.run(main())
    assert chatted.text == generated.text == "".join(pieces) == events[-1].text == expected.text
    assert [entry for event in events if event.type == "logprobs" for entry in event.entries] == expected.logprobs


def test_the_event_loop_runs_during_a_step_and_cancelling_frees_the_slot(model):
    engine, entered, released = model._loaded.engine, threading.Event(), threading.Event()
    step = engine.step

    def held(*arguments):
        entered.set()
        assert released.wait(60)
        return step(*arguments)

    async def main():
        tasks = [asyncio.create_task(model.achat(HELLO)) for _ in range(2)]
        await asyncio.to_thread(entered.wait)
        jobs = list(model._loaded.scheduler.running)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        released.set()
        return jobs, await model.achat(HELLO, max_tokens=2)

    engine.step = held
    jobs, reply = asyncio.run(main())
    model._loaded.generator.driver.join()
    assert reply.completion_tokens == 2
    assert jobs and all(len(job.tokens) == job.prompt_length for job in jobs)
    assert not model._loaded.scheduler.running
