"""Multi-head latent attention (DeepSeek-V2, 2024): its settings, its weights and its ops.

Each head's keys and values are products of one latent vector. Those matrices are absorbed: the keys' is applied to the
queries, and the values' to the result. So all heads attend to one key, which is the rotated part and then the latent.
"""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from qcandle.models import rope, transforms
from qcandle.models.architecture import Architecture, Weight, Weights
from qcandle.models.config_reader import MOST, ConfigReader
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.program.state import KVCache
from qcandle.quant.formats import F16
from qcandle.quant.tensor import Tensor

_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"  # in these files, a tenth of `mscale_all_dim`


def from_config(config: ConfigReader) -> dict[str, Any]:
    config.choice("rope_interleave", [True])
    rank, rotated = config.integer("kv_lora_rank"), config.integer("qk_rope_head_dim", high=MOST)
    settings = rope.from_config(config, rotated)
    scaling = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    if settings.get("rope.scaling.type") == "yarn" and (strength := scaling.positive("mscale_all_dim")):
        settings["rope.scaling.attn_factor"] *= rope.yarn_magnitude(settings["rope.scaling.factor"])
        settings[_LOG_MULTIPLIER] = strength / 10
    return settings | {
        "attention.q_lora_rank": config.integer("q_lora_rank", 0, low=0),
        "attention.kv_lora_rank": rank,
        "attention.head_count_kv": 1,
        "attention.key_length": rank + rotated,
        "attention.value_length": rank,
        "attention.key_length_mla": config.integer("qk_nope_head_dim") + rotated,
        "attention.value_length_mla": config.integer("v_head_dim"),
    }


class LatentAttention:
    def __init__(self, model: Architecture) -> None:
        settings, self._width, self._eps = model.settings, model.width, model.eps
        settings.choice("attention.causal", [True])
        settings.choice("attention.temperature_scale", [0])
        self.heads = settings.integer("attention.head_count", high=MOST)
        self.q_rank = settings.integer("attention.q_lora_rank", 0, low=0)
        self.rank = settings.integer("attention.kv_lora_rank", high=MOST)
        suffix = "_mla" if "attention.key_length_mla" in settings else ""  # files with attn_kv_b lack it
        self.key_size = settings.integer(f"attention.key_length{suffix}", high=MOST)
        self.value_size = settings.integer(f"attention.value_length{suffix}", high=MOST)
        self.rotated = settings.integer("rope.dimension_count", high=self.key_size - 1)
        self.unrotated, self.scale = self.key_size - self.rotated, self.key_size**-0.5
        strength = 10 * settings.number(_LOG_MULTIPLIER, 0, low=0, high=10)
        if strength and settings.text("rope.scaling.type", "") == "yarn":  # then it scales whole scores, and not RoPE
            self.scale *= rope.yarn_magnitude(settings.positive("rope.scaling.factor"), strength) ** 2
            model = copy.copy(model)
            model.settings = replace(settings, values={**settings.values, _LOG_MULTIPLIER: 1.0})
        self.rotary = rope.Rotary(model, self.rotated, interleaved=True)

    def weights(self) -> list[Weight]:
        heads, width, rank, sizes = self.heads, self._width, self.rank, (self.unrotated, self.value_size)

        def keys(fused: Tensor) -> Tensor:
            rows = _as_floats(transforms.gather(sizes, 0)(fused))
            parts = (rows.slice(start, start + self.unrotated) for start in range(0, rows.rows, self.unrotated))
            return Tensor.stack([transforms.transpose(part) for part in parts])

        def values(fused: Tensor) -> Tensor:
            return replace(transforms.gather(sizes, 1)(fused), shape=(heads, self.value_size, rank))

        queries = [Weight("attn_q", "self_attn.q_proj", (heads * self.key_size, width))]
        if self.q_rank:
            queries = [
                Weight("attn_q_a", "self_attn.q_a_proj", (self.q_rank, width), bias="optional"),
                Weight("attn_q_a_norm", "self_attn.q_a_layernorm", (self.q_rank,)),
                Weight("attn_q_b", "self_attn.q_b_proj", (heads * self.key_size, self.q_rank)),
            ]
        fused = Weight("", "self_attn.kv_b_proj", (), source_shape=(heads * sum(sizes), rank), legacy="attn_kv_b")
        return [
            *queries,
            Weight("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", (rank + self.rotated, width), bias="optional"),
            Weight("attn_kv_a_norm", "self_attn.kv_a_layernorm", (rank,)),
            replace(fused, name="attn_k_b", shape=(heads, rank, self.unrotated), transform=keys),
            replace(fused, name="attn_v_b", shape=(heads, self.value_size, rank), transform=values),
            Weight("attn_output", "self_attn.o_proj", (width, heads * self.value_size), bias="optional"),
        ]

    def __call__(self, g: Graph, block: Weights, x: Node) -> Node:
        q, kv = g.linears(x, block.attn_q_a if self.q_rank else block.attn_q, block.attn_kv_a_mqa)
        if self.q_rank:
            q = g.linear(g.rms_norm(q, block.attn_q_a_norm, self._eps), block.attn_q_b)
        (q, q_rope), (latent, k_rope) = g.split(q, self.unrotated, self.rotated), g.split(kv, self.rank, self.rotated)
        q = g.concatenate(q_rope, g.head_linear(q, block.attn_k_b.weight), self.heads)
        k = g.concatenate(k_rope, g.rms_norm(latent, block.attn_kv_a_norm, self._eps))
        cache = KVCache(1, self.rotated + self.rank, self.rank, latent=True)
        mixed = g.attention(q, k, None, cache, rope=self.rotary.for_layer(block, local=False), scale=self.scale)
        return g.linear(g.head_linear(mixed, block.attn_v_b.weight), block.attn_output)


def _as_floats(matrix: Tensor) -> Tensor:
    """Blocks cannot be transposed, and quantizing them again would add to the error."""
    if matrix.format.block == 1:
        return matrix
    return Tensor(F16, matrix.shape, lambda *rows: matrix.floats(*rows).astype("<f2").view(np.uint8), matrix.release)
