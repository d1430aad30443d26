"""Made data/ with release 027695f. Its results are a promise to users: do not record them again with other code.

git worktree add ../release 027695f
PYTHONPATH=$PWD/../release:$PWD python tests/compatibility/record.py
"""

import contextlib
import json
import lzma
import tempfile
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy
import tokenizers

import qcandle
from qcandle.cli import COMMANDS, main
from tests.compatibility import stored, surface
from tests.support import tiny, variants
from tests.support.serving import serving

RELEASE = Path(qcandle.__file__).parents[1]
PROSE = RELEASE / "tests/models/prose.txt"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TYPES = {
    "token_embd": "Q4_K",
    "0.attn_q": "Q2_K",
    "0.attn_k": "Q3_K",
    "0.attn_v": "Q6_K",
    "0.attn_output": "Q4_0",
    "0.ffn_gate": "Q5_K",
    "0.ffn_up": "IQ4_XS",
    "0.ffn_down": "Q8_0",
    "1.attn_q": "IQ4_NL",
    "1.attn_k": "Q4_1",
    "1.attn_v": "F16",
    "1.attn_output": "Q5_0",
    "1.ffn_down": "Q5_1",
}


def logits(path):
    with qcandle.load(path, device="numpy", context=128) as model:
        return stored.sample(model.logits(stored.TOKENS))


def record_files():
    """A quantized model with a tokenizer, and what the commands write from it."""
    sizes = {"hidden_size": 256, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    tiny.tiny_checkpoint("tiny", vocab_size=280, head_dim=32, tie_word_embeddings=True, **sizes)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(PROSE)], vocab_size=280, special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.save("tiny/tokenizer.json")
    Path("tiny/tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": TEMPLATE}))
    qcandle.convert("tiny", stored.MODEL, "Q4_K_M", tensor_types=TYPES, overwrite=True)
    assert not main(["imatrix", str(stored.MODEL), "-f", str(PROSE), "-c", "64", "-o", str(stored.IMATRIX), "--force"])
    surface.type_into_chat(stored.MODEL, [*stored.CHAT_LINES, f"/save {stored.CHAT}"], *stored.CHAT_FLAGS)


def record_surface():
    flags = {command: surface.command_flags(command) for command in COMMANDS}
    flags |= {f"convert/{path.name}": surface.command_flags(str(path)) for path in sorted(RELEASE.glob("convert/*.py"))}
    with serving(stored.MODEL, "--device", "numpy") as server:
        replies = surface.replies(server)
    text = "The café's 12 cats<|im_end|>\n  slept in the sun."
    parts = {
        "signatures": surface.signatures(stored.MODEL),
        "flags": flags,
        "replies": replies,
        "tokens": {text: qcandle.load_tokenizer(stored.MODEL).encode(text)},
    }
    entries = {
        part: ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in values.items())
        for part, values in parts.items()
    }
    stored.SURFACE.write_text(
        "{\n" + ",\n".join(f'"{part}": {{\n{lines}\n}}' for part, lines in entries.items()) + "\n}\n"
    )


def gguf_header(path):
    reader = gguf.GGUFReader(path)
    fields = [field for name, field in reader.fields.items() if not name.startswith(("GGUF.", "tokenizer."))]
    return {
        "metadata": {field.name: [field.contents(), *(kind.name for kind in field.types)] for field in fields},
        "tensors": {tensor.name: tensor.shape.tolist()[::-1] for tensor in reader.tensors},
    }


def record_families():
    headers, results = {}, {"tiny": logits(stored.MODEL)}
    for name, variant in variants.VARIANTS.items():
        saved = Path(f"{name}-saved")
        tiny.tiny_checkpoint(saved, variant.model_type, vocab_size=280, **variant.config)
        shapes = {key: value.shape for key, value in safetensors.numpy.load_file(saved / "model.safetensors").items()}
        checkpoint = {"config": json.loads((saved / "config.json").read_text()), "tensors": shapes}
        folder = stored.write_checkpoint(Path(name), checkpoint)
        converted = qcandle.convert(folder, f"{name}.gguf", "F32", tokenizer=stored.MODEL)
        headers[name] = {"checkpoint": checkpoint, "gguf": gguf_header(converted)}
        results[f"{name} checkpoint"] = logits(converted)
        results[f"{name} gguf"] = logits(stored.write_gguf(Path(f"{name}-rebuilt.gguf"), headers[name]["gguf"]))
    stored.HEADERS.write_bytes(lzma.compress(json.dumps(headers).encode()))
    np.savez_compressed(stored.LOGITS, **results)


if __name__ == "__main__":
    assert (RELEASE / "qcandle/engine.py").exists(), f"{RELEASE} is not the release"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        record_files()
        record_surface()
        record_families()
