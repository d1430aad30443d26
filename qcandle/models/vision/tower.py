"""What every vision tower has: an image is cut into tiles, a tile into patches, and patches are merged into tokens.

    image -> `tiles` -> `inputs` -> program "vision" -> `merge` -> program "projector" -> the text model's embeddings

The patches of one token are fed side by side, which attention does not notice, so merging them moves no data.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from qcandle.models import weights
from qcandle.models.architecture import LAYER_NORM_EPS, Architecture, Bias, Weight, Weights
from qcandle.models.config_reader import MOST, ConfigReader
from qcandle.program.functions import gelu_tanh
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.program.ops import Dense, Rope
from qcandle.program.program import Program
from qcandle.program.state import KVCache
from qcandle.quant.tensor import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

PREFIX = "clip.vision."
MERGE = "projector.scale_factor"
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers
MOST_PATCHES = 1 << 16  # of a tile
LONGEST_SIDE = 4096  # of an image that is cut into tiles


class Layout(NamedTuple):
    """What an image becomes in a prompt: `texts[0]`, the tokens of the first tile, `texts[1]`, and so on."""

    grids: list[tuple[int, int]]  # each tile's rows and columns of tokens
    texts: list[str]


class Tower(Architecture):
    """`name` is the projector type. Its tensors' names leave out the `v.` that they have in a file."""

    programs = ("vision", "projector")
    readers: ClassVar[tuple[str, ...]]  # the architectures of the text models that it serves
    placeholder: ClassVar[str]  # what a chat template writes for an image
    markers: ClassVar[tuple[str, str]]  # the tokens before and after an image
    stand_in: ClassVar[str]  # the token whose id an image's tokens have
    resampling: ClassVar[int] = BICUBIC
    pools: ClassVar[bool] = False  # a token is the mean of its patches, and not all of them side by side
    sources: ClassVar[str]  # a regular expression for a checkpoint's tensors; its group is the table's name for one
    layer_source = "encoder.layers.{}"

    def __init__(self, settings: ConfigReader) -> None:
        """A tower has no vocabulary and no context, which is most of what the base class would read."""
        self.settings = settings
        self.layers = self.stored_layers = settings.integer("block_count", low=0, high=MOST)
        self.width, self.text_width = settings.integer("embedding_length"), settings.integer("projection_dim")
        self.eps, self.hidden = settings.number(LAYER_NORM_EPS, low=0, high=1), 0
        self.patch = settings.integer("patch_size", high=256)  # pixels along its side
        self.merged = settings.integer(MERGE, high=16)  # patches along the side of a token
        self._mean = np.array(settings.numbers("image_mean", 3, low=-1))
        self._deviation = np.array(settings.numbers("image_std", 3))
        if self.layers:
            self.hidden, self.heads = settings.integer("feed_forward_length"), settings.integer("attention.head_count")
            self.head_size = settings.integer("attention.head_dim", self.width // self.heads, high=MOST)
            settings.choice("attention.head_count_kv", [self.heads])
            self.cache = KVCache(self.heads, self.head_size, self.head_size)  # each layer fills it anew

    @classmethod
    def from_configs(cls, config: ConfigReader, vision: ConfigReader, processor: ConfigReader) -> dict[str, Any]:
        """Settings without their prefix, from config.json, its `vision_config` and the image processor's config."""
        raise NotImplementedError

    @property
    def most_tokens(self) -> int:
        """Of one tile."""
        raise NotImplementedError

    @property
    def side(self) -> int:
        """Pixels along the side of a token."""
        return self.patch * self.merged

    def grid(self, width: int, height: int, small: bool) -> tuple[int, int]:
        """The rows and columns of tokens for an image of this size. If `small`, few of them are wanted."""
        raise NotImplementedError

    def layout(self, width: int, height: int, small: bool) -> Layout:
        return Layout([self.grid(width, height, small)], list(self.markers))

    def tiles(self, image: "Image", small: bool) -> list["Image"]:
        """One for each grid of the layout."""
        rows, columns = self.grid(*image.size, small)
        return [image.resize((columns * self.side, rows * self.side), self.resampling)]

    def positions(self, w: Weights, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The position embeddings of all the patches of a tile."""
        raise NotImplementedError

    def inputs(self, w: Weights, tile: "Image") -> dict[str, np.ndarray]:
        """Those of the program "vision", and the coordinates for its RoPE: (0, row, column)."""
        merged, patch, rows, columns = self.merged, self.patch, tile.height // self.side, tile.width // self.side
        pixels = np.asarray(tile).reshape(rows, merged, patch, columns, merged, patch, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        patches = pixels.reshape(-1, 3 * patch**2) * (1 / 255 / self._deviation).astype(np.float32).repeat(patch**2)
        patches -= (self._mean / self._deviation).astype(np.float32).repeat(patch**2)
        row, column, down, across = np.indices((rows, columns, merged, merged)).reshape(4, -1)
        y, x = row * merged + down, column * merged + across
        return {"patches": patches, "positions": self.positions(w, y, x), "coordinates": np.stack([0 * y, y, x], 1)}

    def merge(self, hidden: np.ndarray) -> np.ndarray:
        """From a row for each patch to one for each token."""
        grouped = hidden.reshape(-1, self.merged**2, self.width)
        return grouped.mean(1) if self.pools else grouped.reshape(len(grouped), -1)

    def build(self, tensors: Mapping[str, Tensor]) -> tuple[Weights, list[Program]]:
        """The weights of an mmproj file, validated, and the two programs. An audio tower is left out."""
        own = {name.removeprefix("v."): t for name, t in tensors.items() if not name.startswith(("a.", "mm.a."))}
        known = {row.name for row in self.weights()}
        unknown = [name for name in own if name.startswith("mm.") and name.rpartition(".")[0] not in known]
        weights.refuse_unused(self.settings.source, unknown)  # `load` would pass over these
        w = weights.load(self, own)
        graphs = {name: Graph() for name in self.programs}
        return w, [g.finish(hidden=getattr(self, name)(g, w)) for name, g in graphs.items()]

    def arranged(self, tensors: dict[str, Tensor]) -> None:
        """Changes a checkpoint's tensors into those that the table lists."""

    def patch_weight(self, source: str, bias: Bias = "required") -> Weight:
        return Weight("patch_embd", source, (self.width, 3, self.patch, self.patch), array=True, bias=bias)

    def vit_weights(self, **sources: str) -> list[Weight]:
        """Those of a layer of `encode`, by what a checkpoint calls them."""
        width, hidden = self.width, self.hidden
        shapes = {"ln1": (width,), "ln2": (width,), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
        return [Weight(name, sources[name], shapes.get(name, (width, width)), bias="required") for name in sources]

    def embed(self, g: Graph, kernel: np.ndarray, bias: np.ndarray | None) -> Node:
        """A convolution whose stride is its size is a product with each patch."""
        matrix = Dense(Tensor.from_floats(kernel.reshape(self.width, -1)), bias)
        return g.linear(g.input("patches", matrix.weight.columns), matrix) + g.input("positions", self.width)

    def encode(self, g: Graph, w: Weights, x: Node, rope: Rope | None = None) -> Node:
        """The layers of a ViT (Dosovitskiy et al., 2021), and its last norm."""
        for block in g.layers(w.blocks):
            h = g.layer_norm(x, block.ln1, block.ln1_bias, self.eps)
            q, k, v = g.linears(h, block.attn_q, block.attn_k, block.attn_v)
            x = x + g.linear(g.attention(q, k, v, self.cache, rope=rope, causal=False), block.attn_out)
            h = g.layer_norm(x, block.ln2, block.ln2_bias, self.eps)
            x = x + g.linear(gelu_tanh(g.linear(h, block.ffn_up)), block.ffn_down)
        return g.layer_norm(x, w.post_ln, w.post_ln_bias, self.eps)

    def axial_rope(self, base: float, axes: tuple[int, int], interleaved: bool) -> Rope:
        """The first half of the pairs turns with one coordinate of a patch, and the second with the other."""
        if self.head_size % 4:
            raise self.settings.error(f"RoPE in two dimensions cannot cover heads of {self.head_size} values")
        pairs = self.head_size // 4
        frequencies = np.tile(base ** (-np.arange(pairs) / pairs), 2).astype(np.float32)
        return Rope(frequencies, interleaved, axes=np.repeat(axes, pairs))


def vit_settings(vision: ConfigReader, eps: str = "layer_norm_eps") -> dict[str, Any]:
    return {
        "patch_size": vision.integer("patch_size"),
        "embedding_length": vision.integer("hidden_size"),
        "feed_forward_length": vision.integer("intermediate_size"),
        "block_count": vision.integer("num_hidden_layers"),
        "attention.head_count": vision.integer("num_attention_heads"),
        LAYER_NORM_EPS: vision.number(eps, 1e-6, low=0, high=1),
    }
