"""Long-lived threads that run a list of native steps with no Python between them.

All the tasks of a run are numbered in one series. A phase is the steps between two barriers. Each thread has a share
of a phase's tasks, which it takes in order, so it reads weights as one stream; then it steals from the others' shares.

Barriers count finished tasks, not arrived threads: a thread that the system has put aside holds nobody up unless it is
in the middle of a task, and the caller alone can finish a run. A thread that waits at one prefetches the start of its
next share of weights, so that memory stays busy during the small steps between products.
"""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qcandle.base import system
from qcandle.base.report import log
from qcandle.jit.compiler import Compiled, Kernel
from qcandle.jit.isa import Isa, Machine
from qcandle.jit.vector import Value

_LINE = 128  # bytes between counters that different threads write; some processors fetch cache lines in pairs
_DONE, _TOTAL, _BASE, _THREADS = 0, _LINE, _LINE + 8, _LINE + 16  # byte offsets; task numbers grow across runs too
_LATEST = _LINE + 24  # holds the address of `Pool._latest`
_CLAIMS = 2 * _LINE  # for each thread's share, the next task that nobody has claimed
_SPINS, _IDLE_YIELDS = 256, 8000  # an idle worker goes to sleep after a few milliseconds
_FETCHED = 256 << 10  # bytes that a waiting thread prefetches at most; they must stay in its L2 cache
_BURST = 256  # bytes of each stream between two looks at the barrier


class Entry(NamedTuple):
    """A row of the schedule. Task numbers count from the start of the run."""

    start: Value
    stop: Value
    phase_start: Value
    phase_stop: Value
    upcoming: Value  # the first row of a later phase that has streams and tasks
    function: Value
    arguments: Value
    streams: Value
    stream_count: Value


@dataclass
class Step:
    """`kernel(first task, last task, scratch, arguments)`, for `factor * counts[count]` tasks."""

    label: str
    kernel: Compiled
    arguments: np.ndarray
    count: int
    factor: int = 1
    waits: bool = True  # False if it needs nothing from the steps since the last that waits
    streams: list[tuple[int, int]] = field(default_factory=list)  # what the tasks read in order: (address, bytes each)


class _Cursor:
    """Finds the rows of the schedule that hold tasks, which mostly come in order."""

    def __init__(self, k: Machine, schedule: Value) -> None:
        self._k, self._schedule, self.row = k, schedule, k.variable(0)

    def entry(self) -> Entry:
        row = self._schedule + self.row.value * (8 * len(Entry._fields))
        return Entry(*(self._k.load_atomic(row + 8 * column) for column in range(len(Entry._fields))))

    def seek(self, task: Value) -> Entry:
        with self._k.repeat(lambda: (task < self.entry().start) & (self.row.value > 0)):
            self.row.value -= 1
        with self._k.repeat(lambda: task >= self.entry().stop):
            self.row.value += 1
        return self.entry()


def _share(phase: Entry, thread: Value, threads: Value) -> list[Value]:
    return [phase.phase_start + (phase.phase_stop - phase.phase_start) * (thread + end) // threads for end in (0, 1)]


@Kernel
def work(
    k: Machine, leader: bool, /, state: Value, schedule: Value, thread: Value, scratch: Value, give_way: Value,
    tasks: Value, wanted_threads: Value,
) -> None:  # fmt: skip
    """The leader starts a run of `tasks` and returns at its end. A worker returns when it has been idle for a while."""
    if leader:
        k.store(state + _BASE, k.load(state + _TOTAL))
        k.store(state + _THREADS, wanted_threads)
        k.add_atomic(state + _TOTAL, tasks)
    cursor, ahead = _Cursor(k, schedule), _Cursor(k, schedule)
    going, waited, phase_end, visited, fetch_end, fetched = (k.variable(value) for value in (1, 0, 0, 0, 0, 0))

    def take(first: Value, last: Value, claim: Value) -> None:
        """Runs a share's tasks, half of the rest at a time, until all are claimed."""
        finished, more = k.variable(0), k.variable((first < last).where(1, 0))
        with k.repeat(lambda: more.value > 0):
            ticket = k.load_atomic(claim)
            task = (ticket - base).max(first)
            more.value = 0
            with k.when(task < last):
                entry = cursor.seek(task)
                count = ((last - task) // 2).max(1).min(entry.stop - task)
                with k.when(k.load_atomic(state + _DONE) < total):  # or the schedule just read may be the next run's
                    with k.when(k.swap_if(claim, ticket, base + task + count)):
                        own = task - entry.start
                        k.call_address(entry.function, own, own + count, scratch, entry.arguments)
                        finished.value += count
                    more.value = 1
        with k.when(finished.value > 0):
            k.add_atomic(state + _DONE, finished.value)

    def prefetch(upcoming: Value) -> None:
        ahead.row.value = upcoming
        phase = ahead.entry()
        first, last = _share(phase, thread, threads)
        fetched.value = fetch_end.value.equals(base + phase.phase_stop).where(fetched.value, 0)
        fetch_end.value = base + phase.phase_stop
        with k.when((phase.stream_count > 0) & (first < last)):
            entry = ahead.seek(first)
            with k.when(fetched.value * entry.stream_count < _FETCHED), k.loop(0, entry.stream_count) as stream:
                address, size = k.load_row(entry.streams, stream, 2)
                with k.when(fetched.value < (last - first) * size):
                    for line in range(0, _BURST, 64):
                        k.prefetch(address + (first - entry.start) * size + fetched.value + line, 2)
                    waited.value = 0
            fetched.value += _BURST

    with k.repeat(lambda: going.value > 0):
        total, base, threads, done = (k.load_atomic(state + offset) for offset in (_TOTAL, _BASE, _THREADS, _DONE))
        waited.value += 1
        with k.when((done < total) & (thread < threads)):
            with k.when(done >= phase_end.value):
                cursor.row.value = (base >= phase_end.value).where(0, cursor.row.value)
                visited.value, waited.value = 0, 0
            phase = cursor.seek(done - base)
            phase_end.value = (base + phase.phase_stop).min(total)
            with k.when(visited.value >= threads):
                prefetch(phase.upcoming)
            with k.when(visited.value < threads):
                owner = (thread + visited.value) % threads
                take(*_share(phase, owner, threads), state + _CLAIMS + owner * _LINE)  # type: ignore[call-arg]
                visited.value, waited.value = visited.value + 1, 0
        with k.when((done >= total) | (thread >= threads)):
            if leader:
                going.value = 0
            else:
                wanted = k.load_atomic(k.load(state + _LATEST)).equals(state) & (thread < threads)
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
        firsts = [index for index, step in enumerate(steps) if step.waits or not index]
        self._firsts, self._ends = (
            np.repeat(each, np.diff([*firsts, len(steps)])) for each in (firsts, [*firsts[1:], len(steps)])
        )
        self._streams = np.array([stream for step in steps for stream in step.streams], np.int64)
        lengths = np.array([len(step.streams) for step in steps])
        self._schedule = np.zeros((len(steps) + 1, len(Entry._fields)), np.int64)
        self._schedule[-1, 1] = np.iinfo(np.int64).max  # the last row stops any search
        self._schedule[:-1, 5:7] = [(step.kernel.address, step.arguments.ctypes.data) for step in steps]
        self._schedule[:-1, 7], self._schedule[:-1, 8] = (
            self._streams.ctypes.data + 16 * (lengths.cumsum() - lengths),
            lengths,
        )
        self._scheduled: tuple | None = None
        self._scratch = [system.allocate(scratch) for _ in range(threads)]
        self._give_way, self._process, self._closed = system.yield_function(), 0, False

    def run(self, counts: Sequence[int], threads: int, only: int | None = None) -> float:
        """Runs every step, or the one numbered `only`, and returns the seconds spent in native code."""
        if self._process != os.getpid():  # the first run, here or in a forked child
            self._start()
        if self._scheduled != (key := (*counts, only)):
            self._scheduled = None
            self._tasks = self._plan(self.tasks(counts), only)
            self._scheduled = key
        self._latest[0] = self._arguments[0][0]
        self._wake(threads)
        start = time.perf_counter()
        self._lead.call_with_addresses(*self._arguments[0], self._tasks, threads)
        return time.perf_counter() - start

    def tasks(self, counts: Sequence[int]) -> np.ndarray:
        """The number that each step has."""
        return np.array(counts)[self._counts] * self._factors

    def _plan(self, tasks: np.ndarray, only: int | None) -> int:
        rows, schedule = np.arange(len(tasks)), self._schedule[:-1]
        tasks = tasks if only is None else tasks * (rows == only)
        edges, streaming = np.append(0, tasks.cumsum()), np.append(rows[tasks * schedule[:, 8] > 0], len(tasks))
        upcoming = streaming[np.searchsorted(streaming, self._ends)]
        schedule.T[:5] = edges[:-1], edges[1:], edges[self._firsts], edges[self._ends], upcoming
        return int(edges[-1])

    def close(self) -> None:
        self._closed = True
        if self._process == os.getpid():
            self._wake(self._threads)

    def _start(self) -> None:
        self._state = system.allocate(_CLAIMS + _LINE * self._threads)
        self._state.view(np.int64)[[_THREADS // 8, _LATEST // 8]] = self._threads, self._latest.ctypes.data
        shared = (self._state.ctypes.data, self._schedule.ctypes.data)
        self._arguments = [
            (*shared, index, each.ctypes.data, self._give_way) for index, each in enumerate(self._scratch)
        ]
        self._alarms = [threading.Lock() for _ in range(1, self._threads)]  # unlocked means "there is work"
        self._process = os.getpid()  # before any worker starts: a second `_start` would free the state under it
        for running, (alarm, arguments) in enumerate(zip(self._alarms, self._arguments[1:], strict=True), 1):
            worker = threading.Thread(target=self._serve, args=(alarm, arguments), name="qcandle-worker", daemon=True)
            try:
                worker.start()
            except RuntimeError as error:  # a limit on threads or memory; any number of workers can finish a run
                log.warning("Running on %d of %d threads: %s. Lower --threads.", running, self._threads, error)
                break

    def _wake(self, threads: int) -> None:
        for alarm in self._alarms[: threads - 1]:
            if alarm.locked():
                alarm.release()

    def _serve(self, alarm: threading.Lock, arguments: tuple[int, ...]) -> None:
        while alarm.acquire() and not self._closed:
            self._follow.call_with_addresses(*arguments, 0, 0)
