"""The numpy backend: slow, plain, and the specification of the others."""

import numpy as np

from qcandle.kernels.backend import PAGE, Batch, KVType, Page
from qcandle.kernels.reference import ops
from qcandle.program.ops import Attention, Program


class ReferenceBackend:
    device = "numpy"
    max_tokens = 512

    def __init__(self, program: Program, kv_type: KVType = "f16") -> None:
        self._program, self._kv_type = program, kv_type

    def new_page(self, window: int | None, copy: Page = None) -> dict[Attention, np.ndarray]:
        layers = (op for op in self._program.attentions if op.window == window)
        return {op: copy[op].copy() if copy else np.zeros((PAGE, 2, op.k.width), np.float32) for op in layers}

    def run(self, batch: Batch) -> np.ndarray:
        source = self._program.source
        values = {source: batch.source} if source and batch.source is not None else {}
        for op, live in self._program.live_values():
            results = ops.run(op, values, batch, self._kv_type)
            values |= zip(op.outs, results, strict=True)
            values = {value: values[value] for value in live}
        return results[0]

    def close(self) -> None:
        pass
