"""Synthetic speech from espeak-ng, and the word error rate."""

import io
import re
import subprocess

import numpy as np

from qcandle.tasks.transcription.audio import RATE, Recording

GREETING = "Good morning, everybody. Thank you very much for coming."


def samples_of(audio):
    recording = Recording(audio)
    try:
        return recording.peek(1 << 62)
    finally:
        recording.close()


def spoken(text, voice="en-us", words_per_minute=150):
    """16 kHz samples."""
    command = ["espeak-ng", "--stdout", "--stdin", "-v", voice, "-s", str(words_per_minute)]
    return samples_of(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def encoded(samples, container="wav", codec="pcm_s16le", rate=RATE, layout="mono"):
    """The bytes of a file with these 16 kHz mono samples."""
    import av

    data = io.BytesIO()
    with av.open(data, "w", container) as file:
        stream = file.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.float32(samples)[None], "flt", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        file.mux(stream.encode(frame) + stream.encode(None))
    return data.getvalue()


def words(text):
    return re.findall(r"\w+", text.lower().replace("'", ""))


def word_errors(expected, actual):
    """The edit distance between two lists of words."""
    distances = list(range(len(actual) + 1))
    for count, word in enumerate(expected, 1):
        above, distances = distances, [count]
        for index, other in enumerate(actual):
            distances.append(min(above[index] + (word != other), above[index + 1] + 1, distances[index] + 1))
    return distances[-1]
