"""Which of the package's files some code depends on, so that what is cached from it can be keyed on them."""

import functools
import re
from pathlib import Path

from qcandle.base import cache

_ROOT = Path(__file__).parents[1]
_IMPORT = re.compile(rb"from qcandle\.?([\w.]*) import (\([^)]*|.*)")  # parsing the files would slow every start


@functools.cache
def _scan(path: Path) -> tuple[str, set[Path]]:
    text, imported = path.read_bytes(), set()
    for module, names in _IMPORT.findall(text):
        place = _ROOT.joinpath(*module.decode().split("."))
        if not place.is_dir():
            imported.add(place.with_suffix(".py"))
            continue
        for name in re.findall(r"\w+", names.decode()):
            files = (place / f"{name}.py", place / name / "__init__.py", place / "__init__.py")
            imported.add(next(file for file in files if file.is_file()))
    return cache.digest(text), imported


def digest(path: Path) -> str:
    return _scan(path)[0]


def imported_files(*paths: Path) -> set[Path]:
    """The files, and all of the package's that they import, directly or not."""
    found, pending = set(), set(paths)
    while pending:
        found |= pending
        pending = {other for path in pending for other in _scan(path)[1]} - found
    return found
