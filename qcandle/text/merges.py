"""SentencePiece joins the two neighbours whose union has the best score. The same rule as a list of BPE merges."""

import json

import numpy as np

from qcandle.base import cache
from qcandle.text.vocabulary import TokenType, Vocabulary


def derive_merges(scores: dict[str, float]) -> list[str]:
    """Every way to cut a token into two tokens, as "left right", best first.

    Of equal scores SentencePiece takes the leftmost pair. They occur among runs of one character, where the leftmost
    pair is the one that has grown the most, so a longer left side goes first.
    """
    found = [
        (-score, -cut, -len(token), f"{token[:cut]} {token[cut:]}")
        for token, score in scores.items()
        if " " not in token
        for cut in range(1, len(token))
        if token[:cut] in scores and token[cut:] in scores
    ]
    return [merge for *_, merge in sorted(found)]


def cached_merges(vocabulary: Vocabulary) -> list[str]:
    def derive() -> bytes:
        normal = vocabulary.of_type(TokenType.NORMAL)
        ids = np.array(list(normal.values()), int)
        scores = vocabulary.scores[ids]
        if len(np.unique(scores)) == 1:  # the file has none; SentencePiece numbers its tokens best first
            scores = -ids
        return json.dumps(derive_merges(dict(zip(normal, scores.tolist(), strict=True)))).encode()

    tokens = "\0".join(vocabulary.tokens).encode(errors="surrogatepass")
    key = cache.digest("1", tokens, vocabulary.scores.tobytes(), vocabulary.types.tobytes())
    return json.loads(cache.cached("merges", key, derive))
