"""What declares an architecture: a table of weights, a `forward`, and how its configs become metadata."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Literal

from qcandle.models.config_reader import ConfigReader
from qcandle.models.hyperparameters import Hyperparameters
from qcandle.models.transforms import Transform
from qcandle.program.graph import Graph, Node

Bias = Literal["optional", "required"] | None


@dataclass(frozen=True)
class Weight:
    """A row of an architecture's table. Names leave out `.weight`, and `{}` stands for the layer."""

    name: str  # in GGUF
    source: str  # in a checkpoint, without `model.` and the like; `|` separates alternatives, `*` is an expert
    shape: tuple[int, ...]  # in GGUF, in numpy's order
    transform: Transform | None = None
    bias: Bias = None
    optional: bool = False
    parts: Mapping[str, int] | None = None  # a fused matrix is loaded as these, of so many rows each


class Weights(SimpleNamespace):
    """What `forward` gets: an attribute for each row of the table, or None for an absent one.

    A matrix is a `Dense`. A norm is a float32 array, and its bias is `<name>_bias`. `blocks` has the `Weights` of
    each layer, with its `rope` and `window`.
    """


@dataclass(frozen=True)
class Architecture:
    name: str  # general.architecture
    weights: Callable[[Hyperparameters], list[Weight]]
    forward: Callable[[Graph, Hyperparameters, Weights], Node]
    from_config: Callable[[ConfigReader], dict[str, Any]]  # to GGUF settings, without the architecture's prefix
    model_types: Mapping[str, Mapping[str, Any]]  # each with the values that its config.json may leave out
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the settings that its GGUF files may leave out
    rope: Literal["interleaved", "halves"] | None = "halves"

    def tensors(self, hp: Hyperparameters) -> Iterator[Weight]:
        """The table with a row for every tensor of every layer, under its full name."""
        table = self.weights(hp)
        for layer in (None, *range(hp.layers)):
            for row in (row for row in table if ("{}" in row.name) == (layer is not None)):
                yield _named(row, layer, "weight")
                if row.bias:
                    optional = row.optional or row.bias == "optional"
                    yield replace(_named(row, layer, "bias"), shape=row.shape[:1], optional=optional)


def _named(row: Weight, layer: int | None, suffix: str) -> Weight:
    sources = "|".join(f"{source.format(layer)}.{suffix}" for source in row.source.split("|"))
    return replace(row, name=f"{row.name.format(layer)}.{suffix}", source=sources)
