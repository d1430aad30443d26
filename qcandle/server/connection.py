"""Time limits on clients that stall in the middle of a request or an answer. uvicorn has one only between requests."""

import asyncio
import json

from starlette.exceptions import HTTPException
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from qcandle.server.errors import ErrorForm, Failure, openai_error
from qcandle.server.routes import error_form
from qcandle.server.usage import Usage

TIMEOUT = 10.0
"""Seconds that a request may take to arrive."""
LEAST_RATE = 1000
"""Each time that this many bytes arrive, a second that has been used is given back."""

UNREAD_TIMEOUT = 30.0
"""Seconds that a client may leave an answer unread, if that keeps a model loaded which should go."""

_CHECKS = 20  # in the time limit


class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    _seconds_left: float
    _begun: bool  # whether any of the request has arrived
    _unsent, _unread_seconds = 0, 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._restart()
        self._schedule_check()

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._seconds_left, self._begun = min(TIMEOUT, self._seconds_left + len(data) / LEAST_RATE), True
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._restart()
        super().on_response_complete()

    def _restart(self) -> None:
        self._seconds_left, self._begun = TIMEOUT, False

    def _schedule_check(self) -> None:
        self._timer = self.loop.call_later(TIMEOUT / _CHECKS, self._check)

    def _check(self) -> None:
        cycle = self.cycle  # the latest request whose headers have arrived
        if cycle and not cycle.response_complete:
            self._check_reading(cycle.scope.get("usage"))
        if not cycle or cycle.response_complete or cycle.more_body:
            self._seconds_left -= TIMEOUT / _CHECKS
        if self._seconds_left > 0:
            self._schedule_check()
        elif not self.transport.is_closing():
            if self._begun:
                form = error_form(cycle.scope) if cycle and not cycle.response_complete else openai_error
                self.transport.write(_timeout_response(form))
            self.transport.close()

    def _check_reading(self, usage: Usage | None) -> None:
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        self._unread_seconds = self._unread_seconds + TIMEOUT / _CHECKS if 0 < before == self._unsent else 0
        if self._unread_seconds >= UNREAD_TIMEOUT and usage and usage.delays_unloading():
            self.transport.abort()


def _timeout_response(form: ErrorForm) -> bytes:
    message = f"The request stalled for {TIMEOUT:g} seconds before it was complete. Check its Content-Length."
    body = json.dumps(form(Failure.of(HTTPException(408, message)))).encode()
    headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
    return f"HTTP/1.1 408 Request Timeout\r\n{headers}\r\n\r\n".encode() + body
