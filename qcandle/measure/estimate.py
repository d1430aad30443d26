"""A model's peak memory and speed on this machine's CPU, without loading its weights."""

import json
from typing import NamedTuple

from qcandle.base import cache, system
from qcandle.program.ops import Attention, Experts
from qcandle.program.program import Program, share_read
from qcandle.program.state import RECURRENT, KVType, StateLayout
from qcandle.runtime.scheduler import CHECKPOINT_INTERVAL
from qcandle.runtime.store import MOST_CHECKPOINTS

_PROCESS = 110_000_000  # Python, the libraries and the kernels
_PER_TOKEN = 250  # of the vocabulary
_STEP = 256  # tokens
_READ_SHARE, _ARITHMETIC_SHARE = 0.8, 0.55  # of the ceilings, as docs/speed.md finds them


class Memory(NamedTuple):
    weights: int
    state: int  # of one sequence that fills the context
    buffers: int


class Speed(NamedTuple):
    """Tokens per second."""

    prefill: float  # of a prompt that fills the context
    decode: float  # at the start of the context
    decode_at_end: float


def memory(program: Program, context: int, kv_type: KVType = "f16") -> Memory:
    layout, step = StateLayout(program.states, kv_type), min(context, _STEP) if program.causal else context
    checkpoints = min(context // CHECKPOINT_INTERVAL + 1, MOST_CHECKPOINTS) * layout.block_bytes.get(RECURRENT, 0)
    widths = {number: value.width for value, number in program.plan_buffers().items() if not value.selected}
    experts = (op for op in program.ops if isinstance(op, Experts))
    routed = max((op.used * (op.down.weight.columns + op.x.width) for op in experts), default=0)
    buffers = 5 * step * (sum(widths.values()) + routed)  # a float32 and its int8 copy
    return Memory(program.weight_bytes, layout.sequence_bytes(context, step) + checkpoints, buffers)


def peak_bytes(parts: list[Memory], tokens: int) -> int:
    """Of a process that runs these programs, with a vocabulary of so many tokens."""
    return _PROCESS + _PER_TOKEN * tokens + sum(map(sum, parts))


def speed(program: Program, context: int, threads: int, kv_type: KVType = "f16") -> Speed:
    read, integer, floating = _ceilings(threads)
    layout, everywhere = (
        StateLayout(program.states, kv_type),
        [op for op in program.ops if op.outs and not op.outs[0].selected],
    )
    seconds = sum(
        2 * share_read(op) * matrix.rows * matrix.columns / (integer if matrix.format.block > 1 else floating)
        for op in everywhere
        for matrix in op.matrices
    )
    for op in (op for op in everywhere if isinstance(op, Attention)):
        seen = min(context / 2 if op.causal else context, op.cache.window or context)
        seconds += 2 * seen * (op.q.width + op.outs[0].width) / floating
    start, end = (program.weight_bytes_per_token() + program.state_bytes_per_token(layout, n) for n in (0, context))
    return Speed(_ARITHMETIC_SHARE / seconds, _READ_SHARE * read / start, _READ_SHARE * read / end)


def _ceilings(threads: int) -> list[float]:
    """Measured once for each processor and number of threads, in a few seconds."""
    from qcandle.jit import isa
    from qcandle.kernels.cpu import ceilings

    def measure() -> bytes:
        rates = ceilings.read_rate(threads), *(ceilings.operation_rate(threads, integer) for integer in (True, False))
        return json.dumps(rates).encode()

    return json.loads(
        cache.cached("ceilings", cache.digest(system.cpu_name(), isa.current().name, str(threads)), measure)
    )
