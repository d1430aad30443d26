"""What Ollama's requests share."""

import time
from abc import abstractmethod
from datetime import UTC, datetime
from typing import ClassVar

from qcandle.base import units
from qcandle.server.errors import ollama_error
from qcandle.server.models import ServedModel
from qcandle.server.protocols.body import Body
from qcandle.server.protocols.work import Json, Work


def timestamp(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return max(0, round(seconds * 1e9))


class Timer:
    def __init__(self, model: ServedModel) -> None:
        self._loading, self._start = model.load_seconds, time.perf_counter()

    def durations(self) -> Json:
        total = self._loading + time.perf_counter() - self._start
        return {"total_duration": nanoseconds(total), "load_duration": nanoseconds(self._loading)}


class OllamaBody(Body):
    error_form: ClassVar = ollama_error

    keep_alive: int | float | str | None = None
    options: Json = {}

    def prepare(self, model: ServedModel) -> Work:
        if self.keep_alive is not None:
            model.keep_alive = units.seconds("keep_alive", self.keep_alive)
        return self.work(model)

    @abstractmethod
    def work(self, model: ServedModel) -> Work: ...
