"""Whisper (Radford et al., 2022): an encoder of log-mel frames, and a decoder that attends to it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from qcandle.models import configs
from qcandle.models.architecture import LAYER_NORM_EPS, Architecture, Weight, Weights
from qcandle.models.config_reader import MOST, ConfigReader
from qcandle.models.feed_forward import FeedForward, Sources
from qcandle.program.functions import gelu
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.program.state import KVCache
from qcandle.quant.tensor import Tensor

_TAPS = ("before", "at", "after")  # of both convolutions
_STACKS = {"enc": "encoder", "dec": "decoder"}

_ORIGINAL_NAMES = {
    "blocks": "layers", "attn": "self_attn", "cross_attn": "encoder_attn", "query": "q_proj", "key": "k_proj",
    "value": "v_proj", "out": "out_proj", "attn_ln": "self_attn_layer_norm", "cross_attn_ln": "encoder_attn_layer_norm",
    "mlp.0": "fc1", "mlp.2": "fc2", "mlp_ln": "final_layer_norm", "ln": "layer_norm", "ln_post": "layer_norm",
    "token_embedding": "embed_tokens", "positional_embedding": "embed_positions.weight",
}  # fmt: skip
"""The parts of OpenAI's tensor names, which whisper.cpp keeps, as transformers spells them."""


class Whisper(Architecture):
    """The convolutions are products over stacked frames. The second has a stride of 2, so a position is two frames."""

    name = "whisper"
    programs = ("decoder", "encoder")
    model_types = {"whisper": {}}
    eps_key, learned_positions, encoder_decoder = LAYER_NORM_EPS, True, True
    encoder_context: int

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.depths = {"enc": self.layers, "dec": settings.integer("decoder_block_count", self.layers, high=MOST)}
        self.encoder_context = settings.integer("audio.context_length", 1500, high=MOST)
        self.mel_bands = settings.integer("audio.num_mel_bins", 80, high=MOST)
        self.heads = settings.integer("attention.head_count")
        if self.width % self.heads:
            raise settings.error(f"a width of {self.width} cannot have {self.heads} attention heads")
        self.feed_forward = FeedForward(self, gelu, gated=False, sources=Sources("", up="fc1", down="fc2"))

    @classmethod
    def recognizes(cls, tensors: dict[str, Tensor]) -> bool:
        return "encoder.positional_embedding" in tensors or "model.encoder.conv2.bias" in tensors

    @classmethod
    def plain_name(cls, name: str) -> str:
        return re.sub(r"mlp\.\d|\w+", lambda part: _ORIGINAL_NAMES.get(part[0], part[0]), name)

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        config.choice("model_type", cls.model_types)
        config.choice("activation_function", configs.GELU)
        return {LAYER_NORM_EPS: 1e-5}

    @classmethod
    def arrange(cls, config: ConfigReader, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """Sizes that the config lacks follow from the tensors, so candle's files need none."""
        config = config.with_defaults(_implied_sizes(config, tensors))
        heads = config.integer("encoder_attention_heads", config.integer("d_model") // 64)
        config.choice("decoder_attention_heads", [heads])
        return {
            "vocab_size": config.integer("vocab_size"),
            "context_length": config.integer("max_target_positions"),
            "block_count": config.integer("encoder_layers"),
            "decoder_block_count": config.integer("decoder_layers"),
            "embedding_length": config.integer("d_model"),
            "feed_forward_length": config.integer("encoder_ffn_dim"),
            "attention.head_count": heads,
            "audio.context_length": config.integer("max_source_positions"),
            "audio.num_mel_bins": config.integer("num_mel_bins"),
        }

    def tables(self) -> Iterator[tuple[str, list[Weight]]]:
        yield "", self.weights()
        for stack, depth in self.depths.items():
            for layer in range(depth):
                path = f"{_STACKS[stack]}.layers.{layer}"
                rows = [replace(row, source=f"{path}.{row.source}") for row in self._block_weights(stack == "dec")]
                yield f"{stack}.blk.{layer}.", rows

    def weights(self) -> list[Weight]:
        rows = [
            Weight("token_embd", "decoder.embed_tokens", (self.vocabulary, self.width)),
            Weight("output", "proj_out", (self.vocabulary, self.width), optional=True),
        ]
        for name, channels in (("conv1", self.mel_bands), ("conv2", self.width)):
            shape, stored = (self.width, len(_TAPS) * channels), (self.width, channels, len(_TAPS))
            rows.append(Weight(f"enc.{name}", f"encoder.{name}", shape, _by_tap, "required", source_shape=stored))
        for (stack, path), positions in zip(_STACKS.items(), (self.encoder_context, self.context), strict=True):
            rows.append(Weight(f"{stack}.position_embd", f"{path}.embed_positions", (positions, self.width)))
            rows.append(Weight(f"{stack}.output_norm", f"{path}.layer_norm", (self.width,), bias="required"))
        return rows

    def _block_weights(self, decodes: bool) -> list[Weight]:
        rows, square = [], (self.width, self.width)
        for name, module in [("attn", "self_attn"), ("cross_attn", "encoder_attn")][: 1 + decodes]:
            rows.append(Weight(f"{name}_norm", f"{module}_layer_norm", (self.width,), bias="required"))
            for part, source in (("q", "q"), ("k", "k"), ("v", "v"), ("output", "out")):
                rows.append(
                    Weight(
                        f"{name}_{part}", f"{module}.{source}_proj", square, bias=None if part == "k" else "required"
                    )
                )
        norm = Weight("ffn_norm", "final_layer_norm", (self.width,), bias="required")
        return [*rows, norm, *self.feed_forward.weights("required")]

    @staticmethod
    def encoder_inputs(mel: np.ndarray) -> dict[str, np.ndarray]:
        """From float32 [2 * positions, bands]: for each tap of the second convolution, the frames of the first."""
        stacked = np.lib.stride_tricks.sliding_window_view(np.pad(mel, ((2, 1), (0, 0))), (len(_TAPS), mel.shape[1]))
        return {
            tap: stacked[first : first + len(mel) : 2].reshape(len(mel) // 2, -1) for first, tap in enumerate(_TAPS)
        }

    def encoder(self, g: Graph, w: Weights) -> dict[str, Node]:
        before, at, after = (gelu(g.linear(g.input(tap, len(_TAPS) * self.mel_bands), w.enc_conv1)) for tap in _TAPS)
        stacked = g.concatenate(g.concatenate(before * g.of_positions(_past_the_start), at), after)
        x = g.embed_positions(w.enc_position_embd.weight) + gelu(g.linear(stacked, w.enc_conv2))
        return {"hidden": self._norm(g, w, "enc_output", self._stack(g, w.blocks[: self.layers], x, False))}

    def decoder(self, g: Graph, w: Weights) -> dict[str, Node]:
        x = g.embed(w.token_embd.weight) + g.embed_positions(w.dec_position_embd.weight)
        x = self._norm(g, w, "dec_output", self._stack(g, w.blocks[self.layers :], x, True))
        return {"logits": g.linear(x, w.output or w.token_embd)}

    def _stack(self, g: Graph, blocks: list[Weights], x: Node, decodes: bool) -> Node:
        size, cache = self.width // self.heads, None
        for block in g.layers(blocks):
            if decodes or not cache:  # the encoder's layers keep nothing, so they share one
                cache = KVCache(self.heads, size, size)
            q, k, v = g.linears(self._norm(g, block, "attn", x), block.attn_q, block.attn_k, block.attn_v)
            x = x + g.linear(g.attention(q, k, v, cache, causal=decodes), block.attn_output)
            if decodes:
                q = g.linear(self._norm(g, block, "cross_attn", x), block.cross_attn_q)
                mixed = g.cross_attention(q, block.cross_attn_k, block.cross_attn_v, self.heads)
                x = x + g.linear(mixed, block.cross_attn_output)
            x = x + self.feed_forward(g, block, self._norm(g, block, "ffn", x))
        return x

    def _norm(self, g: Graph, w: Weights, name: str, x: Node) -> Node:
        return g.layer_norm(x, getattr(w, f"{name}_norm"), getattr(w, f"{name}_norm_bias"), self.eps)


def _past_the_start(positions: list[int]) -> np.ndarray:
    """The second convolution pads with zeros, and not with what the first makes of zeros."""
    return (np.array(positions)[:, None] > 0).astype(np.float32)


def _by_tap(kernel: Tensor) -> Tensor:
    """[outputs, channels, taps] as a matrix over stacked frames."""
    if len(kernel.shape) == 1:
        return kernel
    return Tensor.from_floats(kernel.dequantize().swapaxes(1, 2).reshape(kernel.shape[0], -1))


def _implied_sizes(config: ConfigReader, tensors: dict[str, Tensor]) -> dict[str, int]:
    def size(name: str, axis: int) -> int:
        if f"{name}.weight" not in tensors:
            raise config.error(f"the tensor {name}.weight is missing")
        return (*tensors[f"{name}.weight"].shape, 0, 0)[axis]

    sizes = {
        "vocab_size": size("decoder.embed_tokens", 0),
        "d_model": size("encoder.conv1", 0),
        "num_mel_bins": size("encoder.conv1", 1),
        "encoder_ffn_dim": size("encoder.layers.0.fc1", 0),
        "max_source_positions": size("encoder.embed_positions", 0),
        "max_target_positions": size("decoder.embed_positions", 0),
    }
    last = [name for name in tensors if name.endswith(".fc2.weight")]
    return sizes | {f"{stack}_layers": sum(name.startswith(stack) for name in last) for stack in _STACKS.values()}
