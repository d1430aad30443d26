"""Runs a tokenizer.json. The only module that calls the `tokenizers` library."""

import json
import re
from collections.abc import Callable, Set
from typing import Any

from qcandle.base.errors import QcandleError
from qcandle.text import pretokenizers
from qcandle.text.keys import EMBEDDED, damaged
from qcandle.text.vocabulary import Vocabulary

Spec = dict[str, Any]  # the content of a tokenizer.json
Encode = Callable[[str], list[int]]


def _byte_level_last(spec: Spec) -> Spec:
    """The same tokenizer without the digit rules that follow ByteLevel in Falcon's, which 1.0 cannot run."""
    steps, model = pretokenizers.flatten(spec.get("pre_tokenizer")), spec["model"]
    index = next((index for index, step in enumerate(steps) if step["type"] == "ByteLevel"), len(steps))
    if not steps[index + 1 :] or "merges" not in model or model.get("ignore_merges"):
        return spec
    before, byte_level, after = steps[:index], steps[index], steps[index + 1 :]
    splits = [step for step in after if step["type"] != "Digits"]
    if splits:  # bytes spell ASCII digits as themselves, so these can go first
        if byte_level.get("add_prefix_space", True) or not all(map(_splits_ascii_digits, splits)):
            return spec
        before += [pretokenizers.split(pretokenizers.GPT2_PATTERN)] if byte_level.get("use_regex", True) else []
        before, byte_level = before + splits, byte_level | {"use_regex": False}
    # Digits also takes the letters ² and ½ for digits, which spell parts of characters. So in place of cutting the
    # text, drop the merges that would cross its cuts.
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    for step in after:
        if step["type"] == "Digits":
            allowed = (0,) if step.get("individual_digits") else (0, 2)
            merges = [pair for pair in merges if pair[0][-1:].isnumeric() + pair[1][:1].isnumeric() in allowed]
    pre_tokenizer = {"type": "Sequence", "pretokenizers": [*before, byte_level]}
    return spec | {"pre_tokenizer": pre_tokenizer, "model": model | {"merges": merges}}


def _splits_ascii_digits(step: pretokenizers.Step) -> bool:
    pattern = step.get("pattern", {}).get("Regex", "")
    return step == pretokenizers.split(pattern) and re.fullmatch(r"(\[0-9\](\+|\{[\d,]+\})?)+", pattern) is not None


def compile_spec(spec: Spec) -> Encode:
    """Raises ValueError for a spec that the library refuses."""
    import tokenizers

    try:
        built: Any = tokenizers.Tokenizer.from_str(json.dumps({**_byte_level_last(spec), "version": "1.0"}))
        if hasattr(built, "compile"):  # 1.0 and later
            built = built.compile()
    except BaseException as error:  # it raises bare `Exception`s, and its panics are not even that
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        if "v1 cannot load" in str(error):
            raise QcandleError(f"{error}. Run `pip install 'tokenizers<1'` to use this model.") from None
        raise ValueError(re.sub(r" at line \d+ column \d+", "", str(error))) from None
    return lambda text: built.encode(text, add_special_tokens=False).ids


def build(spec: Spec) -> Encode:
    try:
        return compile_spec(spec)
    except ValueError as error:
        raise damaged(str(error)) from None


def merges_without(forbidden: Set[str], merges: list[Any]) -> list[Any]:
    """`merges` less those that use or make a forbidden token."""
    if merges and isinstance(merges[0], str):  # the library reads this form quickest, and there are rarely any to drop
        joined = " ".join(merges)
        made = [merge.replace(" ", "") for merge in merges]
        if "#version" not in joined and forbidden.isdisjoint(joined.split(" ") + made):  # it skips "#version" lines
            return merges
        merges = [merge.split(" ") for merge in merges]
    return [pair for pair in merges if forbidden.isdisjoint((*pair, "".join(pair)))]


class EmbeddedTokenizer:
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
                raise damaged(f"{EMBEDDED} is not a tokenizer.json ({error!r})") from None
            for step in leading:
                step["prepend_scheme"] = "first" if first else "never"
            self._models |= dict.fromkeys([first] if leading else [False, True], build(spec))
        return self._models[first]

    def _spec(self) -> Spec:
        source, control = json.loads(self._vocabulary.embedded), self._vocabulary.control
        model = source["model"]
        added = [token for token in source.get("added_tokens", []) if token["content"] not in control]
        vocab = model["vocab"] | {token["content"]: token["id"] for token in added}  # or the library renumbers them
        model["vocab"] = {t: id for t, id in vocab.items() if t not in control or t == model.get("unk_token")}
        if "merges" in model:
            model["merges"] = merges_without(control.keys(), model["merges"])
            model["dropout"] = None
        return {"added_tokens": added, "model": model} | {k: source.get(k) for k in ("normalizer", "pre_tokenizer")}
