"""Pipeline parallelism: one program as ranges of layers, each on a backend of its own, wherever that is.

A step is sent without waiting for the one before. Each stage takes its steps, and the changes to its blocks that come
with them, in the order in which they were sent, so the sender may go on as if a step had already run.
"""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from qcandle.base.errors import QcandleError, StateLostError
from qcandle.kernels.backend import Backend, Batch, Span
from qcandle.kernels.offload import SplitBlocks, device_name
from qcandle.program.program import Program
from qcandle.program.state import Group, StateLayout

_MEMORY_INTERVAL = 1.0  # seconds for which a stage's reading of its free memory holds, unless its blocks change


def balanced_cuts(program: Program, stages: int, room: Sequence[int] = ()) -> list[int]:
    """The first layer of each stage but the first, such that the weights fill the fullest as little as can be.

    By default each has as much `room` as any other.
    """
    points, room = program.split_points(), room or [1] * stages
    if stages > len(points) + 1:
        shared = " Layers that share a KV cache stay together." * (len(points) + 1 < program.layers)
        raise QcandleError(f"This model can be split into at most {len(points) + 1} stages, not {stages}.{shared}")
    runs: list[set] = [set() for _ in range(len(points) + 1)]
    for op in program.ops:
        runs[sum(point <= op.layer for point in points)].update(op.matrices)
    before = [0, *itertools.accumulate(sum(matrix.nbytes for matrix in run) for run in runs)]
    best = {end: (before[end] / room[0], list[int]()) for end in range(1, len(before))}  # for the first `end` runs
    for count in range(1, stages):
        best = {
            end: min(
                (max(size, (before[end] - before[start]) / room[count]), [*cuts, points[start - 1]])
                for start, (size, cuts) in best.items()
                if start < end
            )
            for end in range(count + 1, len(before))
        }
    return best[len(runs)][1]


def split_at(program: Program, cuts: Sequence[int]) -> list[Program]:
    parts = [program]
    for layer in cuts:
        parts[-1:] = parts[-1].split(layer)
    return parts


@dataclass
class Work:
    """What one stage is told of a step."""

    changes: list[tuple[str, int, Any]]  # calls on its blocks, which come first
    spans: list[Span]
    fills: bool = False  # it writes fixed state, and hands on the values that it got


@dataclass
class Handover:
    """What passes from a stage to the next, and from the last to the sender."""

    values: Mapping[str, np.ndarray]
    capacities: list[int] = field(default_factory=list)  # of each stage so far


@dataclass
class Description:
    device: str
    max_tokens: int
    layout: StateLayout
    weight_bytes: int
    capacity: int  # bytes that its blocks may take in all


class Stage:
    """It lives where its layers are."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._sizes = backend, dict[int, int]()
        self._measure()

    def describe(self) -> Description:
        backend = self._backend
        weights = backend.program.weight_bytes
        return Description(backend.device, backend.max_tokens, backend.layout, weights, self._capacity)

    def run(self, work: Work, given: Handover) -> Handover:
        backend, values = self._backend, given.values
        for change, block, other in work.changes:
            if change == "allocate":
                backend.blocks.allocate(block, other)
                self._sizes[block] = backend.layout.block_bytes[other]
            elif change == "copy":
                backend.blocks.copy(other, block)
            else:
                backend.blocks.free(block)
                del self._sizes[block]
        if work.fills:
            for filler in backend.fillers:
                filler.run(Batch(work.spans, values))
        elif work.spans:
            values = backend.run(Batch(work.spans, values))
        if work.changes or time.monotonic() > self._measured + _MEMORY_INTERVAL:
            self._measure()
        return Handover(values, [*given.capacities, self._capacity])

    def _measure(self) -> None:
        self._capacity = self._backend.blocks.free_memory() + sum(self._sizes.values())
        self._measured = time.monotonic()


class Workers(Protocol):
    """Whatever holds the stages: other machines, or threads that each drive a GPU."""

    def start(self) -> list[Description]:
        """Makes every stage anew, with no blocks."""

    def send(self, works: list[Work], given: Handover) -> Callable[[], Handover]:
        """Returns at once. The result waits for the last stage, and raises StateLostError if any has failed."""

    def stop(self) -> None: ...


class _Part:
    """The sender's record of one stage's blocks. Changes wait here for the next step."""

    def __init__(self, description: Description) -> None:
        self.blocks, self._groups = self, dict[int, Group]()
        self.renew(description)

    def renew(self, description: Description) -> None:
        """For a stage that has just started."""
        self.layout, self.capacity = description.layout, description.capacity
        self.changes: list[tuple[str, int, Any]] = []
        self._held = 0
        for block, group in self._groups.items():
            self.allocate(block, group)

    def free_memory(self) -> int:
        return max(0, self.capacity - self._held)

    def allocate(self, block: int, group: Group) -> None:
        self.changes.append(("allocate", block, group))
        self._groups[block], self._held = group, self._held + self.layout.block_bytes[group]

    def copy(self, source: int, target: int) -> None:
        self.changes.append(("copy", target, source))

    def free(self, block: int) -> None:
        self.changes.append(("free", block, None))
        self._held -= self.layout.block_bytes[self._groups.pop(block)]


class _Awaited(Mapping[str, np.ndarray]):
    """A step's outputs. Reading one waits for the step."""

    def __init__(self, wait: Callable[[], Mapping[str, np.ndarray]]) -> None:
        self._wait = wait
        self._values: Mapping[str, np.ndarray] | None = None

    def _arrived(self) -> Mapping[str, np.ndarray]:
        if self._values is None:
            self._values = self._wait()
        return self._values

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrived()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrived())

    def __len__(self) -> int:
        return len(self._arrived())


class Pipeline:
    """A backend whose `run` returns before the step has run. One thread at a time may send; any may wait."""

    def __init__(self, program: Program, workers: Workers) -> None:
        self.program, self._workers = program, workers
        self.stages = workers.start()
        self._parts = [_Part(stage) for stage in self.stages]
        self.layout = StateLayout(program.states, self.stages[0].layout.kv_type)
        self.blocks = SplitBlocks(self._parts, self.layout)
        self.device = device_name(stage.device for stage in self.stages)
        self.max_tokens = min(stage.max_tokens for stage in self.stages)
        self.fillers: list[Any] = [_Filler(self)] if program.fill else []
        self._starts, self._failed = 1, 0  # which of the starts is known to have failed

    @property
    def broken(self) -> bool:
        return self._failed == self._starts

    def restart(self) -> None:
        """The blocks are there again, and hold nothing."""
        for part, stage in zip(self._parts, self._workers.start(), strict=True):
            part.renew(stage)
        self._starts += 1

    def run(self, batch: Batch, fills: bool = False) -> Mapping[str, np.ndarray]:
        if self.broken:
            raise StateLostError("A stage has stopped.")
        first = [replace(span, tokens=list(map(int, span.tokens))) for span in batch.spans]
        later = [replace(span, images=[(at, rows[:, :0]) for at, rows in span.images]) for span in first]
        works = [Work(part.changes, later if index else first, fills) for index, part in enumerate(self._parts)]
        start, failed = self._starts, self._failed
        self._failed = start  # if this is interrupted, nobody knows which stages got their work
        wait = self._workers.send(works, Handover(batch.inputs))
        for part in self._parts:
            part.changes = []
        self._failed = failed
        return _Awaited(lambda: self._receive(wait, start))

    def flush(self) -> None:
        """Sends the changes to blocks that no step has taken along."""
        if not self.broken and any(part.changes for part in self._parts):
            self.run(Batch([]))

    def _receive(self, wait: Callable[[], Handover], start: int) -> Mapping[str, np.ndarray]:
        try:
            result = wait()
        except StateLostError:
            self._failed = max(self._failed, start)
            raise
        for part, capacity in zip(self._parts, result.capacities, strict=True):
            part.capacity = capacity
        return result.values

    def close(self) -> None:
        self._workers.stop()
        del self.program


@dataclass
class _Filler:
    pipeline: Pipeline

    def run(self, batch: Batch) -> Mapping[str, np.ndarray]:
        return self.pipeline.run(batch, fills=True)
