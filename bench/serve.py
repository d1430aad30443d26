"""Starts `qcandle serve` on a loopback port and measures it. Run it from the checkout, with the `test` extra.

python -m bench.serve clients MODEL    total tokens per second of 8 clients against 1
python -m bench.serve soak MODEL       1,000 mixed requests, some malformed or dropped, with the server's memory
"""

import argparse
import json
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.serving import serving

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TOPICS = ("rivers", "chess", "bread", "bicycles", "volcanoes", "violins", "bees", "maps", "tea", "glass", "owls")
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"properties": {"n": {"enum": [1, 2]}}}}}


def question(text, **fields):
    return {"messages": [{"role": "user", "content": text}]} | fields


def clients(args):
    """Streamed, sampled answers to different questions. The clock covers whole requests, with their prompts."""

    def tokens(topic):
        body = question(f"Write a long essay about {topic}.", max_tokens=args.tokens, seed=0, stream=True)
        events = server.fetch(CHAT, body | {"stream_options": {"include_usage": True}})[1].split("data: ")
        return json.loads(events[-2])["usage"]["completion_tokens"]

    with serving(args.model) as server, ThreadPoolExecutor(8) as pool:
        server.fetch(CHAT, question("Warm up.", max_tokens=8, n=8))
        rates = {1: [], 8: []}
        for run in range(args.repetitions):
            for count, results in rates.items():
                topics = [f"{topic} in {1900 + 10 * run + count}" for topic in TOPICS[:count]]
                start = time.perf_counter()
                results.append(sum(pool.map(tokens, topics)) / (time.perf_counter() - start))
    one, eight = map(statistics.median, rates.values())
    print(f"1 client {one:.1f} tokens/s, 8 clients {eight:.1f} tokens/s: {eight / one:.2f} times")


def mixed_request(server, number):
    """Sends one, and returns its kind and whether the status was the right one."""
    chance = random.Random(number)
    text = f"Request {number}: " + " ".join(chance.choices(TOPICS, k=chance.randint(1, 12)))
    chat = question(text, max_tokens=chance.randint(1, 12), seed=number)
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "integer", "maximum": number}}}
    requests = {
        "chat": (CHAT, chat, 200),
        "stream": (CHAT, chat | {"stream": True, "n": 2, "logprobs": True}, 200),
        "text": (TEXT, {"prompt": text, "max_tokens": 4, "stop": "."}, 200),
        "schema": (CHAT, chat | {"response_format": schema}, 200),
        "tool": (CHAT, chat | {"tools": [TOOL], "tool_choice": "required"}, 200),
        "cut-off body": (CHAT, json.dumps(chat).encode()[: chance.randint(1, 60)], 400),
        "wrong type": (CHAT, chat | {chance.choice(["messages", "temperature", "n", "tools"]): "x"}, 400),
        "too long": (TEXT, {"prompt": [1] * 2000}, 400),
        "dropped": (CHAT, chat | {"max_tokens": 500, "stream": chance.random() < 0.5}, None),
    }
    kind = chance.choice(list(requests))
    path, body, expected = requests[kind]
    if expected is None:
        connection = server.send(path, body)
        time.sleep(0.2 * chance.random())
        connection.close()
        return kind, True
    status, answer, _ = server.fetch(path, body)  # a hang ends in a timeout, and so ends the run
    return kind, status == expected and (status != 200 or '"error":' not in answer)


def soak(args):
    """Eight clients. Resident memory is read after each tenth of the requests, once the server is idle."""
    outcomes, memory, tenth = Counter(), [], args.requests // 10
    with serving(args.model, "-c", 1024, "--chat-template", "chatml") as server, ThreadPoolExecutor(8) as pool:
        for start in range(0, 10 * tenth, tenth):
            outcomes.update(pool.map(lambda number: mixed_request(server, number), range(start, start + tenth)))
            server.wait_for(running_sequences=0, waiting_sequences=0)
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
        statuses = {name: int(count) for name, count in server.metrics().items() if name.startswith("responses")}
        code = server.stop()
    wrong = {kind: count for (kind, right), count in outcomes.items() if not right}
    print("Requests:", ", ".join(f"{count} {kind}" for (kind, _), count in sorted(outcomes.items())))
    print("Wrong statuses:", wrong or "none", "\nResponses, with those of /metrics:", statuses)
    print("Memory, MB:", *(f"{size:.0f}" for size in memory))
    if wrong or code or any('"5' in name for name in statuses) or "Traceback" in "".join(server.log):
        raise SystemExit(f"Failed, with exit code {code}:\n{''.join(server.log)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=("clients", "soak"))
    parser.add_argument("model")
    parser.add_argument("-n", "--tokens", type=int, default=128, help="in each answer (clients)")
    parser.add_argument("-r", "--repetitions", type=int, default=3, help="(clients)")
    parser.add_argument("--requests", type=int, default=1000, help="(soak)")
    args = parser.parse_args()
    {"clients": clients, "soak": soak}[args.measure](args)


if __name__ == "__main__":
    main()
