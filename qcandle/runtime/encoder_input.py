"""What the encoder of an encoder-decoder model reads, and the state that the decoder keeps of it."""

import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class EncoderInput:
    """Sequences whose inputs have the same `key` share one run of the encoder, and may share a cached prefix."""

    tokens: list[int]
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # [tokens, width] for each of the encoder's

    @property
    def key(self) -> Hashable:
        """Tokens are compared by value. An input that has arrays, such as audio, equals only itself."""
        return weakref.ref(self) if self.inputs else tuple(self.tokens)


def is_gone(key: Hashable) -> bool:
    """Whether no request can have this key again."""
    return isinstance(key, weakref.ref) and key() is None
