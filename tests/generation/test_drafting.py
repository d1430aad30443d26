"""The default drafters: prompt lookup and the model's own head. Also the cut-down output matrix of a draft."""

from dataclasses import replace

import numpy as np
import pytest

import qcandle
from qcandle import models
from qcandle.api import drafting
from qcandle.loaders.gguf import read_gguf
from qcandle.program.drafting import with_frequent_logits
from qcandle.quant.tensor import Tensor
from qcandle.runtime.devices import create_engine
from qcandle.runtime.embedded import Embeddings
from qcandle.runtime.engine import Feed
from qcandle.runtime.sequence import Sequence
from qcandle.tasks.generation.draft_models import MtpHead
from qcandle.tasks.generation.drafters import Lookup
from tests.support import files, tiny
from tests.support.scripted import eager, random_model, record_steps

HEAD = {"layers": 3, "settings": {"nextn_predict_layers": 1}}
PROMPT = list(b"north, south, north, east, " * 4)
SCHEMA = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 9}


@pytest.fixture(scope="module", params=["qwen35", "deepseek2"])
def path(request, tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("head") / "head.gguf", request.param, **HEAD)


def only_head(model):
    del model._loaded.drafters[0]
    return eager(model)


def kinds(model):
    return [type(drafter) for drafter in model._loaded.drafters]


def test_what_drafts_by_default(load, path, random_path):
    with qcandle.load(path, "cpu", 1) as model, qcandle.load(path, "numpy") as reference:
        assert kinds(model) == [Lookup, MtpHead] and kinds(reference) == []
        own, head = (engine.backend.matrices for engine in (model._loaded.engine, model._loaded.drafters[1].engine))
        (output,) = model._loaded.engine.program.ops[-1].matrices
        assert own[output] in head.values()
        assert np.array_equal(model.logits(PROMPT), load(path).logits(PROMPT))
    assert kinds(load(random_path, speculation=True)) == kinds(load(path, lookup=True)) == [Lookup]
    assert kinds(load(path)) == []


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"seed": 1, "top_k": 3}, {"seed": 2, "json_schema": SCHEMA}])
def test_a_head_changes_no_text(load, path, settings):
    fast, plain = only_head(load(path, speculation=True)), load(path)
    steps = record_steps(fast)
    for prompts in ([PROMPT], [PROMPT[:70] + PROMPT], [PROMPT, PROMPT[:5]]):
        expected, actual = (
            each.generate_batch(prompts, max_tokens=30, logprobs=0, **settings) for each in (plain, fast)
        )
        assert [each.logprobs for each in actual] == [each.logprobs for each in expected]
    assert sum(1 < step[0] <= 7 for step in steps) > 20


def test_a_head_gets_each_hidden_state_with_the_next_token(load, path):
    """Through rejected drafts, a prompt in chunks and the prefix cache, its draft is that of one pass over the text."""
    model = only_head(load(path, speculation=True, context=512))
    engine, (head,), drafts = model._loaded.engine, model._loaded.drafters, []
    head.share, choose, draft = 1, head._logits.choose, head.draft

    def recorded(job):
        def first(outputs, sampler, history):
            if len(history) == len(job.tokens):
                drafts.append((history.copy(), job.sequence.draft.positions.copy(), outputs["logits"]))
            return choose(outputs, sampler, history)

        head._logits.choose = first
        return draft(job)

    head.draft = recorded
    for prompt, skipped in ((PROMPT * 3, set()), (PROMPT * 3 + [1, 2, 3], {len(PROMPT) * 3 - 1})):
        cached = model.generate(prompt, max_tokens=12, seed=0).cached_tokens
        tokens, positions, logits = drafts[-1]
        assert {*range(len(tokens) - 1)} - {*positions} == ({cached - 1} if skipped else set())
        hidden = engine.run([Feed(Sequence(), tokens, 0, extra=len(tokens))])[0]["hidden"][positions]
        feed = Feed(Sequence(), [tokens[position + 1] for position in positions], inputs={"hidden": hidden})
        assert np.array_equal(head.engine.step([feed])[0], logits)
    assert cached >= len(PROMPT) * 3 - 1


def test_a_head_that_is_right_saves_steps(load, tmp_path):
    """The layers add nothing, so a token alone decides the next, and a head that passes it on predicts that."""
    file = read_gguf(random_model(tmp_path / "random.gguf", "glm4moe", **HEAD))
    tensors = {name: each.dequantize() for name, each in file.tensors.items()}
    tensors |= {name: 0 * each for name, each in tensors.items() if "attn_output" in name or "ffn_down" in name}
    tensors |= {"blk.2.nextn.eh_proj.weight": np.eye(128, 256), "blk.2.nextn.enorm.weight": np.ones(128)}
    file.tensors = {name: Tensor.from_floats(values) for name, values in tensors.items()}
    model = only_head(load(files.saved(tmp_path / "right.gguf", file), speculation=True))
    steps = record_steps(model)
    assert len(model.generate("a", max_tokens=64, seed=0).tokens) == 64 and len(steps) == 10


def test_a_head_reads_the_share_of_a_prompt_that_its_allowance_pays_for(load, tmp_path):
    def read(layers, **settings):
        path = random_model(tmp_path / f"{layers}.gguf", "qwen35", **HEAD | {"layers": layers + 1}, width=64, hidden=64)
        model = only_head(load(path, speculation=True))
        model.generate(PROMPT * 4, **settings)
        return len(model._loaded.engine.store.prefixes._idle[0].draft.positions)

    assert read(2, max_tokens=1) == 0
    assert 30 < read(2, max_tokens=3) < 34 < read(24, max_tokens=3) < len(PROMPT) * 2


def test_its_state_is_freed_with_the_cached_prefix_and_when_memory_is_short(load, path):
    model = only_head(load(path, speculation=True))
    store, own = model._loaded.engine.store, model._loaded.drafters[0].engine.store
    expected = model.generate(PROMPT, max_tokens=40, seed=0).tokens
    assert store.trim() == bool(store.most_checkpoints)  # the spare recurrent states
    assert sum(block.size for block in store.prefixes._idle[0].blocks()) == store.held + own.held > store.held
    assert store.prefixes.evict() and store.trim() and own.held == 0
    own.limit = 0
    assert model.generate(PROMPT, max_tokens=40, seed=0).tokens == expected


@pytest.mark.parametrize("damage", ["absent", "misshapen", "not finite"])
def test_a_file_with_a_bad_head_runs(load, path, tmp_path, caplog, damage):
    file = read_gguf(path)
    values = np.ones(5) if damage == "misshapen" else np.full(128, np.nan)
    tensors = file.tensors | {"blk.2.nextn.hnorm.weight": Tensor.from_floats(values)}
    tensors = {name: each for name, each in tensors.items() if damage != "absent" or not name.startswith("blk.2.")}
    model = eager(load(files.saved(tmp_path / "bad.gguf", replace(file, tensors=tensors)), speculation=True))
    assert model.generate(PROMPT, max_tokens=9, seed=0).text == load(path).generate(PROMPT, max_tokens=9, seed=0).text
    assert ("without the head" in caplog.text) == (damage == "misshapen")


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "granite", "gpt2", "rwkv7"])
def test_frequent_logits_are_the_first_of_all(architecture):
    program, context = models.build(tiny.tiny_model(architecture, "Q8_0", window=24))
    whole, cut = (create_engine(each, context, device="cpu") for each in (program, with_frequent_logits(program, 100)))
    expected = whole.logits(tiny.TOKENS)
    first, second = cut.run([Feed(Sequence(), tiny.TOKENS, 2, extra=3), Feed(Sequence(), tiny.TOKENS[:9], 0, extra=1)])
    assert np.array_equal(first["logits"], expected[-2:]) and len(second["logits"]) == 0
    assert np.allclose(first["frequent"], expected[-5:, :100], atol=0.02)
    assert np.allclose(second["frequent"], expected[8:9, :100], atol=0.02)


@pytest.mark.parametrize(("prompt", "whole"), [(list(range(256)), False), ([1], True)])
def test_a_cut_down_draft_adds_the_rare_tokens_of_the_text_or_else_uses_every_row(
    load, model, random_path, monkeypatch, prompt, whole
):
    monkeypatch.setattr(drafting, "frequent_rows", lambda vocabulary: 64)
    fast = eager(load(random_path, draft=random_path))
    steps, settings = record_steps(fast), {"max_tokens": 80, "seed": 0}
    assert fast.generate(prompt, **settings).tokens == model.generate(prompt, **settings).tokens
    assert fast._loaded.drafters[0]._logits.cut_down != whole
    assert len(steps) < (40 if whole else 15)


@pytest.mark.parametrize("drafter", ["head", "model"])
def test_a_prompt_with_an_image(load, path, drafter):
    def logprobs(model):
        rows, generator = np.random.default_rng(0).standard_normal((12, 128), np.float32), model._loaded.generator
        image = Embeddings("image", (3, 4), lambda: rows, model._loaded.engine).tokens(7)
        settings = generator.defaults.updated({"max_tokens": 20, "seed": 0, "logprobs": 0})
        return generator.complete([generator.job_from_ids([1, 7, *image, 7], settings)])[0].logprobs

    fast = eager(load(path, speculation=True, draft=path if drafter == "model" else None))
    assert logprobs(fast) == logprobs(load(path))
