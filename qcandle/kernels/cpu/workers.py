"""The threads of a pool. They sleep until a run wakes them, and several pools can share them."""

import os
import threading
import weakref
from typing import ClassVar, Protocol

from qcandle.base.report import log


class Followed(Protocol):
    def follow(self, thread: int) -> None: ...


class Workers:
    """As a context, it gives the caller a turn. Pools that share them never run at once, so each has all the cores."""

    shared: ClassVar["Workers | None"] = None

    def __init__(self) -> None:
        self._alarms: list[threading.Lock] = []  # unlocked means "there is work"
        self._turn, self._next = threading.Lock(), threading.Lock()
        self._pool: weakref.ref[Followed] | None = None
        self._process, self._closed = os.getpid(), False

    @classmethod
    def of_new_pool(cls) -> "Workers":
        """The shared ones, if this process has any."""
        return cls.shared if cls.shared and cls.shared._process == os.getpid() else cls()

    def __enter__(self) -> None:
        with self._next:  # whoever waits holds this, so a pool that has just run cannot take the next turn too
            self._turn.acquire()

    def __exit__(self, *exception: object) -> None:
        self._turn.release()

    def start(self, threads: int) -> None:
        """The caller of a run is one of its `threads`."""
        with self:
            for index in range(len(self._alarms) + 1, threads):
                alarm = threading.Lock()
                worker = threading.Thread(target=self._serve, args=(alarm, index), name="qcandle-worker", daemon=True)
                try:
                    worker.start()
                except RuntimeError as error:  # a limit on threads or memory; any number of workers can finish a run
                    log.warning("Running on %d of %d threads: %s. Lower --threads.", index, threads, error)
                    break
                self._alarms.append(alarm)

    def wake(self, pool: Followed | None, threads: int) -> None:
        self._pool = weakref.ref(pool) if pool else None
        for alarm in self._alarms[: threads - 1]:
            if alarm.locked():
                alarm.release()

    def close(self) -> None:
        if self is not Workers.shared and self._process == os.getpid():
            self._closed = True
            self.wake(None, len(self._alarms) + 1)

    def _serve(self, alarm: threading.Lock, index: int) -> None:
        while alarm.acquire() and not self._closed:
            if pool := (reference := self._pool) and reference():
                pool.follow(index)
            del pool
