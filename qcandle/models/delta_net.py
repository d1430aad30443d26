"""Gated DeltaNet (Yang et al., 2024), the recurrent layer of Qwen3.5: its settings, its weights and its ops."""

from typing import Any

import numpy as np

from qcandle.models import transforms
from qcandle.models.architecture import Architecture, Weight, Weights
from qcandle.models.config_reader import MOST, ConfigReader
from qcandle.models.selective_scan import Sizes
from qcandle.program.functions import exp, sigmoid, silu, softplus
from qcandle.program.graph import Graph
from qcandle.program.node import Node

_L2_EPS = 1e-6


def from_config(config: ConfigReader) -> dict[str, Any]:
    """GGUF borrows Mamba's keys."""
    heads = config.integer("linear_num_value_heads", 32, high=MOST)
    return {
        "ssm.conv_kernel": config.integer("linear_conv_kernel_dim", 4),
        "ssm.state_size": config.integer("linear_key_head_dim", 128),
        "ssm.group_count": config.integer("linear_num_key_heads", 16),
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * config.integer("linear_value_head_dim", 128, high=MOST),
    }


class DeltaNet(Sizes):
    """A checkpoint groups the value heads by their key head. If GGUF's are `tiled`, head `h` has `h % key_heads`."""

    tiled = True

    def __init__(self, model: Architecture) -> None:
        super().__init__(model)
        grouped = np.arange(self.heads)
        self._order = grouped.reshape(self.key_heads, -1).T.ravel() if self.tiled else grouped
        self._by_channel = transforms.reorder(self._order, self.value_size, first=2 * self.key_width)

    def weights(self) -> list[Weight]:
        heads, channels, order = self.heads, self.channels, self._order
        by_head, out_order = transforms.reorder(order, 1), transforms.reorder_columns(order, self.value_size)
        negated_exp = transforms.of_values(lambda logs: -np.exp(logs[order]))
        return [
            *self._input_weights(),
            Weight(
                "ssm_conv1d", "linear_attn.conv1d", (channels, self.taps), self._by_channel,
                source_shape=(channels, 1, self.taps), array=True,
            ),
            Weight("ssm_dt.bias", "linear_attn.dt_bias", (heads,), by_head, exact=True),
            Weight("ssm_a", "linear_attn.A_log", (heads,), negated_exp, exact=True),
            Weight("ssm_norm", "linear_attn.norm", (self.value_size,)),
            Weight("ssm_out", "linear_attn.out_proj", (self._width, self.value_width), out_order),
        ]  # fmt: skip

    def __call__(self, g: Graph, block: Weights, x: Node) -> Node:
        qkv, gate, beta, alpha = self._inputs(g, block, x)
        q, k, v = g.split(silu(g.convolution(qkv, block.ssm_conv1d)), self.key_width, self.key_width, self.value_width)
        q, k = g.l2_norm(q, self.key_size, _L2_EPS, self.key_size**-0.5), g.l2_norm(k, self.key_size, _L2_EPS)
        decay = exp(softplus(alpha + block.ssm_dt_bias) * block.ssm_a)
        mixed = g.linear_attention(q, k, v, decay, self.key_size, beta=sigmoid(beta), tiled=self.tiled)
        return g.linear(g.rms_norm(mixed, block.ssm_norm, self._eps) * silu(gate), block.ssm_out)

    def _input_weights(self) -> list[Weight]:
        by_head, by_value = transforms.reorder(self._order, 1), transforms.reorder(self._order, self.value_size)
        return [
            Weight("attn_qkv", "linear_attn.in_proj_qkv", (self.channels, self._width), self._by_channel),
            Weight("attn_gate", "linear_attn.in_proj_z", (self.value_width, self._width), by_value),
            Weight("ssm_beta", "linear_attn.in_proj_b", (self.heads, self._width), by_head),
            Weight("ssm_alpha", "linear_attn.in_proj_a", (self.heads, self._width), by_head),
        ]

    def _inputs(self, g: Graph, block: Weights, x: Node) -> list[Node]:
        return g.linears(x, block.attn_qkv, block.attn_gate, block.ssm_beta, block.ssm_alpha)


class FusedDeltaNet(DeltaNet):
    """Qwen3-Next's. Its checkpoints hold [key head](q, k, v, gate) in one matrix, and (beta, alpha) in another."""

    tiled = False

    def _input_weights(self) -> list[Weight]:
        sizes = [self.key_size] * 2 + [self.value_width // self.key_heads] * 2

        def gathered(name: str, rows: int, *parts: int) -> Weight:
            return Weight(
                name, "linear_attn.in_proj_qkvz", (rows, self._width), transforms.gather(sizes, *parts),
                source_shape=(self.channels + self.value_width, self._width), legacy="ssm_in",
            )  # fmt: skip

        return [
            gathered("attn_qkv", self.channels, 0, 1, 2),
            gathered("attn_gate", self.value_width, 3),
            Weight("ssm_ba", "linear_attn.in_proj_ba", (2 * self.heads, self._width)),
        ]

    def _inputs(self, g: Graph, block: Weights, x: Node) -> list[Node]:
        *wide, narrow = g.linears(x, block.attn_qkv, block.attn_gate, block.ssm_ba)
        return wide + g.split(narrow, *[self.heads // self.key_heads] * 2)
