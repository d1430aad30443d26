"""BERT's WordPiece: each word is cut into the longest tokens that fit, from left to right.

tokenizer.json marks the tokens that continue a word ("play", "##ing"), and GGUF those that start one ("▁play", "ing").
"""

import functools

from qcandle.text.alphabet import NOT_UTF8, SPACE
from qcandle.text.keys import damaged
from qcandle.text.library import Encode, Spec, build
from qcandle.text.vocabulary import TokenType, Vocabulary

CONTINUES = "##"
LONGEST_WORD = 100  # characters; a longer word is the unknown token


def gguf_spelling(token: str, continues: str = CONTINUES) -> str:
    return token.removeprefix(continues) if token.startswith(continues) and token != continues else SPACE + token


def _json_spelling(token: str) -> str:
    return token.removeprefix(SPACE) if token.startswith(SPACE) and token != SPACE else CONTINUES + token


def bert_spec(vocab: dict[str, int], unknown: str, lowercase: bool, strip_accents: bool) -> Spec:
    """The tokenizer.json that the GGUF tokenizer `bert` stands for, without its added tokens."""
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": strip_accents,
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": vocab,
            "unk_token": unknown,
            "continuing_subword_prefix": CONTINUES,
            "max_input_chars_per_word": LONGEST_WORD,
        },
    }


def added_token(text: str, id: int, special: bool) -> Spec:
    """An entry of `added_tokens`, with transformers' defaults: ordinary tokens are matched after normalization."""
    options = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"id": id, "content": text, "special": special} | options


class WordPiece:
    """It also finds the user-defined tokens. It lacks the control tokens, so no text can become one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def encode(self, texts: list[str], first: bool) -> list[list[int]]:
        return list(map(self._model, texts))

    @functools.cached_property
    def _model(self) -> Encode:
        vocabulary = self._vocabulary
        if vocabulary.unknown_id is None:
            raise damaged("WordPiece needs an unknown token, and the file names none")
        normal = {_json_spelling(token): id for token, id in vocabulary.of_type(TokenType.NORMAL).items()}
        added = {token.removeprefix(SPACE): id for token, id in vocabulary.user_defined.items() if token != SPACE}
        unknown = vocabulary.tokens[vocabulary.unknown_id]
        vocab = {token: id for token, id in (normal | added).items() if not NOT_UTF8.search(token)}
        vocab[unknown] = vocabulary.unknown_id
        spec = bert_spec(vocab, unknown, vocabulary.lowercase, vocabulary.strip_accents)
        return build(spec | {"added_tokens": [added_token(text, id, special=False) for text, id in added.items()]})
