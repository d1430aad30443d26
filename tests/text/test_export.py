"""What a checkpoint's other files add to its tokenizer: padding, BOS, end tokens and templates."""

import json

import numpy as np
import pytest

from qcandle import QcandleError, load
from qcandle.text.export import export_tokenizer
from qcandle.text.tokenizer import Tokenizer
from tests.support.scripted import scripted_model
from tests.support.vocabularies import (
    byte_level_spec,
    exported,
    llama_cpp_vocabulary,
    save,
    transformers_tokenizer,
    with_added,
)

CONTROL = ("<bos>", "<stop1>", "<stop2>", "<stop3>", "<|im_end|>", "<stop4>")
SPEC = byte_level_spec(control=CONTROL)
ID = {token["content"]: token["id"] for token in SPEC["added_tokens"]}
COUNT = ID["<stop4>"] + 1


def test_spare_rows_become_padding(tmp_path):
    tokenizer = Tokenizer(export_tokenizer(save(tmp_path, SPEC), COUNT + 5))
    assert len(tokenizer) == COUNT + 5
    assert tokenizer.decode([*tokenizer.encode("the"), COUNT + 4], special=True) == "the"
    assert max(tokenizer.encode(f"[PAD{COUNT}]")) < COUNT


def test_too_few_rows_are_refused(tmp_path):
    with pytest.raises(QcandleError, match=f"{COUNT} tokens .* only {COUNT - 1} rows"):
        export_tokenizer(save(tmp_path, SPEC), COUNT - 1)


def test_gemma_3_text_models_have_no_row_for_the_image_token(tmp_path):
    assert len(Tokenizer(export_tokenizer(save(tmp_path, with_added(SPEC, "<image_soft_token>")), COUNT))) == COUNT


@pytest.fixture
def four_ends(tmp_path):
    generation = {"eos_token_id": [ID["<|im_end|>"], ID["<stop2>"]]}
    model = {"text_config": {"eos_token_id": ID["<stop3>"]}, "eos_token_id": 2, "bos_token_id": 1}
    return exported(
        tmp_path, SPEC, tokenizer_config={"eos_token": "<stop1>"}, generation_config=generation, config=model
    )


def test_the_whole_set_of_end_tokens_is_carried(four_ends):
    tokenizer, _ = four_ends
    assert tokenizer.end_ids == {ID[token] for token in CONTROL[1:5]}  # the config's 1 and 2 are ordinary tokens
    assert (tokenizer.eos_id, tokenizer.bos_id) == (ID["<stop1>"], None)


def test_llama_cpp_stops_on_the_same_tokens(four_ends, tmp_path):
    tokenizer, metadata = four_ends
    with llama_cpp_vocabulary(metadata, tmp_path) as (_, is_end):
        assert set(filter(is_end, range(COUNT))) == tokenizer.end_ids


def test_more_end_tokens_than_gguf_has_keys_for(tmp_path, caplog):
    ends = [ID[token] for token in CONTROL[1:]]
    tokenizer, _ = exported(tmp_path, SPEC, generation_config={"eos_token_id": ends})
    assert tokenizer.end_ids == set(ends) and "also stops on <stop4>" in caplog.text


def test_suppressed_tokens_are_carried_and_never_generated(tmp_path):
    tokenizer, metadata = exported(tmp_path, SPEC, generation_config={"suppress_tokens": [97, COUNT]})
    assert tokenizer.suppressed_ids == {97}
    key = "tokenizer.ggml.suppress_tokens"
    for name, keys in (("free", {}), ("suppressed", {key: metadata[key]})):
        model = load(scripted_model(tmp_path / f"{name}.gguf", ["a"], metadata=keys))
        assert (model.generate("x", max_tokens=1, temperature=0).tokens == [97]) == (name == "free")


def test_ids_written_as_text_or_floats_count(tmp_path):
    tokenizer, _ = exported(tmp_path, SPEC, generation_config={"eos_token_id": [str(ID["<stop1>"]), 7.0]})
    assert tokenizer.end_ids == {ID["<stop1>"], 7, ID["<|im_end|>"]}
    with pytest.raises(QcandleError, match="eos_token_id is 'n/a'"):
        exported(tmp_path, SPEC, generation_config={"eos_token_id": "n/a"})


@pytest.mark.parametrize("add", [True, False])
def test_bos_follows_the_config(add, tmp_path):
    files = {"special_tokens_map": {"bos_token": {"content": "<bos>"}}, "tokenizer_config": {"add_bos_token": add}}
    assert exported(tmp_path, SPEC, **files)[0].encode("") == [ID["<bos>"]] * add


@pytest.mark.parametrize("file", ["tokenizer.json", "vocab.json"])
def test_add_eos_token_counts_as_in_transformers(file, tmp_path):
    """Fine-tuning scripts leave it behind, and beside a tokenizer.json it does nothing."""
    config = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>", "add_eos_token": True}
    config["added_tokens_decoder"] = {token["id"]: {"content": token["content"]} for token in SPEC["added_tokens"]}
    (tmp_path / "merges.txt").write_text("\n".join(map(" ".join, SPEC["model"]["merges"])), encoding="utf-8")
    files = {"tokenizer": SPEC} if file == "tokenizer.json" else {"vocab": SPEC["model"]["vocab"]}
    ids = exported(tmp_path, tokenizer_config=config, **files)[0].encode("the")
    assert (ID["<|im_end|>"] in ids) == (file == "vocab.json")
    assert ids == transformers_tokenizer(tmp_path).encode("the")


def test_gemma_4s_tool_markers_are_text_to_llama_cpp(tmp_path):
    tokenizer, metadata = exported(tmp_path, byte_level_spec(control=("<|tool_call>", "<|turn>", "<turn|>")))
    assert metadata["tokenizer.ggml.token_type"][-3:].tolist() == [4, 3, 3]
    assert tokenizer.end_ids == {len(tokenizer) - 1}


def test_templates_reach_the_metadata(tmp_path):
    def templates(**files):
        return {key[10:]: value for key, value in exported(tmp_path, SPEC, **files)[1].items() if "template" in key}

    assert templates() == {}
    assert templates(chat_template={"chat_template": "processor"}) == {"chat_template": "processor"}
    assert templates(tokenizer_config={"chat_template": "string"}) == {"chat_template": "string"}
    listed = [{"name": "default", "template": "first"}, {"name": "tool_use", "template": "second"}]
    named = {"chat_template": "first", "chat_template.tool_use": "second", "chat_templates": ["tool_use"]}
    assert templates(tokenizer_config={"chat_template": listed}) == named
    (tmp_path / "chat_template.jinja").write_text("a\né", encoding="utf-8-sig", newline="\r\n")
    assert templates() == {"chat_template": "a\né"}


def test_json_as_windows_saves_it(tmp_path):
    files = {"tokenizer": SPEC, "tokenizer_config": {"eos_token": "<stop1>", "chat_template": "a\nb"}}
    clean = export_tokenizer(save(tmp_path / "clean", **files))
    folder = save(tmp_path / "mon modèle")
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1), encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_equal(export_tokenizer(folder), clean)


@pytest.mark.parametrize(
    "config", [{"added_tokens_decoder": {"x": {}}}, {"eos_token": 5}, {"eos_token": {}}, {"chat_template": [1]}]
)
def test_a_damaged_config_is_refused(config, tmp_path):
    with pytest.raises(QcandleError, match=r"tokenizer_config\.json"):
        exported(tmp_path, SPEC, tokenizer_config=config)


def test_a_folder_without_a_tokenizer_names_the_files(tmp_path):
    with pytest.raises(QcandleError, match=r"tokenizer\.json or tokenizer\.model"):
        export_tokenizer(tmp_path)
