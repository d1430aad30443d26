"""Rotary positions and their scalings: from a config to GGUF, and from GGUF to each layer's frequencies."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from qcandle.models.architecture import Architecture, Weight, Weights
from qcandle.models.config_reader import ConfigReader
from qcandle.program.ops import Rope

DIVISORS = "rope_freqs.weight"
SHORT_DIVISORS = "rope_factors_short.weight"
LONG_DIVISORS = "rope_factors_long.weight"
TENSORS = (DIVISORS, SHORT_DIVISORS, LONG_DIVISORS)
"""Each holds a divisor for every frequency."""

ORIGINAL = "rope.scaling.original_context_length"
_LOWEST_BASE = 1.001  # YaRN divides by its logarithm
_UNROTATED = 1e30  # the divisor by which GGUF marks a pair that is left as it is


def _frequencies(base: float, rotated: int) -> np.ndarray:
    return base ** (-np.arange(0, rotated - 1, 2) / rotated)


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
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
    kind = rope.choice(key, ["default", "linear", "llama3", "yarn", "longrope", "su", "proportional"])
    if "factor" in rope:
        rope.text(key)  # a factor of no stated kind must not pass for no scaling
    if kind == "default":
        return settings
    if kind == "proportional":  # the frequencies are spread over the whole head, and only the highest are used
        divisors = np.where(np.arange(head_size // 2) < rotated // 2, rope.number("factor", 1), _UNROTATED)
        return settings | {"rope.dimension_count": head_size, DIVISORS: divisors}
    if kind == "linear":
        return settings | {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    key = "original_max_position_embeddings"
    original = config.integer(key, rope.integer(key, context, low=2), low=2)
    if kind == "llama3":
        turns = _frequencies(base, rotated) * original / (2 * math.pi)
        return settings | {DIVISORS: _llama3_divisors(rope, turns)}
    factor = rope.number("factor", context / original)
    if kind == "yarn" and "long_factor" not in rope:  # early Phi-3 configs call LongRoPE yarn
        return settings | {ORIGINAL: original} | _yarn_settings(rope, factor)
    magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    return settings | {
        "rope.scaling.type": "longrope",
        ORIGINAL: original,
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
    magnitude = usual = yarn_magnitude(factor)
    strengths = [rope.number(key, 0, low=0) for key in ("mscale", "mscale_all_dim")]
    if all(strengths):
        magnitude = yarn_magnitude(factor, strengths[0]) / yarn_magnitude(factor, strengths[1])
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.attn_factor": rope.number("attention_factor", magnitude) / usual,  # on top of the usual one
        "rope.scaling.yarn_beta_fast": rope.number("beta_fast", 32),
        "rope.scaling.yarn_beta_slow": rope.number("beta_slow", 1),
        "rope.scaling.yarn_truncate": rope.flag("truncate", True),
    }


class Rotary:
    """The RoPE settings of a file. It turns the first `size` values of each head, whose key ends in `suffix`."""

    def __init__(self, model: Architecture, head_size: int, interleaved: bool, suffix: str = "") -> None:
        self._settings, self._context, self.interleaved = model.settings, model.context, interleaved
        self.size = model.settings.integer(f"rope.dimension_count{suffix}", head_size, high=head_size)
        if self.size % 2:
            raise model.settings.error(f"RoPE turns pairs of values, so it cannot cover {self.size} of each head")
        self._rotates = model.settings.layer_flags("attention.rope_pattern", model.stored_layers)
        self.axes: np.ndarray | None = None  # see `Rope`
        self._ropes: dict[bool, Rope] = {}  # layers that share one share its table of angles

    def for_layer(self, block: Weights, local: bool) -> Rope | None:
        """Sliding-window layers are `local`, and may have a base of their own and no scaling."""
        local = local and "rope.freq_base_swa" in self._settings
        if local not in self._ropes:
            self._ropes[local] = self._local() if local else self._divided(self._scaled(), block.model)
        return self._ropes[local] if self._rotates[block.layer] else None

    def _local(self) -> Rope:
        base = self._settings.number("rope.freq_base_swa", low=_LOWEST_BASE)
        return Rope(_frequencies(base, self.size).astype(np.float32), self.interleaved)

    def _divided(self, rope: Rope, w: Weights) -> Rope:
        settings, name = self._settings, DIVISORS
        if w.rope_factors_long is not None or w.rope_factors_short is not None:
            name = LONG_DIVISORS if w.context > settings.integer(ORIGINAL) else SHORT_DIVISORS
        if (divisors := getattr(w, name.removesuffix(".weight"))) is None:
            if name != DIVISORS:
                raise settings.error(f"the tensor {name} is missing")
            return rope
        if not (divisors >= 1e-6).all():
            raise settings.error(f"the tensor {name} should hold positive numbers, but holds {divisors.min()}")
        return replace(rope, frequencies=np.where(divisors < _UNROTATED / 2, rope.frequencies / divisors, 0))

    def _scaled(self) -> Rope:
        settings = self._settings
        kind = settings.choice("rope.scaling.type", ["linear", "none", "yarn", "longrope"])
        key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
        factor = (settings.positive(key) if kind != "none" else 0) or 1.0
        base = settings.number("rope.freq_base", 10000, low=_LOWEST_BASE)
        magnitude = settings.number("rope.scaling.attn_factor", 1, high=100)
        slowed: np.ndarray | float = 1.0
        if kind == "yarn":
            slowed, magnitude = self._yarn_ramp(base), magnitude * self._yarn_magnitude(factor)
        frequencies = _frequencies(base, self.size) * (1 - slowed + slowed / factor)
        return Rope(frequencies.astype(np.float32), self.interleaved, magnitude, self.axes)

    def _yarn_magnitude(self, factor: float) -> float:
        """llama.cpp's converter also stores a multiplier of vLLM's, which is below 1, in place of a stated one."""
        stated = self._settings.number("rope.scaling.yarn_attn_factor", 0, low=0, high=100)
        divisor = yarn_magnitude(factor, self._settings.number("rope.scaling.yarn_log_multiplier", 0, low=0, high=100))
        return stated if stated >= 1 else yarn_magnitude(factor) / divisor

    def _yarn_ramp(self, base: float) -> np.ndarray:
        """0 for the pairs that turn over `beta_fast` times in the original context, rising to 1 at `beta_slow`."""
        settings = self._settings
        original = settings.integer(ORIGINAL, self._context)
        turns = [settings.number("rope.scaling.yarn_beta_fast", 32), settings.number("rope.scaling.yarn_beta_slow", 1)]
        first, last = (self.size / 2 * math.log(original / (2 * math.pi * count), base) for count in turns)
        if settings.flag("rope.scaling.yarn_truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.size - 1)
        return np.clip((np.arange(self.size // 2) - first) / max(last - first, 1e-3), 0, 1)


def switched_off(settings: ConfigReader) -> ConfigReader:
    """For attention with no RoPE, whose queries and keys llama.cpp's converter interleaves all the same."""
    return replace(settings, values={**settings.values, "attention.rope_pattern": 1, "rope.dimension_count": None})


def weights(rotary: Rotary | None) -> list[Weight]:
    """The rows for `TENSORS`. They come from a checkpoint's config, and not from its tensors."""
    names = [name.removesuffix(".weight") for name in TENSORS]
    return [Weight(name, "", (rotary.size // 2,), optional=True) for name in names] if rotary else []


def default_context(model: Architecture, w: Weights) -> int:
    """LongRoPE's long factors are worse on short texts, so they wait until a longer context is asked for."""
    return model.context if w.rope_factors_long is None else min(model.context, model.settings.integer(ORIGINAL))
