"""`qcandle cache`."""

import argparse
import os
import re
from pathlib import Path

from qcandle.base import atomic, cache, system
from qcandle.base.errors import QcandleError
from qcandle.base.report import log, size
from qcandle.cli.listing import table

# QCANDLE_CACHE may be a folder that holds other things too, so only files named as we name them count.
# The `.partial` files here are those that release 0.1.0 left.
_LARGE = {
    "models": re.compile(r".*-[0-9a-f]{16}(\.mmproj)?\.gguf(\.\w+\.partial)?"),
    "repacked": re.compile(r".*(-[0-9a-f]{8}){3}\.bin"),
}
_ENTRY = re.compile(r"(\w+_)?[0-9a-f]{32}(\.[\d-]+\.partial)?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "remove", "clear"), default="list", help="default: list")
    parser.add_argument("names", nargs="*", metavar="NAME", help="what to remove: names as listed, or their beginnings")


def _contents() -> dict[str, list[Path]]:
    """Each converted or repacked model by itself, and each other kind of entry together."""
    contents: dict[str, list[Path]] = {}
    for path in sorted(cache.folder().glob("*/*")):
        kind = path.parent.name
        if path.is_file() and _LARGE.get(kind, _ENTRY).fullmatch(path.name):
            contents.setdefault(f"{kind}/{path.name}" if kind in _LARGE else kind, []).append(path)
    return contents


def _size(paths: list[Path]) -> str:
    return size(sum(map(os.path.getsize, paths)))


def run(args: argparse.Namespace) -> None:
    for folder in cache.folder().glob("*/"):
        atomic.remove_abandoned(folder)
    contents = _contents()
    if bool(args.names) != (args.action == "remove") or "" in args.names:
        raise QcandleError("Use `qcandle cache remove NAME...` for some entries, or `qcandle cache clear` for all.")
    if args.action == "list":
        if contents:
            print(table([(name, _size(paths)) for name, paths in contents.items()]))
        log.info("%s in %s", _size([path for paths in contents.values() for path in paths]), cache.folder())
        return
    chosen: dict[str, list[Path]] = {}
    for wanted in args.names or [""]:
        starts = (wanted.lower(), *(f"{kind}/{wanted.lower()}" for kind in _LARGE))
        matches = {name: paths for name, paths in contents.items() if name.lower().startswith(starts)}
        if wanted and not matches:
            raise QcandleError(f"Nothing in the cache is named {wanted!r}. `qcandle cache` lists what there is.")
        chosen |= matches
    busy = [name for name, paths in chosen.items() if any(map(system.in_use, paths))]
    for name, paths in chosen.items():
        if name in busy:
            continue
        freed = _size(paths)
        for path in paths:
            path.unlink(missing_ok=True)
        print(f"Removed {name} ({freed})")
    if busy:
        raise QcandleError(f"Still in use, and not removed: {', '.join(busy)}. Close the program that has it open.")
