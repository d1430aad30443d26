"""A reply as one of Anthropic's messages: a list of content blocks."""

from collections.abc import Iterator

from qcandle.api.conversation import Completion, Event, Reasoning, Reply, Text, ToolCallArguments, ToolCallStart
from qcandle.server.errors import Failure, anthropic_error
from qcandle.server.protocols.work import Json, TypedEventView, new_id

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"  # clients drop a thinking block whose signature is empty


class MessageView(TypedEventView):
    """A client that did not ask for `thinking` expects no such block, even from a model that always reasons."""

    ping = b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, stream: bool, model: str, reply: Reply, thinking: bool) -> None:
        super().__init__(stream)
        self._reply, self._thinking, self._blocks = reply, thinking, list[Json]()
        self._open: str | None = None  # the type of the last block, until it is closed
        self.whole = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self.whole |= {"content": self._blocks, "stop_reason": None, "stop_sequence": None}

    def write_failure(self, failure: Failure) -> bytes:
        return self._frames([anthropic_error(failure)])

    def _events(self, event: Event) -> Iterator[Json]:
        if "usage" not in self.whole:
            self.whole["usage"] = self._usage(0)
            yield {"type": "message_start", "message": self.whole | {"content": []}}
        match event:
            case Text():
                yield from self._write({"type": "text", "text": ""}, event.text)
            case Reasoning() if self._thinking:
                yield from self._write({"type": "thinking", "thinking": "", "signature": ""}, event.text)
            case ToolCallStart():
                yield from self._start({"type": "tool_use", "id": event.id, "name": event.name, "input": {}})
            case ToolCallArguments():
                yield self._delta({"type": "input_json_delta", "partial_json": event.text})
            case Completion():
                yield from self._finish(event)

    def _write(self, empty: Json, text: str) -> Iterator[Json]:
        if (kind := empty["type"]) != self._open:
            yield from self._start(empty)
        self._blocks[-1][kind] += text
        yield self._delta({"type": f"{kind}_delta", kind: text})

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        yield {"type": "content_block_start", "index": len(self._blocks), "content_block": block}
        self._blocks.append(block.copy())
        self._open = block["type"]

    def _close(self) -> Iterator[Json]:
        if self._open == "thinking":
            self._blocks[-1]["signature"] = _SIGNATURE
            yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
        if self._open:
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _finish(self, result: Completion) -> Iterator[Json]:
        yield from self._close()
        arguments = {call.id: call.arguments for call in result.tool_calls}
        for block in self._blocks:
            if block["type"] == "tool_use":
                block["input"] = arguments.get(block["id"], {})
        stopped = result.finish_reason == "stop" and result.stop is not None
        reason = "stop_sequence" if stopped else _STOP_REASONS[result.finish_reason]
        ending = {"stop_reason": reason, "stop_sequence": result.stop if stopped else None}
        self.whole |= ending | {"usage": self._usage(result.completion_tokens)}
        yield {"type": "message_delta", "delta": ending, "usage": self.whole["usage"]}
        yield {"type": "message_stop"}

    def _usage(self, output_tokens: int) -> Json:
        """Here the input does not include what was cached."""
        cached = self._reply.job.cached
        usage = {"input_tokens": len(self._reply.prompt) - cached, "output_tokens": output_tokens}
        return usage | {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
