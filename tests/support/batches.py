"""Input files for `qcandle batch`, and what its outputs are compared by."""

import json
import subprocess
import sys
import time

EMBEDS = {"llama.pooling_type": 1}
"""Metadata with which a model both embeds and generates."""


def request(custom_id, url, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any", **body}})


def batch_lines(count, tokens=16):
    """Chats and completions that sample with no seed, an embedding, and a bad line."""

    def line(index):
        name, text = f"request-{index}", f"Número {index}"
        if index in (2, 3):
            return "not JSON" if index == 3 else request(name, "/v1/embeddings", input=text)
        if index % 2:
            return request(name, "/v1/completions", prompt=text, max_tokens=tokens, logprobs=1)
        return request(name, "/v1/chat/completions", messages=[{"role": "user", "content": text}], max_tokens=tokens)

    return [line(index) for index in range(count)]


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def answers(path):
    """The rows without what differs from run to run: times, random ids and counts of cached tokens."""
    bodies = ((row, (row["response"] or {}).get("body", {})) for row in read_rows(path))
    return [(row["id"], row["custom_id"], row["error"], body.get("choices"), body.get("data")) for row, body in bodies]


def started_batch(model, source, target, *flags):
    """The command's process, once it has written a row."""
    command = [sys.executable, "-m", "qcandle", "batch", model, "-i", source, "-o", target, *flags]
    process = subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True)
    while not (target.exists() and b"\n" in target.read_bytes()):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    return process


def killed_batch(model, source, target):
    with started_batch(model, source, target) as process:
        process.kill()
