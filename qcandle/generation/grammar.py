"""Output constrained to a grammar, through llguidance."""

import json
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import llguidance
import numpy as np

from qcandle.errors import QcandleError
from qcandle.text.tokenizer import Tokenizer

# One fixed layout: given free white space, small models write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any]) -> str:
    """A Lark expression for the JSON texts that `schema` allows."""
    try:
        return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise QcandleError(f"The JSON schema is not JSON: {error}.") from None


class Vocabulary:
    """A tokenizer in llguidance's form."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.end_ids:
            raise QcandleError("Constrained output needs an end token, and this tokenizer has none. See --tokenizer.")
        pieces = [tokenizer.token_bytes(token, special=True) for token in range(len(tokenizer))]
        special = {token for token, piece in enumerate(pieces) if not piece} | tokenizer.control_ids | tokenizer.end_ids
        for token in special:
            pieces[token] = b"\xff" + (pieces[token] or b"<[%d]>" % token)  # llguidance's mark for a special token
        ends = sorted(tokenizer.end_ids)
        description: Any = SimpleNamespace(
            eos_token_id=ends[0],
            bos_token_id=None,
            tokens=pieces,
            special_token_ids=sorted(special),
            is_tokenizer_wrapper=True,
        )
        self._tokenizer = llguidance.LLTokenizer(description, eos_token=ends)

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
