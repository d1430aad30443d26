"""What GGML and llama2.c files share: a bare Llama header, and a SentencePiece vocabulary stored as plain text."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qcandle.base.checks import checked_number
from qcandle.loaders.binary import Reader
from qcandle.loaders.model_file import Metadata

MAX_LAYERS = 1 << 12

Settings = dict[str, float | None]

_SETTING_KEYS = {
    "context": "llama.context_length",
    "norm_eps": "llama.attention.layer_norm_rms_epsilon",
    "rope_base": "llama.rope.freq_base",
}
_NORMAL, _UNKNOWN, _CONTROL, _BYTE = 1, 2, 3, 6


@dataclass(frozen=True)
class Sizes:
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int

    def plausible(self) -> bool:
        return (
            all(0 < size < 1 << 20 for size in vars(self).values())
            and self.layers <= MAX_LAYERS
            and self.width % (2 * self.heads) == self.heads % self.kv_heads == 0
        )

    def metadata(self, path: str, settings: Settings, **defaults: float) -> Metadata:
        metadata: Metadata = {
            "general.architecture": "llama",
            "general.name": Path(path).stem,
            "llama.vocab_size": self.vocabulary,
            "llama.embedding_length": self.width,
            "llama.feed_forward_length": self.hidden,
            "llama.block_count": self.layers,
            "llama.attention.head_count": self.heads,
            "llama.attention.head_count_kv": self.kv_heads,
            "llama.rope.dimension_count": self.width // self.heads,
        }
        for name, key in _SETTING_KEYS.items():
            value = defaults[name] if (given := settings.get(name)) is None else given
            value = checked_number("--" + name.replace("_", "-"), value, float, 1e-45, (1 << 32) - 1)  # float32's least
            metadata[key] = math.ceil(value) if name == "context" else float(np.float32(value))
        return metadata


def vocabulary(pieces: list[bytes], scores: list[float]) -> Metadata:
    """These files store each token as the bytes that it prints, so its piece and type follow from its position."""
    tokens, types = ["<unk>", "<s>", "</s>"][: len(pieces)], [_UNKNOWN, _CONTROL, _CONTROL][: len(pieces)]
    for id, piece in enumerate(pieces[3:], 3):
        if id < 259 and piece in (bytes([id - 3]), b"<0x%02X>" % (id - 3), chr(id - 3).encode()):
            token, kind = f"<0x{id - 3:02X}>", _BYTE
        elif piece:
            token, kind = piece.decode(errors="replace").replace(" ", "▁"), _NORMAL
        else:
            token, kind = f"<control{id}>", _CONTROL
        tokens.append(token)
        types.append(kind)
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": np.array(scores, np.float32),
        "tokenizer.ggml.token_type": np.array(types, np.int32),
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": True,
    }


def half_scales(file: Reader, name: str, scales: np.ndarray) -> np.ndarray:
    """float32 [blocks, n] as the bytes of the float16 scales that today's blocks hold."""
    if not (np.abs(scales) <= np.finfo(np.float16).max).all():
        raise file.damaged(f"the scales of tensor {name!r} are out of range, or its block layout is unknown")
    return scales.astype(np.float16).view(np.uint8)
