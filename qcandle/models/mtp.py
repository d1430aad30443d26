"""Multi-token prediction (DeepSeek-V3, 2024): one more layer, trained with the model, that drafts for it.

From the model's hidden state at one position and the token at the next, the head predicts the token after that. Its
own hidden state takes the model's place for further draft tokens. Of several such layers, only the first is used.
"""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from qcandle.models.architecture import Weight, Weights, under
from qcandle.models.decoder import Decoder
from qcandle.models.transforms import Transform
from qcandle.program.graph import Graph
from qcandle.program.node import Node

SHARED = {"nextn.embed_tokens.weight": "token_embd.weight", "nextn.shared_head_head.weight": "output.weight"}
"""A head's own matrices, and the model's that it uses if it has none."""


class Sources(NamedTuple):
    """What a checkpoint calls a head's tensors. `{}` is the number after that of the model's last layer."""

    layer: str = "layers.{}"
    projection: str = "layers.{}.eh_proj"
    embedding_norm: str = "layers.{}.enorm"
    hidden_norm: str = "layers.{}.hnorm"
    output_norm: str = "layers.{}.shared_head.norm"
    embedding: str = "layers.{}.embed_tokens"
    output: str = "layers.{}.shared_head.head"


class MtpDecoder(Decoder):
    """A family whose files may have such a head. The `draft` program takes `hidden` with each token."""

    programs = (*Decoder.programs, "draft")
    mtp_sources: ClassVar[Sources] = Sources()
    norm_transform: ClassVar[Transform | None] = None

    @classmethod
    def with_head(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """What `from_config` gave, for a file that also has the head."""
        return settings | {"block_count": settings["block_count"] + 1, "nextn_predict_layers": 1}

    def layer(self, g: Graph, block: Weights, x: Node) -> Node:
        raise NotImplementedError

    def hidden(self, g: Graph, w: Weights) -> Node:
        x = g.embed(w.token_embd.weight)
        for block in g.layers(w.blocks):
            x = self.layer(g, block, x)
        return g.rms_norm(x, w.output_norm, self.eps)

    def draft_table(self) -> tuple[str, list[Weight]]:
        if self.layers == self.stored_layers:
            raise self.settings.error("it has no layer for multi-token prediction")
        sources = Sources(*(source.format(self.layers) for source in self.mtp_sources))
        norm, table = Weight("", "", (self.width,), type(self).norm_transform), (self.vocabulary, self.width)
        return f"blk.{self.layers}.", [
            *under(sources.layer, self.layer_weights(self.layers)),
            Weight("nextn.eh_proj", sources.projection, (self.width, 2 * self.width)),
            replace(norm, name="nextn.enorm", source=sources.embedding_norm),
            replace(norm, name="nextn.hnorm", source=sources.hidden_norm),
            replace(norm, name="nextn.shared_head_norm", source=sources.output_norm, optional=True),
            Weight("nextn.embed_tokens", sources.embedding, table, optional=True),
            Weight("nextn.shared_head_head", sources.output, table, optional=True),
        ]

    def draft(self, g: Graph, w: Weights) -> dict[str, Node]:
        head = w.blocks[-1]
        token = g.embed((head.nextn_embed_tokens or w.token_embd).weight)
        before = g.rms_norm(g.input("hidden", self.width), head.nextn_hnorm, self.eps)
        x = g.linear(g.concatenate(g.rms_norm(token, head.nextn_enorm, self.eps), before), head.nextn_eh_proj)
        for block in g.layers([head]):
            x = self.layer(g, block, x)
        norm = w.output_norm if head.nextn_shared_head_norm is None else head.nextn_shared_head_norm
        output = head.nextn_shared_head_head or w.output or w.token_embd
        return {"logits": g.linear(g.rms_norm(x, norm, self.eps), output)}
