"""What this machine can do at best: bytes read, and int8 and float32 operations, per second."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from qcandle.base import system
from qcandle.jit import isa
from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Machine
from qcandle.jit.vector import I32, Value

_CHAINS = 12


@Kernel
def _read(k: Machine, streams: int, level: int, /, source: Value, length: Value, out: Value) -> None:
    total = k.variable(k.constant(I32.of(16), 0))
    with k.loop(0, length, 64) as offset:
        for stream in range(streams):
            if level:
                k.prefetch(source + length * stream + offset + 2048, level)
            total.value ^= k.load(source + length * stream + offset, I32.of(16))
    k.store(out, total.value)


@Kernel
def _multiply(k: Machine, integer: bool, /, data: Value, rounds: Value) -> None:
    kind = k.ints if integer else k.floats
    totals, operand = [k.variable(k.load(data + 64 * chain, kind)) for chain in range(_CHAINS)], k.load(data, kind)
    with k.loop(0, rounds):
        for total in totals * 4:  # each product takes its own total, so none can be hoisted or shared
            total.value = k.dot(total.value, total.value, operand) if integer else k.fma(total.value, operand, operand)
    for chain, total in enumerate(totals):
        k.store(data + 64 * chain, total.value)


def _seconds(works: list[Callable[[int], None]], threads: int) -> float:
    """The least of the works' medians. Each runs five times, in turn with the others, on all threads at once."""
    times = []
    with ThreadPoolExecutor(threads) as executor:
        for work in works * 5:
            start = time.perf_counter()
            list(executor.map(work, range(threads)))
            times.append(time.perf_counter() - start)
    return float(np.median(np.reshape(times, (5, -1)), 0).min())


def read_rate(threads: int, size: int = 1 << 30) -> float:
    """From huge pages, at the best number of streams per thread, and with the best prefetching or none."""
    share = min(size, system.available_memory() // 2) // threads // 4096 * 4096
    memory, sink = system.allocate(share * threads), np.empty(16, np.int32)
    memory[:] = 1

    def reader(streams: int, level: int) -> Callable[[int], None]:
        read = _read(isa.current(), streams, level)
        return lambda thread: read(memory[thread * share :], share // streams, sink)

    return len(memory) / _seconds([reader(streams, level) for streams in (1, 2, 4, 8) for level in range(3)], threads)


def operation_rate(threads: int, integer: bool = True, rounds: int = 2_000_000) -> float:
    """A multiply and an add count as two operations."""
    spin, data = _multiply(isa.current(), integer), np.zeros((threads, 16 * _CHAINS), np.int32)
    operations = threads * rounds * 4 * _CHAINS * isa.current().lanes * (8 if integer else 2)
    return operations / _seconds([lambda thread: spin(data[thread], rounds)], threads)
