"""The HTTP application: the checks that come before a route, and the log line that comes after it."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.server import page
from qcandle.server.exchange import Exchange, error_response
from qcandle.server.metrics import MEDIA_TYPE
from qcandle.server.protocols import listing
from qcandle.server.protocols.responses import STATELESS
from qcandle.server.routes import MANAGING, ROUTES, UNMANAGED, is_anthropic
from qcandle.server.service import Service
from qcandle.server.usage import Usage


@dataclass
class Access:
    api_key: str | None = None
    origins: Sequence[str] = ()  # of the web pages that may call; "*" is all


class App:
    def __init__(self, service: Service, access: Access) -> None:
        self._service, self._access, self._metrics = service, access, service.metrics
        self._routes = Starlette(
            routes=[
                *(Route(path, Exchange(service, kind), methods=[kind.method]) for path, kind in ROUTES.items()),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._models),
                *page.routes(),
                Route("/health", self._health),
                Route("/metrics", self._report),
            ],
            exception_handlers=dict.fromkeys((HTTPException, QcandleError, MemoryError, Exception), _refuse),
        )
        self._shared: ASGIApp = CORSMiddleware(
            self._authenticate, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500

        async def observed(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(status := message["status"]).inc()
            await send(message)

        # CORS alone would let any page start work here, and only hide the answer from it.
        app, origin = self._shared, Headers(scope=scope).get("origin")
        if origin is not None and not {origin, "*"} & {*self._access.origins, *page.own_origins(scope)}:
            app = error_response(HTTPException(403, f"The origin {origin} is not allowed. See --allow-origin."), scope)
        try:
            await app(scope, receive, observed)
        finally:
            usage = scope.get("usage") or Usage()
            request = f"{scope['method']:.20} {quote(scope['path'], errors='replace'):.100}"
            outcome = f"{scope.get('ending', status)} in {time.perf_counter() - start:.2f} s"
            if status != 200 or not scope["path"].startswith("/page/"):
                log.info("%s %s%s", request, outcome, f": {usage}" if usage.model else "")

    async def _authenticate(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._routes
        if self._access.api_key and scope["path"] not in ("/health", *page.FILES):
            headers = Headers(scope=scope)
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            keys = [bearer.lstrip(" ") if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
            expected = self._access.api_key.encode(errors="surrogateescape")
            if not any(secrets.compare_digest(key.encode("latin-1"), expected) for key in keys):
                message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
                app = error_response(HTTPException(401, message, {"WWW-Authenticate": "Bearer"}), scope)
        await app(scope, receive, send)

    async def _models(self, request: Request) -> Response:
        models, anthropic = self._service.models, is_anthropic(request.scope)
        await models.refresh()
        if name := request.path_params.get("name"):
            return JSONResponse(listing.describe(models.card(name), anthropic))
        return JSONResponse(listing.page(models.cards(), anthropic))

    async def _health(self, request: Request) -> Response:
        self._service.admission.check_running()
        self._service.models.check_health()
        return JSONResponse({"status": "ok"})

    async def _report(self, request: Request) -> Response:
        return Response(self._metrics.render(*self._service.admission.load()), media_type=MEDIA_TYPE)


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if path.startswith(MANAGING):
        error = HTTPException(403, UNMANAGED)
    elif isinstance(error, HTTPException) and error.detail in ("Not Found", "Method Not Allowed"):  # the router's
        routes = ", ".join(f"{kind.method} {route}" for route, kind in ROUTES.items())
        routes = f"The routes are {routes}, GET / (a chat page), GET /v1/models, GET /health and GET /metrics."
        stored = path.startswith(("/v1/responses/", "/v1/conversations"))
        error.detail = f"There is no {request.method} {path}. {STATELESS if stored else routes}"
    return error_response(error, request.scope)
