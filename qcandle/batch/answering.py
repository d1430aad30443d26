"""Answers lines with one model, several at a time, and gives the rows in order."""

import asyncio
import json
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from typing import Any

from qcandle.api.loaded import LoadedModel
from qcandle.base.errors import UnavailableError
from qcandle.batch import rows
from qcandle.batch.rows import Line
from qcandle.server.models import OneModel, ServedModel
from qcandle.server.service import Service

_AHEAD = 16  # lines for each slot that may be taken up while an earlier one is unanswered
_AHEAD_CHARACTERS = 32 << 20
_NO_LIMIT = 1 << 20  # of the queue: a request with `n` has that many sequences, and none may be turned away


class Answerer:
    def __init__(self, model: LoadedModel, changes: Mapping[str, Any], slots: int) -> None:
        """`changes` are those to the model's sampling defaults."""
        self._service = Service(OneModel(ServedModel(model.name, model, changes)), slots, _NO_LIMIT)
        self._slots, self._seeded = slots, changes.get("seed") is not None

    def answer(self, lines: Iterable[Line]) -> Generator[bytes, None, None]:
        window, held = deque[tuple[int, asyncio.Task[bytes | UnavailableError]]](), 0
        room = asyncio.Semaphore(2 * self._slots)  # the next requests are tokenized before a slot is free
        with asyncio.Runner() as runner:
            for line in lines:
                window.append((len(line.text), runner.get_loop().create_task(self._row(line, room))))
                held += len(line.text)
                while len(window) >= _AHEAD * self._slots or held > _AHEAD_CHARACTERS:
                    size, task = window.popleft()
                    held -= size
                    yield runner.run(_result(task))
            while window:
                yield runner.run(_result(window.popleft()[1]))

    def close(self) -> None:
        self._service.close()

    async def _row(self, line: Line, room: asyncio.Semaphore) -> bytes | UnavailableError:
        async with room:
            try:
                request = rows.parse(line, self._seeded)
            except rows.BadLine as problem:
                return rows.error_row(line, problem)
            status, body = await self._service.fetch(request.url, request.body)
        if status == 503 and (error := json.loads(body)["error"])["code"] == "unavailable":  # no fault of the line's
            return UnavailableError(f"{error['message']} Run the same command again to resume.")
        return rows.answer_row(line, request, status, body)


async def _result(task: "asyncio.Task[bytes | UnavailableError]") -> bytes:
    """The error is raised only in its turn, since asyncio would log those of the later lines."""
    if isinstance(result := await task, UnavailableError):
        raise result
    return result
