"""The `qcandle` command. Each subcommand is a module here with `add_arguments(parser)` and `run(args)`."""

import argparse
import codecs
import contextlib
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.base.version import VERSION

COMMANDS = {
    "chat": "chat with a model, or get one answer",
    "run": "continue raw text",
    "embed": "turn texts into vectors",
    "transcribe": "turn speech into text or subtitles",
    "serve": "serve an OpenAI-compatible HTTP API",
    "batch": "answer a file of requests in OpenAI's batch format",
    "pull": "download a model, and convert it if it needs that",
    "list": "list the models on this machine",
    "rm": "remove downloaded or converted models",
    "convert": "convert safetensors, GGUF or GGML to quantized GGUF",
    "inspect": "show a file's metadata, tensors and memory needs",
    "perplexity": "measure perplexity, and divergence from a reference",
    "imatrix": "measure an importance matrix for quantizing",
    "bench": "measure tokens per second",
    "info": "show the instruction set, threads, GPUs and cache",
    "cache": "list or remove converted models and compiled kernels",
}


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(10_000)  # at the default of 700, start-up spends 3% of its time finding no garbage
    arguments = sys.argv[1:] if argv is None else [*argv]  # in this package, `list` is a command
    return guarded(lambda: _dispatch(arguments, own_process=argv is None))


def guarded(action: Callable[[], object]) -> int:
    """Runs `action` with notes shown on standard error, and turns what users can cause into a message and a code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            _prefer_utf8(stream)
    handler, level = _StandardError(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        action()
        sys.stdout.flush()
    except KeyboardInterrupt:
        log.info("\nInterrupted.")
        return 130
    except BrokenPipeError:
        with contextlib.suppress(OSError):  # Python flushes once more as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (QcandleError, OSError) as error:
        log.error("%s", error)
        return 1
    except MemoryError:
        log.error("Out of memory. Close other programs, or use a smaller model or --context.")
        return 1
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 0


def _prefer_utf8(stream: io.TextIOWrapper) -> None:
    """Only a terminal with an encoding of its own keeps it, or a user who sets PYTHONIOENCODING."""
    keep = os.environ.get("PYTHONIOENCODING") or (stream.isatty() and codecs.lookup(stream.encoding).name != "ascii")
    stream.reconfigure(encoding=None if keep else "utf-8", errors="replace")


@contextlib.contextmanager
def _never_collected() -> Iterator[None]:
    """What imports make lasts as long as the process, so the garbage collector need not ever look at it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _dispatch(arguments: list[str], own_process: bool) -> None:
    parser = argparse.ArgumentParser(prog="qcandle", description="Convert, run and benchmark quantized GGUF models.")
    parser.add_argument("--version", action="version", version=f"qcandle {VERSION}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    chosen = {name: COMMANDS[name] for name in arguments[:1] if name in COMMANDS}
    for name, summary in (chosen or COMMANDS).items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if chosen:  # only the chosen command pays for its imports
            with _never_collected() if own_process else contextlib.nullcontext():
                module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
    args, unknown = parser.parse_known_args(arguments or ["--help"])
    if unknown and arguments[0] not in COMMANDS:
        parser.error(f"{arguments[0]} must follow the command")
    if unknown:  # a mistake, or a plain argument that a flag parts from the others
        args = commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    module.run(args)


class _StandardError(logging.Handler):
    """Looks up `sys.stderr` for each message, since progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        print(label + self.format(record), file=sys.stderr, flush=True)
