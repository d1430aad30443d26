"""Runs a request's jobs for as long as its client listens, and sends their output."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import Callable
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qcandle.server.errors import describe, error_response
from qcandle.server.metrics import Metrics
from qcandle.server.requests import ParsedRequest
from qcandle.server.worker import Worker
from qcandle.tasks.generation.job import Job

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_FEW_LOGPROBS = 32  # those of more tokens are formatted off the event loop
_WHOLE = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
_EVENT = json.JSONEncoder(separators=(",", ":"))  # ASCII, since some clients end a line at U+2028


class Reply(Response):
    def __init__(self, request: ParsedRequest, model: str, worker: Worker, metrics: Metrics) -> None:
        self._request, self._worker, self._metrics = request, worker, metrics
        self._changed = asyncio.Event()
        chat = "chat.completion.chunk" if request.stream else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if request.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat if request.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        jobs = self._request.jobs
        for job in jobs:
            self._listen(job)
        self._worker.submit(jobs)
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if error := await self._outcome():
                await error_response(error)(scope, receive, send)
            elif self._request.stream:
                await self._stream(send)
            else:
                await Response(await self._format(self._whole), media_type="application/json")(scope, receive, send)
        finally:
            watcher.cancel()
            for job in jobs:
                job.cancel()
                job.notify = lambda: None  # ends a reference cycle, so the memory goes now
                self._metrics.record(job)

    def _listen(self, job: Job) -> None:
        loop = asyncio.get_running_loop()

        def notify() -> None:
            if job.done or (self._request.stream and job.pieces):
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._changed.set)

        job.notify = notify

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        for job in self._request.jobs:
            job.fail(HTTPException(499, "The client left."))  # nginx's status for it, seen only in the metrics

    async def _change(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    async def _outcome(self) -> Exception | None:
        """Waits until the status is known. For a stream that is at its first text, so a failed prompt has its own."""
        jobs = self._request.jobs
        while True:
            ready = all(job.done for job in jobs) or (self._request.stream and any(job.pieces for job in jobs))
            if (error := next((job.error for job in jobs if job.error), None)) or ready:
                return error
            await self._change()

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                await send({"type": "http.response.body", "body": await self._format(self._chunks), "more_body": True})
                if all(choice.closed for choice in self._request.choices):
                    break
                await self._change()
            ending = [self._envelope | {"choices": [], "usage": self._usage()}] if self._request.stream_usage else []
        except Exception as error:
            ending = [describe(error)[1]]
        await send({"type": "http.response.body", "body": _events(ending) + b"data: [DONE]\n\n"})

    async def _format(self, output: Callable[[], bytes]) -> bytes:
        if sum(choice.unread_logprobs for choice in self._request.choices) > _FEW_LOGPROBS:
            return await run_in_threadpool(output)
        return output()

    def _whole(self) -> bytes:
        return _encode(self._envelope | {"choices": self._read(), "usage": self._usage()}, _WHOLE).encode()

    def _chunks(self) -> bytes:
        return _events([self._envelope | {"choices": [choice]} for choice in self._read()])

    def _read(self) -> list[dict[str, Any]]:
        updates = (choice.read(self._request.stream) for choice in self._request.choices)
        return [{"index": index} | choice for index, choice in enumerate(updates) if choice]

    def _usage(self) -> dict[str, Any]:
        results = [job.result() for job in self._request.jobs]
        prompts = results[:: self._request.copies]  # a prompt counts once, however many choices it has
        prompt, completion = sum(r.prompt_tokens for r in prompts), sum(r.completion_tokens for r in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in prompts)},
        }


def _events(events: list[dict[str, Any]]) -> bytes:
    return "".join(f"data: {_encode(event, _EVENT)}\n\n" for event in events).encode()


def _encode(reply: dict[str, Any], encoder: json.JSONEncoder) -> str:
    """The encoder holds the GIL for a whole call, so log-probabilities are given to it one token at a time."""

    def split(value: Any, depth: int) -> str:
        if depth and isinstance(value, dict):
            return "{" + ",".join(f'"{key}":{split(item, depth - 1)}' for key, item in value.items()) + "}"
        if depth and isinstance(value, list):
            return "[" + ",".join(split(item, depth - 1) for item in value) + "]"
        return encoder.encode(value)

    has_logprobs = any(choice["logprobs"] for choice in reply.get("choices", ()))
    return split(reply, 5 if has_logprobs else 0)  # reply, choices, choice, logprobs, its lists: all keys are ours
