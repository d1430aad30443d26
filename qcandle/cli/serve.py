"""`qcandle serve`: an HTTP API in the forms of OpenAI and Anthropic."""

import argparse
import importlib.util
import os
import re

from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.cli import options

_LIBRARIES = ("python_multipart", "starlette", "uvicorn", "prometheus_client")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file, a folder of safetensors, or owner/repo[:QUANT]")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8080, help="0 takes any free port (default: 8080)")
    add("--api-key", metavar="KEY", help="require this key (default: $QCANDLE_API_KEY)")
    add("--allow-origin", action="append", default=[], metavar="URL", help="let web pages from here call; * is all")
    add("--parallel", type=int, default=8, metavar="N", help="sequences decoded together (default: 8)")
    add("--queue", type=int, default=64, metavar="N", help="sequences that may wait; more get a 429 (default: 64)")
    options.add_generation_options(parser, schema=False)
    options.add_template_options(parser)
    options.add_model_options(parser)


def _api_key(flag: str | None) -> str | None:
    """Without the white space and byte-order mark that come with a key from a file."""
    source, given = ("QCANDLE_API_KEY", os.environ.get("QCANDLE_API_KEY")) if flag is None else ("--api-key", flag)
    if flag is None and not given:
        if given is not None:
            log.warning("QCANDLE_API_KEY is set but empty, so requests need no key.")
        return None
    if not (key := (given or "").strip("\ufeff \t\r\n")):
        raise QcandleError(f"{source} is empty, which would protect nothing. Give a key, or leave it out.")
    if re.search("[\r\n]", key):
        raise QcandleError(f"{source} has several lines, which no client can send. Give one key.")
    return key


def run(args: argparse.Namespace) -> None:
    if missing := [name for name in _LIBRARIES if not importlib.util.find_spec(name)]:
        raise QcandleError(f"The server needs {' and '.join(missing)}. Run: pip install 'qcandle[server]'")
    from qcandle.server import hosting
    from qcandle.server.app import Access
    from qcandle.server.models import OneModel, ServedModel
    from qcandle.server.service import Service

    changes, queue = options.setting_changes(args), checked_number("--queue", args.queue, int, 0)
    access = Access(_api_key(args.api_key), [url.rstrip("/") for url in args.allow_origin])
    with hosting.listen(args.host, args.port) as listener, options.load_model(args, args.model) as model:
        models = OneModel(ServedModel(model.name, model, changes))
        hosting.serve(listener, Service(models, args.parallel, queue), access)
