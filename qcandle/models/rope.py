"""Rotary positions and their scalings: from a config to GGUF, and from GGUF to each layer's frequencies."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qcandle.models.config_reader import ConfigReader
from qcandle.models.hyperparameters import Hyperparameters, layer_pattern
from qcandle.program.ops import Rope
from qcandle.quant.tensor import Tensor

DIVISORS = "rope_freqs.weight"
SHORT_DIVISORS = "rope_factors_short.weight"
LONG_DIVISORS = "rope_factors_long.weight"
TENSORS = (DIVISORS, SHORT_DIVISORS, LONG_DIVISORS)
"""Each holds a divisor for every frequency."""

_ORIGINAL = "rope.scaling.original_context_length"
_LOWEST_BASE = 1.001  # YaRN divides by its logarithm


def _frequencies(base: float, rotated: int) -> np.ndarray:
    return base ** (-np.arange(0, rotated - 1, 2) / rotated)


def _yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def from_config(config: ConfigReader, head_size: int) -> dict[str, Any]:
    """GGUF settings, and any of `TENSORS`. transformers 4 has `rope_scaling`, and 5 has `rope_parameters`."""
    scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
    if "full_attention" in parameters:
        parameters = parameters.section("full_attention")
    rope = scaling if scaling.values else parameters
    base, share = 10000.0, 1.0
    for place in (config, parameters, scaling):  # the last to state one decides
        base = place.number("rope_theta", base, low=_LOWEST_BASE)
        share = place.number("partial_rotary_factor", share, high=1)
    rotated, context = int(head_size * share), config.integer("max_position_embeddings", high=2**64)
    settings: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": rotated}

    key = "rope_type" if "rope_type" in rope else "type"
    kind = rope.choice(key, ["default", "linear", "llama3", "yarn", "longrope", "su"])
    if "factor" in rope:
        rope.text(key)  # a factor of no stated kind must not pass for no scaling
    if kind == "default":
        return settings
    if kind == "linear":
        return settings | {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    key = "original_max_position_embeddings"
    original = config.integer(key, rope.integer(key, context, low=2), low=2)
    if kind == "llama3":
        turns = _frequencies(base, rotated) * original / (2 * math.pi)
        return settings | {DIVISORS: _llama3_divisors(rope, turns)}
    factor = rope.number("factor", context / original)
    if kind == "yarn" and "long_factor" not in rope:  # early Phi-3 configs call LongRoPE yarn
        return settings | {_ORIGINAL: original} | _yarn_settings(rope, factor)
    magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    return settings | {
        "rope.scaling.type": "longrope",
        _ORIGINAL: original,
        "rope.scaling.attn_factor": rope.number("attention_factor", magnitude),
        SHORT_DIVISORS: np.array(rope.numbers("short_factor", rotated // 2)),
        LONG_DIVISORS: np.array(rope.numbers("long_factor", rotated // 2)),
    }


def _llama3_divisors(rope: ConfigReader, turns: np.ndarray) -> np.ndarray:
    """Pairs that make few `turns` over the original context are slowed, and those that make many are kept."""
    few = rope.number("low_freq_factor")
    many = rope.number("high_freq_factor", low=few)
    return 1 / np.interp(turns, [few, many], [1 / rope.number("factor"), 1])


def _yarn_settings(rope: ConfigReader, factor: float) -> dict[str, Any]:
    magnitude = usual = _yarn_magnitude(factor)
    strengths = [rope.number(key, 0, low=0) for key in ("mscale", "mscale_all_dim")]
    if all(strengths):
        magnitude = _yarn_magnitude(factor, strengths[0]) / _yarn_magnitude(factor, strengths[1])
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.attn_factor": rope.number("attention_factor", magnitude) / usual,  # on top of the usual one
        "rope.scaling.yarn_beta_fast": rope.number("beta_fast", 32),
        "rope.scaling.yarn_beta_slow": rope.number("beta_slow", 1),
        "rope.scaling.yarn_truncate": rope.flag("truncate", True),
    }


def default_context(settings: ConfigReader, hp: Hyperparameters, tensors: Mapping[str, Tensor]) -> int:
    """LongRoPE's long factors are worse on short texts, so they wait until a longer context is asked for."""
    return min(hp.context, settings.integer(_ORIGINAL)) if LONG_DIVISORS in tensors else hp.context


def for_layers(
    settings: ConfigReader, hp: Hyperparameters, tensors: Mapping[str, Tensor], context: int, interleaved: bool
) -> list[Rope | None]:
    if hp.rotated % 2:
        raise settings.error(f"RoPE turns pairs of values, so it cannot cover {hp.rotated} of each head")
    rope = local = _scaled(settings, hp, interleaved)
    name = DIVISORS
    if LONG_DIVISORS in tensors or SHORT_DIVISORS in tensors:
        name = LONG_DIVISORS if context > settings.integer(_ORIGINAL) else SHORT_DIVISORS
        if name not in tensors:
            raise settings.error(f"the tensor {name} is missing")
    if name in tensors:
        divisors = tensors[name].dequantize()
        if not (divisors >= 1e-6).all():
            raise settings.error(f"the tensor {name} should hold positive numbers, but holds {divisors.min()}")
        rope = local = replace(rope, frequencies=rope.frequencies / divisors)
    if "rope.freq_base_swa" in settings:
        base = settings.number("rope.freq_base_swa", low=_LOWEST_BASE)
        local = Rope(_frequencies(base, hp.rotated).astype(np.float32), interleaved)
    rotates = layer_pattern(settings, "attention.rope_pattern", hp.layers)
    return [(local if window else rope) if flag else None for flag, window in zip(rotates, hp.windows, strict=True)]


def _scaled(settings: ConfigReader, hp: Hyperparameters, interleaved: bool) -> Rope:
    kind = settings.choice("rope.scaling.type", ["linear", "none", "yarn", "longrope"])
    key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
    factor = settings.number(key) if kind != "none" and settings.number(key, 0, low=0) else 1.0
    base = settings.number("rope.freq_base", 10000, low=_LOWEST_BASE)
    magnitude = settings.number("rope.scaling.attn_factor", 1, high=100)
    slowed: np.ndarray | float = 1.0
    if kind == "yarn":
        slowed, magnitude = _yarn_ramp(settings, hp, base), magnitude * _yarn_magnitude(factor)
    frequencies = _frequencies(base, hp.rotated) * (1 - slowed + slowed / factor)
    return Rope(frequencies.astype(np.float32), interleaved, magnitude)


def _yarn_ramp(settings: ConfigReader, hp: Hyperparameters, base: float) -> np.ndarray:
    """0 for the pairs that turn more than `beta_fast` times over the original context, rising to 1 at `beta_slow`."""
    original = settings.integer(_ORIGINAL, hp.context)
    turns = [settings.number("rope.scaling.yarn_beta_fast", 32), settings.number("rope.scaling.yarn_beta_slow", 1)]
    first, last = (hp.rotated / 2 * math.log(original / (2 * math.pi * count), base) for count in turns)
    if settings.flag("rope.scaling.yarn_truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, hp.rotated - 1)
    return np.clip((np.arange(hp.rotated // 2) - first) / max(last - first, 1e-3), 0, 1)
