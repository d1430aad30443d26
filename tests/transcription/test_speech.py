"""whisper-tiny on speech."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qcandle
from qcandle import QcandleError
from qcandle.tasks.transcription.audio import RATE
from tests.support import scripted, speech
from tests.support.oracles import llama_cpp_folder

RECORDING = "tools/mtmd/test-2.mp3"
COLOURS = ("red", "green", "yellow", "orange", "purple", "black", "white")
THINGS = ("window", "table", "bicycle")


def noise(seconds, level):
    return np.random.default_rng(0).standard_normal(seconds * RATE, np.float32) * level


def test_a_recording_gives_the_segments_of_transformers(checkpoint, tmp_path):
    import transformers

    path = llama_cpp_folder() / RECORDING
    features = transformers.WhisperFeatureExtractor()(speech.samples_of(path), sampling_rate=RATE, return_tensors="pt")
    oracle = transformers.WhisperForConditionalGeneration.from_pretrained(checkpoint)
    (expected,) = oracle.generate(**features, return_timestamps=True, return_segments=True)["segments"]
    with qcandle.load(qcandle.convert(checkpoint, tmp_path / "model.gguf", "F32")) as model:
        result = model.transcribe(path)
    assert result.language == "en" and "New York Times" in result.text
    assert [each.tokens for each in result.segments] == [[id for id in s["tokens"] if id < 50257] for s in expected]
    times = [(float(each["start"]), min(float(each["end"]), result.duration)) for each in expected]
    np.testing.assert_allclose([(each.start, each.end) for each in result.segments], times, atol=1e-3)


def test_nothing_is_repeated_or_lost_between_windows(model, spoken):
    text = " ".join(f"My brother painted the {thing} {colour} on Monday." for thing in THINGS for colour in COLOURS)
    result = model.transcribe(spoken(text), "en")
    assert result.duration > 60
    assert [word for word in speech.words(result.text) if word in THINGS] == [each for each in THINGS for _ in COLOURS]
    times = [time for each in result.segments for time in (each.start, each.end)]
    assert times == sorted(times) and result.duration - 2 < times[-1] <= result.duration


def test_no_word_is_repeated_or_lost_where_timestamps_are_inexact(model):
    """This speaker hardly pauses. Cuts at the timestamps alone lose a phrase and repeat two."""
    result = model.transcribe(np.tile(speech.samples_of(llama_cpp_folder() / RECORDING), 5), "en")
    counts = Counter(speech.words(result.text))
    assert [counts[word] for word in ("isnt", "across", "record", "century", "times")] == [5, 5, 5, 5, 10]


@pytest.mark.parametrize("level", [0, 0.003])
def test_speech_at_a_windows_edge_is_found_between_pauses(model, greeting, level):
    samples = noise(100, level)
    for start in (29, 70):
        samples[start * RATE :][: len(greeting)] += greeting
    result = model.transcribe(samples)
    assert speech.words(result.text) == 2 * speech.words(speech.GREETING)
    assert 28 < result.segments[0].start <= 29 and 73 < result.segments[-1].end < 75 and result.duration == 100


@pytest.mark.parametrize(
    "samples",
    [
        np.zeros(0),
        np.zeros(10),
        np.zeros(70 * RATE),
        np.full(RATE, 0.1),
        noise(40, 0.01),
        np.sin(np.arange(5 * RATE) / 50),
    ],
    ids=["empty", "short", "zeros", "offset", "hiss", "hum"],
)
def test_silence_gives_no_text(model, samples):
    result = model.transcribe(samples)
    assert (result.text, result.segments, result.language, result.duration) == ("", [], None, len(samples) / RATE)


def test_quiet_speech_is_not_silence(model, greeting):
    assert speech.words(model.transcribe(greeting / 300).text) == speech.words(speech.GREETING)


def test_the_language_is_detected_and_translated(model, spoken):
    samples = spoken("Buenos días. Muchas gracias por todo, amigo.", "es")
    original, english = model.transcribe(samples), model.transcribe(samples, translate=True)
    assert original.language == english.language == "es"
    assert "gracias" in speech.words(original.text) and "thank" in english.text.lower()


def test_a_prompt_sets_the_style(model, greeting):
    text = model.transcribe(greeting, prompt="hello there this is all in lower case with no stops at all you see").text
    assert text.islower() and text.endswith("thank you very much for coming")


def test_threads_get_what_each_would_alone(model, greeting):
    clips = [greeting, greeting[RATE:]]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(model.transcribe, clips)) == list(map(model.transcribe, clips))
    assert model._loaded.engine.store.held == 0


def test_the_wrong_job_names_the_right_command(model, tmp_path):
    jobs = [lambda: model.generate("a"), lambda: model.chat(scripted.HELLO), lambda: model.embed(["a"])]
    for job in (*jobs, lambda: model.rerank("a", ["b"])):
        with pytest.raises(QcandleError, match="qcandle transcribe"):
            job()
    with qcandle.load(scripted.random_model(tmp_path / "text.gguf"), "numpy") as other:  # noqa: SIM117
        with pytest.raises(QcandleError, match=r"not a speech model.*qcandle chat"):
            other.transcribe([0.0])
