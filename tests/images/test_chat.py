"""Images in generation: the prefix cache, batches and speculation."""

import functools
import gc
import json
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest

from qcandle import Model, QcandleError, models
from qcandle.api.conversation import ChatRequest
from qcandle.models.low_rank import Adapted, LowRank
from qcandle.quant.tensor import Tensor
from qcandle.runtime import embedded
from qcandle.runtime.devices import create_engine
from qcandle.tasks.images import encoder
from qcandle.text import images
from tests.support import tiny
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


def job_for(loaded, image):
    layer = loaded.conversation
    return layer.replies(ChatRequest([user(image)], layer.defaults.updated(GREEDY)))[0].job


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


def test_a_head_for_multi_token_prediction_changes_nothing(checkpoint, load, tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    folder, last = shutil.copytree(checkpoint("qwen3.5").folder, tmp_path / "m"), "model.language_model.layers.1."
    tensors, config = (
        safetensors.load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    tensors |= {name.replace(last, "mtp.layers.0."): values for name, values in tensors.items() if last in name}
    tensors |= {
        f"mtp.{name}.weight": np.zeros(128, "f") for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    safetensors.save_file(tensors | {"mtp.fc.weight": np.tile(np.eye(128, dtype="f"), 2)}, folder / "model.safetensors")
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    drafting, plain, settings = load(f"{folder}:F32"), load("qwen3.5", speculation=False), GREEDY | {"max_tokens": 30}
    assert len(drafting.drafters) == 2
    for chat in ([user(picture(90, 60), question)] for question in ("What?", "Who?")):
        assert scores(Model(drafting).chat(chat, **settings)) == scores(Model(plain).chat(chat, **settings))


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_an_adapter_of_the_embedding_leaves_images_alone(device):
    file, random = tiny.tiny_model(layers=1), np.random.default_rng(0)
    update = LowRank.of(*(random.standard_normal(shape, np.float32) for shape in [(256, 4), (4, 128)]))
    adapted, rows = Adapted.of(file.tensors["token_embd.weight"], update), random.standard_normal((6, 128), np.float32)
    results = []
    for table in (adapted, Tensor.from_floats(adapted.dequantize())):
        file.tensors["token_embd.weight"] = table
        engine = create_engine(*models.build(file), device=device)
        results.append(engine.logits([5, *embedded.Embeddings("image", (2, 3), lambda: rows, engine).tokens(9), 6]))
    np.testing.assert_allclose(*results, atol=2e-3)


def test_decoding_after_an_image_continues_its_positions(load):
    loaded = load("qwen3.5")
    prompt = loaded.generator.template.encode(messages := [user(picture(90, 30), "What?")])
    reply = Model(loaded).chat(messages, **GREEDY)
    rows = loaded.engine.logits(prompt + reply.tokens)[len(prompt) - 1 : -1, : len(loaded.tokenizer)]
    expected = (rows - np.log(np.exp(rows).sum(1, keepdims=True)))[range(len(rows)), reply.tokens]
    np.testing.assert_allclose([each.logprob for each in reply.logprobs], expected, atol=1e-5)


def test_an_image_that_fails_takes_no_other_request_with_it(load):
    loaded = load("gemma3")
    generator, jobs = loaded.generator, [job_for(loaded, picture(9, 9, seed)) for seed in (0, 1)]
    next(embedded.runs(jobs[0].tokens, generator.engine)).source.encode = lambda: 1 / 0
    for job in jobs:
        generator.scheduler.submit(job)
    generator.scheduler.run_until(lambda: all(job.done for job in jobs))
    assert isinstance(jobs[0].error, ZeroDivisionError) and len(jobs[1].result().tokens) == 6


def test_the_prefix_cache_keeps_no_image(load):
    loaded = load("gemma3", speculation=False)
    job = job_for(loaded, picture(9, 9))
    source = weakref.ref(next(embedded.runs(job.tokens, loaded.engine)).source)
    loaded.scheduler.submit(job)
    loaded.scheduler.run_until(functools.partial(getattr, job, "done"))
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
    large = images.as_data_url(as_file(picture(200, 200), "BMP"), "a.bmp")  # more than is first looked at of a text
    assert Model(load("qwen3.5", chat_template="gemma")).chat([{"role": "user", "content": [large]}], **GREEDY).tokens


def test_a_tool_may_return_an_image(load):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
    messages = [user("Look."), call, user("Here:", picture(9, 9)) | {"role": "tool", "tool_call_id": "1"}]
    for template in (None, "gemma"):
        loaded = load("gemma3", "numpy", chat_template=template)
        prompt = loaded.conversation.prompt(ChatRequest(messages, loaded.conversation.defaults))
        assert [len(run.part) for run in embedded.runs(prompt, loaded.engine)] == [36]


def test_low_detail_takes_one_tile(load):
    message = user(picture(90, 60))
    message["content"][0]["detail"] = "low"
    loaded = load("smolvlm", "numpy")
    (run,) = embedded.runs(loaded.generator.template.encode([message]), loaded.engine)
    assert run.source.rows().shape == (16, 128)


@pytest.mark.parametrize("name", ["smolvlm", "gemma4", "qwen3.5"])
def test_the_number_of_tokens_for_odd_sizes_is_that_of_transformers(checkpoint, load, name):
    loaded = load(name, "numpy")
    template, most = loaded.generator.template, loaded.generator.template.image_reader()._tower.most_tokens
    sizes = [(1, 1), (1, 150), (199, 1), (97, 96), (64, 65), (33, 95), (12, 20), (1000, 333), (500, 7)]
    for image in (picture(*size) for size in sizes):
        assert len(prompt := template.encode([user(image)])) == len(checkpoint(name).prompt([user(image)])[0])
        assert all(len(run.part) <= most for run in embedded.runs(prompt, loaded.engine))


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
