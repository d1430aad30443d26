"""What every language model has: a table of token embeddings, and an output matrix that may be the same."""

from typing import ClassVar

from qcandle.models.architecture import Architecture, Weight, Weights
from qcandle.program.graph import Graph
from qcandle.program.node import Node


class Decoder(Architecture):
    programs: ClassVar[tuple[str, ...]] = ("decoder", "encoder")
    embedding_source: ClassVar[str] = "embed_tokens"

    def weights(self) -> list[Weight]:
        return [
            Weight("token_embd", self.embedding_source, (self.vocabulary, self.width)),
            Weight("output", "lm_head", (self.vocabulary, self.width), optional=True),
        ]

    def hidden(self, g: Graph, w: Weights) -> Node:
        """From the tokens to the last norm."""
        raise NotImplementedError

    def logits(self, g: Graph, w: Weights, x: Node) -> Node:
        return g.linear(x, w.output or w.token_embd)

    def decoder(self, g: Graph, w: Weights) -> dict[str, Node]:
        return {"logits": self.logits(g, w, self.hidden(g, w))}

    def encoder(self, g: Graph, w: Weights) -> dict[str, Node]:
        return {"hidden": self.hidden(g, w)}
