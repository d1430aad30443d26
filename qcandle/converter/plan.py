"""A type for each tensor of a model."""

import re
from collections import Counter
from collections.abc import Mapping

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.converter import mixes
from qcandle.loaders.model_file import ModelFile
from qcandle.quant import formats
from qcandle.quant.formats import F32, FORMATS, IQ3_S, MXFP4, FloatFormat, Format, GridFormat
from qcandle.quant.tensor import Tensor

Plan = dict[str, Format]

_FLOAT32 = re.compile(
    r"_norm\.|ffn_gate_inp|position_embd|token_types|ssm_conv1d|shortconv\.conv\."
    r"|time_mix_(first|w[12]|decay_w[12]|lerp_fused)\."
)
"""Matrices that are always F32. They are small, and everything depends on them."""

_UNQUANTIZED = {
    ".*": r"time_mix_(w0|[va][012]|g[12])\.|altup|laurel|per_layer_model_proj|attn_rel_b\.|ffn_gate_tid2eid"
    r"|engram_gate\.|indexer\.[kq]_proj\.|conv2d_spatial\.|conv_dw|^a\.conv1d\.|^a\.gen\.wav\.quant\.|a\.rvq\.codebook"
    r"|mm\.a\.code_embd|sam\.(pos_embd|neck\.|net_)|\.rel_pos|\.patch_(embd|merger)",
    "clip": r"^mm\.input_projection\.",  # llama.cpp transposes Gemma 3's, which it cannot do with blocks
    "whisper": r"enc\.conv1\.",  # 240 columns are no whole blocks
    "limite": r"attn_(ve_)?gate\.|mudd_",
    "inkling2|inkling2_loop": r"_(conv|clip|res_query)\.|attn_rel_bias\.|\.loop_",
    "zaya1": r"ffn_router_|cca_conv_grp",
    "metis16": r"^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd",
    "metis16|glm5-next|xing4_0": r"hc_",
    "kimi-k31|glm5-next": r"indexer\.(attn_q_b|attn_k|proj)",
    "glm5-next": r"indexer_compressor_(gate|ape)|(ssm_[fg]_[ab]|ssm_beta|attn_kv_a_mqa|attn_[kv]_b)\.",
    "vllm-decision2": r"^decision\.",
}
"""By architecture, the other matrices that llama-quantize leaves in the type that they have."""


def _always_float32(name: str, tensor: Tensor) -> bool:
    return tensor.rows <= 1 or not name.endswith(".weight") or bool(_FLOAT32.search(name))


def quantizable(file: ModelFile) -> dict[str, Tensor]:
    """The matrices that a mix applies to. Names and shapes decide, so the architecture need not be one that runs."""
    architecture = str(file.metadata.get("general.architecture"))
    kept = re.compile(
        "|".join(names for owners, names in _UNQUANTIZED.items() if re.fullmatch(owners, architecture, re.DOTALL))
    )
    return {name: t for name, t in file.tensors.items() if not (_always_float32(name, t) or kept.search(name))}


def trained_in_mxfp4(file: ModelFile, tensor: Tensor) -> bool:
    """Such a tensor is the original, so a larger type would gain nothing."""
    return tensor.format == MXFP4 and str(file.metadata.get("general.architecture")) == "gpt-oss"


def _unquantized_format(name: str, tensor: Tensor, mix: str) -> Format:
    if mix == mixes.COPY or tensor.format.name not in FORMATS:
        return tensor.format
    return F32 if mix == "F32" or tensor.format.block > 1 or _always_float32(name, tensor) else tensor.format


def parse_overrides(tensor_types: Mapping[str, str] | None) -> dict[re.Pattern[str], Format]:
    try:
        return {re.compile(pattern): formats.writable(name) for pattern, name in (tensor_types or {}).items()}
    except re.error as error:
        raise QcandleError(f"{error.pattern!r} is not a regular expression: {error}. Correct --tensor-type.") from None


def _warn_without_importance(new: set[Format]) -> None:
    """For the types that llama-quantize refuses without an importance matrix."""
    if coarse := sorted(format.name for format in new if isinstance(format, GridFormat) and format is not IQ3_S):
        log.warning(
            "A model loses much in %s unless its important weights are known. Add --calibrate or --imatrix.",
            ", ".join(coarse),
        )


def plan_types(
    file: ModelFile,
    mix: str,
    overrides: Mapping[re.Pattern[str], Format] = {},
    has_importance: bool = False,
    pure: bool = False,
) -> Plan:
    """The first of `overrides` found in a matrix's name decides its type. `pure` leaves out the mix's rules."""
    plan: Plan = {}
    fallbacks: Counter[str] = Counter()
    unused, matrices = set(overrides), quantizable(file)
    ruled = mix != mixes.COPY and not pure and not isinstance(mixes.base_format(mix), FloatFormat)
    preferred = mixes.preferred_formats(file, matrices, mix, has_importance) if ruled else {}
    for name, tensor in file.tensors.items():
        if not tensor.format.size:
            formats.running_form(tensor.format)  # refuses it by name
        if name not in matrices:
            plan[name] = _unquantized_format(name, tensor, mix)
            continue
        if matches := [pattern for pattern in overrides if pattern.search(name)]:
            wanted = overrides[matches[0]]
            unused -= set(matches)
        elif trained_in_mxfp4(file, tensor) and not pure:
            wanted = MXFP4
        elif ruled:
            wanted = preferred[name]
        else:
            wanted = tensor.format if mix == mixes.COPY else mixes.base_format(mix)
        plan[name] = mixes.fitting_format(wanted, tensor.columns)
        if plan[name] != tensor.format:
            formats.running_form(tensor.format)
        if plan[name] != wanted:
            fallbacks[f"{wanted} to {plan[name]}"] += 1
    for pattern in unused:
        log.warning("No matrix's name matches %r, so it changes nothing. --dry-run lists the names.", pattern.pattern)
    if fallbacks:
        changes = ", ".join(f"{count} from {change}" for change, count in fallbacks.most_common())
        log.warning("%s: matrices whose rows are not whole blocks fall back to a larger type: %s.", mix, changes)
    if not has_importance:
        _warn_without_importance({format for name, format in plan.items() if format != file.tensors[name].format})
    return plan
