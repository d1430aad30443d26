import io
import json
import re

import pytest

from qcandle.cli import main
from tests.support import commands, speech

WORDS = speech.words(speech.GREETING)


@pytest.fixture
def transcribe(gguf, greeting, tmp_path, monkeypatch, capsys):
    """The exit code, the output and the messages, in a folder that has a.wav, b.flac and notes.txt."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(speech.encoded(greeting))
    (tmp_path / "b.flac").write_bytes(speech.encoded(0 * greeting, "flac", "flac"))
    (tmp_path / "notes.txt").write_text("Mine")
    return lambda *arguments: (main(["transcribe", str(gguf), *arguments]), *capsys.readouterr())


def test_audio_may_be_piped_in(gguf, greeting):
    output = commands.succeed("transcribe", gguf, "-", stdin=speech.encoded(greeting, "mp3", "libmp3lame"))
    assert speech.words(output) == WORDS


def test_json_has_a_line_for_each_recording_and_a_bad_one_stops_nothing(transcribe):
    code, output, messages = transcribe("a.wav", "notes.txt", "b.flac", "--format", "json", "--language", "English")
    first, second = map(json.loads, output.splitlines())
    assert (first["file"], first["language"], speech.words(first["text"])) == ("a.wav", "en", WORDS)
    assert first["segments"][0]["start"] == 0 and (second["text"], second["segments"]) == ("", [])
    assert code == 1 and "notes.txt is not audio" in messages and "1 of 3" in messages and "No speech" in messages


def test_subtitles_go_to_a_file_or_a_folder(transcribe, tmp_path):
    assert transcribe("a.wav", "-o", "out.srt")[:2] == (0, "")
    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\nGood morning", (tmp_path / "out.srt").read_text())
    assert transcribe("a.wav", "b.flac", "--format", "vtt", "-o", "new/")[0] == 0
    assert (tmp_path / "new/a.vtt").read_text().startswith("WEBVTT\n\n00:00:00.000 --> ")
    assert (tmp_path / "new/b.vtt").read_text() == "WEBVTT\n\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.mp3", "absent.mp3 does not exist"),
        ("a.wav --language xx", "--language is 'xx'"),
        ("a.wav --temperature 3", "--temperature must be"),
        ("a.wav b.flac --format srt", "-o FOLDER"),
        ("a.wav b.flac -o out.txt", "need a folder"),
        ("a.wav a.wav -o .", "2 recordings would be written"),
        ("a.wav -o notes.txt", "--overwrite"),
        ("a.wav -o a.wav --overwrite", "one of the recordings"),
    ],
)
def test_mistakes_are_named_and_lose_nothing(transcribe, tmp_path, arguments, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, output, messages = transcribe(*arguments.split())
    assert (code, output) == (1, "") and message in messages
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "arguments", ["chat hello", "run -p hello", "embed -p hello", "bench", "perplexity -f notes.txt"]
)
def test_other_commands_name_this_one(transcribe, gguf, capsys, monkeypatch, arguments):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    command, *rest = arguments.split()
    assert main([command, str(gguf), *rest]) == 1 and "qcandle transcribe" in capsys.readouterr().err
