"""Multi-head attention as the families share it: its settings, its weights and its ops."""

from itertools import compress
from typing import Literal, NamedTuple

from qcandle.models import position_bias, transforms
from qcandle.models.architecture import Architecture, Bias, Weight, Weights
from qcandle.models.config_reader import MOST
from qcandle.models.rope import Rotary
from qcandle.models.transforms import Transform
from qcandle.program.functions import sigmoid
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.program.state import KVCache

Pairing = Literal["interleaved", "halves"] | None
"""Which values of a head RoPE turns together in a GGUF file, if there is RoPE."""

PATTERN = "attention.sliding_window_pattern"


class Sources(NamedTuple):
    """What a checkpoint calls the tensors of a layer's attention."""

    module: str = "self_attn"
    q: str = "q_proj"
    k: str = "k_proj"
    v: str = "v_proj"
    output: str = "o_proj"
    q_norm: str = "q_norm"
    k_norm: str = "k_norm"
    sinks: str = "sinks"


class Attention:
    """If it is `gated`, each head's queries are followed by as many values that gate its output.

    GGUF may give head counts for each layer. A layer with 0 has no attention, and is False in `present`.
    Where layers with and without a window differ in shape, `local` says which of them these are.
    """

    def __init__(
        self,
        model: Architecture,
        pairing: Pairing,
        *,
        causal: bool = True,
        gated: bool = False,
        sources: Sources | None = None,
        local: bool | None = None,
    ) -> None:
        settings, self._width, self._eps = model.settings, model.width, model.eps
        self._causal, self._gated, self._sources = causal, gated, sources or Sources()
        heads = settings.layer_integers("attention.head_count", model.stored_layers)
        key = "attention.head_count_kv"
        kv_heads = settings.layer_integers(key, model.stored_layers) if key in settings else heads
        sliding, suffix = settings.layer_flags(PATTERN, model.stored_layers), "_swa" if local else ""
        layers = zip(heads, kv_heads, sliding, strict=True)
        self.present = [all(counts) and local in (None, slides) for *counts, slides in layers]
        shapes = set(compress(zip(heads, kv_heads, strict=True), self.present))
        if len(shapes) != 1:
            raise settings.error(f"the layers with attention should have one head count, but have {len(shapes)}")
        self.heads, self.kv_heads = shapes.pop()
        if self.heads % self.kv_heads:
            raise settings.error(f"{self.heads} attention heads cannot share {self.kv_heads} key and value heads")
        self.head_size = settings.integer(f"attention.key_length{suffix}", model.width // self.heads, high=MOST)
        settings.choice(f"attention.value_length{suffix}", [self.head_size])
        settings.choice("attention.causal", [causal])
        self.q_width, self.kv_width = self.heads * self.head_size, self.kv_heads * self.head_size
        self.scale, self.cap = settings.positive("attention.scale") or None, settings.positive("attn_logit_softcapping")
        window = settings.integer("attention.sliding_window", 0, low=0, high=2**64 if causal else 16 * MOST)
        self.windows = [window if window and slides else None for slides in sliding]
        self.lookahead = 0  # see `ops.Attention`
        self._scratch = KVCache(self.kv_heads, self.head_size, self.head_size)
        self.rotary = pairing and Rotary(model, self.head_size, pairing == "interleaved", suffix)

    def weights(self, bias: Bias = "optional") -> list[Weight]:
        """A checkpoint holds the two values of each rotated pair half a head apart."""
        interleaved = self.rotary and self.rotary.interleaved
        order = transforms.interleave(self.head_size, self.rotary.size) if self.rotary and interleaved else None
        module, q, k, v, output, *_ = self._sources
        return [
            Weight("attn_q", f"{module}.{q}", (self.q_width * (1 + self._gated), self._width), order, bias),
            Weight("attn_k", f"{module}.{k}", (self.kv_width, self._width), order, bias),
            Weight("attn_v", f"{module}.{v}", (self.kv_width, self._width), None, bias),
            Weight("attn_output", f"{module}.{output}", (self._width, self.q_width), bias="optional"),
        ]

    def fused_qkv(self, source: str, transform: Transform | None = None, bias: Bias = None) -> Weight:
        parts = {"attn_q": self.q_width, "attn_k": self.kv_width, "attn_v": self.kv_width}
        return Weight("attn_qkv", source, (sum(parts.values()), self._width), transform, bias, parts=parts)

    def head_norms(self, transform: Transform | None = None) -> list[Weight]:
        names = self._sources
        return [
            Weight("attn_q_norm", f"{names.module}.{names.q_norm}", (self.head_size,), transform),
            Weight("attn_k_norm", f"{names.module}.{names.k_norm}", (self.head_size,), transform),
        ]

    def sinks(self) -> Weight:
        """A checkpoint's name for them does not end in `.weight`."""
        source = f"{self._sources.module}.{self._sources.sinks}"
        return Weight("attn_sinks.weight", source, (self.heads,), exact=True)

    def __call__(self, g: Graph, block: Weights, x: Node) -> Node:
        q, k, v = g.linears(x, block.attn_q, block.attn_k, block.attn_v)
        q, *gate = g.split(q, self.head_size, self.head_size) if self._gated else [q]
        norms = getattr(block, "attn_q_norm", None), getattr(block, "attn_k_norm", None)
        q, k = (x if norm is None else g.rms_norm(x, norm, self._eps) for x, norm in zip((q, k), norms, strict=True))
        mixed = self.attend(g, block, q, k, v, self.cache(block))
        return g.linear(mixed * sigmoid(*gate) if gate else mixed, block.attn_output)

    def cache(self, block: Weights) -> KVCache:
        """A bidirectional layer reads a whole text in one step and keeps nothing, so the next reuses its memory."""
        if not self._causal:
            return self._scratch
        window = self.windows[block.layer]
        window = window if window and window < block.model.context else None
        return KVCache(self.kv_heads, self.head_size, self.head_size, window)

    def attend(self, g: Graph, block: Weights, q: Node, k: Node | None, v: Node | None, cache: KVCache) -> Node:
        bias = position_bias.bucketed(block.model.attn_rel_b) if hasattr(block.model, "attn_rel_b") else None
        if (window := self.windows[block.layer]) and not self._causal:
            bias = position_bias.symmetric_window(self.heads, window // 2)
        rope = self.rotary.for_layer(block, local=bool(window)) if self.rotary else None
        sinks = getattr(block, "attn_sinks_weight", None)
        return g.attention(
            q, k, v, cache, rope=rope, scale=self.scale, cap=self.cap, causal=self._causal, sinks=sinks, bias=bias,
            lookahead=self.lookahead,
        )  # fmt: skip
