"""Byte-level BPE and SentencePiece BPE, on text that holds no added tokens."""

import functools
import re
import unicodedata

from qcandle.text import alphabet, pretokenizers
from qcandle.text.alphabet import SPACE
from qcandle.text.library import Encode, Spec, build, merges_without
from qcandle.text.merges import cached_merges
from qcandle.text.vocabulary import TokenType, Vocabulary

# Building the whole model takes longer than the rest of start-up, so the first few short texts do without it.
SHORT_TEXTS, SHORT_LENGTH = 4, 4000
_WORDS = pretokenizers.split(f"{SPACE}+[^{SPACE}]*")


class Bpe:
    """The model that the vocabulary's keys describe. It lacks the control tokens, so no text can become one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._short_left = SHORT_TEXTS

    def encode(self, texts: list[str], first: bool) -> list[list[int]]:
        vocabulary = self._vocabulary
        if not vocabulary.byte_level:
            texts = [text.replace(" ", SPACE) for text in texts]
        short = self._short_left > 0 and sum(map(len, texts)) <= SHORT_LENGTH
        if short and (not vocabulary.nfc or all(unicodedata.is_normalized("NFC", text) for text in texts)):
            self._short_left -= 1
            return list(map(self._pruned("".join(texts)), texts))
        self._short_left = 0
        return list(map(self._whole, texts))

    @functools.cached_property
    def _merges(self) -> list[str]:
        vocabulary = self._vocabulary
        return vocabulary.merges if vocabulary.byte_level or vocabulary.merges else cached_merges(vocabulary)

    @functools.cached_property
    def _whole(self) -> Encode:
        tokens = self._vocabulary.tokens
        return self._model(list(range(len(tokens))), self._merges)

    def _pruned(self, text: str) -> Encode:
        """A model that is exact for `text` and its parts: a merge can only apply if its result occurs there."""
        if self._vocabulary.byte_level:
            text = alphabet.spell(text.encode())
        starts = {text[start : start + length] for length in (1, 2, 3, 4) for start in range(len(text))}
        tokens = self._vocabulary.tokens
        ids = [id for id, token in enumerate(tokens) if len(token) == 1 or (token[:4] in starts and token in text)]
        present = {tokens[id] for id in ids}
        possible = filter({" ", *text}.issuperset, self._merges)
        return self._model(ids, [merge for merge in possible if merge.replace(" ", "") in present])

    def _model(self, ids: list[int], merges: list[str]) -> Encode:
        vocabulary = self._vocabulary
        vocab = {vocabulary.tokens[id]: id for id in ids} | vocabulary.of_type(TokenType.BYTE)
        if not vocabulary.byte_level:  # merges may use a user-defined token that the file spells with spaces
            vocab = {token.replace(" ", SPACE): id for token, id in vocabulary.user_defined.items()} | vocab
        excluded = {"", *vocabulary.control, *filter(alphabet.NOT_UTF8.search, vocab)}
        for token in excluded:
            vocab.pop(token, None)
        model: Spec = {"type": "BPE", "vocab": vocab, "merges": merges_without(excluded, merges)}
        steps = list(map(pretokenizers.in_linear_time, vocabulary.pre.steps))
        if vocabulary.byte_level:
            model["ignore_merges"] = vocabulary.ignore_merges
        else:
            model["byte_fallback"] = "<0x80>" in vocab
            if vocabulary.unknown_id is not None:
                unknown = vocabulary.tokens[vocabulary.unknown_id]
                vocab[unknown] = vocabulary.unknown_id
                model |= {"unk_token": unknown, "fuse_unk": True}
            if not re.search(f"[^{SPACE} ]{SPACE}", " ".join(vocab)):
                steps = [_WORDS]  # no token spans two words, so merging word by word is the same and quicker
        return build(
            {
                "model": model,
                "normalizer": {"type": "NFC"} if vocabulary.nfc else None,
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if steps else None,
            }
        )
