"""The named mixes, and the type that each gives to each tensor. The choices are llama.cpp's."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.loaders.locate import canonical
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.formats import F16, WRITABLE, Format
from qcandle.quant.tensor import Tensor

FILE_TYPES = {
    "Q2_K": 10, "Q3_K_S": 11, "Q3_K_M": 12, "Q3_K_L": 13, "Q4_K_S": 14, "Q4_K_M": 15, "Q5_K_S": 16, "Q5_K_M": 17,
    "Q6_K": 18, "Q4_0": 2, "Q4_1": 3, "Q5_0": 8, "Q5_1": 9, "Q8_0": 7, "IQ4_NL": 25, "IQ4_XS": 30,
    "MXFP4_MOE": 38, "MXFP4": 38, "F16": 1, "BF16": 32, "F32": 0,
}  # fmt: skip
"""Each mix and its number in `general.file_type`."""

COPY = "COPY"  # every tensor keeps its type
MIXES = (*FILE_TYPES, COPY)


def mix_named(name: str) -> str:
    for mix in MIXES:
        if canonical(mix) == canonical(str(name)):
            return mix
    raise QcandleError(f"Cannot quantize to {name!r}. Choose from {', '.join(MIXES)}.")


def base_format(mix: str) -> Format:
    """The type of every matrix that no rule picks out."""
    return WRITABLE[re.sub(r"_(S|M|L|MOE)$", "", mix)]


def nearest(tensors: Iterable[Tensor]) -> str:
    """The mix that best names any choice of types: the first that is based on the type with the most weights."""
    weights = Counter[Format]()
    for tensor in tensors:
        weights[tensor.format] += tensor.rows * tensor.columns
    return max(FILE_TYPES, key=lambda mix: weights[base_format(mix)])


@dataclass(frozen=True)
class Place:
    """What the rules know of a matrix and its model."""

    layer: int
    layers: int
    experts: int
    sharing: int  # query heads per KV head
    architecture: str
    ragged: bool  # its rows are not whole blocks of the base type
    has_importance: bool

    def first(self, fraction: int) -> bool:
        return self.layer < self.layers // fraction

    @property
    def favoured(self) -> bool:
        """The first and last eighth of the layers, and every third one between them."""
        return self.first(8) or self.layer >= 7 * self.layers // 8 or (self.layer - self.layers // 8) % 3 == 2

    @property
    def falcon(self) -> bool:
        return self.architecture == "falcon"

    @property
    def is_70b(self) -> bool:
        return self.layers == 80 and (
            self.architecture == "qwen2" or (self.architecture == "llama" and self.sharing > 1)
        )


_VALUES, _DOWN, _OUT = "attn_v|attn_qkv|attn_qkv_gate", "ffn_down.*", "attn_output"

_RULES: tuple[tuple[str, str, str, Callable[[Place], bool] | None], ...] = (
    # Tensors, mixes, the type they get, and when. The first rule that applies decides.
    ("output", "Q8_0|MXFP4_MOE", "Q8_0", None),
    ("output", ".*", "Q8_0", lambda at: at.falcon or at.ragged),
    ("output", ".*", "Q6_K", None),
    (".*_exps", "MXFP4_MOE", "MXFP4", None),
    (".*", "MXFP4_MOE", "Q8_0", None),

    (f"{_VALUES}|attn_k", ".*", "Q8_0", lambda at: at.experts == 8),
    (_VALUES, "Q[45]_K_M", "Q6_K", lambda at: at.favoured),
    (_VALUES, "Q[234]_K.*", "Q5_K", lambda at: at.is_70b),
    (_VALUES, "Q2_K", "Q4_K", lambda at: at.sharing >= 4),
    (_VALUES, "Q2_K", "Q3_K", None),
    (_VALUES, "Q3_K_M", "Q5_K", lambda at: at.layer < 2),
    (_VALUES, "Q3_K_M", "Q4_K", None),
    (_VALUES, "Q3_K_L", "Q5_K", None),
    (_VALUES, "Q4_K_S", "Q5_K", lambda at: at.layer < 4),
    (_VALUES, "IQ4_.*", "Q5_K", lambda at: at.sharing >= 4),

    (_DOWN, "Q2_K", "Q3_K", None),
    (_DOWN, "Q3_K_M", "Q5_K", lambda at: at.first(16)),
    (_DOWN, "Q3_K_M", "Q4_K", lambda at: at.favoured or not at.falcon),
    (_DOWN, "Q3_K_L", "Q4_K", lambda at: at.falcon),
    (_DOWN, "Q3_K_L", "Q5_K", None),
    (_DOWN, "Q4_K_S", "Q5_K", lambda at: at.first(8) and not at.falcon),
    (_DOWN, "Q4_K_M", "Q5_K", lambda at: at.falcon and at.favoured and not at.first(16)),
    (_DOWN, "Q[45]_K_M", "Q6_K", lambda at: at.favoured),
    (_DOWN, "IQ4_.*", "Q5_K", lambda at: at.first(8) and not at.has_importance),
    (_DOWN, "Q4_0", "Q4_1", lambda at: at.first(8) and at.has_importance),
    (_DOWN, "Q5_0", "Q5_1", lambda at: at.first(8) and at.has_importance),

    (_OUT, "Q2_K|Q[34]_K_[SM]|IQ4_.*", "Q5_K", lambda at: at.experts == 8),
    (_OUT, "Q2_K", "Q3_K", lambda at: not at.falcon),
    (_OUT, "Q3_K_M", "Q4_K", lambda at: not at.falcon),
    (_OUT, "Q3_K_L", "Q4_K", lambda at: at.falcon),
    (_OUT, "Q3_K_L", "Q5_K", lambda at: at.experts != 8),
)  # fmt: skip

_SMALLER_BLOCKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}


def _count(file: ModelFile, key: str) -> int:
    """Of the first layer, where each has its own; 0 if it is absent."""
    value = file.metadata.get(f"{file.metadata.get('general.architecture')}.{key}")
    value = value[0] if isinstance(value, np.ndarray) and value.size else value
    return int(value) if isinstance(value, int | np.integer) else 0


def preferred_format(file: ModelFile, name: str, mix: str, has_importance: bool) -> Format:
    """The type that a quantized mix wants for a matrix, whether or not its rows fit."""
    match = re.fullmatch(r"(?:blk\.(\d{1,9})\.)?(.*?)(?:\.weight)?", name, re.DOTALL)
    assert match
    role = "output" if match[2] == "token_embd" and "output.weight" not in file.tensors else match[2]
    heads = _count(file, "attention.head_count")
    place = Place(
        int(match[1] or 0),
        _count(file, "block_count"),
        _count(file, "expert_count"),
        heads // (_count(file, "attention.head_count_kv") or heads or 1),
        str(file.metadata.get("general.architecture")),
        file.tensors[name].columns % base_format(mix).block != 0,
        has_importance,
    )
    for roles, mixes, format, applies in _RULES:
        if re.fullmatch(roles, role) and re.fullmatch(mixes, mix) and (applies is None or applies(place)):
            return WRITABLE[format]
    return base_format(mix)


def fitting_format(format: Format, columns: int) -> Format:
    """`format`, or what stands in for it when a row is not a whole number of its blocks."""
    candidates = (format, WRITABLE.get(_SMALLER_BLOCKS.get(format.name, "")), F16)
    return next(candidate for candidate in candidates if candidate and columns % candidate.block == 0)
