"""T5 (Raffel et al., 2020), with Flan-T5, mT5 and UMT5: an encoder and a decoder with a relative position bias."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.models import configs, position_bias
from qcandle.models.architecture import LAYER_NORM_EPS, RMS_EPS, Architecture, Weight, Weights
from qcandle.models.config_reader import MOST, ConfigReader
from qcandle.program.functions import gelu_tanh, relu
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.program.state import KVCache
from qcandle.quant.tensor import Tensor

HEADROOM = 64.0
"""T5 was trained in bfloat16, and its activations outgrow float16. Keys and values are cached divided by this."""

_BUCKETS, _MAX_DISTANCE = "attention.relative_buckets_count", "attention.relative_max_distance"
_STACKS = {"enc": "encoder", "dec": "decoder"}
_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")  # all the same


class T5Encoder(Architecture):
    """The encoder alone, as in sentence-t5."""

    name = "t5encoder"
    programs: ClassVar[tuple[str, ...]] = ("encoder",)
    model_types = {kind: {} for kind in ("t5", "mt5", "umt5")}
    ignored = r".*EncDecAttention\.relative_attention_bias\.weight"  # early checkpoints have one, which nothing reads

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.heads, self.hidden = settings.integer("attention.head_count"), settings.integer("feed_forward_length")
        self.head_size = settings.integer("attention.key_length", self.width // self.heads, high=MOST)
        settings.choice("attention.value_length", [self.head_size])
        self.buckets = settings.integer(_BUCKETS, 32, low=4, high=MOST)
        self.max_distance = settings.integer(_MAX_DISTANCE, 128, low=self.buckets // 2 + 1, high=16 * MOST)
        self.depths = {"enc": self.layers}

    @classmethod
    def recognizes(cls, tensors: dict[str, Tensor]) -> bool:
        found = [f"{stack}.block.0.layer.0.SelfAttention.q.weight" in tensors for stack in _STACKS.values()]
        return found == [True, cls.encoder_decoder]

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        if not config.values:
            raise QcandleError(f"{config.source} has no config.json. Put the model's own beside its weights.")
        kind = config.choice("model_type", cls.model_types)
        activations = {"relu": ["relu"], "gated-gelu": configs.GELU}
        feed_forward = config.choice("feed_forward_proj", sorted(activations, reverse=kind == "t5"))
        config.choice("dense_act_fn", activations[feed_forward])
        eps, head_size = config.number("layer_norm_epsilon", 1e-6, low=0, high=1), config.integer("d_kv", high=MOST)
        return {
            "vocab_size": config.integer("vocab_size"),
            "context_length": config.integer("n_positions", 512),
            "block_count": config.integer("num_layers", high=MOST),
            "embedding_length": config.integer("d_model"),
            "feed_forward_length": config.integer("d_ff"),
            "attention.head_count": config.integer("num_heads"),
            "attention.key_length": head_size,
            "attention.value_length": head_size,
            _BUCKETS: config.integer("relative_attention_num_buckets", 32),
            _MAX_DISTANCE: config.integer("relative_attention_max_distance", 128),
            RMS_EPS: eps,
            LAYER_NORM_EPS: eps,
        }

    @classmethod
    def arrange(cls, config: ConfigReader, tensors: dict[str, Tensor]) -> dict[str, Any]:
        if copies := [tensors.pop(name) for name in _EMBEDDINGS if name in tensors]:
            tensors[_EMBEDDINGS[0]] = copies[0]
        return {}

    def upgrade(self, tensors: dict[str, Tensor]) -> None:
        tensors.pop("dec.blk.0.cross_attn_rel_b.weight", None)

    def tables(self) -> Iterator[tuple[str, list[Weight]]]:
        yield "", self.weights()
        for stack, depth in self.depths.items():
            for layer in range(depth):
                yield f"{stack}.blk.{layer}.", self._block_weights(stack, layer)

    def weights(self) -> list[Weight]:
        norms = [Weight(f"{s}.output_norm", f"{_STACKS[s]}.final_layer_norm", (self.width,)) for s in self.depths]
        output = Weight("output", "lm_head", (self.vocabulary, self.width), optional=True)
        return [Weight("token_embd", "shared", (self.vocabulary, self.width)), *norms, output]

    def _block_weights(self, stack: str, layer: int) -> list[Weight]:
        """Only UMT5 has a position bias beyond the first layer, and the original T5 has no gate."""
        path, inner, rows = f"{_STACKS[stack]}.block.{layer}.layer", self.heads * self.head_size, []
        attentions = [("attn", "SelfAttention"), ("cross_attn", "EncDecAttention")][: 1 + (stack == "dec")]
        for index, (name, module) in enumerate(attentions):
            rows.append(Weight(f"{name}_norm", f"{path}.{index}.layer_norm", (self.width,)))
            for part in "qkvo":
                shape = (self.width, inner) if part == "o" else (inner, self.width)
                rows.append(Weight(f"{name}_{part}", f"{path}.{index}.{module}.{part}", shape))
        bias, last = f"{path}.0.SelfAttention.relative_attention_bias", f"{path}.{len(attentions)}"
        dense, inward = f"{last}.DenseReluDense", (self.hidden, self.width)
        return [
            *rows,
            Weight("attn_rel_b", bias, (self.buckets, self.heads), optional=layer > 0, array=True),
            Weight("ffn_norm", f"{last}.layer_norm", (self.width,)),
            Weight("ffn_gate", f"{dense}.wi_0", inward, optional=True),
            Weight("ffn_up", f"{dense}.wi|{dense}.wi_1", inward),
            Weight("ffn_down", f"{dense}.wo", inward[::-1]),
        ]

    def encoder(self, g: Graph, w: Weights) -> dict[str, Node]:
        return {"hidden": g.rms_norm(self._stack(g, w, w.blocks[: self.layers], False), w.enc_output_norm, self.eps)}

    def _stack(self, g: Graph, w: Weights, blocks: list[Weights], decodes: bool) -> Node:
        """T5 does not scale its attention scores."""
        if len({block.ffn_gate is None for block in w.blocks}) > 1:
            raise self.settings.error("the tensor ffn_gate is missing from some layers")
        x, cache, bias = g.embed(w.token_embd.weight), None, np.empty(0)
        for block in g.layers(blocks):
            if block.attn_rel_b is not None:
                bias = position_bias.bucketed(block.attn_rel_b, self.max_distance, bidirectional=not decodes)
            if decodes or not cache:  # the encoder's layers keep nothing, so they share one
                cache = KVCache(self.heads, self.head_size, self.head_size)
            q, k, v = g.linears(g.rms_norm(x, block.attn_norm, self.eps), block.attn_q, block.attn_k, block.attn_v)
            k, v = k * (1 / HEADROOM), v * (1 / HEADROOM)
            mixed = g.attention(q, k, v, cache, scale=HEADROOM, causal=decodes, bias=bias)
            x = x + g.linear(mixed, block.attn_o) * HEADROOM
            if decodes:
                q = g.linear(g.rms_norm(x, block.cross_attn_norm, self.eps), block.cross_attn_q)
                mixed = g.cross_attention(q, block.cross_attn_k, block.cross_attn_v, self.heads, HEADROOM, 1 / HEADROOM)
                x = x + g.linear(mixed, block.cross_attn_o) * HEADROOM
            *gate, up = g.linears(
                g.rms_norm(x, block.ffn_norm, self.eps), *filter(None, [block.ffn_gate]), block.ffn_up
            )
            x = x + g.linear(gelu_tanh(*gate) * up if gate else relu(up), block.ffn_down)
        return x


class T5(T5Encoder):
    name = "t5"
    programs = ("decoder", "encoder")
    encoder_decoder = True

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.depths["dec"] = settings.integer("decoder_block_count", self.layers, high=MOST)
        self.start_token = settings.integer("decoder_start_token_id", 0, low=0, high=self.vocabulary - 1)

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        settings = super().from_config(config)
        tied = config.text("model_type", "t5") != "mt5" and config.flag("tie_word_embeddings", True)
        return settings | {
            "decoder_block_count": config.integer("num_decoder_layers", settings["block_count"], high=MOST),
            "decoder_start_token_id": config.integer("decoder_start_token_id", 0, low=0),
            "scale_decoder_outputs": config.flag("scale_decoder_outputs", tied),
        }

    def decoder(self, g: Graph, w: Weights) -> dict[str, Node]:
        """llama.cpp's files do not say whether the output is scaled, as it is in the original T5, which is tied."""
        scaled = self.settings.flag("scale_decoder_outputs", not (w.output and w.blocks[0].ffn_gate))
        norm = w.dec_output_norm * np.float32(self.width**-0.5 if scaled else 1)
        x = g.rms_norm(self._stack(g, w, w.blocks[self.layers :], True), norm, self.eps)
        return {"logits": g.linear(x, w.output or w.token_embd)}
