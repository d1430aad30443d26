"""Merges runs of launches that each read and write only a token's own row, such as those around a recurrent scan."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from qcandle.kernels.cuda import expressions
from qcandle.kernels.cuda.sources import Source, read
from qcandle.kernels.cuda.workspace import Call
from qcandle.kernels.gpu.device import Launch
from qcandle.kernels.gpu.lowering import FUSED_TOKENS
from qcandle.program.expression import IDENTITY, Expression

_ROW_KERNELS = ("normalize", "elementwise", "slice", "concatenate", "mix_experts", "stage")
_MOST_STEPS = 16  # a kernel's arguments may take 4 kB
_MOST_BLOCKS = 64  # of one row, whose work a single block takes over


@dataclass(frozen=True)
class FusedSource(Source):
    """A step is a kernel, whether it had several blocks for a row, and its expression."""

    steps: tuple[tuple[str, bool, Expression], ...] = ()

    def body(self) -> str:
        functions = re.sub(
            r"KERNEL\((\w+), \d+\)", r"INLINE void \1(const \1_arguments& a)", read("rows.cu") + read("elementwise.cu")
        )
        structs, fields, calls = [], [], []
        for index, (kernel, spread, expression) in enumerate(self.steps):
            function = "normalize_runs" if kernel == "normalize" and spread else kernel
            if kernel == "elementwise":
                structs.append(expressions.struct(f"Step{index}", expression))
                function = f"elementwise_row<Step{index}>"
            fields.append(f"{kernel}_arguments step{index};")
            calls.append(f"{function}(a.step{index}); __syncthreads();")
        kernel_lines = ["struct fused_arguments {", *fields, "};", "KERNEL(fused, 1024) { await_inputs();", *calls, "}"]
        return "\n".join([functions, read(self.file), *structs, *kernel_lines])


def _rows(launch: Launch) -> int:
    """0 if it cannot be merged."""
    if isinstance(launch, Call) and launch.kernel in _ROW_KERNELS and launch.grid[1] <= _MOST_BLOCKS:
        return launch.grid[0]
    return 0


def _merged(calls: list[Call]) -> Call:
    steps = tuple((call.kernel, call.grid[1] > 1, (*call.source.expressions, IDENTITY)[0]) for call in calls)
    source, rows = FusedSource("fused.cu", expressions=(IDENTITY,), steps=steps), calls[0].grid[0]
    threads = 1024 if rows <= 4 * FUSED_TOKENS else 512
    return Call(calls[0].device, source, "fused", (rows, 1, 1), threads, b"".join(call.arguments for call in calls))


def fused(launches: list[Launch]) -> Iterator[Launch]:
    """Values share a buffer only if they have one width, so no block can write where another has yet to read."""
    for rows, run in itertools.groupby(launches, _rows):
        if not rows:
            yield from run
            continue
        calls = [call for call in run if isinstance(call, Call)]
        for first in range(0, len(calls), _MOST_STEPS):
            together = calls[first : first + _MOST_STEPS]
            yield _merged(together) if len(together) > 1 else together[0]
