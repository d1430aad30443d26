"""A reply as Ollama writes it: one JSON object, or one on each line."""

import time
from collections.abc import Callable

from qcandle.api.conversation import Completion, Logprob, Logprobs, Reasoning, Text
from qcandle.server.errors import Failure, ollama_error
from qcandle.server.models import ServedModel
from qcandle.server.protocols.ollama.base import Timer, nanoseconds, timestamp
from qcandle.server.protocols.work import Batch, Json, View, encode

Content = Callable[[str, Json], Json]
"""The fields of a piece of an answer, from its text and from its `thinking` and `tool_calls`, if it has them."""


def envelope(model: str, done_reason: str | None = None) -> Json:
    ending = {"done": True, "done_reason": done_reason} if done_reason else {"done": False}
    return {"model": model, "created_at": timestamp(time.time())} | ending


class OllamaView(View):
    """Tool calls come whole, after the text. The last line of a stream has the counts, and no content."""

    media_type = "application/x-ndjson"
    ping = b""

    def __init__(self, stream: bool, model: ServedModel, content: Content, prompt: list[int] | None = None) -> None:
        """With a `prompt`, the end has the `context` that continues it."""
        super().__init__(stream)
        self._name, self._tokenizer, self._timer = model.name, model.loaded.tokenizer, Timer(model)
        self._content, self._prompt = content, prompt

    def write(self, batch: Batch) -> bytes:
        events = [event for _, event in batch]
        result = events[-1] if isinstance(events[-1], Completion) else None
        text = "".join(event.text for event in events if isinstance(event, Text))
        calls = [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
            for index, call in enumerate(result.tool_calls if result else ())
        ]
        extra = {"thinking": "".join(each.text for each in events if isinstance(each, Reasoning)), "tool_calls": calls}
        extra = {name: value for name, value in extra.items() if value}
        logprobs = [self._logprob(entry) for event in events if isinstance(event, Logprobs) for entry in event.entries]
        piece = self._content(text, extra) | ({"logprobs": logprobs} if logprobs else {})
        if result and not self.stream:
            return encode(self._end(result) | piece, 2 if logprobs else 0).encode()
        lines = [envelope(self._name) | piece] if text or extra or logprobs else []
        lines += [self._end(result) | self._content("", {})] if result else []
        return b"".join(map(_line, lines))

    def write_failure(self, failure: Failure) -> bytes:
        return _line(ollama_error(failure))

    def _end(self, result: Completion) -> Json:
        end = envelope(self._name, "length" if result.finish_reason == "length" else "stop") | self._timer.durations()
        end |= {"prompt_eval_count": result.prompt_tokens, "prompt_eval_duration": nanoseconds(result.prompt_seconds)}
        end |= {"eval_count": result.completion_tokens, "eval_duration": nanoseconds(result.generation_seconds) or 1}
        if self._prompt is not None:
            closing = self._tokenizer.eos_id
            end["context"] = [*self._prompt, *result.tokens, *([] if closing is None else [closing])]
        return end

    def _logprob(self, entry: Logprob) -> Json:
        def describe(token: int, logprob: float) -> Json:
            spelled = self._tokenizer.token_bytes(token, special=True)
            return {"token": spelled.decode(errors="replace"), "logprob": logprob, "bytes": list(spelled)}

        top = [describe(*pair) for pair in entry.top.items()]
        return describe(entry.token, entry.logprob) | ({"top_logprobs": top} if top else {})


def _line(value: Json) -> bytes:
    return f"{encode(value)}\n".encode()
