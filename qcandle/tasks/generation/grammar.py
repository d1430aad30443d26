"""Output constrained to a grammar, through llguidance."""

import json
from collections.abc import Mapping
from typing import Any

import llguidance
import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.text.tokenizer import Tokenizer

# One fixed layout: given free white space, small models write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any]) -> str:
    """A Lark expression for the JSON texts that `schema` allows."""
    try:
        return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise QcandleError(f"The JSON schema is not JSON: {error}.") from None


class _Description:
    """What `llguidance.TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, min(tokenizer.end_ids)
        self.tokens = [tokenizer.token_bytes(token, special=True) for token in range(len(tokenizer))]
        padding = {token for token, piece in enumerate(self.tokens) if not piece}
        self.special_token_ids = sorted(padding | tokenizer.control_ids | tokenizer.end_ids)
        for token in self.special_token_ids:
            self.tokens[token] = b"\xff" + (self.tokens[token] or b"<[%d]>" % token)  # llguidance's mark for them

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for text that the grammar forces. They spell it exactly, with no space added before it."""
        lead, ids = (self._tokenizer.encode("\x02" + text, False, False) for text in ("", data.decode()))
        if b"".join(self.tokens[token] for token in ids[len(lead) :]) == data:
            return ids[len(lead) :]
        singles = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}
        return [singles[byte] for byte in data]  # the tokenizer normalizes this text


class Vocabulary:
    """A tokenizer in llguidance's form."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.end_ids:
            raise QcandleError("Constrained output needs an end token, and this tokenizer has none. See --tokenizer.")
        wrapper = llguidance.TokenizerWrapper(_Description(tokenizer))
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=sorted(tokenizer.end_ids))

    def matcher(self, lark: str) -> "Matcher":
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tokenizer, lark, log_level=0, limits=limits)
        if matcher.is_error():
            raise QcandleError(f"The JSON schema cannot be enforced: {_reason(matcher)}. Correct or simplify it.")
        return Matcher(matcher)


class Matcher:
    """How far one generation has come in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def forbid(self, logits: np.ndarray) -> None:
        """Sets the logits of the tokens that may not come next to minus infinity."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        np.putmask(logits, np.unpackbits(~mask, count=len(logits), bitorder="little").view(bool), -np.inf)

    def take(self, token: int) -> bool:
        """Whether the text is now complete."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise QcandleError(f"The JSON schema could not be followed: {_reason(self._matcher)}. Simplify it.")


def _reason(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().strip().splitlines()[0][:300]
