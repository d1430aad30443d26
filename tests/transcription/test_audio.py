"""From the files that people have to 16 kHz samples, and from those to the spectrogram."""

import io
import os
import socket
import sys
import tracemalloc
import wave

import av
import numpy as np
import pytest

from qcandle import QcandleError
from qcandle.tasks.transcription.audio import RATE, Recording
from qcandle.tasks.transcription.spectrogram import log_mel, mel_power
from tests.support.speech import encoded, samples_of

TONE = (0.25 * np.sin(2 * np.pi * 440 * np.arange(RATE) / RATE)).astype(np.float32)


def wav(frames, rate):
    """From [samples, channels]."""
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((frames.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes((frames * 32767).astype("<i2").tobytes())
    return data.getvalue()


def video(with_sound):
    with av.open(data := io.BytesIO(), "w", "mp4") as file:
        pictures = file.add_stream("mpeg4", 10, width=32, height=32)
        sound = file.add_stream("aac", RATE, layout="mono") if with_sound else None
        file.mux(pictures.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))) + pictures.encode(None))
        if sound:
            frame = av.AudioFrame.from_ndarray(TONE[None], "flt", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            file.mux(sound.encode(frame) + sound.encode(None))
    return data.getvalue()


def assert_is_tone(samples, seconds=1):
    assert abs(len(samples) / RATE - seconds) < 0.1 * seconds
    middle = samples[-RATE * 3 // 4 : -RATE // 4]
    assert 2 * np.abs(np.fft.rfft(middle)).argmax() == 440
    assert 0.15 < np.abs(middle).max() < 0.3


@pytest.mark.parametrize(
    "form",
    [
        ("wav", "pcm_s24le", 96_000, "stereo"),
        ("wav", "pcm_u8", 8_000, "mono"),
        ("wav", "pcm_mulaw", 8_000, "mono"),
        ("mp3", "libmp3lame", 44_100, "stereo"),
        ("ipod", "aac", 48_000, "stereo"),
        ("adts", "aac", 44_100, "mono"),
        ("flac", "flac", 22_050, "mono"),
        ("ogg", "libopus", 48_000, "mono"),
        ("webm", "libopus", 48_000, "stereo"),
        ("aiff", "pcm_s16be", 11_025, "mono"),
    ],
    ids=str,
)
def test_any_format_and_rate_gives_the_same_sound(tmp_path, form):
    (path := tmp_path / "réunion 1.wav").write_bytes(data := encoded(TONE, *form))  # the suffix decides nothing
    assert_is_tone(samples_of(path))
    assert np.array_equal(samples_of(data), samples_of(str(path)))


def test_a_video_gives_its_sound():
    assert_is_tone(samples_of(video(True)))


@pytest.mark.parametrize("channels", [1, 2, 3, 6, 12])
def test_channels_are_averaged(channels):
    frames = np.zeros((RATE, channels))
    frames[:, -1] = TONE
    np.testing.assert_allclose(samples_of(wav(frames, RATE)), TONE / channels, atol=1e-4)


def test_the_rate_may_change_midway():
    parts = encoded(TONE, "adts", "aac", 44_100, "stereo"), encoded(TONE, "adts", "aac", 22_050)
    assert_is_tone(samples_of(b"".join(parts)), 2)


def test_a_damaged_file_gives_the_rest_with_a_warning(caplog):
    data = bytearray(encoded(np.tile(TONE, 4), "ipod", "aac"))
    data[len(data) // 3 : len(data) // 3 + 300] = b"\xff" * 300
    assert_is_tone(samples_of(data), 4)
    assert "damaged" in caplog.text


def test_samples_may_be_floats_or_int16():
    for samples in (TONE.astype(float), TONE.tolist(), TONE[None], TONE[:, None], (TONE * 2**15).astype(np.int16)):
        np.testing.assert_allclose(samples_of(samples), TONE, atol=1e-4)


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (b"", "not audio"),
        (b"<html>Not found</html>" * 50, "not audio"),
        (lambda: video(False), "no audio track"),
        (wav(TONE[:, None], 1), "sample rate of 1 Hz"),
        ("absent.wav", "Cannot read absent.wav"),
        (os.curdir, "Cannot read"),
        (io.StringIO("x"), "open as text"),
        (np.zeros((2, 100)), "mono"),
        (np.array([0, np.nan]), "NaN"),
        (None, "must be a path"),
        ([[1.0], [1.0, 2.0]], "must be a path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_audio_is_refused(audio, message):
    with pytest.raises(QcandleError, match=message):
        samples_of(audio() if callable(audio) else audio)


def test_a_playlist_opens_no_file_and_no_url(tmp_path, monkeypatch):
    """FFmpeg by itself does follow the first."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(encoded(TONE))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"
        lists = ["ffconcat version 1.0\nfile private.wav\n"]
        lists += [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{each}\n#EXT-X-ENDLIST\n" for each in ("private.wav", url)
        ]
        with av.open(io.BytesIO(lists[0].encode())) as unguarded:
            assert next(unguarded.decode(audio=0)).samples
        for text in lists:
            (tmp_path / "list.m3u8").write_text(text)
            for audio in (text.encode(), "list.m3u8"):
                with pytest.raises(QcandleError, match="playlist"):
                    samples_of(audio)
        for name in (url, "concat:private.wav"):
            with pytest.raises(QcandleError, match="Cannot read"):
                samples_of(name)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_without_the_extra_only_files_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert len(samples_of(TONE)) == RATE
    with pytest.raises(QcandleError, match=r"\.\[audio\]"):
        samples_of(b"RIFF")


def test_only_a_window_is_in_memory():
    recording = Recording(encoded(np.zeros(300 * RATE), "flac", "flac"))
    tracemalloc.start()
    while len(window := recording.peek(RATE)):
        recording.drop(len(window))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert recording.position == 300 * RATE and peak < 4 * 10 * RATE


@pytest.mark.parametrize(("bands", "seconds"), [(80, 30), (128, 2.51)])
def test_the_spectrogram_is_that_of_transformers(bands, seconds):
    import transformers

    noise = np.random.default_rng(0).standard_normal(int(seconds * RATE))
    samples = np.float32(noise * np.geomspace(1e-5, 0.3, len(noise)))
    expected = transformers.WhisperFeatureExtractor(bands)(samples, sampling_rate=RATE).input_features[0]
    np.testing.assert_allclose(log_mel(mel_power(samples, bands, 3000)), expected.T, atol=1e-4)
