"""What a tokenizer file says, in one form for every kind of file."""

from dataclasses import dataclass, field
from typing import Any

from qcandle.loaders.model_file import Metadata
from qcandle.text.conventions import is_control
from qcandle.text.vocabulary import TokenType


def token_text(token: Any) -> str | None:
    """tokenizer_config.json names a token by its text, or by an entry with options."""
    return token["content"] if isinstance(token, dict) else token


@dataclass
class Token:
    text: str
    type: TokenType = TokenType.NORMAL
    score: float = 0.0
    lstrip: bool = False  # it strips the whitespace before it
    rstrip: bool = False


@dataclass
class Source:
    tokens: dict[int, Token]
    metadata: Metadata  # the keys that say how text is split and merged
    roles: dict[str, int] = field(default_factory=dict)  # the ids of "bos", "eos", "unknown" and "padding"
    adds: dict[str, bool] = field(
        default_factory=dict
    )  # whether "bos" and "eos" are added to a text, and "sep" between two
    continues_word: str = ""  # the mark of a WordPiece token that does not start a word

    def add(self, id: int, entry: dict) -> None:
        """Takes an added token as tokenizer.json and tokenizer_config.json list them."""
        text, known = entry["content"], self.tokens.get(id)
        if not isinstance(text, str) or not isinstance(id, int):
            raise TypeError(f"added token {id!r}: {text!r}")
        token_type = TokenType.CONTROL if entry.get("special") or is_control(text) else TokenType.USER_DEFINED
        if known and known.text == text and known.type in (TokenType.UNKNOWN, TokenType.CONTROL):
            token_type = known.type
        self.tokens[id] = Token(
            text, token_type, known.score if known else 0.0, *map(bool, map(entry.get, ("lstrip", "rstrip")))
        )
