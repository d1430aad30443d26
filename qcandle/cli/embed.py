"""`qcandle embed`: a vector for each text or line."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from qcandle.base import atomic, report
from qcandle.base.errors import QcandleError, SettingError
from qcandle.base.text_files import stream_pieces
from qcandle.cli import options
from qcandle.models.pooling import POOLINGS

_SMALL_FILE = 1 << 14  # bytes, up to which no progress is shown
_LONGEST_LINE = 1 << 22  # characters that are kept: far more than any model reads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file, a folder of safetensors, or owner/repo[:QUANT]")
    add("-p", "--prompt", type=options.text_argument, action="append", metavar="TEXT", help="a text; may be repeated")
    add("-f", "--file", type=Path, help="a text on each line, after any of -p (default: standard input)")
    add("--pooling", choices=POOLINGS, help="none gives a vector for each token (default: the model's own)")
    add("--prompt-name", metavar="NAME", help="put the model's prompt of this name, such as query, before each text")
    add("-o", "--output", type=Path, metavar="OUT.npy", help="a float32 matrix (default: JSON Lines, printed)")
    options.add_model_options(parser)
    options.add_cluster_options(parser)


def run(args: argparse.Namespace) -> None:
    output = args.output and _checked_output(args.output.expanduser(), args.pooling)
    with contextlib.ExitStack() as stack:
        stream = _source(args, stack)
        embedder = stack.enter_context(options.load_model(args, args.model)).embedder
        texts = _texts(
            args.prompt or [], stream, args.file or "Standard input", bool(output) or not sys.stdout.isatty()
        )
        stack.callback(texts.close)
        try:
            vectors = embedder.embed(texts, args.pooling, prompt_name=args.prompt_name)
        except SettingError as error:
            raise QcandleError(str(error).replace("prompt_name", "--prompt-name", 1)) from None
        if output:
            count = _write_npy(output, vectors, embedder.width)
            report.log.info("Wrote %s: %d by %d.", output, count, embedder.width)
        else:
            for index, vector in enumerate(vectors):
                print(json.dumps({"index": index, "embedding": vector.tolist()}))


def _checked_output(path: Path, pooling: str | None) -> Path:
    if pooling == "none":
        raise QcandleError("With --pooling none each text has its own number of rows. Leave out -o to get JSON Lines.")
    if path.suffix.lower() != ".npy":
        raise QcandleError(f"-o writes a NumPy file, so {path} should end in .npy. For JSON Lines, use > instead.")
    if path.is_dir() or not path.parent.is_dir():
        raise QcandleError(f"Cannot write {path}: it must name a file in a folder that exists.")
    return path


def _source(args: argparse.Namespace, stack: contextlib.ExitStack) -> BinaryIO | None:
    """It is opened before the model, which takes longer."""
    if args.file and str(args.file) != "-":
        try:
            return stack.enter_context(args.file.expanduser().open("rb"))
        except OSError as error:
            raise QcandleError(f"Cannot read {args.file}: {error.strerror}. Check the path.") from None
    if args.prompt and not args.file:
        return None
    if sys.stdin is None or sys.stdin.isatty():
        raise QcandleError("There is no text to embed. Give it with -p TEXT or -f FILE, or pipe it in.")
    return sys.stdin.buffer


def _texts(given: list[str], stream: BinaryIO | None, name: object, show_progress: bool) -> Generator[str, None, None]:
    """A blank line is a text too, so that rows and lines keep the same numbers."""
    yield from given
    if not stream:
        return
    size = os.fstat(stream.fileno()).st_size if show_progress and stream.seekable() else 0
    with report.progress("Embedding", size) if size > _SMALL_FILE else contextlib.nullcontext() as advance:
        position, rest = 0.0, ""
        for piece in stream_pieces(stream, name):
            *lines, rest = (rest[:_LONGEST_LINE] + piece).split("\n")
            share = (stream.tell() - position) / len(lines) if advance and lines else 0
            position += share * len(lines)
            for line in lines:
                yield line
                if advance:
                    advance(share)
        if rest:
            yield rest


def _write_npy(path: Path, vectors: Iterable[np.ndarray], width: int) -> int:
    """Returns the number of rows. NumPy's header has room for any, so it is written again at the end."""

    def header(rows: int) -> None:
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})

    count = 0
    with atomic.staged([path]) as (partial,), partial.open("wb") as file:
        header(0)
        for vector in vectors:
            file.write(vector.astype("<f4").tobytes())
            count += 1
        header(count)
    return count
