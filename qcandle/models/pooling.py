"""How a file wants its hidden states turned into one vector for each text."""

from typing import Literal, NamedTuple

from qcandle.loaders.model_file import Metadata
from qcandle.models.config_reader import LARGEST, ConfigReader

Pooling = Literal["none", "mean", "cls", "last"]
POOLINGS: tuple[Pooling, ...] = ("none", "mean", "cls", "last")
"""By their number in `<architecture>.pooling_type`."""

NORMALIZE, MAX_LENGTH = "qcandle.embedding.normalize", "qcandle.embedding.max_length"


class EmbeddingSettings(NamedTuple):
    pooling: Pooling
    normalize: bool
    max_length: int  # in tokens

    @staticmethod
    def read(name: str, metadata: Metadata, causal: bool) -> "EmbeddingSettings":
        """Where a file is silent, only a causal model's last token has seen the text, and llama.cpp normalizes."""
        keys = ConfigReader(name, metadata)
        number = keys.integer(f"{keys.text('general.architecture')}.pooling_type", 0, low=0, high=len(POOLINGS) - 1)
        pooling = POOLINGS[number] if number else "last" if causal else "mean"
        return EmbeddingSettings(pooling, keys.flag(NORMALIZE, True), keys.integer(MAX_LENGTH, LARGEST, low=2))
