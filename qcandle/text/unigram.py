"""SentencePiece's Unigram (Kudo, 2018): of all the ways to cut a word into tokens, the one with the best score."""

import functools

from qcandle.text.alphabet import NOT_UTF8, SPACE
from qcandle.text.keys import damaged
from qcandle.text.library import Encode, build
from qcandle.text.vocabulary import TokenType, Vocabulary


class Unigram:
    """It gets normalized text. It lacks the control tokens, so no text can become one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def encode(self, texts: list[str], first: bool) -> list[list[int]]:
        return [self._model(text.replace(" ", SPACE)) for text in texts]

    @functools.cached_property
    def _model(self) -> Encode:
        vocabulary = self._vocabulary
        if vocabulary.unknown_id is None:
            raise damaged("Unigram needs an unknown token, and the file names none")
        kinds, matched = vocabulary.types.tolist(), (TokenType.NORMAL, TokenType.BYTE)
        pieces = [  # no text that reaches the model has a space
            (token, score) if kind in matched and token and not NOT_UTF8.search(token) else (f" {id}", 0.0)
            for id, (token, score, kind) in enumerate(
                zip(vocabulary.tokens, vocabulary.scores.tolist(), kinds, strict=True)
            )
        ]
        model = {"vocab": pieces, "unk_id": vocabulary.unknown_id, "byte_fallback": TokenType.BYTE in kinds}
        return build({"model": {"type": "Unigram"} | model})
