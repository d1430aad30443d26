"""Mixed requests to the routes of `qcandle serve`, on tiny models. Run it from the checkout, with the `test` extra.

python -m bench.soak [--requests 100000]

Some are streamed, some damaged at a random place, and some dropped by their client. It fails on a 500, a wrong
status, a hang, or memory that grows. One server has a language model, and another an embedding model.
"""

import argparse
import contextlib
import http.client
import json
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support.agent import CITY, agent_model
from tests.support.scripted import random_model
from tests.support.serving import serving

GROWTH = 0.05  # of resident memory, from the first half's peak to the second's, that counts as flat
IDLE = 5  # seconds after which the server closes a connection
WORDS = ("rivers", "chess", "bread", "<|im_end|>", "volcanoes", "é", "bees", "\n", "tea", "🙂", "owls")
JUNK = (None, True, -1, 0, 2**70, 0.5, "", "x", [], [[]], [None], [{}], {}, {"type": "x"})
FUNCTION = {"name": "weather", "parameters": CITY}
CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"


def valid_request(chance):
    """A path, a body, and the status that the language model's server gives."""
    text = " ".join(chance.choices(WORDS, k=chance.randint(1, 8)))
    user, stream = {"role": "user", "content": text}, {"stream": chance.random() < 0.5}
    chat = {"messages": [user], "max_tokens": chance.randint(1, 7)} | stream
    response = {"input": [user], "max_output_tokens": chat["max_tokens"]} | stream
    schema = {"type": "json_schema", "schema": {"type": "integer", "maximum": chance.randrange(10**6)}}
    call = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
    called = [user, call, {"type": "function_call_output", "call_id": "a", "output": text}]
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}]}
    used = [user, use, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": text}]}]
    tools = {"tools": [{"name": "weather", "input_schema": CITY}], "thinking": {"type": "adaptive"}}
    ollama = {"options": {"num_predict": chat["max_tokens"]}} | stream
    return chance.choice(
        [
            (CHAT, chat | {"n": 2, "logprobs": True, "top_logprobs": 2}, 200),
            (CHAT, chat | {"response_format": schema}, 200),
            (CHAT, chat | {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"}, 200),
            (TEXT, {"prompt": text, "max_tokens": 3, "stop": "."} | stream, 200),
            (TEXT, {"prompt": [text, "x"], "max_tokens": 1, "echo": True, "logprobs": 1}, 200),
            (TEXT, {"prompt": [1] * 2000}, 400),
            (RESPONSES, response | {"tools": [{"type": "function"} | FUNCTION]}, 200),
            (RESPONSES, response | {"input": called}, 200),
            (RESPONSES + "/input_tokens", {"input": called}, 200),
            (MESSAGES, chat | tools, 200),
            (MESSAGES, chat | {"messages": used, "system": [{"type": "text", "text": text}]}, 200),
            (MESSAGES + "/count_tokens", {"messages": used} | tools, 200),
            ("/v1/embeddings", {"input": [text, "x"]}, 400),
            ("/v1/audio/transcriptions", {"file": text}, 400),
            ("/api/chat", {"model": "any", "messages": [user]} | ollama, 200),
            ("/api/generate", {"model": "any", "prompt": text} | ollama, 200),
            ("/api/embed", {"model": "any", "input": text}, 400),
            ("/api/show", {"model": "any"}, 200),
            (chance.choice(["/api/tags", "/api/ps", "/api/version"]), None, 200),
            ("/v1/rerank", {"query": text, "documents": ["x"]}, 400),
            ("/tokenize", {"content": text, "with_pieces": True, f"field {chance.random()}": 1}, 200),
            ("/detokenize", {"tokens": chance.choices(range(259), k=9)}, 200),
            (chance.choice(["/v1/models", "/v1/models/x", "/tokenizer_info", "/health", "/metrics"]), None, 200),
            (f"{RESPONSES}/{chance.randrange(10**9)}", None, 404),
        ]
    )


def damaged(value, chance):
    """With junk in one place, at any depth."""
    if not (value and isinstance(value, dict | list)) or chance.random() < 0.1:
        return chance.choice(JUNK)
    value, key = value.copy(), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = damaged(value[key], chance)
    return value


class Client(threading.local):
    """Keeps a connection to each server, as real clients do."""

    def __init__(self, language, embedding):
        self._servers, self._connections = (language, embedding), {}

    def request(self, number):
        """Sends one, and returns its kind. A hang ends in a timeout, and so ends the run."""
        chance = random.Random(number)
        path, body, status = valid_request(chance)
        server, kind = self._servers[0], chance.choices(["valid", "damaged", "cut off", "dropped"], [14, 4, 1, 1])[0]
        if "/embed" in path and chance.random() < 0.9:
            server, status = self._servers[1], 200
        content, expected = body and json.dumps(body).encode(), {status}
        if not body:
            kind = "valid"
        elif kind == "damaged":
            content, expected = json.dumps(damaged(body, chance)).encode(), {200, 400}
        elif kind == "cut off":
            content, expected = content[: chance.randrange(len(content))], {400}
        elif kind == "dropped":
            with contextlib.closing(server.send(path, body | {"ignore_eos": True, "max_tokens": 500})):
                time.sleep(0.02 * chance.random())
            return kind
        status, answer = self._fetch(server, path, content)
        if status not in expected or (status == 200 and b'"error":{' in answer):
            raise SystemExit(
                f"Request {number} to {path} got {status}.\n{content}\n{answer}\n{''.join(server.log[-40:])}"
            )
        return kind

    def _fetch(self, server, path, content):
        connection, used = self._connections.pop(server, (None, 0))
        connection = connection or http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
        start = time.monotonic()
        try:
            connection.request("GET" if content is None else "POST", path, content)
            answer = (response := connection.getresponse()).read()
        except ConnectionError as error:
            if used and time.monotonic() - used > IDLE:
                return self._fetch(server, path, content)
            raise SystemExit(f"A request to {path} lost its connection: {error}\n{''.join(server.log[-40:])}") from None
        self._connections[server] = connection, start
        return response.status, answer


def soak(servers, requests):
    """Eight clients. Resident memory is read after each tenth of the requests, once the servers are idle."""
    kinds, memory, tenth, client = Counter(), [], requests // 10, Client(*servers)
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, 10 * tenth, tenth):
            kinds.update(pool.map(client.request, range(start, start + tenth)))
            for server in servers:
                server.wait_for(running_sequences=0, waiting_sequences=0)
            memory.append([psutil.Process(server.process.pid).memory_info().rss / 1e6 for server in servers])
            print(f"{start + tenth} requests:", " and ".join(f"{size:.1f}" for size in memory[-1]), "MB", flush=True)
    print("Requests:", ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))
    for server, sizes in zip(servers, zip(*memory, strict=True), strict=True):
        early, last = max(sizes[:5]), max(sizes[5:])
        statuses = {name[-5:-2]: int(count) for name, count in server.metrics().items() if name.startswith("responses")}
        print("Statuses:", statuses)
        if server.stop() or max(statuses) >= "500" or "Traceback" in "".join(server.log):
            raise SystemExit(f"The server failed:\n{''.join(server.log).partition('Traceback')[2][:4000]}")
        if last > early * (1 + GROWTH):
            raise SystemExit(f"Memory grew from {early:.1f} to {last:.1f} MB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=100_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        language = agent_model(Path(folder) / "language.gguf", context=1024)
        embedding = random_model(Path(folder) / "embedding.gguf", "qwen3", {"qwen3.pooling_type": 3})
        soak([stack.enter_context(serving(path, "-t", 1)) for path in (language, embedding)], args.requests)


if __name__ == "__main__":
    main()
