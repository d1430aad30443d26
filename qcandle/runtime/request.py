"""What the scheduler knows of a generation."""

import abc
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from qcandle.runtime.encoder_input import EncoderInput
from qcandle.runtime.sequence import Sequence


class Request(abc.ABC):
    """The scheduler writes. Any one thread may read `done`, and may call `fail`."""

    def __init__(self, prompt: list[int], boundaries: Iterable[int] = ()) -> None:
        """`boundaries` are the lengths at which a later prompt is likely to depart from this one."""
        self.tokens, self.prompt_length, self.sequence = prompt.copy(), len(prompt), Sequence()
        self.checkpoints = {*boundaries, len(prompt) - 1}  # the last serves the same prompt again
        self.source: EncoderInput | None = None  # for an encoder-decoder model, whose decoder `tokens` are for
        self.frugal = False  # memory has run short, so it keeps no state that it can do without
        self.error: Exception | None = None
        self.notify: Callable[[], object] = lambda: None  # called after each change

    @property
    @abc.abstractmethod
    def done(self) -> bool: ...

    @property
    @abc.abstractmethod
    def paused(self) -> bool:
        """While it is, it takes no steps and gives up its slot."""

    @abc.abstractmethod
    def advance(self, rows: np.ndarray, draft: list[int]) -> None:
        """Appends to `tokens` what the logits choose. Each row after the first follows one token of the draft."""

    @property
    def unread(self) -> int:
        """Tokens that the model has yet to process."""
        return len(self.tokens) - len(self.sequence.tokens)

    @property
    def first_output(self) -> int:
        """The position of the first token whose logits it still needs."""
        return len(self.tokens) - 1

    @property
    def shortlist(self) -> int:
        """If `advance` can do with a shortlist of its next logits, the number of tokens. Otherwise 0."""
        return 0

    @property
    def source_key(self) -> Hashable:
        return self.source and self.source.key

    def start(self, sequence: Sequence) -> None:
        """Called again if it was preempted."""
        self.sequence = sequence

    def release(self) -> Sequence:
        sequence, self.sequence = self.sequence, Sequence()
        sequence.truncate(len(self.tokens))
        return sequence

    def fail(self, error: Exception) -> None:
        if not self.done:
            self.error = error
            self.notify()
