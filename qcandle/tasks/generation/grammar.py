"""Output constrained to a grammar, through llguidance."""

import json
from collections.abc import Mapping
from typing import Any

import llguidance
import numpy as np

from qcandle.base import forking
from qcandle.base.errors import QcandleError
from qcandle.tasks.generation.grammar_limits import compile_within_limits
from qcandle.text.tokenizer import Tokenizer

LONGEST_LITERAL = 600_000
"""Characters in a `const`, an `enum` value or a required name. llguidance gives up sooner, but after seconds."""

# One fixed layout: given free white space, small models write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any]) -> str:
    """A Lark expression for the JSON texts that `schema` allows."""
    try:
        text = json.dumps({**schema, "x-guidance": _LAYOUT}, allow_nan=False)
        if len(text) > LONGEST_LITERAL:
            json.loads(text, object_hook=_check_literals)
    except (TypeError, ValueError, RecursionError) as error:
        raise QcandleError(f"The JSON schema is not JSON: {error}.") from None
    return "%json " + text


def _check_literals(schema: dict[str, Any]) -> dict[str, Any]:
    for keyword in ("const", "enum", "required"):
        values = schema.get(keyword)
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, str) and len(value) > LONGEST_LITERAL:
                raise QcandleError(
                    f"The JSON schema has a string of {len(value):,} characters under {keyword}, "
                    f"and the limit is {LONGEST_LITERAL:,}. Shorten it."
                )
    return schema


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
        self._latest: tuple[str, llguidance.LLMatcher] | None = None  # the choices of a request share a grammar

    def matcher(self, lark: str) -> "Matcher":
        latest = self._latest
        if not latest or latest[0] != lark:
            compiled = compile_within_limits(lark, lambda: self._compile(lark))
            Matcher(compiled).allowed()  # the first mask can be slow or fail: better here than in a shared step
            self._latest = latest = lark, compiled
        return Matcher(latest[1].deep_copy())

    def _compile(self, lark: str) -> llguidance.LLMatcher:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tokenizer, lark, log_level=0, limits=limits)
        if matcher.is_error():
            raise QcandleError(f"The JSON schema cannot be enforced: {_reason(matcher)}. Correct or simplify it.")
        return matcher


class Matcher:
    """How far one generation has come in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    @forking.postpones
    def allowed(self) -> np.ndarray:
        """One bit for each token, set if it may come next."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return mask

    def forbid(self, logits: np.ndarray) -> None:
        """Sets the logits of the tokens that may not come next to minus infinity."""
        np.putmask(logits, np.unpackbits(~self.allowed(), count=len(logits), bitorder="little").view(bool), -np.inf)

    @forking.postpones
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
