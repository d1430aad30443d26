"""Qwen3.5's tower: a ViT that takes an image near its own size, with RoPE over rows and columns."""

import math
from typing import Any

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.models import configs
from qcandle.models.architecture import Weight, Weights
from qcandle.models.config_reader import ConfigReader
from qcandle.models.vision.tower import MERGE, Tower, vit_settings
from qcandle.program.functions import gelu
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.quant.tensor import Tensor

_CONFIG = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
_MOST_TOKENS, _FEW_TOKENS = 4096, 256  # as in llama.cpp; checkpoints allow 16,384
_WIDEST = 200  # ratio of an image's sides


class QwenTower(Tower):
    name, readers = "qwen3vl_merger", ("qwen35", "qwen35moe")
    model_types = {"qwen3_5": _CONFIG, "qwen3_5_moe": _CONFIG}
    markers, stand_in = ("<|vision_start|>", "<|vision_end|>"), "<|image_pad|>"
    placeholder = stand_in.join(markers)
    sources, layer_source = r"visual\.(.*)", "blocks.{}"

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings.with_defaults({MERGE: settings.integer("spatial_merge_size", 2)}))
        self._table_side = settings.integer("image_size") // self.patch
        self._least = settings.integer("image_min_pixels", 64 * self.side**2)
        self._most = min(settings.integer("image_max_pixels", 1 << 30, low=self.side**2), _MOST_TOKENS * self.side**2)

    @classmethod
    def from_configs(cls, config: ConfigReader, vision: ConfigReader, processor: ConfigReader) -> dict[str, Any]:
        vision.choice("hidden_act", configs.GELU)
        vision.choice("temporal_patch_size", [2])
        vision.section("rope_parameters").choice("rope_theta", [10000])
        settings = vit_settings(configs.renamed(vision, num_hidden_layers="depth", num_attention_heads="num_heads"))
        patch, merged, size = settings["patch_size"], vision.integer("spatial_merge_size", 2), processor.section("size")
        most = _MOST_TOKENS * (patch * merged) ** 2
        least = size.integer("shortest_edge", 64 * (patch * merged) ** 2)
        return settings | {
            "image_size": math.isqrt(vision.integer("num_position_embeddings", 2304)) * patch,
            "spatial_merge_size": merged,
            "image_min_pixels": processor.integer("min_pixels", least),
            "image_max_pixels": min(processor.integer("max_pixels", size.integer("longest_edge", most)), most),
        }

    def arranged(self, tensors: dict[str, Tensor]) -> None:
        """The convolution spans two frames of a video, and GGUF has a tensor for each."""
        name = "patch_embed.proj.weight"
        if name in tensors and tensors[name].shape[2:3] == (2,):
            tensors[name], tensors[f"{name}.1"] = map(Tensor.from_floats, np.moveaxis(tensors[name].dequantize(), 2, 0))

    @property
    def most_tokens(self) -> int:
        least = min(self._least, self._most) // self.side**2 + 1  # a small image's sides are then rounded up
        return max(self._most // self.side**2, least + 2 * math.isqrt(_WIDEST * least), _WIDEST)

    def grid(self, width: int, height: int, small: bool) -> tuple[int, int]:
        """The nearest whole tokens, or those of the image scaled to be within the limits on its area."""
        if max(width, height) > _WIDEST * min(width, height):
            raise QcandleError(f"An image of {width} x {height} is too narrow: at most {_WIDEST} to 1 fits. Crop it.")
        most = min(self._most, _FEW_TOKENS * self.side**2) if small else self._most
        least, sides = min(self._least, most), np.array([height, width])
        tokens = np.rint(sides / self.side)
        if tokens.prod() * self.side**2 > most:
            tokens = np.floor(sides / math.sqrt(width * height / most) / self.side).clip(1)
        elif tokens.prod() * self.side**2 < least:
            tokens = np.ceil(sides * math.sqrt(least / (width * height)) / self.side)
        return int(tokens[0]), int(tokens[1])

    def weights(self) -> list[Weight]:
        merged, kernel = self.merged**2 * self.width, self.patch_weight("patch_embed.proj")
        return [
            kernel,
            Weight("patch_embd.weight.1", "patch_embed.proj.weight.1", kernel.shape, array=True, exact=True),
            Weight("position_embd", "pos_embed", (self._table_side**2, self.width), array=True),
            Weight("post_ln", "merger.norm", (self.width,), bias="required"),
            Weight("mm.0", "merger.linear_fc1", (merged, merged), bias="required"),
            Weight("mm.2", "merger.linear_fc2", (self.text_width, merged), bias="required"),
        ]

    def layer_weights(self, layer: int) -> list[Weight]:
        parts = dict.fromkeys(("attn_q", "attn_k", "attn_v"), self.width)
        fused = Weight("attn_qkv", "attn.qkv", (3 * self.width, self.width), bias="required", parts=parts)
        others = {"attn_out": "attn.proj", "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
        return [fused, *self.vit_weights(ln1="norm1", ln2="norm2", **others)]

    def positions(self, w: Weights, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The square table is stretched over the image, bilinearly and corner to corner."""
        side = self._table_side
        table = w.position_embd.reshape(side, side, -1)
        for count in (rows.max() + 1, columns.max() + 1):
            lower, share = np.divmod(np.linspace(0, side - 1, count, dtype=np.float32), 1)
            below, above = table[lower.astype(int)], table[np.minimum(lower + 1, side - 1).astype(int)]
            table = (below + (above - below) * share[:, None, None]).swapaxes(0, 1)
        return table[rows, columns]

    def vision(self, g: Graph, w: Weights) -> Node:
        """An image counts as two equal frames."""
        x = self.embed(g, w.patch_embd + w.patch_embd_weight_1, w.patch_embd_bias)
        return self.encode(g, w, x, self.axial_rope(10000, (1, 2), interleaved=False))

    def projector(self, g: Graph, w: Weights) -> Node:
        return g.linear(gelu(g.linear(g.input("merged", self.merged**2 * self.width), w.mm_0)), w.mm_2)
