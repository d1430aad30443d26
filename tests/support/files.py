"""Small model files of every kind, written without the code that reads them."""

import json
import struct
from itertools import zip_longest

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from qcandle.converter.writer import write_gguf
from qcandle.loaders.model_file import ModelFile
from tests.support.tiny import tiny_model

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab", "▁ab", "é"]
SCORES = [0.0] * 259 + [-5.0, -6.0, -7.0, -1.0, -2.0, -8.0]
VOCABULARY = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.scores": np.array(SCORES, np.float32),
    "tokenizer.ggml.token_type": np.array([2, 3, 3] + [6] * 256 + [1] * 6, np.int32),
}

_ROLES = {  # GGUF's name: Meta's, and transformers'
    "token_embd": ("tok_embeddings", "model.embed_tokens"),
    "output_norm": ("norm", "model.norm"),
    "output": ("output", "lm_head"),
    "attn_norm": ("attention_norm", "input_layernorm"),
    "attn_q": ("attention.wq", "self_attn.q_proj"),
    "attn_k": ("attention.wk", "self_attn.k_proj"),
    "attn_v": ("attention.wv", "self_attn.v_proj"),
    "attn_output": ("attention.wo", "self_attn.o_proj"),
    "ffn_norm": ("ffn_norm", "post_attention_layernorm"),
    "ffn_gate": ("feed_forward.w1", "mlp.gate_proj"),
    "ffn_down": ("feed_forward.w2", "mlp.down_proj"),
    "ffn_up": ("feed_forward.w3", "mlp.up_proj"),
}


def small_model(architecture="llama", format="F32", **sizes):
    """A tiny model with a SentencePiece vocabulary."""
    file = tiny_model(architecture, format, **{"vocabulary": len(PIECES), "width": 64, "hidden": 192} | sizes)
    return ModelFile(file.name, file.metadata | VOCABULARY, file.tensors)


def saved(path, file):
    write_gguf(path, file.metadata, file.tensors)
    return path


def contents(file):
    """Each tensor's type, shape and bytes, for comparing."""
    return {name: (t.format.name, t.shape, t.read(0, t.rows).tobytes()) for name, t in file.tensors.items()}


def _sizes(file):
    keys = ("embedding_length", "feed_forward_length", "block_count", "attention.head_count", "attention.head_count_kv")
    return [file.metadata[f"llama.{key}"] for key in (*keys, "vocab_size", "context_length")]


def _renamed(name, style, prefix):
    *block, role, _ = name.split(".")
    return (f"{prefix}.{block[1]}." if block else "") + _ROLES[role][style] + ".weight"


def raw_gguf(metadata, tensors=(), version=3, alignment=32):
    """`tensors` are (name, shape, type id, bytes). A value given as (type, bytes) is stored as it is."""
    count = "I" if version == 1 else "Q"

    def text(value):
        data = value.encode(errors="surrogateescape")
        return struct.pack(f"<{count}", len(data)) + data

    def typed(value):
        if isinstance(value, tuple):
            return struct.pack("<I", value[0]) + value[1]
        if isinstance(value, str):
            return struct.pack("<I", 8) + text(value)
        if isinstance(value, list):
            return struct.pack(f"<II{count}", 9, 8, len(value)) + b"".join(map(text, value))
        if isinstance(value, np.ndarray):
            return struct.pack(f"<II{count}", 9, {"f": 6, "i": 5}[value.dtype.kind], len(value)) + value.tobytes()
        return struct.pack("<If", 6, value) if isinstance(value, float) else struct.pack("<II", 4, value)

    header, body = struct.pack(f"<4sI2{count}", b"GGUF", version, len(tensors), len(metadata)), bytearray()
    header += b"".join(text(key) + typed(value) for key, value in metadata.items())
    for name, shape, id, data in tensors:
        header += text(name) + struct.pack(f"<I{len(shape)}{count}IQ", len(shape), *shape[::-1], id, len(body))
        body += data + bytes(-len(data) % alignment)
    return header + bytes(-len(header) % alignment) + body


def raw_tensors(file):
    return [(name, t.shape, t.format.id, t.read(0, t.rows).tobytes()) for name, t in file.tensors.items()]


def _old_blocks(tensor, version):
    kind, data = tensor.format.name, tensor.read(0, tensor.rows).reshape(-1, tensor.format.size).copy()
    if version < 2 and kind in ("Q4_0", "Q4_1", "Q5_0", "Q5_1"):
        codes = np.hstack([data[:, -16:] & 15, data[:, -16:] >> 4])
        data[:, -16:] = codes[:, ::2] | codes[:, 1::2] << 4
    if version < 3 and kind in ("Q4_0", "Q4_1", "Q8_0"):
        halves = 4 if kind == "Q4_1" else 2
        data = np.hstack([data[:, :halves].copy().view("<f2").astype("<f4").view(np.uint8), data[:, halves:]])
    return data.tobytes()


def ggml_file(file, container="ggjt", version=3):
    """`container` is ggml (version 0), ggmf (1) or ggjt (1 to 3)."""
    width, hidden, layers, heads, _, vocabulary, _ = _sizes(file)
    out = bytearray(container.encode()[::-1] + (struct.pack("<I", version) if version else b""))
    out += struct.pack("<7I", vocabulary, width, hidden, heads, layers, width // heads, 2)
    words = [" ⁇ ".encode(), b"", b"", *(bytes([byte]) for byte in range(256))]
    words += [piece.replace("▁", " ").encode() for piece in PIECES[259:]]
    words += [b"spare%d" % id for id in range(len(words), vocabulary)]
    for word, score in zip_longest(words, SCORES, fillvalue=0):
        out += struct.pack("<I", len(word)) + word + (struct.pack("<f", score) if version else b"")
    for name, tensor in file.tensors.items():
        stored, rank = _renamed(name, 0, "layers").encode(), len(tensor.shape)
        out += struct.pack(f"<3I{rank}I", rank, len(stored), tensor.format.id, *tensor.shape[::-1]) + stored
        out += bytes(-len(out) % 32 if container == "ggjt" else 0) + _old_blocks(tensor, version)
    return bytes(out)


def llama2c_file(file, version=0, group=32):
    width, hidden, layers, heads, kv_heads, vocabulary, context = _sizes(file)
    tied = "output.weight" not in file.tensors

    def stored(roles, quantized=False):
        for role in roles.split():
            for name in (name for name in file.tensors if name.split(".")[-2] == role):
                values = file.tensors[name].dequantize()
                if quantized:
                    scales = np.abs(values.reshape(-1, group)).max(1, keepdims=True) / np.float32(127)
                    yield np.round(values.reshape(-1, group) / scales).astype(np.int8).tobytes()
                yield (scales if quantized else values).tobytes()

    attention, feed_forward = "attn_q attn_k attn_v attn_output", "ffn_gate ffn_down ffn_up"
    signed = vocabulary if tied or version else -vocabulary
    header = struct.pack("<7i", width, hidden, layers, heads, kv_heads, signed, context)
    if not version:
        first = stored(f"token_embd attn_norm {attention} ffn_norm {feed_forward} output_norm")
        return b"".join([header, *first, bytes(4 * context * width // heads), *stored("output")])
    header = struct.pack("<Ii", 0x616B3432, version) + header + struct.pack("<?i", tied, group * (version == 2))
    matrices = stored(f"token_embd {attention} {feed_forward} output", version == 2)
    return b"".join([header.ljust(256, b"\0"), *stored("attn_norm ffn_norm output_norm"), *matrices])


def llama2c_tokenizer():
    words = [word.replace("▁", " ").encode() for word in ("<unk>", "\n<s>\n", "\n</s>\n", *PIECES[3:])]
    entries = (struct.pack("<fI", score, len(word)) + word for word, score in zip(words, SCORES, strict=True))
    return struct.pack("<I", 6) + b"".join(entries)


def checkpoint(folder, dtype=ml_dtypes.bfloat16, shards=1, edit=None, **sizes):
    """A Llama checkpoint with a byte-level tokenizer. `edit` may change its arrays and its config first."""
    file = small_model(**sizes)
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    config = dict(zip([*keys.split(), "max_position_embeddings"], _sizes(file), strict=True))
    config |= {"model_type": "llama", "rms_norm_eps": 1e-5, "tie_word_embeddings": "output.weight" not in file.tensors}
    arrays = {_renamed(name, 1, "model.layers"): t.dequantize().astype(dtype) for name, t in file.tensors.items()}
    if edit:
        edit(arrays, config)
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"model-{index + 1:05d}-of-{shards:05d}.safetensors" for index in range(shards)]
    homes = {name: names[index % shards] if shards > 1 else "model.safetensors" for index, name in enumerate(arrays)}
    for shard in set(homes.values()):
        save_file({name: array for name, array in arrays.items() if homes[name] == shard}, folder / shard)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}, indent=1))
    alphabet = gguf.vocab.bytes_to_unicode().values()
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": {token: id for id, token in enumerate([*alphabet, "ab"])}, "merges": ["a b"]}
    end = {"id": 257, "content": "<|im_end|>", "special": True}
    documents = {
        "config": config,
        "tokenizer": {"model": model, "pre_tokenizer": level, "decoder": level, "added_tokens": [end]},
        "tokenizer_config": {"eos_token": "<|im_end|>", "chat_template": "{{ messages[0].content }}"},
        "generation_config": {"temperature": 0.5, "top_k": 20, "top_p": 1, "repetition_penalty": 1.25},
    }
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document, indent=1))
    return folder
