"""SigLIP's ViT on square tiles of one size, as SmolVLM and Gemma 3 use it."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from qcandle.models import configs
from qcandle.models.architecture import Weight, Weights
from qcandle.models.config_reader import ConfigReader
from qcandle.models.transforms import plus_one
from qcandle.models.vision.tower import BILINEAR, LANCZOS, LONGEST_SIDE, MERGE, Layout, Tower, vit_settings
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.program.ops import Dense
from qcandle.quant.tensor import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

_SIGLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_SIGLIP |= {"image_size": 224, "patch_size": 16}
_IDEFICS = _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_WHOLE = "preproc_image_size"


class _Siglip(Tower):
    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.size = settings.integer("image_size", high=LONGEST_SIDE)  # of a tile's side
        if self.size % self.side:
            raise settings.error(f"tiles of {self.size} pixels cannot be cut into tokens of {self.side}")

    @classmethod
    def from_configs(cls, config: ConfigReader, vision: ConfigReader, processor: ConfigReader) -> dict[str, Any]:
        vision.choice("hidden_act", configs.GELU)
        return vit_settings(vision) | {"image_size": vision.integer("image_size")}

    @property
    def most_tokens(self) -> int:
        return (self.size // self.side) ** 2

    def grid(self, width: int, height: int, small: bool) -> tuple[int, int]:
        return (self.size // self.side,) * 2

    def upgrade(self, tensors: dict[str, Tensor]) -> None:
        """Early files call the up matrix down, and the down matrix up."""
        if (down := tensors.get("blk.0.ffn_down.weight")) and down.columns == self.width != self.hidden:
            swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
            renamed = {".".join(swap.get(part, part) for part in name.split(".")): t for name, t in tensors.items()}
            tensors.clear()
            tensors |= renamed

    def weights(self) -> list[Weight]:
        patches = (self.size // self.patch) ** 2
        return [
            self.patch_weight("embeddings.patch_embedding"),
            Weight("position_embd", "embeddings.position_embedding", (patches, self.width), array=True),
            Weight("post_ln", "post_layernorm", (self.width,), bias="required"),
        ]

    def layer_weights(self, layer: int) -> list[Weight]:
        parts = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_out": "out_proj"}
        attention = {name: f"self_attn.{source}" for name, source in parts.items()}
        return self.vit_weights(ln1="layer_norm1", **attention, ln2="layer_norm2", ffn_up="mlp.fc1", ffn_down="mlp.fc2")

    def positions(self, w: Weights, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return w.position_embd[rows * (self.size // self.patch) + columns]

    def vision(self, g: Graph, w: Weights) -> Node:
        return self.encode(g, w, self.embed(g, w.patch_embd, w.patch_embd_bias))


class SmolVlmTower(_Siglip):
    """An image is scaled up to a whole number of tiles, which are followed by a small copy of all of it."""

    name, readers, resampling = "idefics3", ("llama",), LANCZOS
    model_types = {"idefics3": _IDEFICS, "smolvlm": _IDEFICS}
    defaults = {MERGE: 2}
    placeholder = stand_in = "<image>"
    markers = ("<fake_token_around_image>",) * 2
    sources = r"(?:vision_model|connector)\.(.*)"

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self._longest = min(settings.integer(_WHOLE, self.size), LONGEST_SIDE)
        if self._longest > 64 * self.size:
            raise settings.error(f"{self._longest} pixels would take too many tiles of {self.size}")

    @classmethod
    def from_configs(cls, config: ConfigReader, vision: ConfigReader, processor: ConfigReader) -> dict[str, Any]:
        settings = super().from_configs(config, vision, processor)
        size, splits = settings["image_size"], processor.flag("do_image_splitting", True)
        longest = processor.section("size").integer("longest_edge", 4 * size) if splits else size
        return settings | {MERGE: config.integer("scale_factor", 2), _WHOLE: longest}

    def _sizes(self, width: int, height: int, small: bool) -> tuple[tuple[int, int], tuple[int, int]]:
        """transformers scales twice: to a set longer side and an even shorter one, and then to whole tiles."""

        def shorter(longer: int, width: int, height: int) -> int:
            return int(longer / (width / height) if width >= height else longer * (width / height))

        def oriented(longer: int, other: int) -> tuple[int, int]:
            return (longer, other) if width >= height else (other, longer)

        longest = self.size if small else self._longest
        first = oriented(longest, max(-(-shorter(longest, width, height) // 2) * 2, 1))
        whole = -(-longest // self.size) * self.size
        return first, oriented(whole, max(-(-shorter(whole, *first) // self.size), 1) * self.size)

    def layout(self, width: int, height: int, small: bool) -> Layout:
        columns, rows = (length // self.size for length in self._sizes(width, height, small)[1])
        mark, texts = self.markers[0], list[str]()
        for row, column in np.ndindex(rows, columns) if rows * columns > 1 else ():
            texts.append("\n" * (row > 0 and column == 0) + f"{mark}<row_{row + 1}_col_{column + 1}>")
        texts.append("\n\n" * bool(texts) + f"{mark}<global-img>")
        return Layout([self.grid(width, height, small)] * len(texts), [*texts, mark])

    def tiles(self, image: "Image", small: bool) -> list["Image"]:
        for size in self._sizes(*image.size, small):
            image = image.resize(size, self.resampling)
        side = self.size
        corners = [(left, top) for top in range(0, image.height, side) for left in range(0, image.width, side)]
        parts = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return parts if len(parts) == 1 else [*parts, image.resize((side, side), self.resampling)]

    def weights(self) -> list[Weight]:
        shape = (self.text_width, self.merged**2 * self.width)
        return [*super().weights(), Weight("mm.model.fc", "modality_projection.proj", shape)]

    def projector(self, g: Graph, w: Weights) -> Node:
        return g.linear(g.input("merged", self.merged**2 * self.width), w.mm_model_fc)


class Gemma3Tower(_Siglip):
    """An image is one tile, whatever its shape."""

    name, readers, resampling, pools = "gemma3", ("gemma3",), BILINEAR, True
    model_types = {"gemma3": _SIGLIP}
    defaults = {MERGE: 4}
    placeholder, markers, stand_in = "<start_of_image>", ("<start_of_image>", "<end_of_image>"), "<pad>"
    sources = r"(?:vision_tower\.(?:vision_model\.)?+|multi_modal_projector\.)(?!head\.)(.*)"

    @classmethod
    def from_configs(cls, config: ConfigReader, vision: ConfigReader, processor: ConfigReader) -> dict[str, Any]:
        settings = super().from_configs(config, vision, processor)
        patches = settings["image_size"] // settings["patch_size"]
        return settings | {MERGE: patches // math.isqrt(config.integer("mm_tokens_per_image", 256))}

    @classmethod
    def plain_name(cls, name: str) -> str:
        return name.replace("_projection_weight", "_projection.weight")

    def layout(self, width: int, height: int, small: bool) -> Layout:
        return Layout([self.grid(width, height, small)], [f"\n\n{self.markers[0]}", f"{self.markers[1]}\n\n"])

    def weights(self) -> list[Weight]:
        return [
            *super().weights(),
            Weight("mm.soft_emb_norm", "mm_soft_emb_norm", (self.width,), plus_one),
            Weight("mm.input_projection", "mm_input_projection", (self.width, self.text_width), array=True),
        ]

    def projector(self, g: Graph, w: Weights) -> Node:
        x = g.rms_norm(g.input("merged", self.width), w.mm_soft_emb_norm, self.eps)
        return g.linear(x, Dense(Tensor.from_floats(w.mm_input_projection.T)))
