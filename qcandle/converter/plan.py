"""A type for each tensor of a model."""

import re
from collections import Counter
from collections.abc import Mapping

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.converter import mixes
from qcandle.loaders.model_file import ModelFile
from qcandle.quant import formats
from qcandle.quant.formats import F32, FORMATS, FloatFormat, Format
from qcandle.quant.tensor import Tensor

Plan = dict[str, Format]

_KEPT_PRECISE = re.compile(r"_norm\.|ffn_gate_inp|position_embd|token_types|ssm_conv1d")
"""They are small, and everything depends on them."""


def quantizable(name: str, tensor: Tensor) -> bool:
    return tensor.rows > 1 and name.endswith(".weight") and not _KEPT_PRECISE.search(name)


def parse_overrides(tensor_types: Mapping[str, str] | None) -> dict[re.Pattern[str], Format]:
    try:
        return {re.compile(pattern): formats.writable(name) for pattern, name in (tensor_types or {}).items()}
    except re.error as error:
        raise QcandleError(f"{error.pattern!r} is not a regular expression: {error}. Correct --tensor-type.") from None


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
    unused = set(overrides)
    for name, tensor in file.tensors.items():
        if not tensor.format.size:
            formats.running_form(tensor.format)  # refuses it by name
        if not quantizable(name, tensor):
            plan[name] = tensor.format if mix == mixes.COPY or tensor.format.name not in FORMATS else F32
            continue
        if matches := [pattern for pattern in overrides if pattern.search(name)]:
            wanted = overrides[matches[0]]
            unused -= set(matches)
        elif mix == mixes.COPY:
            wanted = tensor.format
        elif pure or isinstance(mixes.base_format(mix), FloatFormat):
            wanted = mixes.base_format(mix)
        else:
            wanted = mixes.preferred_format(file, name, mix, has_importance)
        plan[name] = mixes.fitting_format(wanted, tensor.columns)
        if plan[name] != tensor.format:
            formats.running_form(tensor.format)
        if plan[name] != wanted:
            fallbacks[f"{wanted} to {plan[name]}"] += 1
    for pattern in unused:
        log.warning("No matrix's name matches %r, so it changes nothing. --dry-run lists the names.", pattern.pattern)
    if fallbacks:
        changes = ", ".join(f"{count} from {change}" for change, count in fallbacks.most_common())
        log.warning("Some matrices have rows that are not whole blocks, and fall back to a larger type: %s.", changes)
    return plan
