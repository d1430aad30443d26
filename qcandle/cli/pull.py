"""`qcandle pull`."""

import argparse

from qcandle.api import library
from qcandle.base.checks import checked_threads
from qcandle.cli.listing import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="owner/repo[:QUANT], or a folder of safetensors")
    parser.add_argument("-t", "--threads", type=int, metavar="N", help="for converting (default: the physical cores)")


def run(args: argparse.Namespace) -> None:
    for model in args.models:
        print(printable(library.pull(model, checked_threads(args.threads)).name), flush=True)
