"""Grammar rules for the arguments that a JSON schema allows, in a call form's own notation.

Models write arguments in any order, and Gemma 4 sorts them, so an object's members are a parametric rule that keeps a
bit for each. llguidance's JSON compiler, which fixes their order, does the numbers and whatever is too intricate here.
"""

import copy
import json
import re
from collections.abc import Callable
from typing import Any

import llguidance

from qcandle.tasks.conversation.forms import Members, Notation
from qcandle.tasks.conversation.rules import SPACE, Rules, one_of
from qcandle.tasks.generation import schemas
from qcandle.tasks.generation.grammar import json_rule, literal
from qcandle.tasks.generation.marks import MARK

_ANY = "/(?s:.*)/"
_HEX = "[0-9a-fA-F]"
_UNICODE = rf"u([0-9a-cA-CeEfF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
_JSON_STRING = rf'/"([^"\\\x00-\x1f]|\\(["\\\/bfnrt]|{_UNICODE}))*"/'
_PYTHON_STRINGS = [rf"""/{q}([^{q}\\]|\\(["'\\\/bfnrt]|x{_HEX}{{2}}|{_UNICODE}))*{q}/""" for q in "\"'"]
_BARE_KEY = r"/[\w$][\w$.-]{0,63}/"
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {  # for strings without quotes
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "email": "[!-?A-~]+@[A-Za-z0-9.-]+",
    "uri": "[A-Za-z][A-Za-z0-9+.-]*:[!-;=?-~]*",
}
_BITS = 64  # members after these are not counted

_NUMBER = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_STRING = {"minLength", "maxLength", "pattern", "format"}
_INTRICATE = {"allOf", "not", "if", "patternProperties", "propertyNames", "minProperties", "maxProperties"}
_INTRICATE |= {"uniqueItems", "contains", "dependentRequired", "dependentSchemas", "additionalItems"}
_ANNOTATIONS = {
    "description",
    "title",
    "default",
    "examples",
    "$defs",
    "definitions",
    "$schema",
    "$comment",
    "nullable",
}


class Values:
    """For one function. `ignored` collects the keywords that the notation cannot enforce."""

    def __init__(self, rules: Rules, notation: Notation, root: schemas.Schema, strict: bool) -> None:
        self._rules, self._notation, self._root, self._strict = rules, notation, root, strict
        self._references: dict[str, str] = {}
        self._space = SPACE if rules.loose else ""
        self.ignored: set[str] = set()

    def members(self, members: Members) -> str:
        """The arguments, one by one."""
        schema, pattern = schemas.followed(self._root, self._root), self._rules.pattern
        self.ignored |= schema.keys() & {*_INTRICATE, "anyOf", "oneOf"}

        def member(key: str, value: Any) -> str:
            return f"{key} {self._wrapped(members, value)}"

        first, next = (f"{self._space} {pattern(each)}" for each in (members.first, members.next))
        return self._object(schema, literal, _BARE_KEY, member, first, next)

    def value(self, schema: Any) -> str:
        if not isinstance(schema, dict) or not schema.keys() - _ANNOTATIONS:
            return self._recursive("", {"type": list(schemas.TYPES)})
        keys = schema.keys() - _ANNOTATIONS
        combiner = next(iter(keys & {"$ref", "anyOf", "oneOf"}), None)
        intricate = keys & _INTRICATE or (combiner and (keys - {combiner, "discriminator"} or "oneOf" in keys))
        if intricate and self._notation.escapes and (self._notation.strict_json or keys - {"oneOf", "discriminator"}):
            return self._json(schema)
        self.ignored |= keys & _INTRICATE
        if combiner == "$ref":
            return self._recursive(str(schema["$ref"]), schemas.resolved(self._root, schema["$ref"]))
        if combiner and isinstance(schema[combiner], list) and schema[combiner]:
            return self._rules.rule(one_of(map(self.value, schema[combiner])))
        if constants := schemas.constants(schema):
            return self._rules.rule(one_of(map(self._constant, constants)))
        return self._rules.rule(
            one_of(self._of_type(name, schema) for name in sorted(schemas.types(self._root, schema)))
        )

    def _recursive(self, reference: str, schema: Any) -> str:
        if reference not in self._references:
            name = self._references[reference] = self._rules.reserve()
            self._rules.define(name, self.value(schema))
        return self._references[reference]

    def _json(self, schema: schemas.Schema) -> str:
        """A schema within another keeps its references if that one comes along."""
        if '"$ref"' in json.dumps(schema):
            schema = copy.deepcopy({"allOf": [schema], "$defs": {"root": self._root}})
            for node in {id(node): node for node in schemas.subschemas(schema)}.values():
                if str(node.get("$ref")).startswith("#"):
                    node["$ref"] = "#/$defs/root" + node["$ref"][1:]
        comma, colon = (", ?", ": ?") if self._rules.loose else (self._notation.comma, self._notation.colon)
        return self._rules.rule(json_rule(schema, self._strict, {"item_separator": comma, "key_separator": colon}))

    def _punctuation(self, text: str) -> str:
        return f"{SPACE} {literal(text.strip())} {SPACE}" if self._rules.loose else literal(text)

    def _of_type(self, name: str, schema: schemas.Schema) -> str:
        notation = self._notation
        if name in ("integer", "number"):
            return self._json({"type": name} | {key: schema[key] for key in sorted(schema.keys() & _NUMBER)})
        if name in ("boolean", "null"):
            return one_of(map(self._constant, [None] if name == "null" else [True, False]))
        if name == "string" and not notation.escapes:
            return f"{self._rules.pattern(notation.quotes[0])} {self._raw_string(schema, '', notation.quotes[0])}"
        if name == "string" and (keys := sorted(schema.keys() & _STRING)):
            return self._json({"type": name} | {key: schema[key] for key in keys})
        if name == "string":
            return _JSON_STRING if notation.strict_json else one_of(_PYTHON_STRINGS)
        if name == "array":
            return f'"[" {self._space} {self._items(schema)} {self._space} "]"'
        colon, comma = self._punctuation(notation.colon), self._punctuation(notation.comma)
        quoted = _JSON_STRING if notation.strict_json else one_of(_PYTHON_STRINGS)
        spell, other = (self._constant, quoted) if notation.escapes else (literal, _BARE_KEY)
        members = self._object(schema, spell, other, lambda key, value: f"{key} {colon} {self.value(value)}", "", comma)
        return f'"{{" {self._space} {members} {self._space} "}}"'

    def _constant(self, value: Any) -> str:
        notation = self._notation
        if isinstance(value, list | dict):
            items = list(value.items() if isinstance(value, dict) else enumerate(value))
            parts = {key: {"const": item} for key, item in items}
            if isinstance(value, list):
                return self._of_type(
                    "array", {"prefixItems": [*parts.values()], "items": False, "minItems": len(value)}
                )
            return self._of_type("object", {"properties": parts, "required": [*parts], "additionalProperties": False})
        if isinstance(value, str) and not notation.escapes:
            quote = self._rules.pattern(notation.quotes[0])
            return f"{quote} {literal(value)} {quote}"
        spellings = [json.dumps(value, ensure_ascii=False)]
        spellings += [json.dumps(value)] if self._rules.loose else []
        spellings += [repr(value)] if not notation.strict_json and "\\U" not in repr(value) else []
        return one_of(map(literal, spellings))

    def _items(self, schema: schemas.Schema) -> str:
        items, comma = schema.get("items"), self._punctuation(self._notation.comma)
        leading = items if isinstance(items, list) else schema.get("prefixItems")
        leading = leading if isinstance(leading, list) else []
        least, most = (schema.get(key) if type(schema.get(key)) is int else None for key in ("minItems", "maxItems"))
        least, most = least or 0, len(leading) if items is False else most
        if most == 0:
            return ""
        values = [self.value(each) for each in (leading or [items])[:most]]
        expression = ""
        if most is None or most > len(values):
            counts = f"{max(0, least - len(values))},{'' if most is None else most - len(values)}"
            expression = f"({comma} {self.value(items)}){{{counts}}}"
        for index, value in reversed(list(enumerate(values))):
            expression = self._rules.rule(f"{comma if index else ''} {value} {expression}") + "?" * (index >= least)
        return expression

    def _object(
        self, schema: schemas.Schema, spell: Callable[[str], str], other_key: str, member: Callable[[str, Any], str],
        first: str, next: str,
    ) -> str:  # fmt: skip
        """Members in any order: each listed one at most once, and each required one exactly once."""
        properties, required = (schema.get(key) for key in ("properties", "required"))
        required = list(dict.fromkeys(n for n in required if isinstance(n, str))) if isinstance(required, list) else []
        listed = dict.fromkeys(required, True) | (properties if isinstance(properties, dict) else {})
        listed = {key: value for key, value in listed.items() if value is not False}
        one, rest = self._rules.reserve(), self._rules.reserve()
        choices = [
            f"{member(spell(key), value)} {rest}::" + (f"set_bit({bit}) %if bit_clear({bit})" if bit < _BITS else "_")
            for bit, (key, value) in enumerate(listed.items())
        ]
        if open := (others := schema.get("additionalProperties", True)) is not False:
            key = self._rules.terminal(f"{other_key} & ~{one_of(map(spell, listed))}" if listed else other_key)
            choices.append(f"{member(key, others)} {rest}::_")
        if not choices:
            return ""
        if not listed:
            each = self._rules.rule(choices[0].removesuffix(f"{rest}::_"))
            return f"({first} {each} ({next} {each})*)?"
        complete = f" %if is_ones([0:{min(len(required), _BITS)}])" if required else ""
        unfilled = "" if open or len(listed) > _BITS else f" %if not(is_ones([0:{len(listed)}]))"
        self._rules.define(f"{one}::_", "\n  | ".join(choices))
        self._rules.define(f"{rest}::_", f'""{complete}\n  | {next} {one}::_{unfilled}')
        return self._rules.rule(f"{first} {one}::0x0") + ("" if required else "?")

    def _wrapped(self, members: Members, schema: Any) -> str:
        """A value with what the form puts around it."""
        pattern, alternatives, choices = self._rules.pattern, schemas.alternatives(self._root, schema), []
        strings = [each for each in alternatives if each["type"] == "string"] if members.raw else []
        others = [each for each in alternatives if each not in strings]
        if members.raw and strings:
            open, close = members.raw
            space = open[len(open.rstrip()) :]
            choices = [f"{pattern(open.rstrip())} {self._raw_string(each, space, close)}" for each in strings]
            if open == members.value[0] and not all(each.keys() & {"enum", *_STRING} for each in strings):
                others = []  # their texts are among the strings
        if others:
            open, close = map(pattern, members.value)
            value = one_of(map(self.value, others)) if strings else self.value(schema)
            choices.append(f"{open} {self._space} {value} {self._space} {close}")
        return self._rules.rule(one_of(choices))

    def _raw_string(self, schema: schemas.Schema, space: str, close: str) -> str:
        """A string with no escapes, from after its opener through its closer. `space` may come first."""
        rules, core = self._rules, close.lstrip()
        before, after = (literal(text) if text else "" for text in (space, close.removesuffix(core)))
        text = re.split(MARK, core)[0]
        following = rules.pattern(core[len(text) :], loose=False)
        if constants := [each for each in schemas.constants(schema) if isinstance(each, str)]:
            before, after = (each + "?" if each and rules.loose else each for each in (before, after))
            return f"{before} {one_of(map(literal, constants))} {after} {rules.pattern(core, loose=False)}"
        if "format" in schema and str(schema["format"]) not in _FORMATS:
            self.ignored.add("format")
        body = _ANY if rules.loose or not before else f"{before} {_ANY}"
        if limits := _limits(schema):
            limits += [] if following else [f"~({_ANY} {literal(core)} {_ANY})"]
            body = f"{before} {rules.terminal(' & '.join(limits))} {after}"
        lexeme = rules.terminal(f"{body} {literal(text) if text else ''}")
        return f"{lexeme} {following}" if following else rules.rule(lexeme, "[lazy]")


def _limits(schema: schemas.Schema) -> list[str]:
    """Regexes that a string must all match."""
    least, most = (schema.get(key) if type(schema.get(key)) is int else None for key in ("minLength", "maxLength"))
    limits = [f"/(?s:.{{{least or 0},{'' if most is None else most}}})/"] if least or most is not None else []
    limits += [f"/{regex}/" for name, regex in _FORMATS.items() if name == schema.get("format")]
    if isinstance(pattern := schema.get("pattern"), str):
        core = llguidance.regex_to_lark(re.sub(r"^\^|(?<!\\)\$$", "", pattern), "dw")
        limits.append(
            f"/{'' if pattern[:1] == '^' else '(?s:.*)'}(?:{core}){'' if pattern[-1:] == '$' else '(?s:.*)'}/"
        )
    return limits
