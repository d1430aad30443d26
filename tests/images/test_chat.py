"""Images in generation: the prefix cache, batches and speculation."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

from qcandle import Model, QcandleError
from qcandle.runtime import embedded
from qcandle.tasks.images import encoder
from tests.support.towers import ID, as_file, picture, user

GREEDY = {"temperature": 0, "max_tokens": 6, "logit_bias": {ID["</s>"]: -100}, "logprobs": 0}
KINDS = ["smolvlm", "gemma3", "qwen3.5"]  # tiles, attention within an image, and M-RoPE with recurrent state


@pytest.fixture
def encoded(monkeypatch):
    """The tiles that a tower has run on. Only the prefix cache is left to spare it any."""
    tiles, encode = [], encoder.ImageEncoder.encode
    monkeypatch.setattr(encoder, "_KEPT_BYTES", 0)
    monkeypatch.setattr(encoder.ImageEncoder, "encode", lambda self, tile: tiles.append(tile) or encode(self, tile))
    return tiles


def scores(reply):
    return [(each.token, each.logprob) for each in reply.logprobs]


@pytest.mark.parametrize("name", KINDS)
def test_a_cached_image_is_not_encoded_again_and_another_never_matches(load, encoded, name):
    model, image = Model(load(name)), picture(90, 60)
    first = model.chat([user(image, "What?")], **GREEDY)
    count = len(encoded)
    follow_up = [user(image.copy(), "What?"), {"role": "assistant", "content": "A cat."}, user("Sure?")]
    second = model.chat(follow_up, **GREEDY)
    assert len(encoded) == count > 0 and second.cached_tokens >= first.prompt_tokens - 1
    assert scores(second) == scores(Model(load(name)).chat(follow_up, **GREEDY))

    image.paste("red", (0, 0, 9, 9))
    other = model.chat([user(image, "What?")], **GREEDY)
    assert other.cached_tokens < 10 and scores(other) != scores(first)
    assert scores(other) == scores(Model(load(name)).chat([user(image, "What?")], **GREEDY))


def test_a_recent_image_is_not_encoded_again_after_another_prefix(load, encoded, monkeypatch):
    monkeypatch.setattr(encoder, "_KEPT_BYTES", 1 << 20)
    model = Model(load("gemma3"))
    for question in ("What?", "Who?"):
        model.chat([user(question, picture(9, 9))], **GREEDY)
    assert len(encoded) == 1


@pytest.mark.parametrize("name", KINDS)
def test_batches_speculation_and_penalties_change_nothing(checkpoint, load, name):
    chats = [[user("ab" * 40 * seed, picture(70, 50 + seed, seed), picture(9, 9), "abab")] for seed in range(4)]
    chats.append([user("No image.")])
    settings = GREEDY | {"max_tokens": 24, "repeat_penalty": 1.1, "repeat_last_n": 200, "presence_penalty": 0.1}
    plain = Model(load(name, speculation=False))
    alone = [scores(plain.chat(chat, **settings)) for chat in chats]
    assert list(map(scores, Model(load(name)).generate_batch(chats, **settings))) == alone
    drafting = Model(load(name, lookup=True, draft=f"{checkpoint(name).folder}:F32"))
    assert [scores(drafting.chat(chat, **settings)) for chat in chats[2:]] == alone[2:]


def test_decoding_after_an_image_continues_its_positions(load):
    loaded = load("qwen3.5")
    prompt = loaded.generator.template.encode(messages := [user(picture(90, 30), "What?")])
    reply = Model(loaded).chat(messages, **GREEDY)
    rows = loaded.engine.logits(prompt + reply.tokens)[len(prompt) - 1 : -1, : len(loaded.tokenizer)]
    expected = (rows - np.log(np.exp(rows).sum(1, keepdims=True)))[range(len(rows)), reply.tokens]
    np.testing.assert_allclose([each.logprob for each in reply.logprobs], expected, atol=1e-5)


def test_an_image_that_fails_takes_no_other_request_with_it(load):
    generator = load("gemma3").generator
    jobs = [generator.job([user(picture(9, 9, seed))], generator.defaults.updated(GREEDY)) for seed in (0, 1)]
    next(embedded.runs(jobs[0].tokens, generator.engine)).source.encode = lambda: 1 / 0
    for job in jobs:
        generator.scheduler.submit(job)
    generator.scheduler.run_until(lambda: all(job.done for job in jobs))
    assert isinstance(jobs[0].error, ZeroDivisionError) and len(jobs[1].result().tokens) == 6


def test_the_prefix_cache_keeps_no_image(load):
    loaded = load("gemma3", speculation=False)
    job = loaded.generator.job([user(picture(9, 9))], loaded.generator.defaults.updated(GREEDY))
    source = weakref.ref(next(embedded.runs(job.tokens, loaded.engine)).source)
    loaded.generator.complete([job])
    del job
    gc.collect()
    assert source() is None and Model(loaded).chat([user(picture(9, 9))], **GREEDY).cached_tokens > 36


def test_old_turns_are_dropped_with_their_images(load, encoded):
    turns = [[user(picture(9, 9, seed), "And?"), {"role": "assistant", "content": "Yes."}] for seed in range(6)]
    reply = Model(load("gemma3", context=200)).chat([message for turn in turns for message in turn][:-1], **GREEDY)
    assert reply.prompt_tokens < 200 and 0 < len(encoded) < 4


def test_a_placeholder_in_text_stays_text(load):
    loaded = load("smolvlm", "numpy")
    prompt = loaded.generator.template.encode([user("<image>", picture(9, 9), "<ima", "ge>")])
    assert loaded.tokenizer.decode(prompt).count("<image>") == 2


def test_a_template_that_knows_no_images(load):
    prompts = [
        load("qwen3.5", "numpy", chat_template=template).generator.template.encode([user("A", picture(40, 40), "B")])
        for template in (None, "chatml")
    ]
    own, other = (
        prompt[prompt.index(ID["<|vision_start|>"]) : prompt.index(ID["<|vision_end|>"])] for prompt in prompts
    )
    assert own == other and len(own) == 26


def test_low_detail_takes_one_tile(load):
    message = user(picture(90, 60))
    message["content"][0]["detail"] = "low"
    loaded = load("smolvlm", "numpy")
    (run,) = embedded.runs(loaded.generator.template.encode([message]), loaded.engine)
    assert run.source.rows().shape == (16, 128)


@pytest.mark.parametrize("name", ["smolvlm", "gemma4", "qwen3.5"])
def test_the_number_of_tokens_for_odd_sizes_is_that_of_transformers(checkpoint, load, name):
    template = load(name, "numpy").generator.template
    sizes = [(1, 1), (1, 150), (199, 1), (97, 96), (64, 65), (33, 95), (12, 20), (1000, 333), (500, 7)]
    for image in (picture(*size) for size in sizes):
        assert len(template.encode([user(image)])) == len(checkpoint(name).prompt([user(image)])[0]), image.size


def test_refusals(load):
    model = Model(load("qwen3.5", "numpy", context=100))
    for parts, problem in [
        ([picture(300, 1)], "too narrow"),
        ([as_file(picture(9, 9))] * 257, "257 images"),
        ([picture(64, 64)] * 2, "context"),
        ([picture(9, 9), as_file(picture(300, 200), "JPEG")[:2000]], "Image 2 of message 1 is damaged"),
    ]:
        with pytest.raises(QcandleError, match=problem):
            model.chat([user(*parts)])
    model.close()
    with pytest.raises(QcandleError, match="closed"):
        model.chat([user(picture(9, 9))])


def test_text_alone_loads_nothing_for_images(checkpoint, load):
    load("gemma3")  # converts it
    program = f"""
import sys, qcandle
qcandle.load({f"{checkpoint('gemma3').folder}:F32"!r}, "cpu").chat([dict(role="user", content="Hi")], max_tokens=1)
print([name for name in sys.modules if name.startswith(("PIL", "qcandle.models.vision", "qcandle.tasks.images"))])
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"
