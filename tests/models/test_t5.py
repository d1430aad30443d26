"""T5 as users meet it: real weights, other programs' files, and the jobs that it cannot do."""

import json
import shutil
import subprocess
import sys

import pytest

import qcandle
from qcandle import QcandleError
from qcandle.api.resolve import open_model
from qcandle.base.errors import ContextError
from qcandle.cli import main
from qcandle.converter.checkpoint import from_checkpoint
from qcandle.converter.writer import write_gguf
from qcandle.loaders.gguf import read_gguf
from qcandle.loaders.locate import locate
from qcandle.loaders.safetensors import read_safetensors
from tests.support import files, peer_converter, tiny
from tests.support.oracles import llama_cpp_folder, llama_cpp_module, relative_error
from tests.support.scripted import eager, record_steps
from tests.support.serving import serving
from tests.support.t5_peer import Peer

FLAN = "google/flan-t5-small"
PROMPTS = [
    "translate English to German: The house is wonderful, and I would like to live there.",
    "translate English to French: Where is the  café?\nIt closes at 5.",
    "The <extra_id_0> walks in <extra_id_1> park",
]
GREEDY = {"temperature": 0, "max_tokens": 24}
SHARED = {"t5": 64**-0.5, "flan-t5": 1.0}  # llama.cpp leaves this factor out of the logits


@pytest.mark.parametrize("repository", ["google-t5/t5-small", FLAN])
def test_greedy_text_is_that_of_transformers(tmp_path, repository):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    oracle = transformers.T5ForConditionalGeneration.from_pretrained(repository)
    written = oracle.generate(**inputs, max_new_tokens=24)
    with qcandle.load(qcandle.convert(repository, tmp_path / "model.gguf", "F32")) as model:
        results = model.generate_batch(PROMPTS, **GREEDY)
        (score,) = model.score(PROMPTS[0], ["Das Haus"])
    labels = tokenizer("Das Haus", add_special_tokens=False, return_tensors="pt").input_ids
    loss = oracle(**tokenizer(PROMPTS[0], return_tensors="pt"), labels=labels).loss.item()
    assert score == pytest.approx(-loss * labels.shape[1], abs=0.02)
    assert [each.tokens for each in results] == [[id for id in ids if id > 1] for ids in written.tolist()]
    texts = tokenizer.batch_decode(written[:2], skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert [each.text for each in results[:2]] == texts
    assert [each.prompt_tokens for each in results] == inputs.attention_mask.sum(1).tolist()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return qcandle.convert(FLAN, tmp_path_factory.mktemp("t5") / "flan.gguf", "Q8_0")


@pytest.fixture(scope="module")
def model(path):
    with qcandle.load(path, "cpu", context=64, speculation=False) as model:
        yield model


def test_every_way_to_generate_gives_the_same_text(path, model, capsys):
    texts = [each.text for each in model.generate_batch(PROMPTS, **GREEDY)]
    assert texts[0].startswith("Das Haus ist")
    assert ["".join(model.stream(prompt, **GREEDY)) for prompt in PROMPTS] == texts
    assert main(["run", str(path), "-p", PROMPTS[0], "--device", "cpu"]) == 0
    assert capsys.readouterr().out.strip() == texts[0]
    with serving(path, "--device", "cpu") as server:
        reply = json.loads(server.fetch("/v1/completions", {"prompt": PROMPTS, **GREEDY})[1])
        status, refusal, _ = server.fetch("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]})
    assert [choice["text"] for choice in reply["choices"]] == texts
    assert reply["usage"]["prompt_tokens"] == sum(len(model.tokenizer.encode(prompt)) for prompt in PROMPTS)
    assert status == 400 and "/v1/completions" in refusal


def test_the_prompt_and_the_output_each_have_the_whole_context(model):
    result = model.generate([100] * 64, logit_bias={1: -100}, temperature=0)
    assert (result.prompt_tokens, result.completion_tokens, result.finish_reason) == (64, 63, "length")
    with pytest.raises(ContextError):
        model.generate([100] * 65)


def test_lookup_drafts_from_the_prompt(path, model):
    prompt = "summarize: The tower, which is 324 metres tall, was the tallest building in the world until 1930."
    expected = model.generate(prompt)
    with qcandle.load(path, "cpu") as drafting:
        steps = record_steps(eager(drafting))
        assert drafting.generate(prompt).tokens == expected.tokens
    assert len(steps) < len(expected.tokens)


def test_the_encoder_embeds(model):
    a, b, c = model.embed(["The dog is asleep.", "A dog sleeps.", "Interest rates rose by 2%."], normalize=True)
    assert a @ b > max(a @ c, b @ c) + 0.1


@pytest.mark.parametrize(
    "arguments",
    [
        ["chat", "-p", "Hi"],
        ["perplexity", "-f", __file__],
        ["run", "-p", "Hi", "--draft", "MODEL"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_jobs_that_need_a_model_that_continues_text(path, arguments, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", None)
    assert main([arguments[0], str(path), *(str(path) if each == "MODEL" else each for each in arguments[1:])]) == 1
    assert "is an encoder-decoder model" in capsys.readouterr().err


def test_bench_and_inspect(path, capsys):
    assert main(["bench", str(path), "-p", "8", "-n", "2", "-b", "2", "-r", "1"]) == main(["inspect", str(path)]) == 0
    assert {"prefill", "decode", "memory"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("name", SHARED)
def test_llama_cpp_runs_our_file(checkpoint, tmp_path, name):
    folder, expected = checkpoint(name)
    file = from_checkpoint(folder)
    write_gguf(tmp_path / "ours.gguf", file.metadata | peer_converter.VOCABULARY, file.tensors)
    theirs = Peer(llama_cpp_module(), tmp_path / "ours.gguf").logits(tiny.SOURCE, tiny.TOKENS)
    assert relative_error(theirs * SHARED[name], expected) < 1e-2


def test_we_run_the_files_of_its_converter(checkpoint, tmp_path):
    names, paths = [*SHARED, "t5encoder"], []
    for name in names:
        paths += [shutil.copytree(checkpoint(name)[0], tmp_path / name), tmp_path / f"{name}.gguf"]
    subprocess.run([sys.executable, peer_converter.__file__, llama_cpp_folder(), *paths], check=True)
    for name in names:
        assert relative_error(tiny.logits(read_gguf(tmp_path / f"{name}.gguf")), checkpoint(name)[1]) < 1e-2


def _as_candle_saves_it(folder, path):
    tensors = [
        (name, t.shape, t.format.id, t.read(0, t.rows).tobytes()) for name, t in read_safetensors(folder).items()
    ]
    path.write_bytes(files.raw_gguf({}, tensors, version=2))
    return path


def test_candles_files_take_their_settings_from_beside_them(checkpoint, tmp_path):
    plain, flan = (
        _as_candle_saves_it(checkpoint(name)[0], tmp_path / file)
        for name, file in (("t5", "model.gguf"), ("flan-t5", "model-flan.gguf"))
    )
    with pytest.raises(QcandleError, match=r"has no config\.json"):
        open_model(plain)
    shutil.copy(checkpoint("t5")[0] / "config.json", tmp_path)
    with pytest.raises(QcandleError, match=r"decoder.block.1.* is missing"):
        open_model(flan)
    shutil.copy(checkpoint("flan-t5")[0] / "config.json", tmp_path / "config-flan.json")
    for name, file in (("t5", plain), ("flan-t5", flan)):
        assert relative_error(tiny.logits(open_model(file)), checkpoint(name)[1]) < 1e-2


def test_candles_file_finds_its_tokenizer(tmp_path):
    folder = locate(FLAN)[0]
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(folder / name, tmp_path)
    with qcandle.load(_as_candle_saves_it(folder, tmp_path / "model.gguf")) as model:
        result = model.generate(PROMPTS[0], **GREEDY)
    assert result.text.startswith("Das Haus ist") and result.finish_reason == "stop"


def test_a_checkpoint_may_have_only_the_sentencepiece_model(tmp_path, model):
    for name in ("config.json", "spiece.model", "tokenizer_config.json"):
        shutil.copy(locate(FLAN)[0] / name, tmp_path)
    tokenizer = qcandle.load_tokenizer(tmp_path)
    for text in [*PROMPTS, " ① café  日本 "]:
        assert tokenizer.encode(text) == model.tokenizer.encode(text)


def test_a_gate_that_one_layer_lacks_is_an_error(checkpoint):
    file = from_checkpoint(checkpoint("flan-t5")[0])
    del file.tensors["enc.blk.1.ffn_gate.weight"]
    with pytest.raises(QcandleError, match="ffn_gate is missing"):
        tiny.logits(file)
