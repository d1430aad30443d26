"""Keeps the KV caches of finished generations, so that a later prompt pays only for what is new in it."""

from collections.abc import Iterable

from qcandle.kernels.backend import PAGE
from qcandle.runtime.engine import Sequence


class PrefixCache:
    def __init__(self, most_sequences: int, most_tokens: int) -> None:
        self._most_sequences, self._most_tokens = most_sequences, most_tokens
        self._idle: list[Sequence] = []  # the most recently used is last

    def start(self, tokens: list[int], running: Iterable[Sequence]) -> Sequence:
        """A new sequence that holds as many of the first of `tokens` as any idle or running one does."""
        lengths = {sequence: sequence.reusable(tokens) for sequence in (*running, *self._idle)}
        best = max(lengths, key=lengths.__getitem__, default=None)
        if best is None or not lengths[best]:
            return Sequence()
        if lengths[best] >= PAGE:
            self._idle.sort(key=lambda sequence: sequence is best)
        return best.fork(lengths[best])

    def keep(self, sequence: Sequence) -> None:
        """Drops the sequences that this one continues, then the least recently used. The newest always stays."""
        if not sequence.tokens:
            return
        idle = [other for other in self._idle if sequence.reusable(other.tokens) < len(other.tokens)] + [sequence]
        idle = idle[-self._most_sequences :]
        while len(idle) > 1 and sum(len(other.tokens) for other in idle) > self._most_tokens:
            del idle[0]
        self._idle = idle

    def clear(self) -> None:
        self._idle = []
