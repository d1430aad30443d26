"""The format: a line of the input becomes a request, and its answer becomes a row of the output."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qcandle.base import cache
from qcandle.base.errors import QcandleError
from qcandle.base.text_files import file_lines
from qcandle.server.protocols.body import BODY_LIMIT, IMAGES_LIMIT
from qcandle.server.protocols.work import encode
from qcandle.server.routes import ROUTES

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/rerank")
LONGEST_LINE = BODY_LIMIT + IMAGES_LIMIT

_EXAMPLE = '{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [...]}}'


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    run: str  # identifies the model and the flags that change answers

    @property
    def digest(self) -> str:
        return cache.digest(str(self.number), self.text.encode(errors="surrogatepass"))

    @property
    def id(self) -> str:
        """From which a later run knows that a row is the answer to this line."""
        return f"batch_req_{self.number}_{self.digest[:12]}_{self.run[:8]}"

    @property
    def row_start(self) -> bytes:
        return f'{{"id":"{self.id}",'.encode()


class BadLine(QcandleError):
    def __init__(self, code: str, message: str, custom_id: Any = None) -> None:
        super().__init__(message)
        self.code, self.custom_id = code, custom_id


@dataclass(frozen=True)
class Request:
    custom_id: str | int | None
    url: str
    body: bytes


def read_lines(path: Path, run: str = "") -> Iterator[Line]:
    """Without the blank ones."""
    numbered = enumerate(file_lines(path, LONGEST_LINE), 1)
    return (Line(number, text.strip("\ufeff"), run) for number, text in numbered if text.strip("\ufeff \t\x1a"))


def count_lines(path: Path) -> int:
    """Refuses a file of another kind, which would give nothing but error rows."""
    if not path.is_file():
        problem = "is not a regular file, and a batch reads its input twice" if path.exists() else "does not exist"
        raise QcandleError(f"{path} {problem}. Give -i a file with one request on each line.")
    count, has_object, is_array = 0, False, False
    for count, line in enumerate(read_lines(path), 1):
        text = line.text.strip()
        has_object = has_object or (text.startswith("{") and text.endswith("}") and len(text) > 2)
        is_array = is_array or (count == 1 and text == "[")
    if is_array or not has_object:
        raise QcandleError(f"{path} has no requests in JSON Lines. Each line should be one object, such as {_EXAMPLE}")
    return count


def parse(line: Line, seeded: bool) -> Request:
    """Unless the run is `seeded`, a request with no seed gets one from its line, so that every run answers alike."""
    if len(line.text) > LONGEST_LINE:
        raise BadLine("line_too_long", f"is longer than the limit of {LONGEST_LINE} characters.")
    try:
        fields = json.loads(line.text)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
        raise BadLine("invalid_json_line", f"is not valid JSON: {cause}.") from None
    if not isinstance(fields, dict):
        raise BadLine("invalid_json_line", f"must be an object, such as {_EXAMPLE}")
    custom_id, url, body = fields.get("custom_id"), fields.get("url"), fields.get("body")
    if not isinstance(custom_id, str | int | None):
        raise BadLine("invalid_custom_id", "has a custom_id that is not a string.")
    try:
        line.text.encode()
    except UnicodeEncodeError:
        raise BadLine("invalid_encoding", "is not UTF-8. Convert the file to UTF-8.", custom_id) from None
    if str(fields.get("method", "POST")).upper() != "POST":
        raise BadLine("invalid_method", "has a method other than POST.", custom_id)
    if url not in URLS:
        raise BadLine("invalid_url", f"has the url {url!r:.60}. Use one of {', '.join(URLS)}.", custom_id)
    if not isinstance(body, dict):
        raise BadLine("invalid_body", "needs a body, which is the request as an object.", custom_id)
    body = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    if not seeded and "seed" in ROUTES[url].model_fields and body.get("seed") is None:
        body["seed"] = int(line.digest[:7], 16)
    return Request(custom_id, url, json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace"))


def answer_row(line: Line, request: Request, status: int, body: bytes) -> bytes:
    """`error` comes last, and is null only for an answer."""
    error = None
    if status != 200:
        refusal = json.loads(body)["error"]
        error = {"code": refusal["code"] or refusal["type"], "message": refusal["message"], "line": line.number}
    response = f'{{"status_code":{status},"request_id":"req_{line.digest[:24]}","body":'.encode() + body + b"}"
    return _row(line, request.custom_id, response, error)


def error_row(line: Line, problem: BadLine) -> bytes:
    error = {"code": problem.code, "message": f"Line {line.number} {problem}", "line": line.number}
    return _row(line, problem.custom_id, b"null", error)


def is_error(row: bytes) -> bool:
    return not row.rstrip().endswith(b'"error":null}')


def _row(line: Line, custom_id: Any, response: bytes, error: dict[str, Any] | None) -> bytes:
    fields = (line.row_start, encode(custom_id).encode(), response, encode(error).encode())
    return b'%s"custom_id":%s,"response":%s,"error":%s}\n' % fields
