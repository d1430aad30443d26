"""MPNet: RoBERTa with no token types, and one relative position bias that all layers share. llama.cpp lacks it."""

from typing import Any

from qcandle.models.architecture import Weight
from qcandle.models.attention import Sources
from qcandle.models.bert import ROBERTA, Bert
from qcandle.models.config_reader import ConfigReader

_BUCKETS = 32  # transformers uses so many whatever the config says


class MPNet(Bert):
    name = "mpnet"
    model_types = {"mpnet": ROBERTA}
    sources = Sources("attention.attn", "q", "k", "v", "o")
    norm_sources = ("embeddings.LayerNorm", "attention.LayerNorm", "output.LayerNorm")

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        config.choice("relative_attention_num_buckets", [_BUCKETS])
        return super().from_config(config)

    def weights(self) -> list[Weight]:
        bias = Weight("attn_rel_b", "encoder.relative_attention_bias", (_BUCKETS, self.attention.heads), array=True)
        return [*(row for row in super().weights() if row.name != "token_types"), bias]
