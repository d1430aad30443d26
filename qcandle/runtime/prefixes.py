"""Keeps the state of finished generations, so that a later prompt pays only for what is new in it."""

from collections.abc import Hashable, Iterable

from qcandle.program.state import PAGE
from qcandle.runtime.encoder_input import is_gone
from qcandle.runtime.sequence import Sequence, common_length


class PrefixCache:
    def __init__(self) -> None:
        self._idle: list[Sequence] = []  # the most recently used is last

    def start(
        self, tokens: list[int], running: Iterable[Sequence], source_key: Hashable = None
    ) -> tuple[Sequence, int]:
        """A new sequence that holds as many of the first of `tokens` as any idle or running one can supply.

        Also how many of them any of those has read, which is more if its state cannot be cut back to there.
        """
        others = (other for other in (*running, *self._idle) if other.source_key == source_key)
        common = {other: common_length(other.tokens, tokens) for other in others}
        lengths = {other: other.keepable(length) for other, length in common.items()}
        best, read = max(lengths, key=lengths.__getitem__, default=None), max(common.values(), default=0)
        if best is None or not lengths[best]:
            return Sequence(), read
        if lengths[best] >= PAGE:
            self._idle.sort(key=lambda sequence: sequence is best)
        return best.fork(lengths[best]), read

    def keep(self, sequence: Sequence, most_sequences: int, most_bytes: int) -> None:
        """Drops the sequences that this one continues, then the least recently used. The newest always stays."""
        if not sequence.tokens:
            return
        sequence.checkpoint(len(sequence.tokens))
        sequence.recent.clear()
        idle = [other for other in self._idle if not _superseded(other, sequence)] + [sequence]
        idle, held = idle[-most_sequences:], sequence.blocks()
        for index in reversed(range(len(idle) - 1)):
            held |= idle[index].blocks()
            if sum(block.size for block in held) > most_bytes:
                del idle[: index + 1]
                break
        self._retain(idle)

    def evict(self) -> bool:
        """Drops the least recently used, if there is one."""
        held = bool(self._idle)
        self._retain(self._idle[1:])
        return held

    def clear(self) -> None:
        self._retain([])

    def _retain(self, kept: list[Sequence]) -> None:
        """The others are emptied, since a traceback that somebody holds may still refer to them."""
        dropped, self._idle = [sequence for sequence in self._idle if sequence not in kept], kept
        for sequence in dropped:
            sequence.clear()


def _superseded(old: Sequence, new: Sequence) -> bool:
    if old.source_key != new.source_key:
        return is_gone(old.source_key)
    return new.reusable(old.tokens) == len(old.tokens)
