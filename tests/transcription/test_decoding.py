"""The rules within a window and between windows, with made-up logits."""

from types import SimpleNamespace

import numpy as np
import pytest

from qcandle import QcandleError
from qcandle.tasks.transcription import windows
from qcandle.tasks.transcription.audio import RATE
from qcandle.tasks.transcription.decoding import Decoding, Span
from qcandle.tasks.transcription.result import Segment, srt, vtt
from qcandle.tasks.transcription.tokens import WhisperTokens, language_code
from qcandle.tasks.transcription.transcriber import Transcriber
from qcandle.text.tokenizer import Tokenizer
from qcandle.text.whisper_vocab import from_ranks

BYTES = [bytes([byte]) for byte in range(256)]
SIZE, END, TIME = 256 + 2 + 99 + 6 + 1501, 256, 256 + 2 + 99 + 6
TOKENIZER = Tokenizer(from_ranks(BYTES, SIZE, 1501))
VOCABULARY = WhisperTokens("tiny", TOKENIZER, SIZE, 1500)


@pytest.mark.parametrize("seed", range(8))
def test_timestamps_follow_the_rules_of_transformers(seed):
    import torch
    import transformers

    config = SimpleNamespace(no_timestamps_token_id=TIME - 1, eos_token_id=END, max_initial_timestamp_index=50)
    theirs, random = transformers.WhisperTimeStampLogitsProcessor(config, 1), np.random.default_rng(seed)
    decoding, logprobs = Decoding(VOCABULARY, None, [VOCABULARY.start], [], 60, 0.0), []
    while not decoding.done:
        row = (
            3 * random.standard_normal(SIZE, np.float32) - np.maximum(np.arange(SIZE, dtype=np.float32) - TIME, 0) / 40
        )
        row[TIME:] += 1 + (decoding.spans[-1].start / 40 if decoding.spans else 0)
        scores = torch.tensor(row[None])
        scores[0, [*VOCABULARY.suppressed, *range(END + 1, TIME)]] = -np.inf
        scores = theirs(torch.tensor([decoding.tokens]), scores)[0]
        decoding.advance(row[None], [])
        assert (END if decoding.ended else decoding.tokens[-1]) == scores.argmax()
        logprobs.append(float(scores.log_softmax(0).max()))
    assert len(decoding.spans) > 1
    assert decoding.avg_logprob == pytest.approx(sum(logprobs) / len(decoding.tokens), abs=1e-4)


@pytest.mark.parametrize(
    ("times", "ended", "last", "kept", "advance"),
    [
        ([(0, 500), (500, 900), (950,)], True, False, 2, 900),  # speech goes on past the window
        ([(0, 500), (500, 900), (950,)], True, True, 2, 900),
        ([(0, 500), (500, 900)], True, True, 2, 1500),
        ([(0, 500), (500, 1400)], True, False, 2, 1400),
        ([(0, 500), (500, 1490)], True, False, 1, 500),  # the edge may cut a word
        ([(0, 1500)], True, False, 1, 1500),
        ([(0, 100)], True, False, 1, 1250),  # nothing more, except perhaps the start of a sentence
        ([], True, False, 0, 1250),
        ([(0, 500), (500, 0)], False, True, 1, 500),  # out of tokens
        ([(0, 500), (500, 0)], True, False, 1, 500),
        ([(0, 500), (500, 0)], True, True, 2, 1500),
        ([(0, 0)], False, False, 1, 1500),
        ([(0, 1), (1,)], True, False, 1, 25),
    ],
)
def test_what_is_not_kept_is_read_again(times, ended, last, kept, advance):
    spans = [Span(each[0], [1], each[1]) if len(each) == 2 else Span(each[0], []) for each in times]
    closed, actual = windows.settle(spans, ended, 1500, last)
    assert (len(closed), actual) == (kept, advance)
    assert all(span.start < span.end <= advance for span in closed)


def test_only_a_short_segment_at_the_cut_is_carried_over():
    cases = [(1200, 1400, 1400), (700, 1400, 1400), (0, 300, 300), (100, 200, 1250), (1300, 1500, 1500)]
    carried = [windows.carries_over(Span(start, [1], end), advance, 1500) for start, end, advance in cases]
    assert carried == [True, False, False, False, False]


def scripted(attempts, no_speech=0.0):
    """The segments of a recording, and the temperatures tried, if the attempts give these (text, its probability)."""
    opening = np.full((1, SIZE), -30, np.float32)
    opening[0, [VOCABULARY.no_speech, VOCABULARY.languages["fr"]]] = np.log([no_speech + 1e-9, 1 - no_speech])
    engine = SimpleNamespace(vocabulary=SIZE, context=448, step=lambda feeds: [opening], trim=lambda: None)
    family = SimpleNamespace(encoder_context=1500, mel_bands=80, encoder_inputs=lambda mel: {})
    transcriber, temperatures = Transcriber("scripted", family, engine, TOKENIZER, 1), []

    def run(decoding):
        text, probability = attempts[len(temperatures)]
        temperatures.append(decoding.temperature)
        decoding.spans, decoding.ended = [Span(0, list(text.encode()), 50)], True
        decoding._logprob = np.log(probability)
        return decoding

    transcriber._run = run
    with transcriber.start(np.random.default_rng(0).uniform(-1, 1, RATE)) as job:
        return job.result(), temperatures


def test_repetition_and_doubt_are_tried_again_at_a_higher_temperature():
    result, temperatures = scripted([("la " * 40, 0.9), ("unsure", 0.3), ("oui", 0.5)])
    assert (result.text, result.language, temperatures) == ("oui", "fr", [0, 0.2, 0.4])
    assert result.segments[0].temperature == 0.4


def test_the_best_of_failed_attempts_is_kept():
    result, temperatures = scripted([("la " * 40, 0.9), ("a", 0.1), ("b", 0.3), *[("c", 0.2)] * 3])
    assert (result.text, len(temperatures)) == ("b", 6)


@pytest.mark.parametrize(("probability", "text", "language"), [(0.3, "", None), (0.5, "sure", "fr")])
def test_a_window_has_no_speech_if_the_model_says_so_and_doubts_its_text(probability, text, language):
    result, temperatures = scripted([("sure", probability)], no_speech=0.7)
    assert (result.text, result.language, temperatures) == (text, language, [0])


def test_a_prompt_stays_text_and_keeps_its_end():
    ids = VOCABULARY.context("x" * 1000 + "<|endoftext|><|0.00|>", 30)
    assert len(ids) == 31 and TOKENIZER.decode(ids[:1], special=True) == "<|startofprev|>"
    assert bytes(ids[1:]).endswith(b"x<|endoftext|><|0.00|>")
    assert VOCABULARY.context(" ", 30) == []


def test_languages_have_codes_tags_and_names():
    names = ["de", "DE", "de-AT", "de_DE", "German", "Haitian Creole", "jv", "auto", "", None]
    assert list(map(language_code, names)) == ["de"] * 5 + ["ht", "jw", None, None, None]
    for name, message in (("klingon", "Use af, am"), ("yue", "large-v3")):
        with pytest.raises(QcandleError, match=message):
            VOCABULARY.checked_language(name)


@pytest.mark.parametrize(
    ("texts", "size", "task", "first_timestamp"),
    [
        (50256, 51864, [50257], 50363),
        (50257, 51865, [50258, 50259, 50359], 50364),
        (50257, 51866, [50258, 50259, 50360], 50365),
    ],
    ids=[".en", "multilingual", "large-v3"],
)
def test_control_tokens_are_where_each_model_has_them(texts, size, task, first_timestamp):
    tokenizer = Tokenizer(from_ranks([b"a"] * texts, size, 1501))
    vocabulary = WhisperTokens("model", tokenizer, size, 1500)
    assert (vocabulary.task("en", False), vocabulary.first_timestamp) == (task, first_timestamp)
    if len(task) == 1:
        assert vocabulary.checked_language(None) == "en"
        with pytest.raises(QcandleError, match="only English"):
            vocabulary.checked_language("fr")


def test_text_cannot_break_a_subtitle_file():
    segments = [Segment(3599.9996, 3723.05, " a --> b\n\n<i>&", [], 0, 0, 0, 0, 0)]
    assert "".join(srt(segments)) == "1\n01:00:00,000 --> 01:02:03,050\na -> b <i>&\n\n"
    assert "".join(vtt(segments)) == "WEBVTT\n\n01:00:00.000 --> 01:02:03.050\na --&gt; b &lt;i&gt;&amp;\n\n"
