"""What OpenAI's Chat Completions and Completions share: several choices in one envelope, whole or in chunks."""

import functools
import time
from abc import abstractmethod
from collections import defaultdict
from typing import Annotated, Any

from pydantic import Field

from qcandle.api.conversation import Completion, Event, SamplingSettings
from qcandle.server.errors import Failure, openai_error
from qcandle.server.models import ServedModel
from qcandle.server.protocols.body import Part
from qcandle.server.protocols.sampling import Format, Limit, SamplingBody, first
from qcandle.server.protocols.work import Batch, Json, View, encode, new_id

MOST_CHOICES = 16

_DONE = b"data: [DONE]\n\n"
_LOGPROB_DEPTH = 5  # the answer, its choices, a choice, its logprobs, their lists


class StreamOptions(Part):
    include_usage: bool = False


class ChoicesBody(SamplingBody):
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    n_predict: Limit | None = None
    response_format: Format | None = None
    stream_options: StreamOptions | None = None

    @property
    def token_limit(self) -> int | None:
        return first(self.max_completion_tokens, self.max_tokens, self.n_predict)

    def settings(self, model: ServedModel, **changes: Any) -> SamplingSettings:
        constraint = self.response_format.changes("response_format") if self.response_format else {}
        return super().settings(model, **{"max_tokens": self.token_limit} | constraint | changes)


class ChoicesView(View):
    def __init__(self, body: ChoicesBody, model: ServedModel, prompts: int, id_prefix: str, kind: str) -> None:
        super().__init__(body.stream)
        self._copies, self._choices, self._results = body.n, prompts * body.n, dict[int, Completion]()
        self._stream_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._envelope = {"id": new_id(id_prefix), "object": kind, "created": int(time.time()), "model": model.name}
        self._tokenizer = tokenizer = model.loaded.tokenizer
        self._bytes = functools.cache(lambda token: tokenizer.token_bytes(token, special=True))

    def write(self, batch: Batch) -> bytes:
        events = defaultdict(list)
        for index, event in batch:
            events[index].append(event)
            if isinstance(event, Completion):
                self._results[index] = event
        choices = [
            {"index": index, "finish_reason": self._finish_reason(index)} | self._choice(index, events[index])
            for index in sorted(events)
        ]
        depth = _LOGPROB_DEPTH if any(choice["logprobs"] for choice in choices) else 0
        if not self.stream:
            return encode(self._envelope | {"choices": choices, "usage": self._usage()}, depth).encode()
        chunks = [self._envelope | {"choices": [choice]} for choice in choices]
        if (ended := len(self._results) == self._choices) and self._stream_usage:
            chunks.append(self._envelope | {"choices": [], "usage": self._usage(), "timings": self._timings()})
        return b"".join(_frame(chunk, depth) for chunk in chunks) + (_DONE if ended else b"")

    def write_failure(self, failure: Failure) -> bytes:
        return _frame(openai_error(failure)) + _DONE

    @abstractmethod
    def _choice(self, index: int, events: list[Event]) -> Json:
        """The content of these events, and their `logprobs`."""

    def _spelling(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")

    def _finish_reason(self, index: int) -> str | None:
        return self._results[index].finish_reason if index in self._results else None

    def _timings(self) -> Json:
        """Of the first choice, under llama-server's name. Its first token came with the prompt."""
        result = self._results[0]
        steps, seconds = result.completion_tokens - (result.finish_reason == "length"), result.generation_seconds
        return {"predicted_per_second": steps / seconds if steps > 0 and seconds > 0 else 0}

    def _usage(self) -> Json:
        results = self._results.values()
        prompts = [self._results[index] for index in range(0, self._choices, self._copies)]  # each counts once
        prompt, completion = sum(r.prompt_tokens for r in prompts), sum(r.completion_tokens for r in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(result.reasoning_tokens for result in results)},
        }


def _frame(chunk: Json, depth: int = 0) -> bytes:
    return f"data: {encode(chunk, depth)}\n\n".encode()
