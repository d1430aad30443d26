"""Images from the command line and over HTTP give the answer that Python gets."""

import base64
import json

import pytest

from qcandle import Model
from tests.support import commands
from tests.support.serving import serving
from tests.support.towers import as_file, picture, user


@pytest.fixture
def photo(tmp_path):
    (path := tmp_path / "a photo.jpg").write_bytes(as_file(picture(60, 40), "JPEG"))
    return path


@pytest.fixture
def expected(load, photo):
    message = user(photo, "What?")
    message["content"][0]["image"] = str(photo)
    return Model(load("qwen3.5")).chat([message], temperature=0, max_tokens=12)


def test_chat(checkpoint, photo, expected, tmp_path):
    arguments = ["chat", f"{checkpoint('qwen3.5').folder}:F32", "-p", "What?", "-n", 12, "--temperature", 0, "--mmap"]
    code, output, messages = commands.attempt(*arguments, "--image", photo)
    assert code == 0 and f"Prompt: {expected.prompt_tokens} tokens" in messages
    assert output.strip() == expected.text.strip()
    (tmp_path / "notes.png").write_text("Not a picture")
    code, _, messages = commands.attempt(*arguments, "--image", tmp_path / "notes.png")
    assert code == 1 and "notes.png is not in a known image format" in messages


def test_server(checkpoint, photo, expected):
    def ask(part):
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
        status, text, _ = server.fetch(
            "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 12}
        )
        return status, json.loads(text)

    def by_url(url):
        return {"type": "image_url", "image_url": {"url": url}}

    url = "data:image/jpeg;base64," + base64.b64encode(photo.read_bytes()).decode()
    with serving(f"{checkpoint('qwen3.5').folder}:F32") as server:
        assert server.client().models.list().data[0].input_modalities == ["text", "image"]
        for cached in (0, expected.prompt_tokens - 1):
            status, reply = ask(by_url(url))
            assert status == 200 and reply["choices"][0]["message"]["content"] == expected.content
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        shown = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
        source = {"type": "base64", "media_type": "image/jpeg", "data": url.partition(",")[2]}
        blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
        for route, body in {
            "/v1/responses": {"input": [{"role": "user", "content": shown}], "max_output_tokens": 16},
            "/v1/messages": {"messages": [{"role": "user", "content": blocks}], "max_tokens": 1},
        }.items():
            status, text, _ = server.fetch(route, body | {"model": "m"})
            usage = json.loads(text)["usage"]
            assert usage["input_tokens"] + usage.get("cache_read_input_tokens", 0) == expected.prompt_tokens
        with server.ollama() as client:
            reply = client.generate("any", "What?", images=[photo], options={"temperature": 0, "num_predict": 12})
        assert (reply.response, reply.prompt_eval_count) == (expected.content, expected.prompt_tokens)
        assert server.post("/api/generate", prompt="What?", images=[str(photo)])[0] == 400
        elsewhere = [str(photo), photo.as_uri(), f"http://127.0.0.1:{server.port}/health"]
        paths = [{"type": "image", key: str(photo)} for key in ("image", "path")]
        for part in [*map(by_url, elsewhere), *paths]:
            assert ask(part)[0] == 400
        for damaged, problem in [(url[:-400], "cut short"), ("data:image/png;base64,AAAA", "known image format")]:
            status, reply = ask(by_url(damaged))
            assert status == 400 and problem in reply["error"]["message"]
