"""Errors in the form that OpenAI's clients turn into their own exceptions."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from qcandle.base.errors import ContextError, NonFiniteError, OutOfMemoryError, QcandleError, SettingError
from qcandle.base.report import log

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {ContextError: "context_length_exceeded", OutOfMemoryError: "out_of_memory"}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    if isinstance(error, MemoryError) and not isinstance(error, OutOfMemoryError):
        error = OutOfMemoryError("Send a shorter one, or try again when fewer are running.")
    if isinstance(error, OutOfMemoryError):
        status, message = 503, f"The server has too little memory for this request. {error}"
        log.warning("%s", message)
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, QcandleError):
        status, message = 500 if isinstance(error, NonFiniteError) else 400, str(error)
    else:
        log.error("A request failed unexpectedly.", exc_info=error)
        status, message = 500, "The server failed. Its log has the details."
    details = {
        "message": message,
        "type": _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error"),
        "param": error.name if isinstance(error, SettingError) else None,
        "code": next((code for kind, code in _CODES.items() if isinstance(error, kind)), None),
    }
    return status, {"error": details}


def error_response(error: Exception) -> JSONResponse:
    status, body = describe(error)
    return JSONResponse(body, status, getattr(error, "headers", None))
