"""Runs an order's jobs for as long as its client listens, and sends what they write."""

import asyncio
import contextlib
import json
import secrets
import time
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from qcandle.server.errors import describe, error_response
from qcandle.server.metrics import Metrics
from qcandle.server.requests import Order
from qcandle.server.worker import Worker
from qcandle.tasks.generation.job import Job

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Response):
    def __init__(self, order: Order, model: str, worker: Worker, metrics: Metrics) -> None:
        self._order, self._worker, self._metrics = order, worker, metrics
        self._changed = asyncio.Event()
        chat = "chat.completion.chunk" if order.stream else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if order.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat if order.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        jobs = self._order.jobs
        for job in jobs:
            self._listen(job)
        self._worker.submit(jobs)
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            await (self._stream(send) if self._order.stream else self._whole(scope, receive, send))
        finally:
            watcher.cancel()
            for job in jobs:
                job.cancel()
                job.notify = lambda: None  # ends a reference cycle, so the memory goes now
                self._metrics.record(job)

    def _listen(self, job: Job) -> None:
        loop = asyncio.get_running_loop()

        def notify() -> None:
            if job.done or (self._order.stream and job.pieces):
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._changed.set)

        job.notify = notify

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        for job in self._order.jobs:
            job.fail(HTTPException(499, "The client left."))  # nginx's status for it, seen only in the metrics

    async def _change(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        jobs = self._order.jobs
        while not (all(job.done for job in jobs) or any(job.error for job in jobs)):
            await self._change()
        if error := next((job.error for job in jobs if job.error), None):
            response = error_response(error)
        else:
            response = JSONResponse(self._envelope | {"choices": self._read(), "usage": self._usage()})
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(events: list[dict[str, Any]], last: str = "") -> None:
            text = "".join(f"data: {json.dumps(event, separators=(',', ':'))}\n\n" for event in events) + last
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                await write([self._envelope | {"choices": [choice]} for choice in self._read()])
                if all(choice.closed for choice in self._order.choices):
                    break
                await self._change()
            ending = [self._envelope | {"choices": [], "usage": self._usage()}] if self._order.stream_usage else []
        except Exception as error:
            ending = [describe(error)[1]]
        await write(ending, "data: [DONE]\n\n")

    def _read(self) -> list[dict[str, Any]]:
        news = (choice.read(self._order.stream) for choice in self._order.choices)
        return [{"index": index} | choice for index, choice in enumerate(news) if choice]

    def _usage(self) -> dict[str, Any]:
        results = [job.result() for job in self._order.jobs]
        prompts = results[:: self._order.copies]  # a prompt counts once, however many choices it has
        prompt, completion = sum(r.prompt_tokens for r in prompts), sum(r.completion_tokens for r in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in prompts)},
        }
