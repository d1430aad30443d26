"""Any recording as a stream of 16 kHz mono samples. Files are decoded by FFmpeg, through PyAV."""

import contextlib
import io
import itertools
import os
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from qcandle.base import forking
from qcandle.base.errors import QcandleError
from qcandle.base.report import log

if TYPE_CHECKING:
    import av

RATE = 16_000
RATES = range(1_000, 768_001)  # of a file. At a lower one, a single packet would resample to hours

Audio = str | os.PathLike[str] | bytes | BinaryIO | ArrayLike
"""A file as its path, its bytes or a binary stream; or 16 kHz mono samples."""

_CONTAINERS = "wav,w64,aiff,au,caf,nistsphere,flac,wv,ape,mp3,aac,ac3,eac3,amr,ogg,mov,matroska,avi,asf,flv,mpeg,mpegts"
_SELF_CONTAINED = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
"""Playlists name other files and URLs. FFmpeg gets none of their demuxers, and no protocol to open anything with."""

_LOUDEST = 1e6  # the spectrogram of louder samples could overflow


class Recording:
    """Read once, from start to end. Only the samples that have been asked for and not yet dropped are in memory."""

    def __init__(self, audio: Audio, name: str | None = None) -> None:
        """A file that is not audio is refused here. `name` is what messages call it."""
        self.position = 0  # of the first sample that is held
        self.duration: float | None = None  # in seconds, if the file states it. It may be wrong
        self._held, self._open = np.empty(0, np.float32), contextlib.ExitStack()
        self._name = name or (os.fspath(audio) if isinstance(audio, str | os.PathLike) else "The audio")
        try:
            is_file = isinstance(audio, str | os.PathLike | bytes | bytearray) or hasattr(audio, "read")
            chunks = self._of_file(audio) if is_file else self._of_samples(audio)
        except BaseException:
            self.close()
            raise
        self._chunks = self._open.enter_context(contextlib.closing(chunks))

    def peek(self, count: int) -> np.ndarray:
        """The next `count` samples, or as many as are left."""
        parts, held = [self._held], len(self._held)
        while held < count and (chunk := next(self._chunks, None)) is not None:
            if not (np.abs(chunk) <= _LOUDEST).all():
                raise QcandleError(f"{self._name} has samples that are NaN or far beyond -1 to 1. Scale or replace it.")
            parts.append(chunk)
            held += len(chunk)
        self._held = np.concatenate(parts, dtype=np.float32)
        return self._held[:count]

    def drop(self, count: int) -> None:
        """Moves past samples that `peek` gave."""
        self._held, self.position = self._held[count:], self.position + count

    def close(self) -> None:
        self._open.close()

    def _of_samples(self, audio: Any) -> Generator[np.ndarray, None, None]:
        try:
            samples = np.atleast_1d(np.asarray(audio))
        except (TypeError, ValueError, RuntimeError):
            samples = np.array([None])
        if samples.dtype.kind != "f" and samples.dtype != np.int16:
            raise QcandleError("Audio must be a path, a file's bytes, or 16 kHz samples as floats or int16.")
        if samples.size not in samples.shape:
            raise QcandleError(f"Samples must be mono, but have the shape {samples.shape}. Average the channels.")
        samples, scale = samples.reshape(-1), np.float32(1 if samples.dtype.kind == "f" else 2**-15)
        self.duration = len(samples) / RATE
        return (samples[start : start + RATE] * scale for start in range(0, len(samples), RATE))

    def _of_file(self, audio: Any) -> Generator[np.ndarray, None, None]:
        av = _pyav()
        try:
            if isinstance(audio, str | os.PathLike):  # FFmpeg would take `http:...` or `concat:...` for a protocol
                audio = self._open.enter_context(open(os.path.expanduser(audio), "rb"))  # noqa: SIM115
        except (OSError, ValueError) as error:
            raise QcandleError(f"Cannot read {self._name}: {_cause(error)}. Check the path.") from None
        stream = io.BytesIO(audio) if isinstance(audio, bytes | bytearray) else audio
        if isinstance(stream, io.TextIOBase):
            raise QcandleError(f'{self._name} is open as text. Open it with "rb".')
        try:
            container = self._open.enter_context(
                av.open(stream, "r", container_options=_SELF_CONTAINED, metadata_errors="replace")
            )
        except (av.FFmpegError, OSError):
            raise QcandleError(
                f"{self._name} is not audio that can be read: it is empty, damaged, a playlist or another kind of "
                "file. Give WAV, MP3, M4A, FLAC, OGG or a video."
            ) from None
        if not container.streams.audio:
            raise QcandleError(f"{self._name} has no audio track. Give a recording with sound.")
        self.duration = container.duration and container.duration / av.time_base
        return self._resampled(self._frames(container))

    def _frames(self, container: "av.container.InputContainer") -> Iterator["av.AudioFrame"]:
        """Of the default track. As in players, a damaged packet is skipped."""
        av, decoded, problem = _pyav(), False, None
        tracks = container.streams.audio
        track = next((each for each in tracks if each.disposition & av.stream.Disposition.default), tracks[0])
        if track.codec_context is None:
            raise QcandleError(f"{self._name} has audio in a codec that FFmpeg cannot decode. Convert it to WAV.")
        try:
            for packet in container.demux(track):
                try:
                    for frame in packet.decode():
                        decoded = True
                        yield frame
                except av.FFmpegError as error:
                    problem = _cause(error)
        except av.FFmpegError as error:
            problem = _cause(error)
        if problem and not decoded:
            raise QcandleError(f"{self._name} cannot be decoded: {problem}. Use another copy, or convert it to WAV.")
        if problem:
            log.warning("%s is damaged or cut off (%s), so a part may be missing.", self._name, problem)

    def _resampled(self, frames: Iterator["av.AudioFrame"]) -> Generator[np.ndarray, None, None]:
        """The mean of the channels. The rate and channels may change midway, as in files that were joined."""
        av = _pyav()
        for (rate, *_), run in itertools.groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)):
            if rate not in RATES:
                raise QcandleError(f"{self._name} has a sample rate of {rate} Hz. Resample it to {RATE} Hz.")
            resampler = av.AudioResampler("flt", rate=RATE)
            try:
                for frame in itertools.chain(run, [None]):  # None flushes
                    for part in resampler.resample(frame):
                        yield part.to_ndarray().reshape(part.samples, -1).mean(axis=1)
            except (av.FFmpegError, ValueError) as error:
                raise QcandleError(f"{self._name} cannot be resampled: {_cause(error)}. Convert it to mono.") from None


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _pyav() -> Any:
    try:
        with forking.postponed():
            import av
    except ImportError:
        raise QcandleError(
            'Reading audio files needs PyAV. In a checkout of qcandle, run `pip install ".[audio]"`.'
        ) from None
    return av
