"""What steers one generation and reads its text. This one follows a grammar; a chat's also knows a reply's parts."""

from collections import deque
from typing import TYPE_CHECKING

import numpy as np

from qcandle.tasks.generation.events import Event, Text
from qcandle.tasks.generation.marks import Marks
from qcandle.tasks.generation.result import Completion

if TYPE_CHECKING:
    from qcandle.tasks.generation.grammar import Matcher


class Guide:
    """The scheduler's thread calls it. Any one thread may take `events`."""

    def __init__(self, marks: Marks, matcher: "Matcher | None" = None) -> None:
        self.marks, self.matcher = marks, matcher  # its text has marks for those control tokens, and lacks all others
        self.events: deque[Event] = deque()

    @property
    def constrains(self) -> bool:
        """Whether `forbid` may do anything to the next logits."""
        return self.matcher is not None

    def forbid(self, logits: np.ndarray) -> None:
        """Sets the logits of the tokens that may not come next to minus infinity."""
        if self.matcher:
            self.matcher.forbid(logits)

    def take(self, token: int) -> bool:
        """Whether the grammar is now complete."""
        return bool(self.matcher and self.matcher.take(token))

    def read(self, text: str, held: str, final: bool) -> bool:
        """Whether to stop here. `held` was generated after `text`, and may be the start of a stop string."""
        if text:
            self.events.append(Text(text))
        return False

    def completed(self, result: Completion) -> Completion:
        """`result` with what the guide has learned."""
        return result
