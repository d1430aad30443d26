"""Makes `os.fork` wait for work that its child could never finish.

Only the thread that forks exists in the child, so a lock that another thread held stays locked there. Our own locks
are renewed (`system.renew_lock_after_fork`). Those of an import in progress, of `functools.cached_property` on
Python 3.11 and of native libraries cannot be, so code that takes them runs under `postponed`.
"""

import functools
import logging  # noqa: F401  # its fork hook must be older than ours, and so run later: postponed code logs
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_own = threading.local()
_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()  # one for each thread, so that threads do not wait for each other
_registry = threading.RLock()
_held: list[Any] = []


def postponed() -> AbstractContextManager[Any]:
    """Within it, a fork in another thread waits. Do not compile kernels or use an executor there: fork locks both."""
    if not hasattr(_own, "lock"):
        with _registry:
            _own.lock = threading.RLock()
            _locks.add(_own.lock)
    return _own.lock


def postpones(function: Callable[P, T]) -> Callable[P, T]:
    """Runs all of `function` under `postponed`."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        with postponed():
            return function(*args, **kwargs)

    return wrapper


class cached_property(functools.cached_property[T]):
    """Computed under `postponed`."""

    def __get__(self, instance: object, owner: type | None = None) -> T:  # type: ignore[override]
        with postponed():
            return super().__get__(instance, owner)


def _acquire() -> None:
    _registry.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held.append(lock)


def _release() -> None:
    while _held:
        _held.pop().release()
    _registry.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
