"""One request over HTTP: reads its body, and sends its answer for as long as the client listens."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qcandle.server.errors import Failure
from qcandle.server.protocols.body import Body, Payload
from qcandle.server.protocols.work import Output
from qcandle.server.routes import error_form
from qcandle.server.service import Service, Stream
from qcandle.server.usage import Usage

KEEP_ALIVE = 15.0
"""Seconds between the pings of a stream. Clients and proxies give up on a long prompt without them."""

CLIENT_LEFT = 499  # nginx's status for it, seen only in the log and the metrics
_UNBUFFERED = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


def error_response(error: Exception, scope: Scope) -> Response:
    failure = Failure.of(error)
    output = Output.of(error_form(scope)(failure))
    return Response(output.content, failure.status, getattr(error, "headers", None), output.media_type)


class Exchange:
    """An ASGI application. It notes in the scope its `usage`, and once it answers, the status of its `ending`."""

    def __init__(self, service: Service, kind: type[Body]) -> None:
        self._service, self._kind = service, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        payload = await self._read(Request(scope, receive))
        answering = asyncio.create_task(self._answer(payload, scope, receive, send))
        leaving = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()
        elif "ending" not in scope:
            raise HTTPException(CLIENT_LEFT, "The client left.")

    async def _read(self, request: Request) -> Payload:
        if self._kind.method == "GET":
            return Payload(Output.of(dict(request.query_params)).content)
        content = bytearray()
        try:
            async for chunk in request.stream():
                content += chunk
                self._kind.check_size(len(content))
        except ClientDisconnect:
            raise HTTPException(CLIENT_LEFT, "The client left before it had sent its request.") from None
        return Payload(bytes(content), request.headers.get("content-type", ""))

    async def _answer(self, payload: Payload, scope: Scope, receive: Receive, send: Send) -> None:
        scope["usage"] = usage = Usage()
        try:
            async with self._service.answer(self._kind, payload, usage) as answer:
                last = answer.content if isinstance(answer, Output) else await _stream(answer, scope, send)
        except Exception as error:
            response = error_response(error, scope)
        else:
            if isinstance(answer, Stream):
                await send({"type": "http.response.body", "body": last})
                return
            response = Response(last, media_type=answer.media_type)
        scope["ending"] = response.status_code
        await response(scope, receive, send)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _stream(stream: Stream, scope: Scope, send: Send) -> bytes:
    """Sends the chunks, and returns what ends the body. The status waits for the first, in case the prompt fails."""
    headers = [(b"content-type", stream.view.media_type.encode()), *_UNBUFFERED]

    async def write(chunk: bytes) -> None:
        if "ending" not in scope:
            scope["ending"] = CLIENT_LEFT  # unless it gets to its end
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def ping() -> None:
        while stream.view.ping:
            await asyncio.sleep(KEEP_ALIVE)
            await write(stream.view.ping)

    pinging = asyncio.create_task(ping())
    try:
        async for chunk in stream.chunks:
            await write(chunk)
    except Exception as error:
        if "ending" not in scope:
            raise
        failure = Failure.of(error)
        scope["ending"] = failure.status
        return stream.view.write_failure(failure)
    finally:
        pinging.cancel()
    scope["ending"] = 200
    return b""
