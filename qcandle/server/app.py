"""The routes, and the checks that come before them."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qcandle.api.loaded import LoadedModel
from qcandle.base.errors import QcandleError
from qcandle.server import encoding
from qcandle.server.errors import error_response
from qcandle.server.metrics import MEDIA_TYPE, Metrics
from qcandle.server.reply import Reply
from qcandle.server.requests import parse_request
from qcandle.server.worker import Worker
from qcandle.tasks.encoding import Encoder
from qcandle.tasks.generation.generator import Generator
from qcandle.tasks.generation.settings import SamplingSettings

T = TypeVar("T")

BODY_LIMIT = 4 << 20
LARGE_BODY = 1 << 16
"""Larger ones are parsed two at a time, which bounds their memory. Smaller ones never wait for them."""


@dataclass
class Access:
    api_key: str | None = None
    origins: Sequence[str] = ()  # of the web pages that may call; "*" is all


class App:
    def __init__(self, model: LoadedModel, changes: dict[str, Any], worker: Worker, access: Access) -> None:
        self._model, self._name, self._changes = model, model.name, changes
        self._worker, self._access, self._metrics, self._created = worker, access, Metrics(), int(time.time())
        self._small_parsers, self._large_parsers = ThreadPoolExecutor(worker.capacity), ThreadPoolExecutor(2)
        self._encoding = ThreadPoolExecutor(1)  # requests to embed or rerank take turns on it, a step at a time
        self._generation = self._start_generation() if model.generates else None
        self._encoder = None if model.generates else model.reranker if model.reranks else model.embedder
        self._routes = Starlette(
            routes=[
                Route("/v1/chat/completions", self._complete, methods=["POST"]),
                Route("/v1/completions", self._complete, methods=["POST"]),
                Route("/v1/embeddings", self._embed, methods=["POST"]),
                Route("/v1/rerank", self._rerank, methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/health", self._health),
                Route("/metrics", self._report),
            ],
            exception_handlers=dict.fromkeys((HTTPException, QcandleError, MemoryError, Exception), _refuse),
        )
        self._shared: ASGIApp = CORSMiddleware(
            self._authenticate, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        # CORS alone would let any page start work here, and only hide the answer from it.
        app, origin = self._shared, Headers(scope=scope).get("origin")
        if origin is not None and not {origin, "*"} & set(self._access.origins):
            app = error_response(HTTPException(403, f"The origin {origin} is not allowed. See --allow-origin."))
        await app(scope, receive, counted)

    async def _authenticate(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._routes
        if self._access.api_key and scope["path"] != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            expected = self._access.api_key.encode(errors="surrogateescape")
            right = secrets.compare_digest(key.lstrip(" ").encode("latin-1"), expected)
            if not right or scheme.lower() != "bearer":
                message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
                app = error_response(HTTPException(401, message, {"WWW-Authenticate": "Bearer"}))
        await app(scope, receive, send)

    def _start_generation(self) -> tuple[Generator, SamplingSettings]:
        """An embedding model that can also generate loads its decoder only if it is asked to."""
        generator = self._model.generator
        self._worker.scheduler = generator.scheduler
        return generator, generator.defaults.updated(self._changes)

    async def _parsed(self, parse: Callable[..., T], body: bytes, *arguments: object) -> T:
        parsers = self._large_parsers if len(body) > LARGE_BODY else self._small_parsers
        return await asyncio.wrap_future(parsers.submit(parse, body, *arguments))

    async def _complete(self, request: Request) -> Response:
        chat = request.scope["path"].endswith("/chat/completions")
        body = await _body(request)
        with self._worker.reservation():
            if not self._generation:
                self._generation = await asyncio.wrap_future(self._encoding.submit(self._start_generation))
            parsed = await self._parsed(parse_request, body, chat, *self._generation)
        return Reply(parsed, self._name, self._worker, self._metrics)

    async def _embed(self, request: Request) -> Response:
        if self._model.generates:  # no client may make the server hold its weights twice
            raise QcandleError(
                f"{self._name} is a language model, so use /v1/chat/completions. Serve an embedding model for this "
                "route, or get its vectors from `qcandle embed`."
            )
        return await self._encode(request, encoding.parse_embeddings, self._model.embedder)

    async def _rerank(self, request: Request) -> Response:
        return await self._encode(request, encoding.parse_rerank, self._model.reranker)

    async def _encode(self, request: Request, parse: Callable[..., encoding.Work], encoder: Encoder) -> Response:
        body, results = await _body(request), list[Any]()
        with self._worker.reservation():
            work = await self._parsed(parse, body, encoder, self._name)
            try:
                for batch in work.batches:
                    self._worker.check_running()
                    if await request.is_disconnected():
                        raise HTTPException(499, "The client left.")
                    await asyncio.wrap_future(self._encoding.submit(results.extend, islice(work.results, len(batch))))
                    self._metrics.record_encoded(sum(len(each.ids) for each in batch))
            finally:
                self._encoding.submit(work.results.close)
        return Response(work.reply(results), media_type="application/json")

    async def _models(self, request: Request) -> Response:
        model = {"id": self._name, "object": "model", "created": self._created, "owned_by": "qcandle"}
        length = self._encoder.max_length if self._encoder else self._model.engine.context
        return JSONResponse({"object": "list", "data": [model | {"max_model_len": length}]})

    async def _health(self, request: Request) -> Response:
        self._worker.check_health()
        return JSONResponse({"status": "ok"})

    async def _report(self, request: Request) -> Response:
        return Response(self._metrics.render(*self._worker.load()), media_type=MEDIA_TYPE)


async def _body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > BODY_LIMIT:
                raise HTTPException(413, f"The request is larger than the limit of {BODY_LIMIT} bytes. Send less.")
    except ClientDisconnect:
        raise HTTPException(499, "The client left before it had sent its request.") from None
    return bytes(body)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        paths = "POST /v1/chat/completions, /v1/completions, /v1/embeddings and /v1/rerank"
        paths += "; GET /v1/models, /health and /metrics"
        error.detail = f"There is no {request.method} {request.scope['path']}. The routes are {paths}."
    return error_response(error)
