"""Long-lived threads that run a list of native steps with no Python between them.

All the tasks of a run are numbered in one series. A thread claims the next few once every task before their barrier
is done. Barriers therefore count finished tasks, not arrived threads: a thread that the system has put aside holds
nobody up unless it is in the middle of a task, and the caller alone can finish a run.
"""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qcandle.base import system
from qcandle.base.report import log
from qcandle.jit.compiler import Compiled, Kernel
from qcandle.jit.isa import Isa, Machine
from qcandle.jit.vector import Value

_NEXT, _DONE, _TOTAL, _BASE = 0, 128, 256, 264  # byte offsets of the counters; they only grow, across runs too
_LATEST = 272  # holds the address of `Pool._latest`
_SPINS, _IDLE_YIELDS = 256, 8000  # an idle worker goes to sleep after a few milliseconds


class Entry(NamedTuple):
    """A row of the schedule. Task numbers count from the start of the run."""

    start: Value
    stop: Value
    barrier: Value
    function: Value
    arguments: Value


@dataclass
class Step:
    """`kernel(first task, last task, scratch, arguments)`, for `factor * counts[count]` tasks."""

    label: str
    kernel: Compiled
    arguments: np.ndarray
    count: int
    factor: int = 1
    waits: bool = True  # False if it needs nothing from the step before it


@Kernel
def work(
    k: Machine,
    leader: bool,
    /,
    state: Value,
    schedule: Value,
    threads: Value,
    scratch: Value,
    give_way: Value,
    tasks: Value,
) -> None:
    """The leader starts a run of `tasks` and returns at its end. A worker returns when it has been idle for a while."""
    if leader:
        k.store(state + _BASE, k.load(state + _TOTAL))
        k.add_atomic(state + _TOTAL, tasks)
    cursor, waited, going = k.variable(0), k.variable(0), k.variable(1)
    with k.repeat(lambda: going.value > 0):
        ticket, total = k.load_atomic(state + _NEXT), k.load_atomic(state + _TOTAL)
        waited.value += 1
        with k.when(ticket < total):  # if the run has ended meanwhile, all this reads is discarded by the failed swap
            base = k.load_atomic(state + _BASE)
            task = ticket - base
            cursor.value = (task < Entry(*k.load_row(schedule, cursor.value, 5)).start).where(0, cursor.value)
            with k.repeat(lambda: task >= Entry(*k.load_row(schedule, cursor.value, 5)).stop):
                cursor.value += 1
            entry = Entry(*k.load_row(schedule, cursor.value, 5))
            with k.when(k.load_atomic(state + _DONE) >= base + entry.barrier):
                share = ((entry.stop - task) // (2 * threads - 1)).max(1)
                with k.when(k.swap_if(state + _NEXT, ticket, ticket + share)):
                    k.call_address(
                        entry.function, task - entry.start, task - entry.start + share, scratch, entry.arguments
                    )
                    k.add_atomic(state + _DONE, share)
                waited.value = 0
        with k.when(ticket >= total):
            if leader:
                going.value = (k.load_atomic(state + _DONE) < total).where(1, 0)
            else:
                wanted = k.load_atomic(k.load(state + _LATEST)).equals(state)
                going.value = (wanted & (waited.value <= _SPINS + _IDLE_YIELDS)).where(1, 0)
        with k.when(waited.value > 0):
            k.pause()
        with k.when(waited.value > _SPINS):
            k.call_address(give_way)


class Pool:
    _latest = np.zeros(1, np.int64)
    """The state of the pool that ran last. The idle workers of the others sleep at once, and leave it their cores."""

    def __init__(self, isa: Isa, threads: int, steps: Sequence[Step], scratch: int) -> None:
        self._threads, self._lead, self._follow = threads, work(isa, True), work(isa, False)
        self._counts, self._factors = np.array([(step.count, step.factor) for step in steps]).T
        self._barriers = np.maximum.accumulate([index * step.waits for index, step in enumerate(steps)])
        self._schedule = np.full((len(steps) + 1, 5), np.iinfo(np.int64).max)  # the last row stops any search
        self._schedule[:-1, 3:] = [(step.kernel.address, step.arguments.ctypes.data) for step in steps]
        self._scheduled: tuple | None = None
        self._scratch = [system.allocate(scratch) for _ in range(threads)]
        self._give_way, self._process, self._closed = system.yield_function(), 0, False

    def run(self, counts: Sequence[int], only: int | None = None) -> float:
        """Runs every step, or the one numbered `only`, and returns the seconds spent in native code."""
        if self._process != os.getpid():  # the first run, here or in a forked child
            self._start()
        if self._scheduled != (key := (*counts, only)):
            self._scheduled = None
            tasks = np.array(counts)[self._counts] * self._factors
            tasks = tasks if only is None else tasks * (np.arange(len(tasks)) == only)
            stops = tasks.cumsum()
            self._schedule[:-1, :3] = np.stack([stops - tasks, stops, (stops - tasks)[self._barriers]], 1)
            self._scheduled, self._tasks = key, int(stops[-1])
        self._latest[0] = self._arguments[0][0]
        self._wake()
        start = time.perf_counter()
        self._lead.call_with_addresses(*self._arguments[0], self._tasks)
        return time.perf_counter() - start

    def close(self) -> None:
        self._closed = True
        if self._process == os.getpid():
            self._wake()

    def _start(self) -> None:
        self._state = system.allocate(512)
        self._state.view(np.int64)[_LATEST // 8] = self._latest.ctypes.data
        shared = (self._state.ctypes.data, self._schedule.ctypes.data, self._threads)
        self._arguments = [(*shared, scratch.ctypes.data, self._give_way) for scratch in self._scratch]
        self._alarms = [threading.Lock() for _ in range(1, self._threads)]  # unlocked means "there is work"
        self._process = os.getpid()  # before any worker starts: a second `_start` would free the state under it
        for running, (alarm, arguments) in enumerate(zip(self._alarms, self._arguments[1:], strict=True), 1):
            worker = threading.Thread(target=self._serve, args=(alarm, arguments), name="qcandle-worker", daemon=True)
            try:
                worker.start()
            except RuntimeError as error:  # a limit on threads or memory; any number of workers can finish a run
                log.warning("Running on %d of %d threads: %s. Lower --threads.", running, self._threads, error)
                break

    def _wake(self) -> None:
        for alarm in self._alarms:
            if alarm.locked():
                alarm.release()

    def _serve(self, alarm: threading.Lock, arguments: tuple[int, ...]) -> None:
        while alarm.acquire() and not self._closed:
            self._follow.call_with_addresses(*arguments, 0)
