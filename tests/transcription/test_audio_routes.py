import json
import re

import numpy as np
import openai
import pytest

from tests.support import scripted, speech
from tests.support.serving import serving

WORDS = speech.words(speech.GREETING)
ROUTE, FORM = "/v1/audio/transcriptions", {"Content-Type": "multipart/form-data; boundary=b"}


@pytest.fixture(scope="module")
def server(gguf):
    with serving(gguf) as server:
        yield server


@pytest.fixture
def transcribe(server, greeting):
    upload = ("../../greeting.mp3", speech.encoded(greeting, "flac", "flac"))
    return lambda **fields: server.client().audio.transcriptions.create(
        **{"model": "whisper-1", "file": upload} | fields
    )


def form(*parts):
    fields = (b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n' % part for part in parts)
    return b"".join(fields) + b"--b--\r\n"


def test_every_response_format(transcribe, greeting):
    plain = transcribe()
    assert (speech.words(plain.text), plain.usage.seconds) == (WORDS, -(-len(greeting) // speech.RATE))
    assert speech.words(transcribe(response_format="text", language="en", temperature=0, stream=False)) == WORDS
    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\nGood morning", transcribe(response_format="srt"))
    assert transcribe(response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> ")
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.to_dict())
    assert (verbose.language, verbose.text, verbose.segments[0].start) == ("english", plain.text, 0)
    assert "".join(each.text for each in verbose.segments).strip() == plain.text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_translation(server, spoken):
    upload = ("a.wav", speech.encoded(spoken("Buenos días. Muchas gracias por todo, amigo.", "es")))
    assert "thank" in server.client().audio.translations.create(model="whisper-1", file=upload).text.lower()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"language": "xx"}, "language is 'xx'"),
        ({"temperature": 2}, "temperature must be"),
        ({"response_format": "diarized_json"}, "response_format must"),
        ({"timestamp_granularities": ["word", "segment"]}, "timestamp_granularities must"),
        ({"stream": True}, "stream is not supported"),
        ({"prompt": "a" * 100_000}, "prompt is longer"),
        ({"file": ("a.wav", b"")}, "not audio"),
    ],
)
def test_a_bad_field_is_named(transcribe, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        transcribe(**fields)


@pytest.mark.parametrize(
    ("body", "headers", "message"),
    [
        (b'{"file": "a.wav"}', {"Content-Type": "application/json"}, "multipart/form-data"),
        (form(), {"Content-Type": "multipart/form-data"}, "not a valid form"),
        (b"nonsense", FORM, "not a valid form"),
        (form((b"model", b"x")), FORM, "file is required"),
        (form((b"file", b"x" * 100))[:-20], FORM, "file is required"),
        (form((b"file", b"x"), (b"file", b"y")), FORM, "more than once"),
        (form(*[(b"a", b"b")] * 100), FORM, "more than 64 fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_is_refused(server, body, headers, message):
    status, text, _ = server.fetch(ROUTE, body, headers)
    assert status == 400 and message in json.loads(text)["error"]["message"]


def test_an_upload_cannot_name_a_file(server, greeting, tmp_path):
    (path := tmp_path / "private.wav").write_bytes(speech.encoded(greeting))
    for content in (
        f"{path}",
        f"ffconcat version 1.0\nfile {path}\n",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{path}\n",
    ):
        status, text, _ = server.fetch(ROUTE, form((b"file", content.encode())), FORM)
        assert status == 400 and "not audio" in text


def test_a_client_that_leaves_stops_the_work(server, greeting):
    connection = server.send(ROUTE, form((b"file", speech.encoded(np.tile(greeting, 400)))), FORM)
    server.wait_for(waiting_sequences=1)
    connection.close()
    server.logged("audio/transcriptions 499")


def test_other_routes_name_this_one(server):
    for path, body in (("/v1/chat/completions", {"messages": scripted.HELLO}), ("/v1/embeddings", {"input": "a"})):
        status, answer = server.post(path, **body)
        assert status == 400 and ROUTE in answer["error"]["message"]


def test_the_upload_limit_and_a_model_for_text(tmp_path):
    patch = "from qcandle.server.protocols.transcription import TranscriptionBody\nTranscriptionBody.limit = 1000"
    with serving(scripted.random_model(tmp_path / "text.gguf"), "--device", "numpy", patch=patch) as server:
        assert server.fetch(ROUTE, form((b"file", bytes(1000))), FORM)[0] == 413
        status, text, _ = server.fetch(ROUTE, form((b"file", bytes(100))), FORM)
        assert status == 400 and "not a speech model" in text
