"""The chat page: its files, the origins that it can have, and the parsing of its Markdown."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Scope

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.tree import SyntaxTreeNode

MARKDOWN = "/page/markdown"
LONGEST_MARKDOWN = 1 << 17  # bytes; the page shows a longer answer as plain text

FILES = {f"/page/{path.name}": path for path in Path(__file__).with_name("static").iterdir()}
FILES["/"] = FILES.pop("/page/index.html")

_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}

_parsing = ThreadPoolExecutor(1)


def routes() -> list[Route]:
    return [*(Route(path, _file) for path in FILES), Route(MARKDOWN, _markdown, methods=["POST"])]


def own_origins(scope: Scope) -> set[str]:
    """By the connection's local address. The Host header says nothing: DNS rebinding gives any site a matching one."""
    if not scope.get("server"):
        return set()
    address, port = scope["server"]
    hosts = ("localhost", "127.0.0.1", "[::1]", f"[{address}]" if ":" in address else address)
    return {f"http://{host}:{port}".removesuffix(":80") for host in hosts}


def _file(request: Request) -> Response:
    path = FILES[request.scope["path"]]
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES.get(path.suffix))


async def _markdown(request: Request) -> Response:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > LONGEST_MARKDOWN:
            raise HTTPException(413, f"The text is longer than the limit of {LONGEST_MARKDOWN} bytes.")
    return JSONResponse(await asyncio.wrap_future(_parsing.submit(parse, content.decode(errors="replace"))))


def parse(text: str) -> dict[str, list[Any]]:
    """The blocks, and the line at which each starts. A node is a string, or [tag, attribute, *children]."""
    from markdown_it.tree import SyntaxTreeNode

    try:
        blocks = SyntaxTreeNode(_parser().parse(text)).children
        return {"nodes": [_node(block) for block in blocks], "lines": [(block.map or [0])[0] for block in blocks]}
    except RecursionError:
        return {"nodes": [text], "lines": [0]}


@functools.cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])


def _node(node: "SyntaxTreeNode") -> Any:
    if node.type in ("text", "text_special"):
        return node.content
    if node.type in ("fence", "code_block", "code_inline"):
        return ["code" if node.type == "code_inline" else "pre", node.info.strip().partition(" ")[0], node.content]
    children = [_node(child) for child in node.children]
    if node.type == "image":  # only a link to it, since loading it would tell its host what the model wrote
        return ["a", node.attrs["src"], *(children or ["image"])]
    tag = "span" if node.hidden else node.tag or "span"  # the paragraphs of a tight list are hidden
    return [tag, node.attrs.get("href", node.attrs.get("start", "")), *children]
