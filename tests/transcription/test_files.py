"""Whisper in each quant type, and in the files of whisper.cpp and candle."""

import json
import shutil
import struct

import numpy as np
import pytest

import qcandle
from qcandle import QcandleError
from qcandle.api.resolve import open_model
from qcandle.converter.writer import write_gguf
from qcandle.loaders.safetensors import read_safetensors
from qcandle.quant import formats
from qcandle.quant.quantizer import quantize_rows
from qcandle.quant.tensor import Tensor
from qcandle.tasks.transcription.tokens import WhisperTokens
from qcandle.text.alphabet import unspell
from qcandle.text.tokenizer import Tokenizer
from qcandle.text.whisper_vocab import from_ranks
from tests.support import speech, tiny, vocabularies
from tests.support.families.whisper import random_model
from tests.support.oracles import relative_error

VOCABULARY = 256 + 2 + 99 + 6 + len(tiny.MEL) // 2 + 1
OPENAI_NAMES = {
    "model.": "", "layers": "blocks", "self_attn_layer_norm": "attn_ln", "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln", "encoder.layer_norm": "encoder.ln_post", "layer_norm": "ln", "self_attn": "attn",
    "encoder_attn": "cross_attn", "q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "out",
    "fc1": "mlp.0", "fc2": "mlp.2", "embed_positions.weight": "positional_embedding", "embed_tokens": "token_embedding",
}  # fmt: skip


@pytest.fixture(scope="module")
def random(tmp_path_factory):
    """A checkpoint's tensors, and its logits."""
    import torch

    folder = tmp_path_factory.mktemp("random")
    model = random_model(vocab_size=VOCABULARY, d_model=128, encoder_attention_heads=2, decoder_attention_heads=2)
    model.save_pretrained(folder)
    with torch.no_grad():
        logits = model(torch.from_numpy(tiny.MEL.T[None]), decoder_input_ids=torch.tensor([tiny.TOKENS]))[0][0]
    return {name: tensor.dequantize() for name, tensor in read_safetensors(folder).items()}, logits.numpy()


def stored(name, values, quant):
    if values.ndim != 2 or "embed_positions" in name:
        return Tensor.from_floats(values)
    format = formats.writable(quant)
    return Tensor.from_bytes(format, values.shape, quantize_rows(values, format))


def whisper_cpp_file(tensors, quant):
    bands = tiny.MEL.shape[1]
    header = (
        VOCABULARY,
        len(tiny.MEL) // 2,
        128,
        2,
        3,
        128,
        128,
        2,
        2,
        bands,
        1 if quant == "F16" else 2007,
        bands,
        201,
    )
    parts = [b"lmgg", struct.pack("<13I", *header), bytes(4 * bands * 201), struct.pack("<I", 256)]
    parts += [struct.pack("<IB", 1, byte) for byte in range(256)]
    for name, values in tensors.items():
        tensor = stored(name, values, quant)
        shape = (len(values), 1) if "conv" in name and values.ndim == 1 else values.shape
        for ours, theirs in OPENAI_NAMES.items():
            name = name.replace(ours, theirs)
        parts += [struct.pack(f"<{3 + len(shape)}I", len(shape), len(name), tensor.format.id, *shape[::-1])]
        parts += [name.encode(), tensor.read(0, tensor.rows).tobytes()]
    return b"".join(parts)


@pytest.mark.parametrize(("quant", "limit"), [("F16", 0.005), ("Q8_0", 0.05)])
def test_a_file_of_whisper_cpp_runs_and_converts(random, tmp_path, quant, limit):
    (path := tmp_path / "ggml-tiny.bin").write_bytes(whisper_cpp_file(random[0], quant))
    for each in (path, qcandle.convert(path, tmp_path / "model.gguf", "COPY")):
        assert relative_error(tiny.logits(file := open_model(each)), random[1]) < limit
        assert Tokenizer(file.metadata).encode("a<|startoftranscript|><|en|>") == [97, 257, 258]


@pytest.mark.parametrize("length", [60, 4 * 32 * 201 + 100, 4 * 32 * 201 + 60 + 5 * 256, -5000, -1])
def test_a_cut_off_file_of_whisper_cpp_is_refused(random, tmp_path, length):
    (path := tmp_path / "ggml-tiny.bin").write_bytes(whisper_cpp_file(random[0], "F16")[:length])
    with pytest.raises(QcandleError, match="cut off"):
        qcandle.load(path)


def test_a_file_of_candle_needs_no_config(random, tmp_path):
    write_gguf(path := tmp_path / "model-tiny-q80.gguf", {}, {n: stored(n, v, "Q8_0") for n, v in random[0].items()})
    assert relative_error(tiny.logits(open_model(path)), random[1]) < 0.05
    with qcandle.load(path, "numpy") as model, pytest.raises(QcandleError, match="--tokenizer"):
        model.transcribe([0.0])
    (tmp_path / "config-tiny.json").write_text(json.dumps({"decoder_layers": 3}))
    with pytest.raises(QcandleError, match="missing"):
        open_model(path)


@pytest.mark.parametrize(("texts", "size", "bands"), [(50256, 51864, 80), (50257, 51866, 128)], ids=[".en", "turbo"])
def test_the_other_published_forms_transcribe(tmp_path, texts, size, bands):
    settings = {"audio.context_length": 1500, "audio.num_mel_bins": bands, "decoder_block_count": 1}
    file = tiny.tiny_model("whisper", vocabulary=size, context=12, width=32, hidden=32, heads=1, settings=settings)
    write_gguf(tmp_path / "model.gguf", file.metadata | from_ranks([b"a"] * texts, size, 1501), file.tensors)
    with qcandle.load(tmp_path / "model.gguf") as model:
        result = model.transcribe(np.sin(np.arange(8000)), "yue" if bands == 128 else None)
    assert (result.language, result.duration) == ("yue" if bands == 128 else "en", 0.5)


def test_a_file_of_candle_finds_its_tokenizer(checkpoint, greeting, tmp_path):
    tensors = {name: stored(name, tensor.dequantize(), "Q8_0") for name, tensor in read_safetensors(checkpoint).items()}
    write_gguf(path := tmp_path / "model-tiny-q80.gguf", {}, tensors)
    shutil.copy(checkpoint / "tokenizer.json", tmp_path / "tokenizer-tiny.json")
    with qcandle.load(path) as model:
        assert speech.words(model.transcribe(greeting).text) == speech.words(speech.GREETING)


def test_ranks_alone_give_the_tokenizer_and_the_suppressed_tokens(checkpoint):
    pieces = list(map(unspell, json.loads((checkpoint / "vocab.json").read_text(encoding="utf-8"))))
    ranks = list(json.loads((checkpoint / "vocab.json").read_text(encoding="utf-8")).values())
    tokenizer = Tokenizer(from_ranks([piece for _, piece in sorted(zip(ranks, pieces, strict=True))], 51865, 1501))
    theirs = vocabularies.library_encoder(checkpoint / "tokenizer.json")
    for text in vocabularies.texts(100):
        assert tokenizer.encode(text) == theirs(text)[2:-1]
    published = json.loads((checkpoint / "generation_config.json").read_text())
    vocabulary = WhisperTokens("tiny", tokenizer, 51865, 1500)
    assert vocabulary.suppressed.tolist() == [id for id in published["suppress_tokens"] if id < vocabulary.end]
    assert {f"<|{code}|>": id for code, id in vocabulary.languages.items()} == published["lang_to_id"]


def test_rows_of_384_fall_back_from_k_quants(checkpoint, greeting, tmp_path):
    path = qcandle.convert(checkpoint, tmp_path / "model.gguf", "Q4_K_M")
    types = {name: tensor.format.name for name, tensor in open_model(path).tensors.items()}
    names = ("enc.conv1", "enc.conv2", "enc.position_embd", "enc.blk.1.attn_q", "token_embd")
    assert [types[f"{name}.weight"] for name in names] == ["F32", "Q8_0", "F32", "Q5_0", "Q8_0"]
    assert types["enc.blk.1.ffn_down.weight"].endswith("_K")
    with qcandle.load(path) as model:
        assert speech.words(model.transcribe(greeting).text) == speech.words(speech.GREETING)
