"""What declares a family of models: its settings, its table of weights, its programs, and its checkpoints' configs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, ClassVar, Literal

from qcandle.models.config_reader import LARGEST, MOST, ConfigReader
from qcandle.models.transforms import Transform
from qcandle.quant.tensor import Tensor

Bias = Literal["optional", "required"] | None

RMS_EPS, LAYER_NORM_EPS = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"


@dataclass(frozen=True)
class Weight:
    """A row of a table of weights. Names leave out the layer's prefix, and `.weight` unless they are `exact`."""

    name: str  # in GGUF
    source: str  # in a checkpoint, without `model.` and the like; `|` separates alternatives, `*` is an expert
    shape: tuple[int, ...]  # in GGUF, in numpy's order
    transform: Transform | None = None
    bias: Bias = None
    optional: bool = False
    parts: Mapping[str, int] | None = None  # a fused matrix is loaded as these, of so many rows each
    source_shape: tuple[int, ...] | None = None  # if a checkpoint's differs
    array: bool = False  # it is no matrix to multiply by, so it is held in float32 as vectors are
    exact: bool = False
    legacy: str | None = None  # early GGUF files hold the source under this name, before its `transform`

    @property
    def is_array(self) -> bool:
        return self.array or len(self.shape) == 1


class Weights(SimpleNamespace):
    """What a program gets: an attribute for each row of the table, or None for an absent one.

    A matrix is a `Dense`. Anything else is a float32 array, and its bias is `<name>_bias`. The model's `Weights` also
    have the `context` in force and `blocks`, those of each layer, which have their `layer` and their `model`.
    """


class Architecture:
    """A subclass declares a family, and an instance holds the settings of one file.

    Each name in `programs` is a method `(Graph, Weights) -> dict[str, Node]` that records a program and names its
    outputs: a `decoder` or a `draft` gives `logits`, and an `encoder` gives `hidden`.
    """

    name: ClassVar[str]  # general.architecture
    programs: ClassVar[tuple[str, ...]]
    model_types: ClassVar[Mapping[str, Mapping[str, Any]]]  # each with the values that its config.json may leave out
    defaults: ClassVar[Mapping[str, Any]] = {}  # the settings that its GGUF files may leave out
    eps_key: ClassVar[str] = RMS_EPS
    learned_positions: ClassVar[bool] = False  # so the context cannot exceed the model's
    layer_source: ClassVar[str] = "layers.{}"  # what a checkpoint puts before the names of a layer's tensors
    ignored: ClassVar[str] = ""  # a regular expression for a checkpoint's tensors that are no part of these programs
    encoder_decoder: ClassVar[bool] = False  # the decoder attends to the encoder's output
    encoder_context: int | None = None  # of an encoder-decoder model, if it is not the decoder's
    start_token: int | None = None  # where the encoder reads a prompt, the decoder begins with this

    def __init__(self, settings: ConfigReader) -> None:
        self.settings = settings
        self.stored_layers = settings.integer("block_count", high=MOST)  # the last may be for multi-token prediction
        self.layers = self.stored_layers - settings.integer("nextn_predict_layers", 0, 0, self.stored_layers - 1)
        self.width = settings.integer("embedding_length")
        self.vocabulary = settings.integer("vocab_size")
        self.context = min(settings.integer("context_length", high=2**64), LARGEST)
        eps_key = next((key for key in (self.eps_key, RMS_EPS, LAYER_NORM_EPS) if key in settings), self.eps_key)
        self.eps = settings.number(eps_key, low=0, high=1)

    @classmethod
    def for_config(cls, config: ConfigReader) -> "type[Architecture]":
        """Where GGUF has several architectures for one model type, the one that this config belongs to."""
        return cls

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        """GGUF settings, without the architecture's prefix."""
        raise NotImplementedError

    @classmethod
    def plain_name(cls, name: str) -> str:
        """The table's spelling of the name of a checkpoint's tensor."""
        return name

    @classmethod
    def plain_tensors(cls, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """What the table takes in place of a checkpoint's tensor, where only this family packs it so."""
        return {name: tensor}

    @classmethod
    def recognizes(cls, tensors: dict[str, Tensor]) -> bool:
        """Whether a checkpoint is of this family by its tensors alone. It then needs no config.json."""
        return False

    @classmethod
    def arrange(cls, config: ConfigReader, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """Changes a checkpoint's tensors into those that the table lists, and gives the settings that they imply."""
        return {}

    def upgrade(self, tensors: dict[str, Tensor]) -> None:
        """Changes the tensors of an early GGUF file into today's."""

    def weights(self) -> list[Weight]:
        """Those outside the layers."""
        raise NotImplementedError

    def layer_weights(self, layer: int) -> list[Weight]:
        raise NotImplementedError

    def default_context(self, w: Weights) -> int:
        return self.context

    def tables(self) -> Iterator[tuple[str, list[Weight]]]:
        """The model's table and then each layer's, with the prefix of their names in GGUF."""
        yield "", self.weights()
        for layer in range(self.layers):
            yield f"blk.{layer}.", under(self.layer_source.format(layer), self.layer_weights(layer))

    def draft_table(self) -> tuple[str, list[Weight]]:
        """The table of the layer that only the `draft` program has."""
        raise NotImplementedError


def under(prefix: str, rows: list[Weight]) -> list[Weight]:
    """The rows with their sources inside a checkpoint's module."""
    return [replace(row, source=_each(row.source, f"{prefix}.{{}}")) for row in rows]


def tensor_rows(prefix: str, table: list[Weight]) -> Iterator[Weight]:
    """A row for every tensor, biases too, under its full name."""
    for row in table:
        suffix = "" if row.exact else ".weight"
        yield replace(row, name=f"{prefix}{row.name}{suffix}", source=_each(row.source, f"{{}}{suffix}"))
        if row.bias:
            name, source = f"{prefix}{row.name}.bias", _each(row.source, "{}.bias")
            shape = row.shape[:1] if row.is_array else row.shape[:-1]
            yield Weight(name, source, shape, row.transform, None, row.optional or row.bias == "optional", array=True)


def _each(sources: str, form: str) -> str:
    return "|".join(map(form.format, sources.split("|")))
