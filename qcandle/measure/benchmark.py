"""Tokens per second, measured as llama-bench does: a warm-up first, random tokens, and no tokenizing or sampling."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from qcandle.base.errors import ContextError, QcandleError
from qcandle.program.ops import Attention, LinearAttention, Op
from qcandle.program.program import share_read
from qcandle.runtime.encoder_input import EncoderInput
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence

ENCODED = 64
"""An encoder-decoder model decodes after an input of this many tokens. Its prefill is that of the encoder."""


@dataclass(frozen=True)
class Workload:
    test: Literal["prefill", "decode"]
    tokens: int  # per sequence
    depth: int = 0  # tokens already in each sequence's cache
    sequences: int = 1  # decoded together


class Measurement(NamedTuple):
    tokens_per_second: float
    stddev: float
    bytes_per_second: float | None  # of weights and cache, when decoding


class Cost(NamedTuple):
    """One kind of step in a profile."""

    label: str
    seconds: float
    bound: str  # the ceiling that it comes closest to
    share: float  # of that ceiling


class Benchmark:
    def __init__(self, engine: Engine, workload: Workload) -> None:
        engine = engine.encoder if engine.encoder and workload.test == "prefill" else engine
        if workload.depth + workload.tokens > engine.context:
            raise ContextError(workload.depth + workload.tokens, engine.context)
        self._engine, self._work = engine, workload
        self._random = np.random.default_rng(0)
        self._sequences = [Sequence() for _ in range(workload.sequences)]
        for sequence in self._sequences if engine.encoder else ():
            (sequence.fixed,) = engine.encode([EncoderInput(self._tokens(min(ENCODED, engine.context)))])
        self._fill()
        self._timed(workload.tokens if workload.test == "prefill" else 1)

    def rate(self) -> float:
        """Of one run, over all the sequences."""
        return self._work.tokens * self._work.sequences / self._timed(self._work.tokens)

    def measure(self, repetitions: int) -> Measurement:
        work, rates = self._work, [self.rate() for _ in range(repetitions)]
        mean, weights = statistics.mean(rates), self._engine.program.weight_bytes_per_token()
        cache = self._engine.program.state_bytes_per_token(self._engine.backend.layout, work.depth + work.tokens // 2)
        read = mean * (weights / work.sequences + cache) if work.test == "decode" else None
        return Measurement(mean, statistics.stdev(rates) if repetitions > 1 else 0.0, read)

    def profile(self) -> list[Cost]:
        """Runs the steps one at a time, and compares each kind with this machine's ceilings."""
        from qcandle.kernels.cpu import CpuBackend, ceilings

        backend = self._engine.backend
        if not isinstance(backend, CpuBackend):
            raise QcandleError("--profile times the CPU's kernels. Add --device cpu.")
        timings: Counter[tuple[Op, str]] = Counter()
        self._timed(self._work.tokens, lambda: setattr(backend, "timings", timings))
        backend.timings = None
        limits = {
            "read": ceilings.read_rate(backend.threads),
            "int8": ceilings.operation_rate(backend.threads),
            "float32": ceilings.operation_rate(backend.threads, integer=False),
        }
        totals: dict[str, Counter[str]] = {}
        for (op, label), seconds in timings.items():
            totals.setdefault(label, Counter()).update(
                {"seconds": seconds, **self._demand(op, label, backend.max_tokens)}
            )
        costs = []
        for label, total in totals.items():
            share, bound = max((total[name] / limit / total["seconds"], name) for name, limit in limits.items())
            costs.append(Cost(label, total["seconds"], bound if share else "", share))
        return sorted(costs, key=lambda cost: -cost.seconds)

    def _demand(self, op: Op, label: str, batch: int) -> dict[str, float]:
        """The bytes and operations that the steps of `op` with this label cannot do without, in one run."""
        work, decoding = self._work, self._work.test == "decode"
        tokens, steps = (
            work.tokens * work.sequences,
            work.tokens if decoding else -(-work.tokens * work.sequences // batch),
        )
        if op.outs[0].selected and not decoding:
            tokens = steps = work.sequences
        depth, layout = work.depth + work.tokens / 2, self._engine.backend.layout
        if op.states and label != "rope and cache":
            read, operations = steps * work.sequences * layout.read_bytes(op.states[0], depth), 0.0
            if isinstance(op, Attention):
                operations = 2 * min(depth, op.cache.window or depth) * (op.q.width + op.outs[0].width)
            elif isinstance(op, LinearAttention):
                operations = 7 * op.key_size * op.v.width
            return {"read": read, "float32": tokens * operations}
        demand = {"read": 0.0, "int8": 0.0, "float32": 0.0}
        for matrix in op.matrices:
            if label == f"matmul {matrix.format.name}":
                used = share_read(op)
                demand["read"] += steps * used * matrix.nbytes
                demand["int8" if matrix.format.block > 1 else "float32"] += (
                    2 * tokens * used * matrix.rows * matrix.columns
                )
        return demand

    def _tokens(self, count: int) -> list[int]:
        return self._random.integers(0, self._engine.token_rows, count).tolist()

    def _fill(self) -> None:
        for sequence in self._sequences:
            sequence.truncate(self._work.depth)
            self._engine.step([Feed(sequence, self._tokens(self._work.depth - len(sequence.tokens)), 0)])
            sequence.checkpoint(self._work.depth)

    def _timed(self, tokens: int, before: Callable[[], None] = lambda: None) -> float:
        self._fill()
        lengths = [tokens] if self._work.test == "prefill" else [1] * tokens
        steps = [[Feed(sequence, self._tokens(length)) for sequence in self._sequences] for length in lengths]
        before()
        start = time.perf_counter()
        for feeds in steps:
            self._engine.step(feeds)
        return time.perf_counter() - start
