"""`qcandle list`."""

import argparse
import json
import time

from qcandle.api import library
from qcandle.base.report import duration, log, size
from qcandle.cli.listing import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list of objects")


def run(args: argparse.Namespace) -> None:
    entries = library.entries()
    if args.json:
        fields = ("name", "family", "quant", "size", "task", "last_use", "ollama")
        rows = [{name: getattr(entry, name) for name in fields} | {"path": str(entry.path)} for entry in entries]
        print(json.dumps(rows, indent=2))
    elif entries:
        print(table([("NAME", "FAMILY", "QUANT", "SIZE", "TASK", "LAST USE"), *map(_row, entries)]))
    else:
        log.info("There are no models yet. Try `qcandle pull HuggingFaceTB/SmolLM2-135M-Instruct`.")


def _row(entry: library.Entry) -> tuple[str, ...]:
    used = f"{duration(time.time() - when)} ago" if (when := entry.last_use) else "never"
    held = size(entry.size) + " (Ollama)" * entry.ollama
    return entry.name, entry.family, entry.quant, held, entry.task or "cannot run", used
