"""The numpy backend: slow, plain, and the specification of the others."""

import numpy as np

from qcandle.base import system
from qcandle.kernels.backend import Batch
from qcandle.kernels.reference import attention, recurrent, stateless
from qcandle.program import ops
from qcandle.program.program import Program
from qcandle.program.state import Group, KVType, State, StateLayout


class Blocks:
    def __init__(self) -> None:
        self.arrays: dict[int, dict[State, np.ndarray]] = {}

    def free_memory(self) -> int:
        return system.available_memory()

    def allocate(self, block: int, group: Group) -> None:
        self.arrays[block] = {}

    def copy(self, source: int, target: int) -> None:
        self.arrays[target] = {state: values.copy() for state, values in self.arrays[source].items()}

    def free(self, block: int) -> None:
        del self.arrays[block]


class ReferenceBackend:
    device = "numpy"

    def __init__(self, program: Program, kv_type: KVType = "f16", max_tokens: int = 512) -> None:
        self.program, self.layout, self.max_tokens = program, StateLayout(program.states, kv_type), max_tokens
        self.blocks = Blocks()
        self.fillers = [ReferenceBackend(program.fill, kv_type, max_tokens)] if program.fill else []
        for filler in self.fillers:
            filler.blocks = self.blocks

    @np.errstate(all="ignore")  # non-finite values are reported once, at the output
    def run(self, batch: Batch) -> dict[str, np.ndarray]:
        values = {value: batch.inputs[name] for name, value in self.program.inputs.items()}
        images = list(batch.image_rows(self.program))
        for op, live in self.program.live_values():
            values |= zip(op.outs, self._results(op, values, batch), strict=True)
            for value, row, given in images:
                if value in op.outs:
                    values[value][row : row + len(given)] = given
            values = {value: values[value] for value in live}
        return {name: values[value] for name, value in self.program.outputs.items()}

    def close(self) -> None:
        for filler in self.fillers:
            filler.close()
        del self.blocks, self.program

    def _results(self, op: ops.Op, values: stateless.Values, batch: Batch) -> list[np.ndarray]:
        match op:
            case ops.Attention():
                return attention.run(op, values, batch, self.blocks.arrays, self.layout.kv_type)
            case ops.Convolution():
                return [recurrent.convolution(op, values, batch, self.blocks.arrays)]
            case ops.LinearAttention():
                return recurrent.linear_attention(op, values, batch, self.blocks.arrays)
            case ops.DecayingAverage():
                return [recurrent.decaying_average(op, values, batch, self.blocks.arrays)]
        return stateless.run(op, values, batch)
