"""`qcandle serve`: an OpenAI-compatible HTTP API."""

import argparse
import importlib.util
import os

from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError
from qcandle.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file, a folder of safetensors, or owner/repo[:QUANT]")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8080, help="0 takes any free port (default: 8080)")
    add("--api-key", metavar="KEY", help="require this bearer token (default: $QCANDLE_API_KEY)")
    add("--allow-origin", action="append", default=[], metavar="URL", help="let web pages from here call; * is all")
    add("--parallel", type=int, default=8, metavar="N", help="sequences decoded together (default: 8)")
    add("--queue", type=int, default=64, metavar="N", help="sequences that may wait; more get a 429 (default: 64)")
    options.add_generation_options(parser, schema=False)
    options.add_template_options(parser)
    options.add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    if not all(importlib.util.find_spec(name) for name in ("starlette", "uvicorn")):
        raise QcandleError("The server needs starlette and uvicorn. Install them with: pip install 'qcandle[server]'")
    from qcandle.server import hosting
    from qcandle.server.app import Access

    changes, queue = options.setting_changes(args), checked_number("--queue", args.queue, int, 0)
    if args.api_key == "":
        raise QcandleError("--api-key is empty, which would protect nothing. Give a key, or leave the flag out.")
    access = Access(args.api_key or os.environ.get("QCANDLE_API_KEY"), [url.rstrip("/") for url in args.allow_origin])
    with hosting.listen(args.host, args.port) as listener, options.load_model(args, args.model) as model:
        generator = model.generator
        hosting.serve(listener, generator, model.name, generator.defaults.updated(changes), access, queue)
