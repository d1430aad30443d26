"""The steps of a program as a table that the threads read, with all the tasks of a run numbered in one series."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qcandle.jit.compiler import Compiled
from qcandle.jit.isa import Machine
from qcandle.jit.vector import Value


@dataclass
class Step:
    """`kernel(first task, last task, scratch, arguments)`, for `factor * counts[count]` tasks.

    A step that `waits` starts a phase: it runs once all before it are done. A step that `follows` has no tasks of its
    own. Each task of the step before it goes on with it, which suits steps that read and write only one row.
    """

    label: str
    kernel: Compiled
    arguments: np.ndarray
    count: int
    factor: int = 1
    waits: bool = True
    follows: bool = False
    streams: list[tuple[int, int]] = field(default_factory=list)  # what the tasks read in order: (address, bytes each)


class Entry(NamedTuple):
    """A step's row of the table."""

    start: Value
    stop: Value
    phase_start: Value
    phase_stop: Value
    followers: Value
    upcoming: Value  # the first row of a later phase that has streams and tasks
    function: Value
    arguments: Value
    streams: Value
    stream_count: Value

    def share(self, thread: Value, threads: Value) -> tuple[Value, Value]:
        """The range of the phase's tasks that a thread starts with."""
        tasks = self.phase_stop - self.phase_start
        return self.phase_start + tasks * thread // threads, self.phase_start + tasks * (thread + 1) // threads


class Schedule:
    """An empty first row gives the run's first streams, and the last row stops any search."""

    def __init__(self, steps: Sequence[Step]) -> None:
        columns = [(0, 0, False, True), *((step.count, step.factor, step.follows, step.waits) for step in steps)]
        self._counts, self._factors, follows, waits = np.array(columns).T
        self._leads, rows = follows == 0, np.arange(len(columns))
        leaders, firsts = (np.append(rows[each], len(rows)) for each in (self._leads, self._leads & (waits == 1)))
        self._followers, phases = leaders[np.searchsorted(leaders, rows, "right")] - rows - 1, np.diff(firsts)
        self._firsts, self._ends = np.repeat(firsts[:-1], phases), np.repeat(firsts[1:], phases)
        self._streams = np.array([stream for step in steps for stream in step.streams], np.int64)
        addresses = itertools.accumulate((16 * len(step.streams) for step in steps), initial=self._streams.ctypes.data)
        self.table = np.zeros((len(steps) + 2, len(Entry._fields)), np.int64)
        self.table[1:-1, 6:] = [
            (step.kernel.address, step.arguments.ctypes.data, address, len(step.streams))
            for step, address in zip(steps, addresses, strict=False)
        ]
        self.table[-1, 1] = np.iinfo(np.int64).max
        self._planned: tuple | None = None

    def plan(self, counts: Sequence[int], only: int | range | None = None) -> int:
        """Numbers the tasks of every step, or `only` of one step or of one op's, and returns how many there are."""
        if self._planned != (key := (*counts, only)):
            self._planned, table = None, self.table[:-1]
            steps, alone = np.arange(-1, len(table) - 1), isinstance(only, int)
            wanted = steps == only if alone else self._leads
            if isinstance(only, range):
                wanted = wanted & (steps >= only.start) & (steps < only.stop)
            tasks = np.array(counts)[self._counts] * self._factors * wanted
            edges, streaming = np.append(0, tasks.cumsum()), np.append(np.flatnonzero(tasks * table[:, -1]), len(table))
            table.T[:4] = edges[:-1], edges[1:], edges[self._firsts], edges[self._ends]
            table.T[4:6] = self._followers * (not alone), streaming[np.searchsorted(streaming, self._ends)]
            self._planned, self._tasks = key, int(edges[-1])
        return self._tasks


class Cursor:
    """A kernel's place in the table. It stays inside it even while the table is being rewritten."""

    def __init__(self, k: Machine, table: Value) -> None:
        self._k, self._table, self.row = k, table, k.variable(0)

    def address(self, ahead: Value | int = 0) -> Value:
        return self._table + (self.row.value + ahead) * (8 * len(Entry._fields))

    def entry(self, ahead: Value | int = 0) -> Entry:
        row = self.address(ahead)
        return Entry(*(self._k.load(row + 8 * column) for column in range(len(Entry._fields))))

    def seek(self, task: Value) -> Entry:
        with self._k.repeat(lambda: (task < self.entry().start) & (self.row.value > 0)):
            self.row.value -= 1
        with self._k.repeat(lambda: task >= self.entry().stop):
            self.row.value += 1
        return self.entry()
