"""Files as Ollama's converter writes them, against the same weights in llama.cpp's form."""

import numpy as np
import pytest

import qcandle
from qcandle import loaders
from qcandle.cli import main
from qcandle.loaders.model_file import ModelFile
from tests.support import files, oracles, tiny

BLOB = "sha256-" + "7cd4" * 16
SCALING = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
BASES = {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
EPSILON = "attention.layer_norm_rms_epsilon"
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 256}


def blob(folder, file, without=(), keys=None, tokenizer=None):
    """`without` and `keys` leave out the architecture's prefix, and `tokenizer` its own."""
    prefix = file.metadata["general.architecture"] + "."
    metadata = {key: value for key, value in file.metadata.items() if key.removeprefix(prefix) not in without}
    metadata |= {prefix + key: value for key, value in (keys or {}).items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in (tokenizer or {}).items()}
    return files.saved(folder / BLOB, ModelFile("", metadata, file.tensors))


def gemma3(context=131072, layers=6, **settings):
    settings = {EPSILON: 1e-6, **BASES, **settings}
    return files.small_model("gemma3", layers=layers, context=context, window=32, tied=True, settings=settings)


def published_gemma3(folder, file):
    """No epsilon and no RoPE keys, and one token more than rows."""
    tokenizer = {
        "tokens": [*files.PIECES, "<image_soft_token>"],
        "scores": np.append(files.VOCABULARY["tokenizer.ggml.scores"], np.float32(0)),
        "token_type": np.append(files.VOCABULARY["tokenizer.ggml.token_type"], np.int32(4)),
        "add_padding_token": False,
    }
    return blob(folder, file, [EPSILON, *BASES, *SCALING, "vocab_size"], tokenizer=tokenizer)


def same_logits(path, file):
    return np.array_equal(tiny.logits(loaders.open_file(path)), tiny.logits(file))


@pytest.mark.parametrize(
    ("context", "layers", "scaling"),
    [(131072, 6, SCALING), (32768, 6, {}), (8192, 34, SCALING)],
    ids=["4B", "1B", "early"],
)
def test_gemma3_gets_its_epsilon_and_scaling(tmp_path, context, layers, scaling):
    file = gemma3(context, layers, **scaling)
    assert same_logits(published_gemma3(tmp_path, file), file)


def test_llama_cpp_agrees_and_can_run_the_copy(tmp_path):
    file = gemma3(**SCALING)
    path = published_gemma3(tmp_path, file)
    expected = oracles.llama_cpp_logits(files.saved(tmp_path / "usual.gguf", file), tiny.TOKENS)
    assert oracles.relative_error(tiny.logits(loaders.open_file(path)), expected) < 0.01
    assert oracles.relative_error(tiny.logits(gemma3()), expected) > 0.05  # the scaling matters
    assert np.array_equal(oracles.llama_cpp_logits(qcandle.convert(path, tmp_path, "COPY"), tiny.TOKENS), expected)


def test_a_blob_chats_and_tokenizes_like_gemma(tmp_path, capsys):
    path = published_gemma3(tmp_path, gemma3())
    assert qcandle.load_tokenizer(path).encode("ab") == [1, files.PIECES.index("ab")]  # with no space before it
    with qcandle.load(path, threads=1) as model:
        assert model.chat([{"role": "user", "content": "ab"}], max_tokens=1).completion_tokens == 1
    assert main(["inspect", str(path)]) == 0 and "rope.scaling.factor" in capsys.readouterr().out


def test_the_soft_cap_of_early_gemma3_files_is_dropped(tmp_path):
    file = gemma3(32768, **{"rope.freq_base": 5e5, "rope.freq_base_swa": 2e3})
    keys = {"rope.global.freq_base": 5e5, "rope.local.freq_base": 2e3, "final_logit_softcapping": 30.0}
    assert same_logits(blob(tmp_path, file, BASES, keys), file)


def test_a_stated_scaling_and_soft_cap_stay(tmp_path):
    file = gemma3(**YARN, **{"rope.scaling.yarn_beta_fast": 8.0, "final_logit_softcapping": 30.0})
    keys = {"rope.local.freq_base": 1e4, "rope.scaling.beta_fast": 8.0}
    assert same_logits(blob(tmp_path, file, ["rope.scaling.yarn_beta_fast", "rope.freq_base_swa"], keys), file)


def test_qwen3_experts(tmp_path):
    file = files.small_model("qwen3moe", settings={"expert_weights_norm": False})
    keys = {"norm_top_k_prob": False, "feed_forward_length": 512}
    assert same_logits(blob(tmp_path, file, ["expert_weights_norm", "expert_feed_forward_length"], keys), file)


@pytest.mark.parametrize(
    ("architecture", "stated"),
    [("qwen35", "qwen35"), ("qwen35moe", "qwen35moe"), ("qwen3next", "qwen3next"), ("qwen3next", "qwen35moe")],
)
def test_qwen35_and_qwen3_next(tmp_path, architecture, stated):
    file = files.small_model(architecture, layers=3, settings={"rope.dimension_sections": np.int32([2, 1, 1, 0])})
    metadata = {key.replace(architecture, stated): value for key, value in file.metadata.items()}
    tensors = {name.replace("ssm_dt.bias", "ssm_dt"): tensor for name, tensor in file.tensors.items()}
    theirs = ModelFile("", metadata | {"general.architecture": stated}, tensors)
    keys = {"attention.head_count_kv": np.uint32([0, 2, 0]), "rope.dimension_sections": np.int32([2, 1, 1])}
    keys |= {"feed_forward_length": 0, "norm_top_k_prob": True} if architecture != "qwen35" else {}
    copy = qcandle.convert(blob(tmp_path, theirs, ["full_attention_interval"], keys), tmp_path, "COPY")
    tensors |= dict.fromkeys(("mtp.fc.weight", "v.pos_embed.weight"), tensors["token_embd.weight"])
    assert same_logits(blob(tmp_path, theirs, ["full_attention_interval"], keys), file)
    assert oracles.relative_error(oracles.llama_cpp_logits(copy, tiny.TOKENS), tiny.logits(file)) < 0.01


def test_lfm2(tmp_path):
    file = files.small_model("lfm2")
    tensors = {name.replace("token_embd_norm", "output_norm"): tensor for name, tensor in file.tensors.items()}
    assert same_logits(blob(tmp_path, ModelFile("", file.metadata, tensors), keys={"feed_forward_length": 288}), file)


def test_llama_rotates_whole_heads(tmp_path):
    file = files.small_model(head_size=16)
    assert same_logits(blob(tmp_path, file, keys={"attention.head_dim": 16, "rope.dimension_count": 8}), file)


def test_every_listed_end_token_ends(tmp_path):
    path = blob(tmp_path, files.small_model(), tokenizer={"eos_token_ids": np.array([2, 260], np.int32)})
    assert qcandle.load_tokenizer(path).end_ids == {2, 260}


def test_llama3_without_a_pre_tokenizer(tmp_path):
    usual = loaders.open_file(oracles.llama_cpp_folder() / "models" / "ggml-vocab-llama-bpe.gguf")
    text = "In 1234567 years, DON'T stop"
    path = blob(tmp_path, usual, ["tokenizer.ggml.pre"])
    assert qcandle.load_tokenizer(path).encode(text) == qcandle.load_tokenizer(usual.name).encode(text)


@pytest.mark.parametrize("architecture", ["gemma3", "gemma2", "llama", "qwen35moe", "lfm2"])
def test_other_files_are_not_changed(tmp_path, architecture):
    file = files.small_model(architecture, context=131072)
    assert loaders.open_file(files.saved(tmp_path / "m.gguf", file)).metadata.keys() == file.metadata.keys()


def test_gemma4_with_its_audio_tower_and_merges(tmp_path):
    file = files.small_model("gemma4", tied=True)
    towers = ModelFile("", file.metadata, file.tensors | {"a.conv1d.0.weight": file.tensors["output_norm.weight"]})
    scores = np.arange(len(files.PIECES), dtype=np.float32)
    path = blob(tmp_path, towers, tokenizer={"pre": "gemma4", "merges": ["a b"], "scores": scores, "bos_token_id": 1})
    assert same_logits(path, file)
    assert qcandle.load_tokenizer(path).encode("ab ab") == [1, *map(files.PIECES.index, ("ab", "▁", "ab"))]


def test_mistral3_has_other_keys_for_its_scales(tmp_path):
    usual = {"attention.temperature_scale": 0.25, "rope.scaling.yarn_log_multiplier": 1.0}
    file = files.small_model("mistral3", settings=YARN | usual | {"rope.scaling.original_context_length": 32})
    assert same_logits(
        blob(tmp_path, file, usual, {"rope.scaling_beta": 0.25, "rope.scaling.mscale_all_dim": 1.0}), file
    )


def test_mistral3_states_an_empty_scaling(tmp_path):
    file = files.small_model("mistral3")
    empty = {"rope.scaling.type": "", "rope.scaling.factor": 0.0, "rope.scaling.beta_fast": 0.0}
    assert same_logits(blob(tmp_path, file, keys=empty), file)
