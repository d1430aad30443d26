"""Warnings, notes and progress. All of it goes to standard error."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

log = logging.getLogger("qcandle")  # warnings show by default; the command line also shows `info`


def size(count: float) -> str:
    """A byte count as people write it, in decimal units."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.4g} {unit}"
    return f"{count:.0f} B"


@contextlib.contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields `advance(amount)`. A terminal gets a bar with the time left; a log gets a line per tenth."""
    if not log.isEnabledFor(logging.INFO):
        yield lambda amount: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(description, total=total)
            yield lambda amount: bar.advance(task, amount)
    else:
        done = 0.0

        def advance(amount: float) -> None:
            nonlocal done
            before, done = done, done + amount
            if total and int(10 * done / total) > int(10 * before / total):
                log.info("%s: %.0f%%", description, 100 * done / total)

        yield advance
