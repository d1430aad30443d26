"""What a tokenizer file says, in one form for every kind of file."""

from dataclasses import dataclass, field

from qcandle.loaders.model_file import Metadata
from qcandle.text.vocabulary import Kind, is_control


@dataclass
class Token:
    text: str
    kind: Kind = Kind.NORMAL
    score: float = 0.0
    lstrip: bool = False  # it swallows the whitespace before it
    rstrip: bool = False


@dataclass
class Source:
    tokens: dict[int, Token]
    metadata: Metadata  # the keys that say how text is split and merged
    roles: dict[str, int] = field(default_factory=dict)  # the ids of "bos", "eos", "unknown" and "padding"
    adds: dict[str, bool] = field(default_factory=dict)  # whether "bos" and "eos" are added to a text

    def add(self, id: int, entry: dict) -> None:
        """Takes an added token as tokenizer.json and tokenizer_config.json list them."""
        text, known = entry["content"], self.tokens.get(id)
        if not isinstance(text, str) or not isinstance(id, int):
            raise TypeError(f"added token {id!r}: {text!r}")
        kind = Kind.CONTROL if entry.get("special") or is_control(text) else Kind.USER_DEFINED
        if known and known.text == text and known.kind in (Kind.UNKNOWN, Kind.CONTROL):
            kind = known.kind
        self.tokens[id] = Token(
            text, kind, known.score if known else 0.0, *map(bool, map(entry.get, ("lstrip", "rstrip")))
        )
