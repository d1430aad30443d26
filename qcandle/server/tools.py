"""Tool calls: the grammar that forces one, and the parser that finds them in a reply."""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any

from qcandle.tasks.generation.grammar import json_rule
from qcandle.tasks.generation.markers import MarkerScanner
from qcandle.text.tokenizer import Tokenizer

_OPENERS = ("<tool_call>", "[TOOL_CALLS]", "<|tool_call|>", "<|python_tag|>")
_FILLER = re.compile("(?:" + "|".join([r"[\s;,]", *map(re.escape, (*_OPENERS, "</tool_call>"))]) + ")*")


@dataclass(frozen=True)
class CallFormat:
    """How a model writes a call around its JSON object. Its chat template tells which format it was trained on."""

    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    arguments_key: str = "arguments"

    @staticmethod
    def of(template: str) -> "CallFormat":
        if "<tool_call>" in template:  # Hermes, Qwen
            return CallFormat(("<tool_call>", "\n"), ("\n", "</tool_call>"))
        for opener in ("[TOOL_CALLS]", "<|tool_call|>"):  # Mistral, Granite
            if opener in template:
                return CallFormat((opener, "["), ("]",))
        return CallFormat(arguments_key="parameters" if '"parameters":' in template else "arguments")  # Llama 3

    def grammar(self, functions: list[dict[str, Any]], tokenizer: Tokenizer, parallel: bool) -> str:
        """Lark for a call to one of `functions`, or for several if `parallel` and the format closes each."""

        def literal(text: str) -> str:
            ids = tokenizer.encode(text, add_special=False)
            return f"<[{ids[-1]}]>" if ids and ids[-1] in tokenizer.control_ids else json.dumps(text)

        choices = " | ".join(f"function{index}" for index in range(len(functions)))
        rules = [
            'start: call ("\\n" call)*' if parallel and "</tool_call>" in self.after else "start: call",
            f"call: {' '.join(map(literal, self.before))} ({choices}) {' '.join(map(literal, self.after))}",
        ]
        for index, function in enumerate(functions):
            head = f'{{"name": {json.dumps(function["name"])}, "{self.arguments_key}": '
            schema = {"type": "object"} | (function.get("parameters") or {"additionalProperties": False})
            if "properties" in schema:  # a function takes no arguments but those that it declares
                schema.setdefault("additionalProperties", False)
            rules += [f'function{index}: {json.dumps(head)} input{index} "}}"', f"input{index}: {json_rule(schema)}"]
        return "\n".join(rules)


class CallParser:
    """Passes a reply through until something that may be a call begins, and holds the rest to the end."""

    def __init__(self, names: set[str]) -> None:
        self._names, self._scanner = names, MarkerScanner(_OPENERS)
        self._space, self._begun = "", False
        self.calls: list[dict[str, Any]] = []

    def feed(self, piece: str, final: bool = False) -> str:
        """The text that is known to be content. `calls` is filled by the final piece."""
        if not self._begun and piece.strip():
            self._begun, self._scanner.found = True, piece.lstrip()[0] in "{["  # a call with no opener
        text = self._space + self._scanner.feed(piece, final)
        content = text.rstrip()
        self._space = text[len(content) :]  # not content if calls follow it
        if not final:
            return content
        self.calls = self._parse(self._scanner.held)
        return content if self.calls else text + self._scanner.held

    def _parse(self, text: str) -> list[dict[str, Any]]:
        """No calls unless all of `text` is calls to known functions."""
        values: list[Any] = []
        try:
            while text := _FILLER.sub("", text, count=1):
                value, end = json.JSONDecoder().raw_decode(text)
                values, text = values + (value if isinstance(value, list) else [value]), text[end:]
            calls = [(value["name"], value.get("arguments", value.get("parameters"))) for value in values]
            if not all(name in self._names and isinstance(arguments, dict) for name, arguments in calls):
                return []
        except (ValueError, TypeError, KeyError, RecursionError):
            return []
        return [
            {
                "id": secrets.token_hex(5)[:9],  # Mistral's templates insist on nine letters or digits
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for name, arguments in calls
        ]
