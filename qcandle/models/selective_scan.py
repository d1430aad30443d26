"""The Mamba-2 layer (Dao and Gu, "Transformers are SSMs", 2024): its settings, its weights and its ops.

Its selective scan is linear attention: C is the query, B the key, x times the time step the value, and
exp(A * time step) the decay.
"""

import math
from typing import Any

import numpy as np

from qcandle.models import transforms
from qcandle.models.architecture import Architecture, Weight, Weights
from qcandle.models.config_reader import MOST, ConfigReader
from qcandle.program.functions import exp, silu, softplus
from qcandle.program.graph import Graph
from qcandle.program.node import Node

_NO_LIMIT = [[0, math.inf], [0, {"__float__": "Infinity"}]]  # as the Hub has it, and as transformers 5 saves it


def from_config(
    config: ConfigReader, *, heads: str, inner_size: int, groups: str, state: str, taps: str
) -> dict[str, Any]:
    """Each family has its own keys for the sizes."""
    config.choice("time_step_limit", _NO_LIMIT)
    return {
        "ssm.conv_kernel": config.integer(taps, 4),
        "ssm.state_size": config.integer(state),
        "ssm.group_count": config.integer(groups),
        "ssm.time_step_rank": config.integer(heads),
        "ssm.inner_size": inner_size,
    }


class Sizes:
    """GGUF's `ssm.*` settings, which Gated DeltaNet borrows. A group of heads shares its queries and keys."""

    def __init__(self, model: Architecture) -> None:
        settings, self._width, self._eps = model.settings, model.width, model.eps
        self.taps = settings.integer("ssm.conv_kernel", low=2, high=32)
        self.heads = settings.integer("ssm.time_step_rank", high=MOST)
        self.key_heads = settings.integer("ssm.group_count", high=MOST)
        self.key_size = settings.integer("ssm.state_size", high=MOST)
        self.value_width = settings.integer("ssm.inner_size")
        self.key_width, self.value_size = self.key_heads * self.key_size, self.value_width // self.heads
        self.channels = 2 * self.key_width + self.value_width  # of the convolution
        if self.heads % self.key_heads or self.value_width % self.heads:
            raise settings.error(
                f"{self.heads} recurrent heads cannot share {self.key_heads} key heads and {self.value_width} values"
            )


class SelectiveScan(Sizes):
    def weights(self, module: str) -> list[Weight]:
        """`module` is the layer's name in a checkpoint."""
        heads, values, channels = self.heads, self.value_width, self.channels
        parts = {"ssm_z": values, "ssm_xbc": channels, "ssm_step": heads}
        negated_exp, groups = transforms.of_values(lambda logs: -np.exp(logs)), self.key_heads
        return [
            Weight("ssm_in", f"{module}.in_proj", (sum(parts.values()), self._width), bias="optional", parts=parts),
            Weight(
                "ssm_conv1d", f"{module}.conv1d", (channels, self.taps), bias="optional",
                source_shape=(channels, 1, self.taps), array=True,
            ),
            Weight("ssm_dt.bias", f"{module}.dt_bias", (heads,), exact=True),
            Weight("ssm_a", f"{module}.A_log", (heads, 1), negated_exp, source_shape=(heads,), array=True, exact=True),
            Weight("ssm_d", f"{module}.D", (heads, 1), source_shape=(heads,), array=True, exact=True),
            Weight("ssm_norm", f"{module}.norm", (groups, values // groups), source_shape=(values,), array=True),
            Weight("ssm_out", f"{module}.out_proj", (self._width, values), bias="optional"),
        ]  # fmt: skip

    def __call__(self, g: Graph, block: Weights, x: Node) -> Node:
        z, xbc, step = g.linears(x, block.ssm_z, block.ssm_xbc, block.ssm_step)
        xbc, bias = g.convolution(xbc, block.ssm_conv1d), block.ssm_conv1d_bias
        x, b, c = g.split(silu(xbc if bias is None else xbc + bias), self.value_width, self.key_width, self.key_width)
        step = softplus(step + block.ssm_dt_bias)
        step.stored = step.value  # once for each head, and not again for each of its values
        y = g.linear_attention(c, b, x * step, exp(step * block.ssm_a.ravel()), self.key_size)
        return g.linear(self._norm(g, (y + x * block.ssm_d.ravel()) * silu(z), block.ssm_norm), block.ssm_out)

    def _norm(self, g: Graph, x: Node, weight: np.ndarray) -> Node:
        """Each group is normalized alone, and has its own row of `weight`."""
        if len(weight) == 1:
            return g.rms_norm(x, weight[0], self._eps)
        return g.rms_norm(x, np.ones_like(weight[0]), self._eps) * weight.ravel()
