"""Sources of draft tokens for speculative decoding. A rejected one costs time and nothing else.

Drafters recognize a generation by its list of tokens, which only ever grows.
"""

import abc
from collections.abc import Iterator
from typing import NamedTuple

from qcandle.runtime.engine import Feed
from qcandle.tasks.generation.job import Job

_CHARACTERS = 0x110000  # tokens beyond them can only cause a wrong draft


class DraftToken(NamedTuple):
    """Confidences take one of a few values, and the acceptance rate of each is learned."""

    token: int
    confidence: float
    outlook: float  # the confidence to expect of the next one


class Drafter(abc.ABC):
    credit = 0.75  # plain steps' worth of time that it may lose before it has gained any

    def prepare(self, job: Job, feed: Feed, alone: bool) -> None:  # noqa: B027
        """Sees each step of the model before it runs, apart from any draft tokens."""

    @abc.abstractmethod
    def draft(self, job: Job) -> Iterator[DraftToken]:
        """What may follow the job's tokens, computed only as far as it is read."""

    def close(self) -> None:  # noqa: B027
        pass


class Lookup(Drafter):
    """Prompt lookup: drafts that the text will go on as it did the last time that it ended this way."""

    _CONFIDENCE = (0.0, 0.1, 0.25, 0.4, 0.6, 0.6, *[0.8] * 6, 0.9)  # by the number of tokens that match

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._text = ""  # a character for each token, since strings have a fast search

    def draft(self, job: Job) -> Iterator[DraftToken]:
        tokens, longest = job.tokens, len(self._CONFIDENCE) - 1
        if tokens is not self._tokens:
            self._text, self._tokens = "", tokens
        tokens = job.source.tokens + tokens if job.source else tokens  # a summary quotes what the encoder read
        self._text += "".join([chr(token % _CHARACTERS) for token in tokens[len(self._text) :]])
        length, end = 0, len(tokens) - 1  # a longer match never ends later than a shorter one
        while length < longest and (start := self._text.rfind(self._text[-length - 1 :], 0, end)) >= 0:
            length, end = length + 1, start + length + 1
        following = tokens[end : end + 64] if length else []
        for matched, token in enumerate(following, length):
            following.append(token)  # a match that runs into the present repeats
            yield DraftToken(int(token), *(self._CONFIDENCE[min(count, longest)] for count in (matched, matched + 1)))
