"""2023's Llama files: GGML, GGMF, and GGJT versions 1 to 3. Older blocks are rearranged into today's as they are read.

| Layout                | Scales of Q4_0, Q4_1 and Q8_0 | Byte `i` of Q4 and Q5 codes holds values |
| GGML, GGMF, GGJT v1   | float32                       | 2i and 2i + 1                            |
| GGJT v2               | float32                       | i and i + 16                             |
| GGJT v3, and GGUF     | float16                       | i and i + 16                             |
"""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.loaders import binary, legacy
from qcandle.loaders.gguf import tensor_format
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.formats import Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Format
from qcandle.quant.tensor import Tensor

CONTAINERS = {b"lmgg": ("GGML", (0,)), b"fmgg": ("GGMF", (1,)), b"tjgg": ("GGJT", (1, 2, 3))}

_WIDE_SCALES: dict[Format, int] = {Q4_0: 1, Q4_1: 2, Q8_0: 1}  # how many float32 values start a block before v3
_NIBBLES = (Q4_0, Q4_1, Q5_0, Q5_1)  # their last 16 bytes
_NAMES = {
    "tok_embeddings": "token_embd",
    "norm": "output_norm",
    "output": "output",
    "attention_norm": "attn_norm",
    "attention.wq": "attn_q",
    "attention.wk": "attn_k",
    "attention.wv": "attn_v",
    "attention.wo": "attn_output",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
}


def _not_llama(file: binary.Reader, cause: str) -> QcandleError:
    return QcandleError(
        f"{file.path} is a GGML file of a model other than Llama, or is damaged: {cause}. Use a GGUF of this model."
    )


def _tensor(file: binary.Reader, name: str, format: Format, shape: list[int], version: int) -> Tensor:
    scales = _WIDE_SCALES.get(format, 0) if version < 3 else 0
    paired = version < 2 and format in _NIBBLES
    old = Format(format.name, format.id, format.block, format.size + 2 * scales)
    stored = file.tensor(name, old, shape, file.position)
    file.position += stored.nbytes
    if not scales and not paired:
        return replace(stored, format=format)

    def read(start: int, stop: int) -> np.ndarray:
        blocks = stored.read(start, stop).reshape(-1, old.size)
        halves = legacy.half_scales(file, name, blocks[:, : 4 * scales].copy().view("<f4"))
        blocks = np.hstack([halves, blocks[:, 4 * scales :]])
        if paired:
            low, high = blocks[:, -16:-8].copy(), blocks[:, -8:].copy()
            blocks[:, -16::2] = low & 15 | high << 4
            blocks[:, -15::2] = low >> 4 | high & 0xF0
        return blocks.reshape(stop - start, format.row_bytes(shape[-1]))

    return Tensor(format, stored.shape, read, stored.release, origin=stored.derived_origin("blocks updated"))


def stored_tensors(
    file: binary.Reader, version: int, aligned: bool, damaged: Callable[[str], QcandleError], most_axes: int = 2
) -> Iterator[tuple[str, Tensor]]:
    """The rest of the file. `version` is that of GGJT with the same block layouts."""
    count = itertools.count()
    while file.left:
        file.limited(next(count), binary.MAX_TENSORS, "the number of tensors")
        rank, length, id = file.unpack("3I", "a tensor's header")
        if not 1 <= rank <= most_axes or length > binary.MAX_NAME:
            raise damaged(f"no tensor starts at byte {file.position - 12:,}")
        *shape, stored_name = file.unpack(f"{rank}I{length}s", "a tensor's header")
        name, format = stored_name.decode(errors="replace"), tensor_format(id)
        if not format.size or id > (14 if version == 3 else 8):
            raise QcandleError(
                f"{file.path} has tensors of type {format}, whose layout in this version of GGML is not supported. "
                "Use another quantization, or a GGUF of this model."
            )
        file.position += -file.position % 32 * aligned
        yield name, _tensor(file, name, format, shape[::-1], version)


def _tensors(file: binary.Reader, version: int, aligned: bool) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in stored_tensors(file, version, aligned, lambda cause: _not_llama(file, cause)):
        match = re.fullmatch(r"(?:layers\.(\d{1,9})\.)?(.*)\.weight", name)
        if match and match[2] in _NAMES:
            name = (f"blk.{match[1]}." if match[1] else "") + f"{_NAMES[match[2]]}.weight"
            if tensors.setdefault(name, tensor) is not tensor:
                raise file.damaged(f"tensor {name!r} appears twice")
        elif not name.endswith("rope.freqs"):
            raise _not_llama(file, f"it has a tensor named {name!r:.60}")
    return tensors


def read_ggml(file: binary.Reader, settings: legacy.Settings) -> ModelFile:
    container, versions = CONTAINERS[file.unpack("4s", "the header")[0]]
    version = 0 if container == "GGML" else file.unpack("I", "the header")[0]
    if version not in versions:
        raise QcandleError(f"{file.path} is {container} v{version}, which is not supported. Use a GGUF of this model.")
    vocabulary, width, _, heads, layers, _, _ = file.unpack("7I", "the header")
    if not legacy.Sizes(width, 1, layers, heads, heads, vocabulary).plausible():
        raise _not_llama(file, f"its header gives {layers:,} layers of width {width:,} with {heads:,} heads")
    pieces, scores = [], []
    for id in range(vocabulary):
        pieces.append(file.sized("I", binary.MAX_NAME, "a token of a Llama vocabulary"))
        scores.append(file.unpack("f", "a token's score")[0] if version else -id)  # pieces are in order of merging
    tensors = _tensors(file, version, aligned=container == "GGJT")

    # The header does not give the sizes of the feed-forward layers or the KV heads, but the shapes do.
    needed = ("token_embd", "blk.0.attn_k", "blk.0.ffn_up", f"blk.{layers - 1}.ffn_up", "output")
    if missing := [name for name in needed if f"{name}.weight" not in tensors]:
        raise QcandleError(f"{file.path} is cut off: it lacks the tensor {missing[0]}.weight. Download it again.")
    embedding, keys, up = (tensors[f"{name}.weight"] for name in needed[:3])
    if embedding.columns < width:
        raise QcandleError(
            f"{file.path} is one slice of a multi-part GGML model (.bin, .bin.1, ...), which is not supported. "
            "Use a single-file GGML or a GGUF of this model."
        )
    sizes = legacy.Sizes(width, up.rows, layers, heads, keys.rows * heads // width, vocabulary)
    if not sizes.plausible():
        raise file.damaged(f"keys of {keys.rows} values do not fit {heads} heads of {width // heads}")
    if settings.get("norm_eps") is None:
        log.warning(
            "%s stores no norm epsilon, so 5e-6 is used. Llama 1 has --norm-eps 1e-6 and a context of 2048; "
            "Llama 2 has 1e-5 and 4096; Code Llama has 1e-5, 16384 and --rope-base 1e6.",
            file.path,
        )
    metadata = sizes.metadata(file.path, settings, context=2048, norm_eps=5e-6, rope_base=1e4)
    return ModelFile(file.path, metadata | legacy.vocabulary(pieces, scores), tensors)
