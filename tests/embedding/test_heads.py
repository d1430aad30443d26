"""What follows the hidden states, on tiny random models: dense layers, prompts and rerankers' scores."""

import ctypes
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import qcandle
from qcandle import QcandleError, models
from qcandle.converter.checkpoint import from_checkpoint
from qcandle.converter.writer import write_gguf
from qcandle.loaders.gguf import read_gguf
from qcandle.text.alphabet import spell
from tests.support import peer_converter, tiny
from tests.support.families import encoders
from tests.support.oracles import llama_cpp_folder, llama_cpp_module, relative_error
from tests.support.variants import VARIANTS, checkpoint

SPECIAL = ["<s>", "<pad>", "</s>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = {token: id for id, token in enumerate([*SPECIAL, "yes", "no", *(spell(bytes([b])) for b in range(128))])}


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def add_tokenizer(folder, roberta=True):
    """A token for each ASCII character. Returns transformers' form of it."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    shared = {"add_prefix_space": False, "trim_offsets": True}
    pair = {"type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]} | shared
    spec = {"version": "1.0", "model": {"type": "BPE", "vocab": VOCABULARY, "merges": []}}
    spec["added_tokens"] = [{"id": id, "content": token} | flags for id, token in enumerate(SPECIAL)]
    spec |= {"pre_tokenizer": {"type": "ByteLevel"} | shared, "post_processor": pair if roberta else None}
    write(folder / "tokenizer.json", spec)
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))


def add_modules(folder, pooling, dense=()):
    """Returns the function of the dense layers, each of which is (outputs, activation, bias)."""
    kinds, random, layers, width = (
        ["Transformer", "Pooling", *["Dense"] * len(dense), "Normalize"],
        np.random.default_rng(0),
        [],
        128,
    )
    modules = [{"path": f"{i}_{kind}", "type": f"sentence_transformers.models.{kind}"} for i, kind in enumerate(kinds)]
    write(folder / "modules.json", modules)
    write(folder / "1_Pooling/config.json", pooling)
    for index, (size, activation, bias) in enumerate(dense, 2):
        config = {"in_features": width, "out_features": size, "bias": bias}
        write(folder / f"{index}_Dense/config.json", config | {"activation_function": f"torch.nn.modules.{activation}"})
        tensors = {"linear.weight": random.standard_normal((size, width), np.float32) / 8}
        tensors |= {"linear.bias": random.standard_normal(size, np.float32)} if bias else {}
        safetensors.numpy.save_file(tensors, folder / f"{index}_Dense/model.safetensors")
        layers, width = [*layers, (tensors, np.tanh if "Tanh" in activation else np.asarray)], size

    def head(x):
        for tensors, activation in layers:
            x = activation(tensors["linear.weight"] @ x + tensors.get("linear.bias", 0))
        return x / np.linalg.norm(x)

    return head


def load(folder):
    return qcandle.load(qcandle.convert(folder, folder / "model.gguf", "F32"), "cpu", threads=1)


def test_dense_layers_and_prompts(tmp_path):
    oracle, tokenizer = tiny.tiny_checkpoint(tmp_path, "xlm-roberta", pad_token_id=1), add_tokenizer(tmp_path)
    dense = [(64, "activation.Tanh", True), (32, "linear.Identity", False)]
    head = add_modules(tmp_path, {"pooling_mode_mean_tokens": True, "include_prompt": False}, dense)
    prompts = {"prompts": {"query": "Find: ", "document": "Text: "}, "default_prompt_name": "document"}
    write(tmp_path / "config_sentence_transformers.json", prompts)
    write(tmp_path / "sentence_bert_config.json", {"max_seq_length": 16, "do_lower_case": True})
    with load(tmp_path) as model:
        for name, prompt in ((None, "text: "), ("query", "find: "), ("", "")):
            ids = tokenizer(prompt + "the cat sat down", truncation=True, max_length=16).input_ids
            expected = head(tiny.transformers_logits(oracle, ids)[7 if prompt else 0 :].mean(0))
            assert relative_error(model.embed(["The CAT sat down"], prompt_name=name)[0], expected) < 2e-3
        with pytest.raises(QcandleError, match="one of query, document"):
            model.embed(["a"], prompt_name="passage")
    shutil.rmtree(tmp_path / "2_Dense")
    with pytest.raises(QcandleError, match="2_Dense has no model"):
        from_checkpoint(tmp_path)


def test_qwen3_embedding_is_saved_with_no_output_matrix(tmp_path, caplog):
    oracle, tokenizer = tiny.tiny_transformer("qwen3", tie_word_embeddings=False).model, add_tokenizer(tmp_path)
    oracle.save_pretrained(tmp_path)
    head = add_modules(tmp_path, {"pooling_mode_lasttoken": True})
    with load(tmp_path) as model:
        expected = head(tiny.transformers_logits(oracle, tokenizer("The cat").input_ids)[-1])
        assert relative_error(model.embed(["The cat"])[0], expected) < 2e-3
        model.generate("The", max_tokens=1)
        assert "qcandle embed" in caplog.text


def test_qwen3_reranker_gives_the_log_odds_of_yes(tmp_path):
    folder = tmp_path / "Qwen3-Reranker-tiny"
    oracle, tokenizer = tiny.tiny_checkpoint(folder, "qwen3", max_position_embeddings=400), add_tokenizer(folder, False)
    with load(folder) as model:
        prompt = model._loaded.metadata["tokenizer.chat_template.rerank"].format(query="Why?", document="So.")
        logits = tiny.transformers_logits(oracle, ids := tokenizer(prompt).input_ids)[-1]
        assert model.rerank("Why?", ["So."]) == pytest.approx([logits[5] - logits[6]], abs=5e-3)
        (long,) = model._loaded.reranker.inputs("Why?", ["<|im_end|>" * 99])
        assert len(long.ids) == 400 and long.ids[-32:] == ids[-32:] and long.ids.count(4) == 2
    assert in_llama_cpp(folder / "model.gguf", ids, 4, 1) == pytest.approx(
        1 / (1 + np.exp(logits[6] - logits[5])), abs=5e-3
    )


@pytest.mark.parametrize("labels", [1, 3])
def test_a_roberta_reranker(tmp_path, labels):
    base, tokenizer = tiny.tiny_transformer("xlm-roberta", pad_token_id=1, type_vocab_size=1), add_tokenizer(tmp_path)
    torch.manual_seed(0)
    base.config.num_labels, base.config.initializer_range = labels, 0.1
    oracle = transformers.AutoModelForSequenceClassification.from_config(base.config).eval()
    oracle.roberta.load_state_dict(base.state_dict(), strict=False)
    oracle.save_pretrained(tmp_path)
    if labels > 1:
        with pytest.raises(QcandleError, match="classifier of 3 labels"):
            load(tmp_path)
        return
    ids = tokenizer("Why?", "So.").input_ids
    expected = pytest.approx(tiny.transformers_logits(oracle, ids), abs=5e-3)
    with load(tmp_path) as model:
        assert model.rerank("Why?", ["So."]) == expected
    assert in_llama_cpp(tmp_path / "model.gguf", ids, 4, 1) == expected


def in_llama_cpp(path, ids, pooling_type, width):
    module = llama_cpp_module()
    peer = module.Llama(str(path), embedding=True, pooling_type=pooling_type, n_threads_batch=1, verbose=False)
    batch = module.llama_batch_get_one(tokens := (ctypes.c_int32 * len(ids))(*ids), len(tokens))
    assert module.llama_decode(peer.ctx, batch) == 0
    result = np.array(module.llama_get_embeddings_seq(peer.ctx, 0)[:width])
    peer.close()
    return result


def test_files_go_both_ways_with_llama_cpp(tmp_path):
    source, paths = llama_cpp_folder(), []
    expected = {name: checkpoint(tmp_path, name)[1] for name in encoders.VARIANTS if name != "mpnet"}
    for name, hidden in expected.items():
        dense = [(64, "linear.Identity", False), (128, "linear.Identity", False)] * (name == "gemma-embedding")
        head, file = add_modules(tmp_path / name, {"pooling_mode": "mean"}, dense), from_checkpoint(tmp_path / name)
        write_gguf(tmp_path / "ours.gguf", file.metadata | peer_converter.VOCABULARY, file.tensors)
        theirs = in_llama_cpp(tmp_path / "ours.gguf", tiny.TOKENS, 1, 128)
        assert relative_error(theirs / np.linalg.norm(theirs), head(hidden.mean(0))) < 1e-2, name
        paths += [tmp_path / name, tmp_path / f"{name}.gguf"]
    config = tmp_path / "nomic-bert/config.json"  # that converter prefers the newer names, even at their defaults
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 8, "intermediate_size": 192}
    write(config, json.loads(config.read_text()) | sizes)
    done = subprocess.run([sys.executable, peer_converter.__file__, source, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for name, hidden in expected.items():
        file = read_gguf(tmp_path / f"{name}.gguf")
        file.metadata["tokenizer.ggml.token_type_count"] = VARIANTS[name].config.get("type_vocab_size", 2)
        assert relative_error(tiny.logits(file), hidden) < 1e-2 and models.main_program(file) == "encoder", name
