"""How a long recording advances: which segments of a window are kept, and where the next window starts.

Times are in the encoder's positions, of which a second has 50.
"""

import numpy as np

from qcandle.tasks.transcription.decoding import LATEST_START, Span
from qcandle.tasks.transcription.spectrogram import HOP

STEP = 2 * HOP  # samples in a position

SILENCE = 2.5e-4
"""Half the peak-to-peak level, about -72 dBFS, below which there is no speech. Whisper invents words for it."""

_LEAD = 10  # of silence that is left before a sound
_EDGE = 1 / 30  # of a window. A segment that ends this near to its end may have lost part of a word
_OVERLAP = 1 / 6  # of a window. Where the model hears nothing more, this much is still read again
_LEAST_ADVANCE = 1 / 60


def audible(samples: np.ndarray) -> np.ndarray:
    """A flag for each position, of which the last may be partial."""
    steps = np.pad(samples, (0, -len(samples) % STEP), "edge").reshape(-1, STEP)
    return np.ptp(steps, axis=1) > 2 * SILENCE


def silent_start(heard: np.ndarray) -> int:
    """What to skip before a window, since the model's first segment has to start early in it."""
    if not heard.any():
        return len(heard)
    return first - _LEAD if (first := int(heard.argmax())) > LATEST_START else 0


def settle(spans: list[Span], ended: bool, length: int, last: bool) -> tuple[list[Span], int]:
    """The spans to keep, all closed, and the positions to advance by. What is not kept is read again.

    `ended` is False if decoding ran out of tokens. The window has `length` positions, and may be the `last`.
    """
    closed = [span for span in spans if span.end]
    unfinished = spans[-1] if len(spans) > len(closed) else None
    goes_on = bool(closed) and (not ended or (unfinished is not None and not (last and unfinished.tokens)))
    if not goes_on and unfinished and unfinished.tokens:  # no later window would do better
        return [*closed, Span(unfinished.start, unfinished.tokens, length)], length
    if last and not goes_on:
        return closed, length
    if not last and (clear := [span for span in closed if span.end <= length * (1 - _EDGE)]) and clear != closed:
        closed, goes_on = clear, True
    least = length * (_LEAST_ADVANCE if goes_on else 1 - _OVERLAP)
    return closed, min(length, max(closed[-1].end if closed else 0, round(least), _LEAD))
