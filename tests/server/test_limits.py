"""Requests that are huge or never end, and a server whose memory or worker fails."""

import contextlib
import json
import socket
import time
from types import SimpleNamespace

import anthropic
import openai
import pytest

import qcandle
from qcandle.base.errors import ContextError
from qcandle.server.models import ServedModel
from qcandle.server.routes import ROUTES
from tests.support.scripted import HELLO, scripted_model
from tests.support.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, about /v1/completions

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SMALL = {"prompt": "x", "max_tokens": 2}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("served") / "loop.gguf", "ab", True, 2000)


def user(content):
    return {"role": "user", "content": content}


def parse(path, body, monkeypatch, **options):
    """The request or its error, and the most characters and messages that the tokenizer and the template saw."""
    seen = SimpleNamespace(characters=0, messages=0)
    with qcandle.load(path, "numpy", **options) as model:
        generator = model._loaded.generator
        encode, render = generator.tokenizer._encode, generator.template._render

        def counted_encode(text, *rest, **named):
            seen.characters = max(seen.characters, len(text))
            return encode(text, *rest, **named)

        def counted_render(messages, *rest, **named):
            seen.messages = max(seen.messages, len(messages))
            return render(messages, *rest, **named)

        monkeypatch.setattr(generator.tokenizer, "_encode", counted_encode)
        monkeypatch.setattr(generator.template, "_render", counted_render)
        try:
            route = "/v1/messages" if "system" in body else "/v1/responses" if "input" in body else CHAT
            kind = ROUTES[TEXT if "prompt" in body else route]
            return kind.checked(body).prepare(ServedModel("any", model._loaded, {})), seen
        except ContextError as error:
            return error, seen


HUGE = {
    "words": lambda: {"messages": [user("word " * 800_000)]},
    "markers": lambda: {"messages": [user("<|" * 2_000_000)]},
    "spaces": lambda: {"messages": [user("a" + " " * 4_000_000 + "b")]},
    "messages": lambda: {"messages": [user("a")] * 100_000},
    "tools": lambda: {
        "messages": HELLO,
        "tools": [{"type": "function", "function": {"name": "f", "description": "<|" * 2_000_000}}],
    },
    "anthropic": lambda: {"system": "word " * 800_000, "messages": HELLO},
    "responses": lambda: {"input": [user("a"), {"role": "assistant", "content": "b"}] * 50_000},
    "text": lambda: {"prompt": ["x", "word " * 800_000]},
    "ids": lambda: {"prompt": [1] * 1_000_000},
}


@pytest.mark.parametrize("kind", HUGE)
def test_a_huge_prompt_is_refused_from_its_beginning(path, monkeypatch, kind):
    error, seen = parse(path, HUGE[kind](), monkeypatch)
    assert isinstance(error, ContextError)
    assert f"{'at least ' * (kind != 'ids')}{error.tokens} tokens but the context holds 2000" in str(error)
    assert seen.characters <= 1 << 16
    assert seen.messages <= 4096


def test_a_huge_request_whose_prompt_fits_is_accepted(path, monkeypatch, tmp_path):
    (template := tmp_path / "last.jinja").write_text("{{ messages[-1].content }}")
    body = {"messages": [user("word " * 100_000), *[user("a")] * 5000, user("Hi")]}
    request, _ = parse(path, body, monkeypatch, chat_template=template)
    assert request.replies[0].prompt == list(b"Hi")


# Calls of `function` that `wanted` picks wait until the test makes a file.
HOLD = """
import os, time
def hold(owner, name, wanted=lambda *arguments: True):
    function = getattr(owner, name)
    def held(*arguments):
        if wanted(*arguments):
            open({folder!r} + "/held", "w").close()
            while not os.path.exists({folder!r} + "/released"):
                time.sleep(0.01)
        return function(*arguments)
    setattr(owner, name, held)
"""


@contextlib.contextmanager
def holding(folder):
    deadline = time.monotonic() + 60
    while not (folder / "held").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    yield
    (folder / "released").touch()


def test_requests_being_parsed_count_as_queued_and_hold_up_no_small_one(path, tmp_path):
    patch = HOLD.format(folder=str(tmp_path))
    patch += (
        "from qcandle.server import service; hold(service, '_prepare', lambda _, body, __: len(body.content) > 1000)"
    )
    large = {"messages": [user("word " * 100_000)]}
    with serving(path, "-t", 1, "--parallel", 1, "--queue", 3, patch=patch) as server:
        connections = [server.send(CHAT, large) for _ in range(3)]
        with holding(tmp_path):
            server.wait_for(waiting_sequences=3)
            assert server.fetch(TEXT, SMALL)[0] == 200
            connections.append(server.send(CHAT, large))
            server.wait_for(waiting_sequences=4)
            assert server.fetch(CHAT, large)[0] == 429
        for connection in connections:
            with contextlib.closing(connection):
                assert json.load(connection.getresponse())["error"]["code"] == "context_length_exceeded"
        server.wait_for(waiting_sequences=0)


def test_the_event_loop_is_free_while_many_logprobs_are_formatted(path, tmp_path):
    patch = (
        HOLD.format(folder=str(tmp_path)) + "from qcandle.server.protocols import chat; hold(chat.ChatView, '_logprob')"
    )
    with serving(path, "-t", 1, patch=patch) as server:
        body = {"messages": HELLO, "max_tokens": 200, "logprobs": True, "top_logprobs": 20}
        with contextlib.closing(server.send(CHAT, body)) as connection:
            with holding(tmp_path):
                assert server.fetch("/health")[0] == 200
            entries = json.load(connection.getresponse())["choices"][0]["logprobs"]["content"]
    assert [(entry["token"], len(entry["top_logprobs"])) for entry in entries] == [("a", 20), ("b", 20)] * 100


def test_a_stream_is_kept_alive_while_its_prompt_is_read(path, tmp_path):
    patch = HOLD.format(folder=str(tmp_path)) + "from qcandle.tasks.generation.job import Job; hold(Job, 'advance')"
    with serving(path, "-t", 1, patch=patch + "\nfrom qcandle.server import exchange; exchange.KEEP_ALIVE = 0.01") as s:
        ask = {"model": "any", "stream": True}
        chunks = s.client().chat.completions.create(messages=HELLO, max_tokens=2, **ask)
        events = s.client().responses.create(input="x", max_output_tokens=2, **ask)
        blocks = s.anthropic().messages.create(messages=HELLO, max_tokens=2, **ask)
        (tmp_path / "released").touch()  # each client has its status already
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "ab"
        assert list(events)[-1].response.output_text == "ab"
        assert "".join(event.delta.text for event in blocks if event.type == "content_block_delta") == "ab"


@pytest.fixture(scope="module")
def impatient(path):
    with serving(path, "-t", 1, patch="from qcandle.server import connection; connection.TIMEOUT = 1") as server:
        yield server
        assert "Traceback" not in "".join(server.log)


POST = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"


def test_half_sent_requests_are_closed(impatient):
    starts = [b"", POST, POST + b"Content-Length: 9\r\n\r\n{", POST + b"Transfer-Encoding: chunked\r\n\r\n", HEALTH]
    clients = [socket.create_connection(("127.0.0.1", impatient.port), 30) for _ in starts]
    for client, start in zip(clients, starts, strict=True):
        client.sendall(start)
    answered = b""
    while not answered.endswith(b"}"):
        answered += clients[-1].recv(1000)
    clients[-1].sendall(POST)  # the second request of a connection
    for client, start in zip(clients, starts, strict=True):
        with client, client.makefile("rb") as response:
            assert response.read()[:12] == (b"HTTP/1.1 408" if start else b"")


def test_a_slow_upload_that_keeps_going_is_answered(impatient):
    body = json.dumps(SMALL).encode().ljust(30_000)
    with socket.create_connection(("127.0.0.1", impatient.port), 30) as client:
        client.sendall(POST + b"Content-Length: %d\r\n\r\n" % len(body))
        for start in range(0, len(body), 1000):
            client.sendall(body[start : start + 1000])
            time.sleep(0.05)
        assert client.recv(12) == b"HTTP/1.1 200"


# The first character of a prompt chooses what goes wrong in its step, or else a bell in it.
FAULTS = """
from qcandle.base.errors import OutOfMemoryError
from qcandle.tasks.generation.job import Job
from qcandle.runtime.scheduler import Scheduler

class Panic(BaseException):
    pass

advance, run_until = Job.advance, Scheduler.run_until

def stuck(*_):
    raise RuntimeError("stuck")

def faulty(job, *arguments):
    fault = "L" if 7 in job.tokens else chr(job.tokens[0])
    if fault == "M" or (fault == "L" and len(job.tokens) > job.prompt_length + 3 and not job.pieces):
        return job.fail(OutOfMemoryError("The KV cache needs 9 GB."))
    if fault == "S":
        Scheduler.run_until = stuck
    if fault in "PS":
        raise Panic
    if fault == "m":
        return job.fail(MemoryError())
    advance(job, *arguments)

Job.advance = faulty
"""


@pytest.fixture(scope="module")
def faulty(path):
    with serving(path, "-t", 1, "-c", 10**6, patch=FAULTS) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("prompt", "detail"), [("M", "9 GB"), ("m", "shorter")])
def test_a_request_that_does_not_fit_in_memory_is_a_503(faulty, stream, prompt, detail):
    with contextlib.closing(faulty.send(TEXT, {"prompt": "x", "max_tokens": 10**6})):
        faulty.wait_for(running_sequences=1)
        with pytest.raises(openai.APIStatusError, match=f"too little memory.*{detail}") as caught:
            faulty.client().completions.create(model="any", prompt=prompt, stream=stream)
        assert (caught.value.status_code, caught.value.code) == (503, "out_of_memory")
        assert faulty.metrics()["running_sequences"] == 1  # the bystander
    faulty.wait_for(running_sequences=0)
    assert [faulty.fetch("/health")[0], faulty.fetch(TEXT, SMALL)[0]] == [200, 200]


def test_memory_that_runs_out_within_a_stream_ends_it_with_that_error(faulty):
    stream = faulty.client().completions.create(model="any", prompt="L", stream=True, max_tokens=10**6)
    with pytest.raises(openai.APIError, match="too little memory") as caught:
        list(stream)
    assert caught.value.code == "out_of_memory"
    *_, last = faulty.client().responses.create(model="any", input="\a", stream=True)
    assert (last.type, "too little memory" in last.response.error.message) == ("response.failed", True)
    stream = faulty.anthropic().messages.create(model="any", messages=[user("\a")], stream=True, max_tokens=10**6)
    with pytest.raises(anthropic.APIError, match="too little memory"):
        list(stream)


def test_the_worker_outlives_a_panic(faulty):
    assert faulty.fetch(TEXT, {"prompt": "P"})[0] in (400, 500)
    faulty.wait_for(running_sequences=0)
    assert [faulty.fetch(TEXT, SMALL)[0], faulty.fetch("/health")[0]] == [200, 200]


def test_health_reports_a_worker_that_is_stuck(path):
    with serving(path, "-t", 1, patch=FAULTS) as server:
        assert server.fetch(TEXT, {"prompt": "S"})[0] != 200
        deadline = time.monotonic() + 30
        while (health := server.fetch("/health"))[0] == 200:
            assert time.monotonic() < deadline
        assert (health[0], "Restart it" in health[1]) == (503, True)
        assert server.fetch(TEXT, SMALL)[0] == 500
        assert server.stop() == 0
