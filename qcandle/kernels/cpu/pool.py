"""Long-lived threads that run a list of native steps with no Python between them.

A phase is the steps between two barriers. Each thread has a share of a phase's tasks, which it takes in order, so it
reads weights as one stream. Then it steals from the others' shares.

Barriers count finished tasks, not arrived threads: a thread that the system has put aside holds nobody up unless it is
in the middle of a task, and the caller alone can finish a run. A thread that waits at one prefetches the start of its
next share of weights, so that memory stays busy during the small steps between products.
"""

import contextlib
import os
import time
from collections.abc import Sequence

import numpy as np

from qcandle.base import system
from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Isa, Machine
from qcandle.jit.vector import Value
from qcandle.kernels.cpu.schedule import Cursor, Entry, Schedule, Step
from qcandle.kernels.cpu.workers import Workers

_LINE = 128  # bytes between counters that different threads write; some processors fetch cache lines in pairs
_DONE, _TOTAL, _BASE, _THREADS = 0, _LINE, _LINE + 8, _LINE + 16  # byte offsets; task numbers grow across runs too
_LATEST = _LINE + 24  # holds the address of `Pool._latest`
_CLAIMS = 2 * _LINE  # for each thread's share, the next task that nobody has claimed
_SPINS, _IDLE_YIELDS = 256, 8000  # an idle worker goes to sleep after a few milliseconds
_AT_BARRIER = 256 << 10  # bytes that a waiting thread prefetches at most; they must stay in its L2 cache
_BETWEEN_RUNS = 8 << 20  # and all the workers together, into L3, while Python chooses the next token
_BURST = 256  # bytes of each stream between two looks at the barrier
_CONSTANTS = 16 << 10  # bytes by which a thread's prefetches lead the steps' arguments and vectors


class _Prefetcher:
    """Walks through a thread's shares of the coming phases' streams, a few cache lines at a time."""

    def __init__(self, k: Machine, table: Value, thread: Value) -> None:
        self._k, self._thread, self._cursor = k, thread, Cursor(k, table)
        self._row, self._offset, self.budget, self._constants = (k.variable(0) for _ in range(4))

    def restart(self, row: Value, budget: Value | int) -> None:
        self._offset.value = row.equals(self._row.value).where(self._offset.value, 0)
        self._row.value, self.budget.value = row, budget

    def advance(self, threads: Value) -> None:
        k, cursor, offset = self._k, self._cursor, self._offset.value
        cursor.row.value = self._row.value
        phase = cursor.entry()
        first, last = phase.share(self._thread, threads)
        entry, more = cursor.seek(first), k.variable(0)
        with k.loop(0, entry.stream_count) as stream:
            address, size = k.load_row(entry.streams, stream, 2)
            more.value = (offset + _BURST < (last - first) * size).where(1, 0)
            for line in range(0, _BURST, 64):
                k.prefetch(address + (first - entry.start) * size + offset + line, 2)
        self._offset.value = (offset + _BURST) * more.value
        self._row.value = (more.value > 0).where(self._row.value, phase.upcoming)
        self.budget.value = (phase.stream_count > 0).where(self.budget.value - _BURST * phase.stream_count, 0)

    def fetch_constants(self, start: Value) -> None:
        """They lie in the order of the steps, and the weights have pushed them out of every cache."""
        known, stop = self._constants.value, start + _CONSTANTS
        with self._k.loop(((known > start) & (known <= stop)).where(known, start), stop, 64) as line:
            self._k.prefetch(line, 2)
        self._constants.value = stop


@Kernel
def work(
    k: Machine, leader: bool, /, state: Value, table: Value, thread: Value, scratch: Value, give_way: Value,
    tasks: Value, wanted_threads: Value,
) -> None:  # fmt: skip
    """The leader starts a run of `tasks` and returns at its end. A worker returns when it has been idle for a while."""
    if leader:
        k.store(state + _BASE, k.load(state + _TOTAL))
        k.store(state + _THREADS, wanted_threads)
        k.add_atomic(state + _TOTAL, tasks)
    cursor, prefetcher = Cursor(k, table), _Prefetcher(k, table, thread)
    going, waited, phase_end, visited = (k.variable(value) for value in (1, 0, 0, 0))

    def call(entry: Entry, first: Value, last: Value) -> None:
        stride = (entry.followers > 0).where(1, last - first)
        with k.loop(0, (last - first) // stride) as index, k.loop(0, entry.followers + 1) as ahead:
            step, start = cursor.entry(ahead), first + index * stride
            k.call_address(step.function, start, start + stride, scratch, step.arguments)

    def take(share: tuple[Value, Value], claim: Value) -> None:
        """Runs a share's tasks, half of the rest at a time, until all are claimed."""
        first, last = share
        finished, more = k.variable(0), k.variable((first < last).where(1, 0))
        with k.repeat(lambda: more.value > 0):
            ticket = k.load_atomic(claim)
            task, more.value = (ticket - base).max(first), 0
            with k.when(task < last):
                entry = cursor.seek(task)
                count = ((last - task) // 2).max(1).min(entry.stop - task)
                k.fence()
                with k.when(k.load_atomic(state + _DONE) < total):  # or the table just read may be the next run's
                    with k.when(k.swap_if(claim, ticket, base + task + count)):
                        call(entry, task - entry.start, task - entry.start + count)
                        finished.value += count
                    more.value = 1
        with k.when(finished.value > 0):
            k.add_atomic(state + _DONE, finished.value)

    with k.repeat(lambda: going.value > 0):
        total, base, threads, done = (k.load_atomic(state + offset) for offset in (_TOTAL, _BASE, _THREADS, _DONE))
        running, waited.value = (done < total) & (thread < threads), waited.value + 1
        with k.when(running):
            opens = done >= phase_end.value
            cursor.row.value = (opens & (base >= phase_end.value)).where(0, cursor.row.value)
            phase = cursor.seek(done - base)
            with k.when(opens):
                phase_end.value, visited.value = (base + phase.phase_stop).min(total), 0
                prefetcher.fetch_constants(phase.arguments)
                with k.loop(cursor.address(8), cursor.address(16), 64) as line:
                    k.prefetch(line)
                with k.when(phase_end.value < total):
                    prefetcher.restart(phase.upcoming, _AT_BARRIER)
                with k.when(phase_end.value >= total):
                    between = k.typed(total.type, 0 if leader else _BETWEEN_RUNS) // (threads - 1).max(1)
                    prefetcher.restart(cursor.entry(-cursor.row.value).upcoming, between)
            with k.when(visited.value < threads):
                owner = (thread + visited.value) % threads
                take(phase.share(owner, threads), state + _CLAIMS + owner * _LINE)
                visited.value, waited.value = visited.value + 1, 0
        with k.when((done >= total) | (thread >= threads)):
            if leader:
                going.value = 0
            else:
                wanted = k.load_atomic(k.load(state + _LATEST)).equals(state) & (thread < threads)
                going.value = (wanted & (waited.value <= _SPINS + _IDLE_YIELDS)).where(1, 0)
        with k.when((waited.value > 0) & (prefetcher.budget.value > 0)):
            prefetcher.advance(threads)
            waited.value = 0
        with k.when(waited.value > 0):
            k.pause()
        with k.when(waited.value > _SPINS):
            k.call_address(give_way)


class Pool:
    _latest = np.zeros(1, np.int64)
    """The state of the pool that ran last. The idle workers of the others sleep at once, and leave it their cores."""

    def __init__(self, isa: Isa, threads: int, steps: Sequence[Step], scratch: int) -> None:
        self._threads, self._lead, self._follow = threads, work(isa, True), work(isa, False)
        self.schedule = Schedule(steps)
        self._scratch = [system.allocate(scratch) for _ in range(threads)]
        self._give_way, self._process = system.yield_function(), 0

    def run(self, counts: Sequence[int], threads: int, only: int | range | None = None) -> float:
        """Runs every step, or `only` those with these numbers, and returns the seconds spent in native code."""
        if self._process != os.getpid():  # the first run, here or in a forked child
            self._start()
        tasks = self.schedule.plan(counts, only)
        with self._turn:
            self._latest[0] = self._arguments[0][0]
            self._workers.wake(self, threads)
            start = time.perf_counter()
            self._lead.call_with_addresses(*self._arguments[0], tasks, threads)
            return time.perf_counter() - start

    def follow(self, thread: int) -> None:
        """A worker's part in the runs, until it has been idle for a while."""
        if thread < self._threads:
            self._follow.call_with_addresses(*self._arguments[thread], 0, 0)

    def close(self) -> None:
        if self._process == os.getpid():
            self._workers.close()

    def _start(self) -> None:
        self._state = system.allocate(_CLAIMS + _LINE * self._threads)
        self._state.view(np.int64)[[_THREADS // 8, _LATEST // 8]] = self._threads, self._latest.ctypes.data
        shared = (self._state.ctypes.data, self.schedule.table.ctypes.data)
        self._arguments = [
            (*shared, index, each.ctypes.data, self._give_way) for index, each in enumerate(self._scratch)
        ]
        self._workers = workers = Workers.of_new_pool()
        self._turn: contextlib.AbstractContextManager = (
            workers if workers is Workers.shared else contextlib.nullcontext()
        )
        self._process = os.getpid()  # before any worker starts: a second `_start` would free the state under it
        workers.start(self._threads)
