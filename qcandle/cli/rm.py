"""`qcandle rm`."""

import argparse

from qcandle.api import library
from qcandle.base.report import log, size
from qcandle.cli.listing import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a name from `qcandle list`; without :QUANT, all")


def run(args: argparse.Namespace) -> None:
    names = [entry.name for model in args.models for entry in library.removable(model)]  # a mistake removes nothing
    for name in sorted(set(names), reverse=True):  # conversions before their source
        for entry in (entry for entry in library.entries() if entry.name == name):  # files may have had two owners
            what = "the repacked copy of " * entry.ollama + printable(name)
            print(f"Removed {what} ({size(library.remove(entry))})", flush=True)
    for entry in library.entries():
        if entry.path.is_dir() and any(name.startswith(f"{entry.name}:") for name in names):
            log.info("Its download stays: `qcandle rm %s` frees %s more.", entry.name, size(entry.size))
