"""Gemma 4's towers, which scale an image to a set number of tokens and keep its shape.

One is a transformer like the text model. The unified model's has no layers: it only normalizes and projects patches.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from qcandle.models import configs, transforms
from qcandle.models.architecture import LAYER_NORM_EPS, Weight, Weights
from qcandle.models.config_reader import MOST, ConfigReader
from qcandle.models.gemma import geglu
from qcandle.models.vision.tower import MERGE, Tower, vit_settings
from qcandle.program.functions import maximum, minimum
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.quant.tensor import Tensor

_CONFIG = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12}
_CONFIG |= {"patch_size": 16, "head_dim": 64}
_TOKENS, _FEW_TOKENS = "image_max_tokens", 70
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_LARGEST = float(np.finfo(np.float32).max)
_NORMS = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}


class _Gemma4(Tower):
    readers, pools = ("gemma4",), True
    defaults = {MERGE: 3, _TOKENS: 280}
    placeholder, markers, stand_in = "<|image|>", ("<|image>", "<image|>"), "<pad>"
    table_rows = 1  # of position embeddings. No setting gives it, so `upgrade` reads it from the tensor

    @classmethod
    def from_configs(cls, config: ConfigReader, vision: ConfigReader, processor: ConfigReader) -> dict[str, Any]:
        """llama.cpp wants an image size, which it does not use."""
        merged, tokens = vision.integer("pooling_kernel_size", 3), processor.integer("max_soft_tokens", 280)
        colours = {} if processor.flag("do_normalize", False) else {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
        return {"image_size": 224, MERGE: merged, _TOKENS: tokens, **colours}

    @property
    def most_tokens(self) -> int:
        return self.settings.integer(_TOKENS, high=MOST)

    def grid(self, width: int, height: int, small: bool) -> tuple[int, int]:
        tokens = min(self.most_tokens, _FEW_TOKENS) if small else self.most_tokens
        scale = math.sqrt(tokens * self.side**2 / (width * height))
        rows, columns = (int(scale * length / self.side) for length in (height, width))
        strip = min(max(width, height) // min(width, height), tokens)
        return (rows, columns) if rows and columns else (strip, 1) if rows else (1, strip)

    def upgrade(self, tensors: dict[str, Tensor]) -> None:
        if table := tensors.get("position_embd.weight"):
            self.table_rows = table.rows // 2
            if self.table_rows < self.most_tokens * self.merged:
                raise self.settings.error(f"{self.table_rows} position embeddings are too few for {_TOKENS}")

    def weights(self) -> list[Weight]:
        return [
            Weight("position_embd", "position_table", (2, self.table_rows, self.width), array=True),
            Weight("mm.input_projection", "embedding_projection", (self.text_width, self.width)),
        ]

    def positions(self, w: Weights, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return w.position_embd[0, columns] + w.position_embd[1, rows]

    def project(self, g: Graph, w: Weights, x: Node) -> Node:
        return g.linear(g.rms_norm(x, np.ones(self.width, np.float32), self.eps), w.mm_input_projection)


def _channels_first(tensor: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """A checkpoint has a patch's values pixel by pixel, and GGUF channel by channel."""
    values = tensor.dequantize().reshape(tensor.rows, -1, 3).swapaxes(1, 2)
    return Tensor.from_floats(values.reshape(shape or tensor.shape))


class Gemma4Tower(_Gemma4):
    name, model_types = "gemma4v", {"gemma4": _CONFIG}
    sources = r"(?:vision_tower|embed_vision)\.(.*)"

    @classmethod
    def from_configs(cls, config: ConfigReader, vision: ConfigReader, processor: ConfigReader) -> dict[str, Any]:
        vision.choice("hidden_activation", configs.GELU)
        vision.section("rope_parameters").choice("rope_theta", [100])
        vision.choice("num_key_value_heads", [vision.integer("num_attention_heads")])
        sizes = vit_settings(vision, "rms_norm_eps") | {"attention.head_dim": vision.integer("head_dim")}
        return super().from_configs(config, vision, processor) | sizes

    @classmethod
    def plain_name(cls, name: str) -> str:
        table = "patch_embedder.position_embedding_table"
        return "position_table.weight" if name == table else name.replace(".linear.", ".")

    def arranged(self, tensors: dict[str, Tensor]) -> None:
        self.upgrade({"position_embd.weight": table} if (table := tensors.get("position_table.weight")) else {})
        name = "patch_embedder.input_proj.weight"
        if name in tensors and tensors[name].shape == (self.width, 3 * self.patch**2):
            tensors[name] = _channels_first(tensors[name], (self.width, 3, self.patch, self.patch))
        for name in [name for name in tensors if name.endswith(_BOUNDS)]:  # scalars, which may be infinite
            tensors[name] = Tensor.from_floats(tensors[name].dequantize().ravel().clip(-_LARGEST, _LARGEST))

    def weights(self) -> list[Weight]:
        statistics = [
            Weight(name, name, (self.width,), optional=True, exact=True) for name in ("std_bias", "std_scale")
        ]
        return [*super().weights(), self.patch_weight("patch_embedder.input_proj", None), *statistics]

    def layer_weights(self, layer: int) -> list[Weight]:
        inner, width = self.heads * self.head_size, self.width
        matrices = [Weight(f"attn_{part}", f"self_attn.{part}_proj", (inner, width)) for part in "qkv"]
        matrices += [Weight(f"ffn_{part}", f"mlp.{part}_proj", (self.hidden, width)) for part in ("gate", "up")]
        matrices += [Weight("attn_out", "self_attn.o_proj", (width, inner))]
        matrices += [Weight("ffn_down", "mlp.down_proj", (width, self.hidden))]
        return [
            *matrices,
            *(Weight(name, source, (width,)) for name, source in _NORMS.items()),
            *(Weight(f"attn_{part}_norm", f"self_attn.{part}_norm", (self.head_size,)) for part in "qk"),
            *(
                Weight(f"{row.name}.{bound}", f"{row.source}.{bound}", (1,), optional=True, exact=True)
                for row in matrices
                for bound in _BOUNDS
            ),
        ]

    def vision(self, g: Graph, w: Weights) -> Node:
        """Each half of a head is rotated on its own. Reordering the queries and keys makes neighbours of the pairs."""
        rope, ones = self.axial_rope(100, (2, 1), interleaved=True), np.ones(self.head_size, np.float32)
        paired = transforms.interleave(self.head_size // 2, self.head_size // 2)
        x = self.embed(g, 2 * w.patch_embd, -w.patch_embd.sum((1, 2, 3)))  # it takes 2 * pixel - 1
        for block in g.layers(w.blocks):
            block.attn_q, block.attn_k = (replace(m, weight=paired(m.weight)) for m in (block.attn_q, block.attn_k))
            norms = [paired(Tensor.from_floats(n)).dequantize() for n in (block.attn_q_norm, block.attn_k_norm)]
            made = _clipped_linears(g, block, g.rms_norm(x, block.ln1, self.eps), "attn_q", "attn_k", "attn_v")
            q, k, v = (g.rms_norm(each, norm, self.eps) for each, norm in zip(made, [*norms, ones], strict=True))
            h = g.attention(q, k, v, self.cache, rope=rope, scale=1.0, causal=False)
            x = x + g.rms_norm(_clipped_linears(g, block, h, "attn_out")[0], block.attn_post_norm, self.eps)
            h = geglu(*_clipped_linears(g, block, g.rms_norm(x, block.ln2, self.eps), "ffn_gate", "ffn_up"))
            x = x + g.rms_norm(_clipped_linears(g, block, h, "ffn_down")[0], block.ffn_post_norm, self.eps)
        return x

    def projector(self, g: Graph, w: Weights) -> Node:
        x = g.input("merged", self.width) * self.width**0.5
        if w.std_bias is not None and w.std_scale is not None:
            x = (x - w.std_bias) * w.std_scale
        return self.project(g, w, x)


def _clipped_linears(g: Graph, block: Weights, x: Node, *names: str) -> list[Node]:
    """The small models clip each matrix's input and output. Those with the same bounds share their input."""

    def bounds(name: str, side: str) -> tuple[float, ...]:
        stored = (getattr(block, f"{name}_{side}_{end}") for end in ("min", "max"))
        return tuple(s * _LARGEST if v is None else float(v[0]) for v, s in zip(stored, (-1, 1), strict=True))

    def clipped(x: Node, low: float, high: float) -> Node:
        if low <= -_LARGEST and high >= _LARGEST:
            return x
        lows, highs = (np.full(x.width, bound, np.float32) for bound in (low, high))  # constants would each be compiled
        return minimum(maximum(x, lows), highs)

    products: dict[str, Node] = {}
    for limits in dict.fromkeys(bounds(name, "input") for name in names):
        group = [name for name in names if bounds(name, "input") == limits]
        products |= zip(group, g.linears(clipped(x, *limits), *(getattr(block, name) for name in group)), strict=True)
    return [clipped(products[name], *bounds(name, "output")) for name in names]


class Gemma4Unified(_Gemma4):
    name, model_types = "gemma4uv", {"gemma4_unified": {"patch_size": 16, "mm_embed_dim": 3840}}
    sources = r"(?:vision_embedder|embed_vision)\.(?:multimodal_embedder\.)?(.*)"

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.patch, self.merged = self.side, 1

    @classmethod
    def from_configs(cls, config: ConfigReader, vision: ConfigReader, processor: ConfigReader) -> dict[str, Any]:
        return super().from_configs(config, vision, processor) | {
            **dict.fromkeys(("feed_forward_length", "block_count", "attention.head_count"), 0),
            "patch_size": vision.integer("patch_size"),
            "embedding_length": vision.integer("mm_embed_dim"),
            LAYER_NORM_EPS: vision.number("rms_norm_eps", 1e-6, low=0, high=1),
        }

    def arranged(self, tensors: dict[str, Tensor]) -> None:
        if "pos_embedding" in tensors and len(tensors["pos_embedding"].shape) == 3:
            table = Tensor.from_floats(tensors.pop("pos_embedding").dequantize().swapaxes(0, 1))
            tensors["position_table.weight"] = table
            self.upgrade({"position_embd.weight": table})
        for name in ("patch_dense.weight", "patch_ln1.weight", "patch_ln1.bias"):
            if name in tensors and tensors[name].columns == 3 * self.patch**2:
                tensors[name] = _channels_first(tensors[name])

    def weights(self) -> list[Weight]:
        values = 3 * self.patch**2
        return [
            *super().weights(),
            Weight("patch_norm.1", "patch_ln1", (values,), bias="required"),
            Weight("patch_embd", "patch_dense", (self.width, values), bias="required"),
            Weight("patch_norm.2", "patch_ln2", (self.width,), bias="required"),
            Weight("patch_norm.3", "pos_norm", (self.width,), bias="required"),
        ]

    def vision(self, g: Graph, w: Weights) -> Node:
        x = g.layer_norm(g.input("patches", 3 * self.patch**2), w.patch_norm_1, w.patch_norm_1_bias, 1e-5)
        x = g.layer_norm(g.linear(x, w.patch_embd), w.patch_norm_2, w.patch_norm_2_bias, 1e-5)
        return g.layer_norm(x + g.input("positions", self.width), w.patch_norm_3, w.patch_norm_3_bias, 1e-5)

    def projector(self, g: Graph, w: Weights) -> Node:
        return self.project(g, w, g.input("merged", self.width))
