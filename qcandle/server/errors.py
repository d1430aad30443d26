"""Errors in the forms that each protocol's clients turn into their own exceptions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException

from qcandle.base.errors import (
    ContextError,
    NonFiniteError,
    OutOfMemoryError,
    QcandleError,
    SettingError,
    UnavailableError,
)
from qcandle.base.report import log

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 408: "timeout_error", 413: "request_too_large"}
_CODES = {ContextError: "context_length_exceeded", OutOfMemoryError: "out_of_memory", UnavailableError: "unavailable"}


class LoadError(QcandleError):
    """A model that the server offers could not be loaded."""


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    error: Exception

    @staticmethod
    def of(error: Exception) -> "Failure":
        """What a client may know of `error`. The server's own faults are logged."""
        if isinstance(error, MemoryError) and not isinstance(error, OutOfMemoryError):
            error = OutOfMemoryError("Send a shorter one, or try again when fewer are running.")
        if isinstance(error, OutOfMemoryError):
            status, message = 503, f"The server has too little memory for this request. {error}"
            log.warning("%s", message)
        elif isinstance(error, HTTPException):
            status, message = error.status_code, error.detail
        elif isinstance(error, UnavailableError):
            status, message = 503, str(error)
        elif isinstance(error, QcandleError):
            status, message = 500 if isinstance(error, NonFiniteError | LoadError) else 400, str(error)
        else:
            log.error("A request failed unexpectedly.", exc_info=error)
            status, message = 500, "The server failed. Its log has the details."
        error.__traceback__ = error.__context__ = None  # their frames hold the body, in a cycle that may last long
        return Failure(status, message, error)

    @property
    def code(self) -> str | None:
        return next((code for kind, code in _CODES.items() if isinstance(self.error, kind)), None)


ErrorForm = Callable[[Failure], dict[str, Any]]


def openai_error(failure: Failure) -> dict[str, Any]:
    kind = _TYPES.get(failure.status, "server_error" if failure.status >= 500 else "invalid_request_error")
    field = failure.error.name if isinstance(failure.error, SettingError) else None
    return {"error": {"message": failure.message, "type": kind, "param": field, "code": failure.code}}


def anthropic_error(failure: Failure) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(failure.status, "api_error" if failure.status >= 500 else "invalid_request_error")
    message = failure.message
    if isinstance(error := failure.error, ContextError):  # Claude Code compacts its history when it reads these words
        message = f"prompt is too long: {error.tokens} tokens > {error.context} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def ollama_error(failure: Failure) -> dict[str, Any]:
    return {"error": failure.message}
