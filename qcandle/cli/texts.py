"""The text of the commands that run a model over a file in chunks."""

import argparse
import os
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError

if TYPE_CHECKING:
    from qcandle.loaders.model_file import ModelFile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file, a folder of safetensors, or owner/repo[:QUANT]")
    add("-f", "--file", required=True, metavar="TEXT", help="a text file, run in chunks of 512 tokens, or of --context")
    add("--chunks", type=int, metavar="N", help="use only the first N chunks")


def check(args: argparse.Namespace, least_length: int) -> None:
    """Before any model is loaded."""
    for flag, value, least in (("--chunks", args.chunks, 1), ("--context", args.context, least_length)):
        checked_number(flag, value, int, least, (1 << 31) - 1, optional=True)
    if not os.path.exists(os.path.expanduser(args.file)):
        raise QcandleError(f"{args.file} does not exist. Give the path of a text file with -f.")


def read(
    args: argparse.Namespace, files: list["ModelFile"], parse_special: bool = False
) -> tuple[Iterator[list[int]], int, int]:
    """Chunks that fit all the models, their number (0 for a pipe, which can be read only once), and their length."""
    from qcandle import models
    from qcandle.text import chunks
    from qcandle.text.tokenizer import Tokenizer

    for file in files:
        models.refuse_encoder_decoder(file, "this command", "Plain text gives its decoder nothing to predict.")
    tokenizer = Tokenizer(files[0].metadata)
    length = min(args.context or chunks.LENGTH, *(models.build(file, args.context)[1] for file in files))

    def fresh() -> Iterator[list[int]]:
        tokens = chunks.read_tokens(args.file, tokenizer, parse_special)
        return islice(chunks.cut(tokens, tokenizer, length, args.file), args.chunks)

    return fresh(), sum(1 for _ in fresh()) if os.path.isfile(os.path.expanduser(args.file)) else 0, length
