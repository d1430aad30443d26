"""A reply as one of OpenAI's responses: a list of output items."""

import itertools
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from qcandle.api.conversation import Completion, Event, Reasoning, Text, ToolCallArguments, ToolCallStart
from qcandle.server.errors import Failure
from qcandle.server.protocols.work import Json, TypedEventView, new_id

CUSTOM_ARGUMENT = "input"
"""A custom tool is shown to the model as a function of this one string."""

_LAST_NUMBER = (1 << 31) - 1  # of an event that is written before its place is known
_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}


@dataclass(frozen=True)
class Callee:
    """What the client calls a function that the model knows."""

    name: str
    namespace: str | None = None
    custom: bool = False


class ResponseView(TypedEventView):
    """`repeated` has the fields of the request that a response gives back."""

    def __init__(self, stream: bool, repeated: Json, callees: Mapping[str, Callee]) -> None:
        super().__init__(stream)
        self._callees, self._items, self._numbers = callees, list[Json](), itertools.count()
        self._begun, self._item, self._pieces = False, dict[str, object](), list[str]()  # the item that is open
        self.whole = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        self.whole |= {"status": "in_progress", "output": self._items, "store": False, "background": False} | repeated
        self.whole |= dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage"))

    def write_failure(self, failure: Failure) -> bytes:
        events = list(self._begin())
        self.whole |= {"status": "failed", "error": {"code": "server_error", "message": failure.message}}
        return self._frames([*events, {"type": "response.failed", "response": self.whole}])

    def write_loss(self, failure: Failure) -> bytes:
        failed = self.whole | {"status": "failed", "error": {"code": "server_error", "message": failure.message}}
        return super()._frames([{"type": "response.failed", "response": failed, "sequence_number": _LAST_NUMBER}])

    def _frames(self, events: Iterable[Json]) -> bytes:
        return super()._frames(event | {"sequence_number": next(self._numbers)} for event in events)

    def _events(self, event: Event) -> Iterator[Json]:
        yield from self._begin()
        match event:
            case Text():
                yield from self._write("message", event.text)
            case Reasoning():
                yield from self._write("reasoning", event.text)
            case ToolCallStart():
                yield from self._open(self._call(event))
            case ToolCallArguments():
                self._pieces.append(event.text)
                if self._item["type"] == "function_call":
                    yield self._event("function_call_arguments.delta", delta=event.text)
            case Completion():
                yield from self._finish(event)

    def _begin(self) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            for kind in ("response.created", "response.in_progress"):
                yield {"type": kind, "response": self.whole | {"output": []}}

    def _event(self, kind: str, **details: object) -> Json:
        """About the item that is open."""
        event = {"type": f"response.{kind}", "output_index": len(self._items)} | details
        if "item" not in details:
            event |= {"item_id": self._item["id"]} | ({"content_index": 0} if self._item["type"] in _PARTS else {})
        return event | ({"logprobs": []} if kind.startswith("output_text") else {})

    def _call(self, start: ToolCallStart) -> Json:
        callee = self._callees[start.name]
        item = {"call_id": start.id, "name": callee.name} | (
            {"namespace": callee.namespace} if callee.namespace else {}
        )
        if callee.custom:
            return {"type": "custom_tool_call", "id": new_id("ctc_"), "input": ""} | item
        return {"type": "function_call", "id": new_id("fc_"), "arguments": ""} | item

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if self._item.get("type") != kind:
            own = (
                {"id": new_id("msg_"), "role": "assistant"}
                if kind == "message"
                else {"id": new_id("rs_"), "summary": []}
            )
            yield from self._open({"type": kind, "content": []} | own)
            yield self._event("content_part.added", part=_part(kind, ""))
        self._pieces.append(text)
        yield self._event(f"{_PARTS[kind]}.delta", delta=text)

    def _open(self, item: Json) -> Iterator[Json]:
        yield from self._close("completed")
        self._item, self._pieces = item | {"status": "in_progress"}, []
        yield self._event("output_item.added", item=self._item)

    def _close(self, status: str) -> Iterator[Json]:
        if not self._item:
            return
        kind, text = str(self._item["type"]), "".join(self._pieces)
        filled: Json
        if kind in _PARTS:
            filled = {"content": [_part(kind, text)]}
            yield self._event(f"{_PARTS[kind]}.done", text=text)
            yield self._event("content_part.done", part=_part(kind, text))
        elif kind == "function_call":
            filled = {"arguments": text}
            yield self._event("function_call_arguments.done", name=self._item["name"], arguments=text)
        else:
            filled = {"input": _custom_input(text)}
            yield self._event("custom_tool_call_input.delta", delta=filled["input"])
            yield self._event("custom_tool_call_input.done", input=filled["input"])
        item = self._item | filled | {"status": status}
        yield self._event("output_item.done", item=item)
        self._items.append(item)

    def _finish(self, result: Completion) -> Iterator[Json]:
        status = "incomplete" if result.finish_reason == "length" else "completed"
        yield from self._close(status)
        if status == "incomplete":
            self.whole["incomplete_details"] = {"reason": "max_output_tokens"}
        usage = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": result.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": result.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
            "total_tokens": result.prompt_tokens + result.completion_tokens,
        }
        self.whole |= {"status": status, "usage": usage, "completed_at": int(time.time())}
        yield {"type": f"response.{status}", "response": self.whole}


def _part(kind: str, text: str) -> Json:
    return {"type": _PARTS[kind], "text": text} | ({"annotations": [], "logprobs": []} if kind == "message" else {})


def _custom_input(arguments: str) -> str:
    """Nothing, if the call was cut off."""
    try:
        return str(json.loads(arguments)[CUSTOM_ARGUMENT])
    except (ValueError, KeyError):
        return ""
