"""The one writer of files that must be whole or absent, and the removal of what a killed writer left.

Files are written as `NAME.qcandle-TOKEN-N.partial` and then renamed. Meanwhile their writer holds the lock file
`.qcandle-TOKEN.partial` beside them. The system releases a lock however its process ends, and unlike a process id, a
lock means the same in every container that shares the folder.
"""

import contextlib
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_PARTIAL = re.compile(r".*\.qcandle-([0-9a-f]{8})(-\d+)?\.partial", re.DOTALL)
_FATAL_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def write_bytes(path: Path, content: bytes) -> None:
    with staged([path]) as (partial,):
        partial.write_bytes(content)


@contextlib.contextmanager
def staged(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Temporary names, which replace `paths` if the body succeeds. All are in one folder, which must exist."""
    folder = paths[0].parent
    remove_abandoned(folder)
    with _locked(folder) as token:
        partials = [folder / f"{path.name[:50]}.qcandle-{token}-{index}.partial" for index, path in enumerate(paths)]
        try:
            with _removed_on_signal([*partials, _lock_file(folder, token)]):
                yield partials
                for partial, path in zip(partials, paths, strict=True):
                    partial.replace(path)
        finally:
            _remove(partials)


def remove_abandoned(folder: Path) -> None:
    """Removes the partial files whose writers no longer run."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith(".partial") and (match := _PARTIAL.fullmatch(name)) and _break_lock(folder, match[1]):
                _remove([folder / name])


def _lock_file(folder: Path, token: str) -> Path:
    return folder / f".qcandle-{token}.partial"


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[str]:
    """A new token, whose lock is held. On Windows an open file cannot be removed, which serves as the lock."""
    while True:
        token = os.urandom(4).hex()
        path = _lock_file(folder, token)
        try:
            with path.open("xb") as file:
                if sys.platform != "win32":
                    with contextlib.suppress(OSError):  # a file system with no locks, where none can be broken either
                        fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # or else another process found it before it was locked
                    yield token
                    return
        finally:
            _remove([path])


def _break_lock(folder: Path, token: str) -> bool:
    """Removes a lock file unless it is held. Says whether it is gone."""
    path = _lock_file(folder, token)
    try:
        with contextlib.ExitStack() as held:
            if sys.platform != "win32":
                fcntl.flock(held.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


@contextlib.contextmanager
def _removed_on_signal(paths: list[Path]) -> Iterator[None]:
    """A signal that would end the process still does, once `paths` are removed. A program's own handlers stay."""
    writer = os.getpid()

    def end(number: int, frame: object) -> None:
        if os.getpid() == writer:  # a forked child inherits the handler
            _remove(paths)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process ignores the default action

    in_main_thread = threading.current_thread() is threading.main_thread()
    taken = [number for number in _FATAL_SIGNALS if in_main_thread and signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, end)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _remove(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
