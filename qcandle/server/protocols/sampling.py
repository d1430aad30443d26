"""The sampling settings and constraints that every generating route takes, in each peer's spelling."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from qcandle.api.conversation import SamplingSettings
from qcandle.base.errors import SettingError
from qcandle.server.models import ServedModel
from qcandle.server.protocols.body import Body, List, Part
from qcandle.server.protocols.work import Json

MOST_STOPS = 64

_LONGEST_BIASED_TEXT = 100
_PLAIN = {
    "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "min_tokens", "ignore_eos",
    "stop_token_ids", "allowed_token_ids", "bad_words",
}  # fmt: skip

Stops = Annotated[List[str], Field(max_length=MOST_STOPS)]
Limit = Annotated[int, Field(ge=-1)]
"""-1 is no limit."""


def first(*values: Any) -> Any:
    """Of several spellings of one field, the first that was given."""
    return next((value for value in values if value is not None), None)


class Schema(Part):
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool = False


class Structure(Schema):
    begin: str
    end: str = ""


class Format(Schema):
    """Chat Completions nests the schema under `json_schema`. Responses, Anthropic and llama-server do not."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: Schema | None = None
    structures: List[Structure] = []
    triggers: List[str] = []

    def changes(self, name: str) -> Json:
        given = self.json_schema or self
        if self.type == "text":
            return {}
        if self.type == "structural_tag":
            return {"grammar": self._tag_grammar(name)}
        if self.type == "json_schema" and given.schema_ is None:
            raise SettingError(name, "of type json_schema needs a schema.")
        return {"json_schema": first(given.schema_, {"type": "object"}), "strict": given.strict}

    def _tag_grammar(self, name: str) -> str:
        from llguidance import StructTag

        tags = []
        for each in self.structures:
            if trigger := next((text for text in self.triggers if text and each.begin.startswith(text)), None):
                tags.append(StructTag(trigger=trigger, begin=each.begin, grammar=each.schema_ or {}, end=each.end))
        if not tags or len(tags) < len(self.structures):
            raise SettingError(name, "needs structures, each with a begin that starts with one of its triggers.")
        return StructTag.to_grammar(tags, assume_special=False)


class StructuredOutputs(Part):
    """vLLM's."""

    json_: Json | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: List[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None


class SamplingBody(Body):
    """`SamplingSettings` checks the ranges."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: int | None = None
    seed: int | None = None
    stop: str | Stops = []
    logit_bias: Json | List[Annotated[list[Any], Field(min_length=2, max_length=2)]] = {}
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: List[int] | None = None
    allowed_token_ids: List[int] | None = None
    bad_words: List[str] | None = None
    json_schema: Json | None = None
    grammar: str | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    guided_grammar: str | None = None

    def settings(self, model: ServedModel, **changes: Any) -> SamplingSettings:
        """`changes` come from the fields that one protocol has alone."""
        context = model.conversation.context
        shared = {name: getattr(self, name) for name in _PLAIN} | {
            "repeat_penalty": first(self.repeat_penalty, self.repetition_penalty),
            "repeat_last_n": context if self.repeat_last_n == -1 else self.repeat_last_n,
            "seed": None if self.seed == -1 else self.seed,
            "stop": self.stops(self.stop),
            "logit_bias": self._biases(model),
        }
        given = {name: value for name, value in changes.items() if value is not None}
        return model.settings(shared | self._constraints() | given)

    def stops(self, stop: str | list[str], name: str = "stop") -> list[str] | None:
        """None leaves those of `--stop` in place."""
        given = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        return given if name in self.model_fields_set else None

    def _biases(self, model: ServedModel) -> list[list[Any]]:
        """For llama-server, a key that is text stands for each of its tokens."""
        biases = []
        for key, bias in self.logit_bias.items() if isinstance(self.logit_bias, dict) else self.logit_bias:
            is_text = isinstance(key, str) and 0 < len(key) <= _LONGEST_BIASED_TEXT and not key.lstrip("-").isdecimal()
            biases += [[each, bias] for each in (model.loaded.tokenizer.encode(key, False) if is_text else [key])]
        return biases

    def _constraints(self) -> Json:
        given = self.structured_outputs or StructuredOutputs()
        any_object = {"type": "object"} if given.json_object else None
        changes = {
            "json_schema": _decoded("guided_json", first(self.json_schema, given.json_, self.guided_json, any_object)),
            "regex": first(given.regex, self.guided_regex),
            "choices": first(given.choice, self.guided_choice),
            "grammar": self.grammar or given.grammar or self.guided_grammar or None,
        }
        if given.structural_tag:
            name = "structured_outputs.structural_tag"
            changes |= Format.checked(_decoded(name, given.structural_tag), name).changes(name)
        return changes


def _decoded(name: str, value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise SettingError(name, f"is a string, but not JSON: {error}.") from None
