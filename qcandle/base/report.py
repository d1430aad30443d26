"""Warnings, notes and progress. All of it goes to standard error."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

log = logging.getLogger("qcandle")  # warnings show by default; the command line also shows `info`

_NOTICEABLE = 2  # seconds


def duration(seconds: float) -> str:
    units = (("day", 86400), ("hour", 3600), ("minute", 60))
    unit, length = next((each for each in units if seconds >= 2 * each[1]), ("second", 1))
    count = max(round(seconds / length), 1)
    return f"{count} {unit}" + "s" * (count > 1)


def size(count: float) -> str:
    """A byte count as people write it, in decimal units."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.4g} {unit}"
    return f"{count:.0f} B"


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drops this thread's notes and warnings."""
    thread = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)


@contextlib.contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields `advance(amount)`. A terminal gets a bar with the time left; a log gets two lines, if it lasts."""
    if not log.isEnabledFor(logging.INFO):
        yield lambda amount: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(description, total=total)
            yield lambda amount: bar.advance(task, amount)
    else:
        done, start, announced = 0.0, time.monotonic(), False

        def advance(amount: float) -> None:
            nonlocal done, announced
            done, seconds = done + amount, time.monotonic() - start
            if not announced and seconds >= _NOTICEABLE and total / 50 < done < total:
                announced = True
                log.info(
                    "%s: %.0f%%, about %s left", description, 100 * done / total, duration(seconds * (total / done - 1))
                )

        yield advance
        if announced:
            log.info("%s: done in %s", description, duration(time.monotonic() - start))
