"""llama2.c checkpoints: version 0 (no magic, float32), 1 (float32) and 2 (int8), and their tokenizer.bin."""

import os
import struct
from pathlib import Path

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.loaders import binary, legacy
from qcandle.loaders.model_file import Metadata, ModelFile
from qcandle.quant.formats import F32, Q8_0, Format
from qcandle.quant.tensor import Tensor

MAGIC = b"24ka"

_ATTENTION, _FEED_FORWARD = ("attn_q", "attn_k", "attn_v", "attn_output"), ("ffn_gate", "ffn_down", "ffn_up")
_FIRST_ORDER = ("token_embd", "attn_norm", *_ATTENTION, "ffn_norm", *_FEED_FORWARD, "output_norm", "rope", "output")
_LATER_ORDER = ("attn_norm", "ffn_norm", "output_norm", "token_embd", *_ATTENTION, *_FEED_FORWARD, "output")


def recognizes(file: binary.Reader) -> bool:
    """Version 0 can only be told by its header making sense."""
    if file.data[:4] == MAGIC or len(file.data) < 28:
        return file.data[:4] == MAGIC
    width, hidden, layers, heads, kv_heads, vocabulary, context = struct.unpack_from("<7i", file.data)
    return legacy.Sizes(width, hidden, layers, heads, kv_heads, abs(vocabulary)).plausible() and context > 0


def read_tokenizer(path: str | os.PathLike[str]) -> Metadata:
    file = binary.Reader(path)
    (longest,) = file.unpack("I", "the header")
    file.limited(longest, binary.MAX_NAME, "the length of its longest token")
    pieces: list[bytes] = []
    scores: list[float] = []
    while file.left or len(pieces) < 3:
        file.limited(len(pieces), binary.MAX_ITEMS, "the number of tokens")
        scores += file.unpack("f", "a token's score")
        pieces.append(file.sized("I", binary.MAX_NAME, "a token"))
    return legacy.vocabulary(pieces, scores)


def _tokenizer_beside(checkpoint: Path, count: int) -> Metadata:
    for path in filter(Path.is_file, map(checkpoint.with_name, (f"tok{count}.bin", "tokenizer.bin"))):
        metadata = read_tokenizer(path)
        if (found := len(metadata["tokenizer.ggml.tokens"])) == count:
            return metadata
        log.warning("Not using %s: it has %d tokens, but %s has %d.", path, found, checkpoint.name, count)
    return {}


def _int8(file: binary.Reader, name: str, shape: tuple[int, ...], group: int) -> Tensor:
    """All of a matrix's codes, then a float32 scale for each `group` of them. Groups may run across rows."""
    rows, columns = shape
    if rows * columns % group:
        raise file.damaged(f"tensor {name!r} is not a whole number of groups of {group}")
    what = f"tensor {name!r}"
    codes = file.tensor(name, Format("I8", -1, 1, 1), shape, file.skip(rows * columns, what))
    scales = file.tensor(name, F32, (rows * columns // group, 1), file.skip(4 * rows * columns // group, what))
    step = 1 if group % 32 or columns % 32 else 32

    def read(start: int, stop: int) -> np.ndarray:
        blocks = codes.read(start, stop).reshape(-1, step)
        factors = scales.read(0, scales.rows).view("<f4")[np.arange(start * columns, stop * columns, step) // group]
        halves = legacy.half_scales(file, name, factors)
        data = np.hstack([halves, blocks]) if step == 32 else (factors * blocks.view(np.int8)).view(np.uint8)
        return data.reshape(stop - start, -1)

    return Tensor(Q8_0 if step == 32 else F32, shape, read, codes.release)


def read_llama2c(file: binary.Reader, settings: legacy.Settings) -> ModelFile:
    version = file.unpack("4sI", "the header")[1] if file.data[:4] == MAGIC else None
    if version not in (None, 1, 2):
        raise QcandleError(f"{file.path} is a llama2.c file of version {version}. Export it as version 0, 1 or 2.")
    width, hidden, layers, heads, kv_heads, vocabulary, context = file.unpack("7i", "the header")
    tied, group = file.unpack("?I215x", "the header") if version else (vocabulary > 0, 0)
    sizes = legacy.Sizes(width, hidden, layers, heads, kv_heads, abs(vocabulary))
    if not sizes.plausible() or context < 1 or (version == 2 and not group):
        raise file.damaged(f"its header gives {sizes}, a context of {context} and groups of {group}")
    head = width // heads
    rows = {"attn_k": kv_heads * head, "attn_v": kv_heads * head, "ffn_gate": hidden, "ffn_up": hidden}
    rows |= {"token_embd": sizes.vocabulary, "output": sizes.vocabulary, "rope": context}

    tensors = {}
    for role in (_LATER_ORDER if version else _FIRST_ORDER)[: -1 if tied else None]:
        columns = {"ffn_down": hidden, "rope": head}.get(role, width)
        shape = (width,) if role.endswith("_norm") else (rows.get(role, width), columns)
        for prefix in [f"blk.{layer}." for layer in range(layers)] if role.startswith(("attn", "ffn")) else [""]:
            name = f"{prefix}{role}.weight"
            if version == 2 and len(shape) == 2:
                tensors[name] = _int8(file, name, shape, group)
            else:
                tensors[name] = file.tensor(name, F32, shape, file.position)
                file.position += tensors[name].nbytes
    tensors.pop("rope.weight", None)  # a table of sines and cosines
    if file.left:
        raise file.damaged(f"as a llama2.c checkpoint, it has {file.left:,} bytes more than its header accounts for")
    metadata = sizes.metadata(file.path, settings, context=context, norm_eps=1e-5, rope_base=1e4)
    return ModelFile(file.path, metadata | _tokenizer_beside(Path(file.path), sizes.vocabulary), tensors)
