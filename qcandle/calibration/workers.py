"""A thread pool for numpy. Work is always cut in the same places, so no result depends on the number of threads."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from qcandle.base import system
from qcandle.base.checks import checked_threads

T = TypeVar("T")

_TILE = 512


def runs(count: int, step: int) -> list[slice]:
    return [slice(at, min(at + step, count)) for at in range(0, count, step)]


class Workers:
    def __init__(self, pool: ThreadPoolExecutor, threads: int) -> None:
        self._pool, self.threads = pool, threads

    def start(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """Work starts in order, so later work may wait for this."""
        return self._pool.submit(work, *arguments)

    def map(self, work: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
        return list(self._pool.map(work, *arguments))

    def each(self, work: Callable[[slice], T], count: int, step: int) -> list[T]:
        """`work` on each run of `step` out of `count` items."""
        return self.map(work, runs(count, step))

    def rows(self, work: Callable[[slice], np.ndarray], shape: tuple[int, int], step: int = _TILE) -> np.ndarray:
        """A float32 matrix whose rows `work` gives."""
        out = np.empty(shape, np.float32)
        self.each(lambda part: np.copyto(out[part], work(part)), shape[0], step)
        return out


@contextlib.contextmanager
def start(threads: int | None) -> Iterator[Workers]:
    """Meanwhile BLAS keeps to the thread that calls it. Overflow is silent: whoever uses a result checks it."""
    threads = checked_threads(threads) or system.default_threads()
    pool = ThreadPoolExecutor(threads, initializer=lambda: np.seterr(all="ignore"))
    try:
        with threadpool_limits(1, "blas"), np.errstate(all="ignore"):
            yield Workers(pool, threads)
    finally:
        pool.shutdown(cancel_futures=True)
