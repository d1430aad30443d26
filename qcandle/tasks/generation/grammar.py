"""Output constrained to a grammar, through llguidance."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import llguidance
import numpy as np

from qcandle.base import forking
from qcandle.base.errors import QcandleError, SettingError
from qcandle.base.report import log
from qcandle.tasks.generation import schemas
from qcandle.tasks.generation.grammar_limits import compile_within_limits
from qcandle.tasks.generation.marks import spell
from qcandle.tasks.generation.settings import SamplingSettings
from qcandle.text.decoder import every_token_bytes
from qcandle.text.tokenizer import Tokenizer

LONGEST_LITERAL = 600_000
"""Characters in a `const`, an `enum` value or a required name. llguidance gives up sooner, but after seconds."""

# One fixed layout: given free white space, small models write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SUBJECTS = {"json_schema": "The JSON schema", "regex": "The regex", "choices": "The choices", "grammar": "The grammar"}
_CACHED = 8  # compiled grammars: an agent sends the same tools in every turn

Attempt = tuple[str, str]
"""A grammar in Lark, and what it leaves out of the one that was asked for."""


class UnenforceableError(QcandleError):
    """llguidance cannot compile a grammar."""


def prepared(schema: Mapping[str, Any]) -> schemas.Schema:
    """A copy for `json_rule`."""
    try:
        text = json.dumps({**schema}, allow_nan=False)
        copy = json.loads(text, object_hook=_check_literals if len(text) > LONGEST_LITERAL else None)
    except (TypeError, ValueError, RecursionError) as error:
        raise QcandleError(f"The JSON schema is not JSON: {error}.") from None
    schemas.make_enforceable(copy)
    return copy


def json_rule(schema: schemas.Schema, strict: bool = False, layout: Mapping[str, str] | None = None) -> str:
    """A Lark expression for the JSON texts that `schema` allows. Unless `strict`, unknown keywords are passed over."""
    options = {**_LAYOUT, **(layout or {}), "lenient": not strict, "coerce_one_of": not strict}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def literal(text: str) -> str:
    return json.dumps(text.encode(errors="replace").decode(), ensure_ascii=False).replace("\x7f", "\\u007f")


def subject(settings: SamplingSettings) -> str:
    return _SUBJECTS[settings.constraint or "json_schema"]


def constraint_rules(settings: SamplingSettings) -> Iterator[Attempt]:
    """Lark expressions for the constraint of `settings`, the most exact first."""
    if settings.json_schema is not None:
        schema = prepared(settings.json_schema)
        yield json_rule(schema, settings.strict), ""
        if not settings.strict and schemas.drop_patterns(schema):
            yield json_rule(schema), "its patterns"
    elif settings.choices:
        yield " | ".join(map(literal, settings.choices)), ""
    elif settings.regex is not None:
        yield _nested(f"start: /{llguidance.regex_to_lark(settings.regex, 'dw')}/"), ""
    elif settings.grammar is not None:
        yield _nested(_lark(settings.grammar)), ""


def _nested(lark: str) -> str:
    return f"%lark {{\n{lark}\n}}"


def _lark(grammar: str) -> str:
    from llguidance import gbnf_to_lark

    if gbnf_to_lark.is_lark_syntax(grammar) or "::=" not in grammar:
        return grammar
    try:
        return gbnf_to_lark.gbnf_to_lark(grammar)
    except Exception as error:  # it raises bare ones
        raise SettingError("grammar", f"is not valid GBNF: {str(error)[:200]}. Correct it.") from None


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
        self.tokens = every_token_bytes(tokenizer._vocabulary)
        padding = {token for token, piece in enumerate(self.tokens) if not piece}
        self.special_token_ids = sorted(padding | tokenizer.control_ids | tokenizer.end_ids)
        for token in self.special_token_ids:
            self.tokens[token] = b"\xff" + (self.tokens[token] or b"<[%d]>" % token)  # llguidance's mark for them

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for text that the grammar forces. They spell it exactly, with no space added before it."""
        return spell(self._tokenizer, data.decode())


class Vocabulary:
    """A tokenizer in llguidance's form."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.end_ids:
            raise QcandleError("Constrained output needs an end token, and this tokenizer has none. See --tokenizer.")
        wrapper = llguidance.TokenizerWrapper(_Description(tokenizer))
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=sorted(tokenizer.end_ids))
        self._compiled: dict[str, Matcher | str] = {}  # a string is the reason why it failed

    def matcher(self, lark: str, subject: str = _SUBJECTS["json_schema"]) -> "Matcher":
        """`subject` names the grammar in messages."""
        found = self._compiled.pop(lark, None) or self._compile(lark, subject)
        self._compiled = dict([*self._compiled.items(), (lark, found)][-_CACHED:])
        if isinstance(found, str):
            raise UnenforceableError(f"{subject} cannot be enforced: {found}. Correct or simplify it.")
        return found.copy()

    def first(self, attempts: Iterable[Attempt], subject: str, wrap: Callable[[str], str] = str) -> "Matcher":
        """The matcher of the first attempt that compiles, once `wrap` has made a whole grammar of it."""
        errors = []
        for rule, left_out in attempts:
            known = (lark := wrap(rule)) in self._compiled
            try:
                matcher = self.matcher(lark, subject)
            except UnenforceableError as error:
                errors.append(str(error))
                continue
            if left_out and not known:
                log.warning("%s Going on without %s.", errors[0].removesuffix(" Correct or simplify it."), left_out)
            return matcher
        raise UnenforceableError(errors[0])

    def _compile(self, lark: str, subject: str) -> "Matcher | str":
        limits = llguidance.LLParserLimits(verbose_errors=False)
        compiled = compile_within_limits(
            lark, subject, lambda: llguidance.LLMatcher(self._tokenizer, lark, log_level=0, limits=limits)
        )
        if compiled.is_error():
            return _reason(compiled)
        if warnings := compiled.get_grammar_warnings():
            log.warning("%s is enforced only in part: %s", subject, "; ".join(dict.fromkeys(warnings))[:300])
        matcher = Matcher(compiled, subject)
        matcher.allowed()  # the first mask can be slow or fail: better here than in a shared step
        return matcher


class Matcher:
    """How far one generation has come in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, subject: str) -> None:
        self._matcher, self._subject = matcher, subject

    @forking.postpones
    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._subject)

    @forking.postpones
    def after(self, tokens: list[int]) -> "Matcher | None":
        """A copy that has taken these tokens, if the grammar allows them."""
        copy = self.copy()
        return copy if copy._matcher.try_consume_tokens(tokens) == len(tokens) else None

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
            raise QcandleError(f"{self._subject} could not be followed: {_reason(self._matcher)}. Simplify it.")


def _reason(matcher: llguidance.LLMatcher) -> str:
    lines = matcher.get_error().strip().splitlines()
    causes = [line.removeprefix("error:") for line in lines[1:] if line.startswith("error:")]  # of a regex
    return re.sub(r"^at \d+\(\d+\): ", "", "".join([lines[0], *causes[:1]]))[:300]
