"""Runs requests, from the bytes of a body to the bytes of its answer. It needs an event loop, and no socket."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

from qcandle.api.conversation import Logprobs, PromptLogprobs
from qcandle.server.admission import Admission
from qcandle.server.errors import Failure, openai_error
from qcandle.server.metrics import Metrics
from qcandle.server.models import Models, ServedModel
from qcandle.server.protocols.body import Body, Payload
from qcandle.server.protocols.work import Batch, Generation, Output, Steps, View, Work
from qcandle.server.routes import ROUTES
from qcandle.server.usage import Usage

T = TypeVar("T")

LARGE_BODY = 1 << 16
"""Larger ones are parsed two at a time, which bounds their memory. Smaller ones never wait for them."""

_FEW_LOGPROBS = 32  # those of more tokens are formatted off the event loop


@dataclass
class Stream:
    """An answer in pieces. It has not begun to run, so the first of `chunks` may still raise."""

    view: View
    chunks: AsyncIterator[bytes]


class Service:
    def __init__(self, models: Models, slots: int, queue_length: int) -> None:
        self.models, self.admission, self.metrics = models, Admission(slots, queue_length), Metrics()
        self._small_bodies, self._large_bodies = ThreadPoolExecutor(self.admission.capacity), ThreadPoolExecutor(2)
        self._stepper = ThreadPoolExecutor(1)  # requests that do not generate take turns on it, a step at a time

    @contextlib.asynccontextmanager
    async def answer(self, kind: type[Body], payload: Payload, usage: Usage) -> AsyncIterator[Output | Stream]:
        """Holds the request's model, and its place in the queue. Cancelling the task frees both."""
        large = len(payload.content) > LARGE_BODY
        if not large and (output := await kind.without_model(payload, self.models)):
            yield output
            return
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self.metrics.record, usage)
            with self.admission.reservation():
                parsers = self._large_bodies if large else self._small_bodies
                name = await in_thread(parsers, kind.model_name, payload) if large else kind.model_name(payload)
                model = await stack.enter_async_context(self.models.hold(name))
                usage.model, usage.delays_unloading = model.name, model.retired
                work = await in_thread(parsers, _prepare, kind, payload, model)
                if not isinstance(work, Output | Generation):
                    work = await self._step(work, usage)
            if isinstance(work, Output):
                yield work
                return
            stack.enter_context(self.admission.places(work.replies, model.loaded))
            chunks = await stack.enter_async_context(contextlib.aclosing(self._generate(work, model, usage)))
            yield Stream(work.view, chunks) if work.view.stream else Output(b"".join([each async for each in chunks]))

    async def fetch(self, path: str, content: bytes, usage: Usage | None = None) -> tuple[int, bytes]:
        """The status and the whole body that a POST would get."""
        if not (kind := ROUTES.get(path)):
            return 404, Output.of(openai_error(Failure.of(HTTPException(404, f"There is no route {path}.")))).content
        try:
            kind.check_size(len(content))
            async with self.answer(kind, Payload(content), usage or Usage()) as answer:
                return 200, answer.content if isinstance(answer, Output) else b"".join([c async for c in answer.chunks])
        except Exception as error:
            failure = Failure.of(error)
            return failure.status, Output.of(kind.error_form(failure)).content

    def close(self) -> None:
        self.admission.stop()
        for threads in (self._small_bodies, self._large_bodies, self._stepper):
            threads.shutdown(cancel_futures=True)

    async def _step(self, steps: Steps, usage: Usage) -> Output:
        def step() -> int | Output:
            start = time.perf_counter()
            result = next(steps)
            usage.prompt_seconds += time.perf_counter() - start
            return result

        with contextlib.closing(steps):
            while True:
                self.admission.check_running()
                if isinstance(result := await in_thread(self._stepper, step), Output):
                    return result
                usage.prompt_tokens += result

    async def _generate(self, work: Generation, model: ServedModel, usage: Usage) -> AsyncGenerator[bytes, None]:
        view = work.view
        try:
            async with contextlib.aclosing(model.conversation.run(work.replies, stream=view.stream)) as batches:
                async for batch in batches:
                    few = _logprobs(batch) <= _FEW_LOGPROBS
                    yield view.write(batch) if few else await in_thread(self._small_bodies, view.write, batch)
        finally:
            for reply in work.replies:
                usage.add(reply)


def _prepare(kind: type[Body], payload: Payload, model: ServedModel) -> Work:
    return kind.parse(payload).prepare(model)


def _logprobs(batch: Batch) -> int:
    return sum(len(event.entries) for _, event in batch if isinstance(event, Logprobs | PromptLogprobs))


async def in_thread(threads: ThreadPoolExecutor, function: Callable[..., T], *arguments: Any) -> T:
    """A cancelled caller waits for a call that has begun, since that is still using the model."""
    future = threads.submit(function, *arguments)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if not future.cancel():
            with contextlib.suppress(Exception):
                await asyncio.wrap_future(future)
        raise
    finally:
        del future  # an error's traceback refers to this frame, and the cycle would keep the body in memory
