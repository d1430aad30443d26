"""Gemma's per-layer embeddings: a second, much larger table, of which every layer adds its own part."""

from qcandle.models.architecture import Architecture, Weight, Weights
from qcandle.program.functions import fma, gelu_tanh
from qcandle.program.graph import Graph
from qcandle.program.node import Node

SIZE = "embedding_length_per_layer_input"


class PerLayerEmbeddings:
    def __init__(self, model: Architecture) -> None:
        self._size, self._layers = model.settings.integer(SIZE), model.layers
        self._width, self._vocabulary, self._eps = model.width, model.vocabulary, model.eps

    def weights(self) -> list[Weight]:
        return [
            Weight("per_layer_token_embd", "embed_tokens_per_layer", (self._vocabulary, self._layers * self._size)),
            Weight("per_layer_model_proj", "per_layer_model_projection", (self._layers * self._size, self._width)),
            Weight("per_layer_proj_norm", "per_layer_projection_norm", (self._size,)),
        ]

    def layer_weights(self) -> list[Weight]:
        return [
            Weight("inp_gate", "per_layer_input_gate", (self._size, self._width)),
            Weight("proj", "per_layer_projection", (self._width, self._size)),
            Weight("post_norm", "post_per_layer_input_norm", (self._width,)),
        ]

    def inputs(self, g: Graph, w: Weights, embedded: Node) -> list[Node]:
        """For each layer, a mean of its part of the token's row and a projection of the ordinary embedding."""
        projected = g.linear(embedded, w.per_layer_model_proj) * self._width**-0.5
        projected = g.rms_norm(projected, w.per_layer_proj_norm, self._eps)
        mixed = fma(g.embed_mapped(w.per_layer_token_embd.weight), self._size**0.5, projected) * 0.5**0.5
        return g.split(mixed, *[self._size] * self._layers)

    def __call__(self, g: Graph, block: Weights, x: Node, own: Node) -> Node:
        return g.rms_norm(
            g.linear(gelu_tanh(g.linear(x, block.inp_gate)) * own, block.proj), block.post_norm, self._eps
        )
