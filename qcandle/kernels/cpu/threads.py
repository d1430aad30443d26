"""How many of a backend's threads a step uses. A barrier costs more with each, and decoding does little between two."""

import os

from qcandle.base.errors import QcandleError
from qcandle.kernels.backend import Batch
from qcandle.program.program import Program
from qcandle.program.state import StateLayout

_ALWAYS = 8  # threads that any step may use
_SHARE = 32 << 10  # bytes that each should read in an average phase: a few microseconds' worth
_FEW = 8  # tokens, such as a draft's, that cost little more than one


class ThreadChoice:
    def __init__(self, program: Program, layout: StateLayout, threads: int, phases: int) -> None:
        setting = os.environ.get("QCANDLE_DECODE_THREADS", "").strip()
        if setting and not (setting.isdecimal() and int(setting)):
            raise QcandleError(f"QCANDLE_DECODE_THREADS is {setting!r}, but must be a positive integer.")
        self._most, self._decoding, self._share = threads, min(int(setting or 0), threads), _SHARE * phases
        if threads > _ALWAYS:
            self._weights = program.weight_bytes_per_token()
            self._per_position = program.state_bytes_per_token(layout, 2) - program.state_bytes_per_token(layout, 1)

    def __call__(self, batch: Batch) -> int:
        if self._decoding:
            return self._decoding if all(len(span.tokens) <= _FEW for span in batch.spans) else self._most
        if self._most <= _ALWAYS:
            return self._most
        read = self._weights * -(-len(batch.tokens) // _FEW)
        read += self._per_position * sum(span.end * -(-len(span.tokens) // _FEW) for span in batch.spans)
        return min(max(read // self._share, _ALWAYS), self._most)
