"""What a request asks the service to do, and how events become the bytes of an answer."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

from qcandle.api.conversation import Event, Reply
from qcandle.server.errors import Failure

Json = dict[str, Any]
Batch = list[tuple[int, Event]]
"""Events, each with the index of its reply."""

_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))  # ASCII, since some clients end a line at U+2028


def encode(value: Any, depth: int = 0) -> str:
    """JSON. The encoder holds the GIL for a whole call, so it is given what lies at `depth` a piece at a time."""
    if depth and isinstance(value, dict):
        return "{" + ",".join(f"{encode(key)}:{encode(item, depth - 1)}" for key, item in value.items()) + "}"
    if depth and isinstance(value, list):
        return "[" + ",".join(encode(item, depth - 1) for item in value) + "]"
    return _ENCODER.encode(value)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass(frozen=True)
class Output:
    """A whole answer."""

    content: bytes
    media_type: str = "application/json"

    @staticmethod
    def of(value: Any, depth: int = 0) -> "Output":
        return Output(encode(value, depth).encode())


class View(ABC):
    """One answer in a protocol's form. Unless it is a stream, it gets all of its events in one batch."""

    media_type = "text/event-stream; charset=utf-8"  # of a stream
    ping = b": ping\n\n"  # what a stream's clients skip, if there is such a thing

    def __init__(self, stream: bool) -> None:
        self.stream = stream

    @abstractmethod
    def write(self, batch: Batch) -> bytes: ...

    @abstractmethod
    def write_failure(self, failure: Failure) -> bytes:
        """The end of a stream that has begun."""

    def write_loss(self, failure: Failure) -> bytes:
        """An end that fits after any chunk, for another process to send if this one dies. It changes nothing."""
        return self.write_failure(failure)


class TypedEventView(View):
    """For protocols that have one reply, and stream it as named server-sent events that build up `whole`."""

    whole: Json

    def write(self, batch: Batch) -> bytes:
        events = [each for _, event in batch for each in self._events(event)]
        return self._frames(events) if self.stream else Output.of(self.whole).content

    @abstractmethod
    def _events(self, event: Event) -> Iterable[Json]:
        """They are encoded later, so they must not share with `whole` anything that will change."""

    def _frames(self, events: Iterable[Json]) -> bytes:
        return "".join(f"event: {event['type']}\ndata: {encode(event)}\n\n" for event in events).encode()


@dataclass(frozen=True)
class Generation:
    replies: list[Reply]
    view: View


Steps = Generator[int | Output, None, None]
"""Work that does not generate. After each step of the model it yields the tokens read, and at last its answer."""

Work = Output | Generation | Steps
