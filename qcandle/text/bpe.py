"""Runs BPE on text that holds no added tokens. The only module that calls the `tokenizers` library."""

import functools
import json
import re
import unicodedata
from collections.abc import Callable, Set
from typing import Any

from qcandle.base.errors import QcandleError
from qcandle.text import alphabet, pretokenizers
from qcandle.text.alphabet import SPACE
from qcandle.text.merges import cached_merges
from qcandle.text.vocabulary import EMBEDDED, Kind, Vocabulary, damaged

Spec = dict[str, Any]  # the content of a tokenizer.json
Encode = Callable[[str], list[int]]

# Building the whole model takes longer than the rest of start-up, so the first few short texts do without it.
SHORT_TEXTS, SHORT_LENGTH = 4, 4000
_WORDS = pretokenizers.split(f"{SPACE}+[^{SPACE}]*")


def compile_spec(spec: Spec) -> Encode:
    """Raises ValueError for a spec that the library refuses."""
    import tokenizers

    try:
        built: Any = tokenizers.Tokenizer.from_str(json.dumps({**spec, "version": "1.0"}))
        if hasattr(built, "compile"):  # 1.0 and later
            built = built.compile()
    except BaseException as error:  # it raises bare `Exception`s, and its panics are not even that
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        if "v1 cannot load" in str(error):
            raise QcandleError(f"{error}. Run `pip install 'tokenizers<1'` to use this model.") from None
        raise ValueError(re.sub(r" at line \d+ column \d+", "", str(error))) from None
    return lambda text: built.encode(text, add_special_tokens=False).ids


def _build(spec: Spec) -> Encode:
    try:
        return compile_spec(spec)
    except ValueError as error:
        raise damaged(str(error)) from None


def _without(forbidden: Set[str], merges: list[Any]) -> list[Any]:
    """`merges` less those that use or make a forbidden token."""
    if merges and isinstance(merges[0], str):  # the library reads this form quickest, and there are rarely any to drop
        joined = " ".join(merges)
        made = [merge.replace(" ", "") for merge in merges]
        if "#version" not in joined and forbidden.isdisjoint(joined.split(" ") + made):  # it skips "#version" lines
            return merges
        merges = [merge.split(" ") for merge in merges]
    return [pair for pair in merges if forbidden.isdisjoint((*pair, "".join(pair)))]


class Bpe:
    """The model that the vocabulary's keys describe. It lacks the control tokens, so no text can become one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._short_left = SHORT_TEXTS

    def encode(self, texts: list[str], first: bool) -> list[list[int]]:
        """`first` says that `texts[0]` is the very start of the input."""
        vocabulary = self._vocabulary
        if not vocabulary.byte_level:
            texts = [text.replace(" ", SPACE) for text in texts]
        short = self._short_left > 0 and sum(map(len, texts)) <= SHORT_LENGTH
        if short and (not vocabulary.nfc or all(unicodedata.is_normalized("NFC", text) for text in texts)):
            self._short_left -= 1
            return list(map(self._trimmed("".join(texts)), texts))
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

    def _trimmed(self, text: str) -> Encode:
        """A model that is exact for `text` and its parts: a merge can only apply if its result occurs there."""
        if self._vocabulary.byte_level:
            text = alphabet.spell(text.encode())
        starts = {text[start : start + length] for length in (1, 2, 3, 4) for start in range(len(text))}
        tokens = self._vocabulary.tokens
        ids = [id for id, token in enumerate(tokens) if len(token) == 1 or (token[:4] in starts and token in text)]
        present = {tokens[id] for id in ids}
        return self._model(ids, [merge for merge in self._merges if merge.replace(" ", "") in present])

    def _model(self, ids: list[int], merges: list[str]) -> Encode:
        vocabulary = self._vocabulary
        vocab = {vocabulary.tokens[id]: id for id in ids} | vocabulary.of_kind(Kind.BYTE)
        if not vocabulary.byte_level:  # merges may use a user-defined token that the file spells with spaces
            vocab = {token.replace(" ", SPACE): id for token, id in vocabulary.user_defined.items()} | vocab
        hidden = {"", *vocabulary.control, *filter(alphabet.NOT_UTF8.search, vocab)}
        for token in hidden:
            vocab.pop(token, None)
        model: Spec = {"type": "BPE", "vocab": vocab, "merges": _without(hidden, merges)}
        steps = list(vocabulary.pre.steps)
        if vocabulary.byte_level:
            model["ignore_merges"] = vocabulary.pre.ignore_merges
        else:
            model["byte_fallback"] = "<0x80>" in vocab
            if vocabulary.unknown_id is not None:
                unknown = vocabulary.tokens[vocabulary.unknown_id]
                vocab[unknown] = vocabulary.unknown_id
                model |= {"unk_token": unknown, "fuse_unk": True}
            if not re.search(f"[^{SPACE} ]{SPACE}", " ".join(vocab)):
                steps = [_WORDS]  # no token spans two words, so merging word by word is the same and quicker
        return _build(
            {
                "model": model,
                "normalizer": {"type": "NFC"} if vocabulary.nfc else None,
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if steps else None,
            }
        )


class EmbeddedBpe:
    """An embedded tokenizer.json. It also finds the user-defined tokens, whose options only it knows."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._models: dict[bool, Encode] = {}

    def encode(self, texts: list[str], first: bool) -> list[list[int]]:
        ids = [self._model(first and index == 0)(text) for index, text in enumerate(texts)]
        if any(id >= len(self._vocabulary.tokens) for part in ids for id in part):
            raise damaged(f"{EMBEDDED} has more tokens than the model")
        return ids

    def _model(self, first: bool) -> Encode:
        if first not in self._models:
            try:
                spec = self._spec()
                leading = [
                    s for s in pretokenizers.flatten(spec["pre_tokenizer"]) if s.get("prepend_scheme") == "first"
                ]
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                raise damaged(f"{EMBEDDED} is not a BPE tokenizer.json ({error!r})") from None
            for step in leading:
                step["prepend_scheme"] = "first" if first else "never"
            self._models |= dict.fromkeys([first] if leading else [False, True], _build(spec))
        return self._models[first]

    def _spec(self) -> Spec:
        source, control = json.loads(self._vocabulary.embedded), self._vocabulary.control
        model = source["model"]
        added = [token for token in source.get("added_tokens", []) if token["content"] not in control]
        vocab = model["vocab"] | {token["content"]: token["id"] for token in added}  # or the library renumbers them
        model["vocab"] = {t: id for t, id in vocab.items() if t not in control or t == model.get("unk_token")}
        model["merges"] = _without(control.keys(), model["merges"])
        model["dropout"] = None
        return {"added_tokens": added, "model": model} | {k: source.get(k) for k in ("normalizer", "pre_tokenizer")}
