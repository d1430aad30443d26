"""Phi-3 and Phi-4 are Llama with fused matrices."""

from typing import Any

from qcandle.models import blocks, config, llama
from qcandle.models.architecture import Architecture, Weight
from qcandle.models.config_reader import ConfigReader
from qcandle.models.hyperparameters import Hyperparameters


def _weights(hp: Hyperparameters) -> list[Weight]:
    halves = {"ffn_gate": hp.hidden, "ffn_up": hp.hidden}
    return [
        *blocks.embeddings(hp),
        *blocks.norms(hp),
        blocks.fused_qkv(hp, "layers.{}.self_attn.qkv_proj"),
        Weight("blk.{}.attn_output", "layers.{}.self_attn.o_proj", (hp.width, hp.q_width)),
        Weight("blk.{}.ffn_up", "layers.{}.mlp.gate_up_proj", (2 * hp.hidden, hp.width), parts=halves),
        Weight("blk.{}.ffn_down", "layers.{}.mlp.down_proj", (hp.width, hp.hidden)),
    ]


def _from_config(source: ConfigReader) -> dict[str, Any]:
    return llama.from_config(source) | config.window(source)


PHI3 = Architecture(
    "phi3", _weights, llama.forward, _from_config, {"phi3": {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}}
)
