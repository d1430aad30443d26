"""`qcandle serve`: an HTTP API in the forms of OpenAI, Anthropic and Ollama."""

import argparse
import contextlib
import importlib.util
import math
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from qcandle.base import units
from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.cli import options

if TYPE_CHECKING:
    from qcandle.server.models import Models

_KEEP_ALIVE = 300  # seconds, as in Ollama
_OF_ONE_MODEL = ("lora", "draft", "tokenizer", "mmproj", "chat_template", "norm_eps", "rope_base")
_LIBRARIES = ("python_multipart", "starlette", "uvicorn", "prometheus_client")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    summary = "model files, folders of safetensors, or owner/repo[:QUANT] (default: all of `qcandle list`)"
    add("models", nargs="*", metavar="MODEL", help=summary)
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8080, help="0 takes any free port (default: 8080)")
    add("--api-key", metavar="KEY", help="require this key (default: $QCANDLE_API_KEY)")
    add("--allow-origin", action="append", default=[], metavar="URL", help="let web pages from here call; * is all")
    add("--parallel", type=int, default=8, metavar="N", help="sequences decoded together (default: 8)")
    add("--queue", type=int, default=64, metavar="N", help="sequences that may wait; more get a 429 (default: 64)")
    add = parser.add_argument_group("several models", "They are loaded when a request names them.").add_argument
    add("--memory", metavar="SIZE", help="for all loaded models, such as 8GB (default: 80%% of what is free)")
    add(
        "--keep-alive",
        metavar="TIME",
        help="unload an idle model after this; -1 is never (default: 5m; for one, never)",
    )
    summary = "offer a LoRA adapter over the first model under a name of its own; may be repeated"
    add("--adapter", action="append", default=[], metavar="NAME=PATH[:SCALE]", help=summary)
    options.add_generation_options(parser, schema=False)
    options.add_template_options(parser)
    options.add_model_options(parser)
    options.add_cluster_options(parser, replicas=True)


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
    from qcandle.server.service import Service

    changes, queue = options.setting_changes(args), checked_number("--queue", args.queue, int, 0)
    access = Access(_api_key(args.api_key), [url.rstrip("/") for url in args.allow_origin])
    if (job := options.cluster_job(args, (*args.models, "")[0])) and not _one_model(args):
        raise QcandleError("On Ray, a server has one model, which stays loaded. Give one, and no flags for several.")
    if job and job.replicated:
        with hosting.listen(args.host, args.port) as listener:
            job.check_model()
            job = job.joined()
            from qcandle.cluster.serving import deployed

            with deployed(job, changes, queue, listener.getsockname()[1]) as service:
                hosting.serve(listener, service, access)
        return
    with hosting.listen(args.host, args.port) as listener, _models(args, changes) as models:
        hosting.serve(listener, Service(models, args.parallel, queue), access)


def _one_model(args: argparse.Namespace) -> bool:
    return len(set(args.models)) == 1 and not args.adapter and args.memory is None and args.keep_alive is None


@contextlib.contextmanager
def _models(args: argparse.Namespace, changes: dict[str, Any]) -> "Iterator[Models]":
    from qcandle.server.models import OneModel, ServedModel

    given = list(dict.fromkeys(args.models))
    if _one_model(args):
        with options.load_model(args, given[0]) as model:
            yield OneModel(ServedModel(model.name, model, changes))
        return
    from qcandle.api import offers
    from qcandle.server.residency import Residency
    from qcandle.server.several import SeveralModels

    budget = None if args.memory is None else units.byte_count("--memory", args.memory)
    usual = math.inf if len(given) == 1 else _KEEP_ALIVE
    keep_alive = usual if args.keep_alive is None else units.seconds("--keep-alive", args.keep_alive)
    adapters, loading = _adapters(args.adapter, given), options.load_options(args)
    _check_loading(loading, len(given))
    with contextlib.closing(Residency(changes, budget, keep_alive)) as residency:
        if not given:
            yield SeveralModels(lambda: offers.of_library(loading), residency)
            return
        fixed = offers.of_models(given, adapters, loading)
        if len(given) == 1:
            residency.preload(fixed[0])
        yield SeveralModels(lambda: fixed, residency, any_name=len(given) == 1 and not adapters)


def _check_loading(loading: dict[str, Any], models: int) -> None:
    """A wrong flag fails now, and not at the first request."""
    from qcandle.api.offers import check_options

    if models != 1 and (flags := [name for name in _OF_ONE_MODEL if loading[name] is not None]):
        remedy = "Use --adapter NAME=PATH" if flags[0] == "lora" else "Leave it out"
        raise QcandleError(f"--{flags[0].replace('_', '-')} is for one model. {remedy}, or serve that model alone.")
    check_options(loading)


def _adapters(flags: list[str], models: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for flag in flags:
        name, _, adapter = flag.partition("=")
        if not (name and adapter) or name in adapters:
            raise QcandleError(f"--adapter takes NAME=PATH[:SCALE], each with a name of its own, not {flag!r}.")
        adapters[name] = adapter
    if adapters and not models:
        raise QcandleError("--adapter needs its base. Give that as the first model.")
    return adapters
