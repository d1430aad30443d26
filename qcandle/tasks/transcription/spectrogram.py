"""Whisper's log-mel spectrogram of one window of samples."""

import functools

import numpy as np

from qcandle.tasks.transcription.audio import RATE

FFT, HOP = 400, 160  # samples in a frame, and from one frame to the next

_FLOOR, _RANGE = 1e-10, 8  # of the power, and decades of it below the window's peak that are kept


def mel_filters(bands: int) -> np.ndarray:
    """[bands, FFT bins]: triangles of equal area on Slaney's mel scale, which is linear up to 15 mels at 1 kHz."""
    mels_per_log = 27 / np.log(6.4)
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) * mels_per_log, bands + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) / mels_per_log))
    bins = np.fft.rfftfreq(FFT, 1 / RATE)
    triangles = (corners[band : band + 3] for band in range(bands))
    return np.array([np.interp(bins, each, [0, 2 / (each[2] - each[0]), 0]) for each in triangles], np.float32)


@functools.cache
def _sparse_filters(bands: int) -> list[tuple[slice, np.ndarray]]:
    """Each band's bins and their weights. A dense product would wake BLAS's threads, which then compete with ours."""
    spans = ((row, np.flatnonzero(row)) for row in mel_filters(bands))
    return [(slice(used[0], used[-1] + 1) if len(used) else slice(0), row[used]) for row, used in spans]


def mel_power(samples: np.ndarray, bands: int, frames: int) -> np.ndarray:
    """float32 [bands, frames], of samples that are padded with silence to `frames * HOP`."""
    padded = np.pad(np.pad(samples, (0, frames * HOP - len(samples))), FFT // 2, "reflect")
    heard = min(frames, (len(samples) + FFT) // HOP)  # the later frames hold only padding
    windowed = np.lib.stride_tricks.sliding_window_view(padded, FFT)[::HOP][:heard]
    spectrum = np.fft.rfft(windowed * np.hanning(FFT + 1)[:-1].astype(np.float32))
    power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
    mel = np.zeros((bands, frames), np.float32)
    for row, (bins, weights) in zip(mel, _sparse_filters(bands), strict=True):
        row[:heard] = np.einsum("b,bt->t", weights, power[bins])
    return mel


def log_mel(power: np.ndarray) -> np.ndarray:
    """float32 [frames, bands], scaled as the encoder takes it."""
    decades = np.log10(np.maximum(power.T, _FLOOR, order="C"))
    return np.maximum(decades, decades.max() - _RANGE) / 4 + 1
