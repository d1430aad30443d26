"""What a caller can choose about one generation."""

import contextlib
import math
import numbers
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from qcandle.base.checks import checked_number
from qcandle.base.errors import SettingError
from qcandle.loaders.model_file import Metadata
from qcandle.tasks.generation.schemas import TypedSchema

# name: (kind, lowest, highest)
NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, math.inf),
    "temperature": (float, 0, 1000),
    "top_k": (int, 0, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repeat_penalty": (float, 0.001, 1000),
    "repeat_last_n": (int, 0, math.inf),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "seed": (int, -math.inf, math.inf),
    "logprobs": (int, 0, 20),
    "min_tokens": (int, 0, math.inf),
}
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
LONGEST_GRAMMAR = 200_000
"""Characters in a regex, a grammar, or all choices or bad words."""

_METADATA_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


@dataclass(frozen=True)
class SamplingSettings:
    """Change them with `updated`, which validates."""

    max_tokens: int | None = None  # None: until an end token, or until the context is full
    temperature: float = 0.8
    top_k: int = 40  # 0: no limit
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # how many alternatives to report beside each token's own
    json_schema: Mapping[str, Any] | None = None
    strict: bool = False  # a keyword of the schema that cannot be enforced is an error, not a warning
    regex: str | None = None
    choices: tuple[str, ...] = ()
    grammar: str | None = None  # GBNF or Lark
    min_tokens: int = 0
    ignore_eos: bool = False  # no end token is chosen
    stop_token_ids: tuple[int, ...] = ()
    allowed_token_ids: tuple[int, ...] = ()  # none: all
    bad_words: tuple[str, ...] = ()

    @property
    def constraint(self) -> str | None:
        """Which of `CONSTRAINTS` is set."""
        return next((name for name in CONSTRAINTS if getattr(self, name) not in (None, ())), None)

    @staticmethod
    def recommended(metadata: Metadata) -> "SamplingSettings":
        """The defaults, with each usable value that the model's authors give in its place."""
        settings = SamplingSettings()
        for name, key in _METADATA_KEYS.items():
            value = metadata.get(f"general.sampling.{key}")
            if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
                value = round(float(value), 6)  # stored as float32
            with contextlib.suppress(SettingError):
                settings = settings.updated({name: value})
        return settings

    def updated(self, changes: Mapping[str, Any]) -> "SamplingSettings":
        """A value of None leaves its setting as it is."""
        checked = {name: _checked(name, value) for name, value in changes.items() if value is not None}
        settings = replace(self, **checked)
        given = [name for name in CONSTRAINTS if getattr(settings, name) not in (None, ())]
        if len(given) > 1:
            raise SettingError(given[1], f"cannot be used together with {given[0]}. Give one constraint.")
        return settings


def _checked(name: str, value: Any) -> Any:
    if name == "logprobs" and isinstance(value, bool):
        return 0 if value else None
    if name in ("max_tokens", "top_k") and type(value) is int and value == -1:  # llama.cpp's and vLLM's "no limit"
        return 0 if name == "top_k" else None
    if name in NUMBERS:
        return checked_number(name, value, *NUMBERS[name])
    if name not in _CHECKS:
        raise SettingError(name, f"is not a setting. These are: {', '.join(f.name for f in fields(SamplingSettings))}.")
    return _CHECKS[name](name, value)


def _of_kind(kind: type, wanted: str) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise SettingError(name, f"must be {wanted}, not {value!r:.40}.")
        return value

    return check


_flag, _mapping = _of_kind(bool, "true or false"), _of_kind(Mapping, "a dictionary (a JSON object)")


def _schema(name: str, value: Any) -> Mapping[str, Any]:
    return TypedSchema(value, name) if isinstance(value, type) or typing.get_origin(value) else _mapping(name, value)


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, Sequence) or not all(isinstance(each, str) and each for each in strings):
        raise SettingError(name, "must be a string or a list of strings, none of them empty.")
    return tuple(strings)


def _text(name: str, value: Any) -> str:
    if len(_of_kind(str, "a string")(name, value)) > LONGEST_GRAMMAR:
        raise SettingError(name, f"has {len(value):,} characters, and the limit is {LONGEST_GRAMMAR:,}. Shorten it.")
    if re.search("[\ud800-\udfff]", value):
        raise SettingError(name, "is not valid Unicode: it has half of a surrogate pair.")
    return value


def _words(name: str, value: Any) -> tuple[str, ...]:
    words = _strings(name, value)
    _text(name, "".join(words))
    if not (words if name == "choices" else all(map(str.strip, words))):
        raise SettingError(name, "must have at least one string." if name == "choices" else "cannot be white space.")
    return words


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(checked_number(name, id, int, 0) for id in _of_kind(Sequence, "a list of token ids")(name, value))


def _biases(name: str, value: Any) -> dict[int, float]:
    """Also llama.cpp's list of pairs, in which False bans a token, and JSON's keys, which are strings."""
    if isinstance(value, list | tuple) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        pairs = value
    else:
        pairs = _mapping(name, value).items()
    biases = {}
    for token, bias in pairs:
        digits = isinstance(token, str) and token.isdecimal() and len(token) < 12
        token = checked_number(name, int(token) if digits else token, int, 0)
        biases[token] = checked_number(name, -100 if bias is False else bias, float, -100, 100)
    return biases


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "stop": _strings,
    "logit_bias": _biases,
    "json_schema": _schema,
    **dict.fromkeys(("strict", "ignore_eos"), _flag),
    **dict.fromkeys(("regex", "grammar"), _text),
    **dict.fromkeys(("choices", "bad_words"), _words),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids"), _token_ids),
}
