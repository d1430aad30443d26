"""Separates a reasoning model's thinking from its answer."""

from qcandle.tasks.generation.job import Job
from qcandle.tasks.generation.markers import MarkerScanner
from qcandle.text.tokenizer import Tokenizer

OPEN, CLOSE = "<think>", "</think>"


class ThinkingSplitter:
    """Thinking counts only at the very start of a reply, or where the template has already opened it."""

    def __init__(self, prompt_ending: str = "") -> None:
        self._start: str | None = OPEN if prompt_ending.rstrip().endswith(OPEN) else ""  # None once decided
        self._scanner: MarkerScanner | None = None  # while thinking
        self._trim = False  # white space after a tag is layout

    @staticmethod
    def of(job: Job, tokenizer: Tokenizer) -> "ThinkingSplitter":
        ending = job.tokens[: job.prompt_length][-8:]
        return ThinkingSplitter("" if job.constrained else tokenizer.decode(ending))  # a grammar allows no thinking

    def feed(self, piece: str, final: bool = False) -> tuple[str, str]:
        """New thinking and new answer."""
        if self._start is not None:
            piece = self._start + piece
            if piece.lstrip().startswith(OPEN):
                piece, self._scanner, self._trim = piece.lstrip()[len(OPEN) :], MarkerScanner([CLOSE]), True
            elif OPEN.startswith(piece.lstrip()) and not final:
                self._start = piece
                return "", ""
            self._start = None
        if not self._scanner:
            return "", self._trimmed(piece)
        thinking = self._scanner.feed(self._trimmed(piece), final)
        if not self._scanner.found:
            return thinking, ""
        rest, self._scanner, self._trim = self._scanner.held[len(CLOSE) :], None, True
        return thinking, self._trimmed(rest)

    def _trimmed(self, piece: str) -> str:
        if self._trim:
            piece = piece.lstrip()
            self._trim = not piece
        return piece
