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
    "IQ1_S": 24, "IQ1_M": 31, "IQ2_XXS": 19, "IQ2_XS": 20, "IQ2_S": 28, "IQ2_M": 29,
    "IQ3_XXS": 23, "IQ3_S": 26, "IQ3_XS": 22, "IQ3_M": 27,
    "MXFP4_MOE": 38, "MXFP4": 38, "F16": 1, "BF16": 32, "F32": 0,
}  # fmt: skip
"""Each mix and its number in `general.file_type`."""

COPY = "COPY"  # every tensor keeps its type
MIXES = (*FILE_TYPES, COPY)

_BASES = {"IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S", "IQ3_XS": "IQ3_S", "IQ3_M": "IQ3_S"}


def mix_named(name: str) -> str:
    for mix in MIXES:
        if canonical(mix) == canonical(str(name)):
            return mix
    raise QcandleError(f"Cannot quantize to {name!r}. Choose from {', '.join(MIXES)}.")


def base_format(mix: str) -> Format:
    """The type of every matrix that no rule picks out."""
    name = _BASES.get(mix, mix)
    return WRITABLE[name if name in WRITABLE else re.sub(r"_(S|M|L|MOE)$", "", name)]


def tower_mix(mix: str) -> str:
    """The type of the vision tower of a model in this mix. Below 8 bits a tower loses much, and saves little."""
    return mix if mix in ("F32", "F16", "BF16", COPY) else "Q8_0"


def nearest(tensors: Iterable[Tensor]) -> str:
    """The mix that best names any choice of types: the first that is based on the type with the most weights."""
    weights = Counter[Format]()
    for tensor in tensors:
        weights[tensor.format] += tensor.rows * tensor.columns
    return max(FILE_TYPES, key=lambda mix: weights[base_format(mix)])


@dataclass(frozen=True)
class Place:
    """What the rules know of a matrix and its model."""

    index: int  # among the `count` matrices of its role; see `_ranks`
    count: int
    position: int  # the same, except that it is never a layer number
    layers: int
    experts: int
    sharing: int  # query heads per KV head
    architecture: str
    ragged: bool  # its rows are not whole blocks of the base type
    has_importance: bool

    def first(self, fraction: int) -> bool:
        return self.index < self.count // fraction

    @property
    def middle(self) -> bool:
        """Neither in the first eighth of the layers nor in the last."""
        return not self.first(8) and self.index < 7 * self.count // 8

    @property
    def favoured(self) -> bool:
        """The first and last eighth of the layers, and every third one between them."""
        return not self.middle or (self.index - self.count // 8) % 3 == 2

    @property
    def falcon(self) -> bool:
        return self.architecture == "falcon"

    @property
    def is_70b(self) -> bool:
        depths = {"qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68} | ({"llama": 80} if self.sharing > 1 else {})
        return self.layers == depths.get(self.architecture)


_VALUES, _OUT = ".*attn_(v|qkv|qkv_gate|kv_b)", ".*attn_output"
_GATE, _UP, _DOWN = ".*ffn_gate.*", ".*ffn_up.*", ".*ffn_down.*"
_TABLES = "token_embd|per_layer_token_embd"

_RULES: tuple[tuple[str, str, str, Callable[[Place], bool] | None], ...] = (
    # Tensors, mixes, the type they get, and when. The first rule that applies decides.
    ("output", "Q8_0|MXFP4_MOE", "Q8_0", None),
    ("output", ".*", "Q8_0", lambda at: at.falcon or at.ragged),
    ("output", "IQ[12]_.*|IQ3_XXS", "Q5_K", None),
    ("output", ".*", "Q6_K", None),
    ("enc.conv2", ".*", "Q8_0", lambda at: at.architecture == "whisper"),
    ("attn_q_[ab]|nextn.eh_proj", ".*", "Q8_0", lambda at: at.architecture == "glm5-next"),
    (".*_(ch)?exps", "MXFP4_MOE", "MXFP4", None),
    (".*", "MXFP4_MOE", "Q8_0", None),
    ("ffn_latent.*|attn_gate", ".*", "Q8_0", lambda at: at.architecture == "muse-spark"),

    (_TABLES, "IQ2_[SM]|IQ3_XXS", "IQ3_S", None),
    (_TABLES, "IQ[12]_.*", "Q2_K", None),

    (_VALUES, "IQ[12]_.*", "Q4_K", lambda at: at.sharing >= 4 or at.experts >= 4),
    (".*attn_k", "IQ[12]_.*", "Q4_K", lambda at: at.experts == 8),
    (_VALUES, "IQ2_[SM]", "IQ3_S", None),
    (_VALUES, "IQ[12]_.*", "Q2_K", None),
    (f"{_VALUES}|.*attn_k", ".*", "Q8_0", lambda at: at.experts == 8),
    (_VALUES, "Q[45]_K_M", "Q6_K", lambda at: at.favoured),
    (_VALUES, "Q[234]_K.*|IQ3_M", "Q5_K", lambda at: at.is_70b),
    (_VALUES, "IQ3_.*", "Q5_K", lambda at: at.is_70b and at.sharing >= 4),
    (_VALUES, "Q2_K|IQ3_.*", "Q4_K", lambda at: at.sharing >= 4),
    (_VALUES, "IQ3_XXS", "IQ3_S", lambda at: not at.has_importance),
    (_VALUES, "Q2_K", "Q3_K", None),
    (_VALUES, "Q3_K_M", "Q5_K", lambda at: at.index < 2),
    (_VALUES, "Q3_K_M|IQ3_M", "Q4_K", None),
    (_VALUES, "Q3_K_L", "Q5_K", None),
    (_VALUES, "Q4_K_S", "Q5_K", lambda at: at.index < 4),
    (_VALUES, "IQ4_.*", "Q5_K", lambda at: at.sharing >= 4),

    (".*attn_[qk]", "IQ3_XS", "IQ3_XXS", None),
    (".*attn_[qk]", "IQ3_XXS", "IQ2_S", None),
    (f"{_GATE}|{_UP}", "IQ3_XS", "IQ3_XXS", lambda at: at.middle),

    (_DOWN, "IQ2_[SM]", "IQ3_S", lambda at: at.position < at.layers // 8),
    (_DOWN, "IQ[12]_.*", "Q2_K", lambda at: at.position < at.layers // 8),
    (_DOWN, "IQ3_XXS", "Q4_K", lambda at: at.first(8) and not at.has_importance),
    (_DOWN, "IQ3_XXS", "Q3_K", lambda at: not at.has_importance),
    (_DOWN, "IQ3_M", "Q4_K", lambda at: at.first(8) or (at.experts == 8 and at.favoured)),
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

    (_OUT, "Q2_K|Q[34]_K_[SM]|IQ.*", "Q5_K", lambda at: at.experts == 8),
    (_OUT, "IQ1_.*", "IQ2_XXS", None),
    (_OUT, "IQ2_[SM]", "IQ3_S", None),
    (_OUT, "IQ3_XXS", "IQ3_S", lambda at: not at.falcon),
    (_OUT, "Q2_K", "Q3_K", lambda at: not at.falcon),
    (_OUT, "Q3_K_M|IQ3_M", "Q4_K", lambda at: not at.falcon),
    (_OUT, "Q3_K_L", "Q4_K", lambda at: at.falcon),
    (_OUT, "Q3_K_L", "Q5_K", lambda at: at.experts != 8),
)  # fmt: skip

_SMALLER_BLOCKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_SMALLER_BLOCKS |= {name: "IQ4_NL" for name in WRITABLE if name.startswith("IQ")}


def _count(file: ModelFile, key: str, default: int = 0) -> int:
    """Of the first layer, where each has its own."""
    value = file.metadata.get(f"{file.metadata.get('general.architecture')}.{key}")
    value = value[0] if isinstance(value, np.ndarray) and value.size else value
    return int(value) if isinstance(value, int | np.integer) else default


def _layer_and_role(name: str) -> tuple[int, str]:
    match = re.fullmatch(r"(?:blk\.(\d{1,9})\.)?(.*?)(?:\.weight)?", name, re.DOTALL)
    assert match
    return int(match[1] or -1), match[2]


def _ranks(file: ModelFile, names: Iterable[str]) -> dict[str, tuple[int, int, int]]:
    """Each matrix's `index`, `count` and `position`.

    In a hybrid, where only some layers have a matrix of some role, these are not layer numbers.
    """
    ordered, layers = sorted((*_layer_and_role(name), name) for name in names), _count(file, "block_count")
    ranks, routed = {name: (layer, layers, layer) for layer, _, name in ordered}, _count(file, "expert_count") > 1
    for roles in (_VALUES, _GATE, _UP, _DOWN):
        members = [(layer, name) for layer, role, name in ordered if re.fullmatch(roles, role)]
        for position, (layer, name) in enumerate(members):
            rank = (position, len(members)) if roles == _VALUES else (layer if routed else position, layers)
            ranks[name] = *rank, position
    return ranks


def preferred_formats(file: ModelFile, names: Iterable[str], mix: str, has_importance: bool) -> dict[str, Format]:
    """The type that a quantized mix wants for each of a file's quantizable matrices, whether or not its rows fit."""
    layers, experts, heads = (_count(file, key) for key in ("block_count", "expert_count", "attention.head_count"))
    kv_heads, base = _count(file, "attention.head_count_kv", heads), base_format(mix)
    architecture, sharing = str(file.metadata.get("general.architecture")), kv_heads and heads // kv_heads
    tied = "output.weight" not in file.tensors
    rules, formats = [rule for rule in _RULES if re.fullmatch(rule[1], mix)], dict[str, Format]()
    for name, rank in _ranks(file, names).items():
        role, ragged = _layer_and_role(name)[1], file.tensors[name].columns % base.block != 0
        role = "output" if tied and re.fullmatch(_TABLES, role) else role
        place = Place(*rank, layers, experts, sharing, architecture, ragged, has_importance)
        chosen = (format for roles, _, format, when in rules if re.fullmatch(roles, role) and (not when or when(place)))
        formats[name] = WRITABLE[next(chosen, base.name)]
    return formats


def fitting_format(format: Format, columns: int) -> Format:
    """`format`, or what stands in for it when a row is not a whole number of its blocks."""
    candidates = (format, WRITABLE.get(_SMALLER_BLOCKS.get(format.name, "")), F16)
    return next(candidate for candidate in candidates if candidate and columns % candidate.block == 0)
