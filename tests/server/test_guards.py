"""Keys, origins, limits, clients that leave, and shutdown."""

import contextlib
import logging
import re
import socket

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from qcandle.cli import main
from qcandle.server.app import Access
from qcandle.server.hosting import announce
from qcandle.server.protocols.body import BODY_LIMIT
from qcandle.server.routes import ROUTES
from tests.support.scripted import HELLO, scripted_model
from tests.support.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, about /v1/completions

ENDLESS = {"prompt": "x", "max_tokens": 10**6}
PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    plain = {"tokenizer.chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}"}
    return scripted_model(tmp_path_factory.mktemp("served") / "loop.gguf", "ab", True, 10**6, plain)


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "-t", 1, "--parallel", 1, "--queue", 1, "--allow-origin", PAGE + "/") as server:
        yield server


def test_an_api_key_guards_all_but_health(path):
    with serving(path, "--api-key", "secret") as server:
        assert server.client("secret").completions.create(model="any", prompt="x", max_tokens=2).choices[0].text == "ab"
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").models.list()
        assert [server.fetch(route)[0] for route in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        assert server.fetch("/v1/models", headers={"Authorization": "Bearer é"})[0] == 401
        ask = {"model": "any", "max_tokens": 2, "messages": HELLO}
        assert server.anthropic("secret").messages.create(**ask).content[0].text == "ab"
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic("wrong").messages.create(**ask)
        assert {server.fetch(path, method=kind.method)[0] for path, kind in ROUTES.items()} == {401}


def test_a_key_from_a_file_works_without_its_line_end(path, monkeypatch):
    monkeypatch.setenv("QCANDLE_API_KEY", "\ufeffsecret\r\n")
    with serving(path) as server:
        keys = ("Bearer secret", "bearer  secret", "Bearer secre", "Bearer ", "secret")
        statuses = [server.fetch("/v1/models", headers={"Authorization": key})[0] for key in keys]
    assert statuses == [200, 200, 401, 401, 401]


def test_an_empty_key_variable_is_warned_of(path, monkeypatch):
    monkeypatch.setenv("QCANDLE_API_KEY", "")
    with serving(path) as server:
        assert server.fetch("/v1/models")[0] == 200
    assert "QCANDLE_API_KEY is set but empty" in "".join(server.log)


@pytest.mark.parametrize(
    ("variable", "flags", "message"),
    [
        ("key", ["--api-key", ""], "--api-key is empty"),
        ("\n", [], "QCANDLE_API_KEY is empty"),
        ("one\ntwo", [], "QCANDLE_API_KEY has several lines"),
    ],
)
def test_a_key_that_nobody_could_send_is_refused(monkeypatch, capsys, variable, flags, message):
    monkeypatch.setenv("QCANDLE_API_KEY", variable)
    assert main(["serve", "absent.gguf", "--port", "0", *flags]) == 1
    assert message in capsys.readouterr().err


def test_metrics_count_in_prometheus_format(server):
    def read():
        families = text_string_to_metric_families(server.fetch("/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    before = read()
    server.fetch("/v1/completions", {"prompt": "hello", "max_tokens": 3})
    server.fetch("/absent")
    after = read()
    keys = [("qcandle_prompt_tokens_total",), ("qcandle_generated_tokens_total",), ("qcandle_responses_total", "404")]
    assert [after[key] - before.get(key, 0) for key in keys] == [5, 3, 1]
    assert not any(name.endswith("_created") for name, *_ in after)


@pytest.mark.parametrize(
    ("host", "key", "warned"), [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("::1", None, False)]
)
def test_exposure_without_a_key_is_warned_of(caplog, host, key, warned):
    announce(host, 8080, "model", Access(key))
    assert any(record.levelno == logging.WARNING for record in caplog.records) == warned


def test_only_allowed_origins_may_call(server):
    with pytest.raises(openai.PermissionDeniedError, match="--allow-origin"):
        server.client().completions.create(model="any", prompt="x", extra_headers={"Origin": "http://other.test"})
    preflight = {"Origin": PAGE, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-any"}
    for status, _, headers in (
        server.fetch("/v1/completions", headers=preflight, method="OPTIONS"),
        server.fetch("/v1/completions", {"prompt": "x"}, {"Origin": PAGE}),
    ):
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, PAGE)


def test_a_large_body_is_a_413(server):
    with pytest.raises(openai.APIStatusError, match=str(BODY_LIMIT)) as caught:
        server.client().completions.create(model="any", prompt="x" * BODY_LIMIT)
    assert caught.value.status_code == 413


def test_each_request_has_one_log_line_without_its_text(path):
    with serving(path, "-t", 1) as server:
        for _ in range(2):
            server.post("/v1/completions", prompt="a secret", max_tokens=3, user="a secret", **{"odd\nfield": 1})
        server.post("/v1/completions", prompt="x", temperature="a secret")
        server.fetch("/absent%0Aline?key=secret")
        with contextlib.closing(server.send("/v1/completions", ENDLESS | {"stream": True})) as connection:
            connection.getresponse().close()
        server.logged(" 499 ")
        assert server.stop() == 0
    lines = [re.sub(r"\d+\.\d+", "N", line.rstrip()) for line in server.log if re.search("POST|GET|Ignoring", line)]
    assert sorted(lines[:2]) == ["Ignoring the field 'odd\\nfield'.", "Ignoring the field 'user'."]
    served = (
        "POST /v1/completions 200 in N s: loop, 8 prompt tokens ({} cached) at N tokens/s, 3 generated at N tokens/s"
    )
    refused = ["POST /v1/completions 400 in N s: loop", "GET /absent%0Aline 404 in N s"]
    assert sorted(lines[2:-1]) == sorted([served.format(0), served.format(7), *refused])
    assert lines[-1].startswith("POST /v1/completions 499 in N s: loop, 1 prompt tokens")
    assert "secret" not in "".join(server.log)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_until_clients_leave(server, stream):
    cancelled = server.metrics()["cancelled_sequences_total"]
    connections = [server.send("/v1/completions", ENDLESS | {"stream": stream}) for _ in range(2)]
    server.wait_for(running_sequences=1, waiting_sequences=1)
    with pytest.raises(openai.RateLimitError):
        server.client().completions.create(model="any", prompt="x")
    for connection in connections:
        connection.close()
    server.wait_for(running_sequences=0, waiting_sequences=0, cancelled_sequences_total=cancelled + 2)
    assert server.client().completions.create(model="any", prompt="x", max_tokens=3).choices[0].text == "aba"


def test_sigterm_ends_requests_with_an_error_and_exits_cleanly(path):
    with serving(path, "-t", 1) as server:
        waiting = server.send("/v1/completions", ENDLESS)
        stream = server.client().completions.create(model="any", stream=True, **ENDLESS)
        server.wait_for(running_sequences=2)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert waiting.getresponse().status == 503
        assert server.process.wait(30) == 0
    assert "Traceback" not in "".join(server.log)


def test_a_busy_port_is_named(path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert main(["serve", str(path), "--port", str(busy.getsockname()[1])]) == 1
    assert "--port" in capsys.readouterr().err
