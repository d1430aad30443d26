"""How a long recording advances: which segments of a window are kept, and where the next window starts.

Times are in the encoder's positions, of which a second has 50.
"""

import numpy as np

from qcandle.tasks.transcription.decoding import LATEST_START, Span
from qcandle.tasks.transcription.spectrogram import HOP

STEP = 2 * HOP  # samples in a position

_SILENCE = 5e-4  # peak to peak, about -72 dBFS
_RISE = 10 ** (5 / 10)  # 5 dB. Steady noise rises less above its own floor, and speech that can be understood far more
_GROUPS, _SMOOTHING = 8, 21  # of mel bands, and frames, over which the power is averaged
_SHORTEST_STEADY = 200  # frames. Fewer may be one word, with no pause to measure it against

_LEAD = 25  # of silence that is left beside a sound
_EDGE = 1 / 30  # of a window. A segment that ends this near to its end may have lost part of a word
_OVERLAP = 1 / 6  # of a window. Where the model hears nothing more, this much is still read again
_LEAST_ADVANCE = 1 / 60
_LONGEST_CARRIED = 1 / 3


def audible(samples: np.ndarray, power: np.ndarray) -> np.ndarray:
    """For each position, whether it has more than silence or steady noise, for which Whisper would invent words.

    `power` is the samples' mel spectrogram. The noise floor of a group of its bands is their lowest tenth.
    """
    steps = np.pad(samples, (0, -len(samples) % STEP), "edge").reshape(-1, STEP)
    heard = np.ptp(steps, axis=1) > _SILENCE
    inner = power[:, 2 : len(samples) // HOP - 1]  # the window's edges sound like clicks
    if inner.shape[1] < _SHORTEST_STEADY:
        return heard
    kernel = np.ones(_SMOOTHING)
    levels = np.array([np.convolve(group.sum(axis=0), kernel, "valid") for group in np.array_split(inner, _GROUPS)])
    floors = np.maximum(np.quantile(levels, 0.1, axis=1, keepdims=True), 1e-8 * levels.max())
    rises = np.pad((levels > _RISE * floors).any(axis=0), (2 + _SMOOTHING // 2, _SMOOTHING), "edge")
    return heard & rises[::2][: len(heard)]


def silent_start(heard: np.ndarray, last: bool) -> int:
    """What to skip before a window, since the model's first segment has to start early in it."""
    if not heard.any():
        return len(heard) if last else max(len(heard) - _LEAD, 1)
    return first - _LEAD if (first := int(heard.argmax())) > LATEST_START else 0


def trimmed(span: Span, heard: np.ndarray) -> tuple[int, int]:
    """Its start and end. The model stretches a segment over the pauses around it, which leaves a subtitle standing."""
    sound = span.start + np.flatnonzero(heard[span.start : span.end])
    if not len(sound):
        return span.start, span.end
    return max(span.start, int(sound[0]) - _LEAD), min(span.end, int(sound[-1]) + _LEAD)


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
    return closed, min(length, max(closed[-1].end if closed else 0, round(least), 1))


def carries_over(span: Span, advance: int, length: int) -> bool:
    """Whether the next window is to start with this, the last span, in place of after it.

    Timestamps can be a second off, so a cut at one may repeat or lose words. Given the span's text as a prefix, the
    model finds its own place in the sound, and goes on with the next word.
    """
    return (
        span.end == advance < length
        and max(length * _LEAST_ADVANCE, 1, advance - length * _LONGEST_CARRIED) <= span.start
    )
