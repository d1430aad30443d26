"""A transcript, and the formats that it is written in."""

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Segment:
    """A phrase. Its text keeps the space that joins it to the one before. The last five describe its whole window."""

    start: float  # seconds
    end: float
    text: str
    tokens: list[int] = field(repr=False)
    seek: int = field(repr=False)  # where it starts, in hundredths of a second
    temperature: float = field(repr=False)
    avg_logprob: float = field(repr=False)
    compression_ratio: float = field(repr=False)
    no_speech_prob: float = field(repr=False)


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str | None  # a code such as "en": the one given or detected. None if there was no speech to tell by
    duration: float  # seconds
    segments: list[Segment] = field(repr=False)


def lines(segments: Iterable[Segment]) -> Iterator[str]:
    return (f"{_one_line(segment)}\n" for segment in segments)


def srt(segments: Iterable[Segment]) -> Iterator[str]:
    """SubRip has no escapes, so an arrow that would read as a time range is shortened."""
    for number, segment in enumerate(segments, 1):
        yield f"{number}\n{_times(segment, ',')}\n{re.sub('--+>', '->', _one_line(segment))}\n\n"


def vtt(segments: Iterable[Segment]) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for segment in segments:
        yield f"{_times(segment, '.')}\n{html.escape(_one_line(segment), quote=False)}\n\n"


WRITERS = {"text": lines, "srt": srt, "vtt": vtt}
"""Each gives a file's text in pieces, as its segments come."""


def _one_line(segment: Segment) -> str:
    return " ".join(segment.text.split())


def _times(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
