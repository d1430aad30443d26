"""An agent's trace against `qcandle serve` and llama-server. Run it from the checkout, with the `test` extra.

python -m bench.agent MODEL
python -m bench.agent qwen3.5-0.8b --tokenizer MODEL --layers 4    a random model of that shape (bench/random_models.py)

Two conversations take turns. The agent's has a long system prompt and tools, and grows by a call and its result in
each turn. The other is a plain chat with a system prompt of its own. Both servers get the same requests and the same
template, and write the same number of tokens in each turn. What they write is not sent back, since it would differ:
the trace has its own calls, as when a client rewrites them.
"""

import argparse
import contextlib
import json
import os
import random
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from importlib.resources import files
from pathlib import Path

import psutil

import qcandle
from bench.random_models import SHAPES, random_model
from qcandle.converter.writer import write_gguf
from qcandle.loaders import open_file
from qcandle.runtime.sequence import common_length
from tests.support.serving import serving

TEMPLATE = files("qcandle.text") / "templates" / "chatml.jinja"
WORDS = ("read", "the", "file", "and", "run", "its", "tests", "before", "you", "change", "a", "line", "of", "code")
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"{name.title()}s a file.", "parameters": PATH}}
    for name in ("read", "test", "format")
]


def trace(args, tokenizer):
    """The bodies of the requests, in order."""
    chance = random.Random(0)

    def text(tokens):
        return tokenizer.decode(tokenizer.encode(" ".join(chance.choices(WORDS, k=tokens)), False)[:tokens])

    agent = [{"role": "system", "content": text(args.system)}, {"role": "user", "content": text(30)}]
    chat = [{"role": "system", "content": text(200)}]
    endless = dict.fromkeys(tokenizer.end_ids, -100)  # llama-server refuses ignore_eos beside tools
    settings = {"max_tokens": args.tokens, "logit_bias": endless, "temperature": 0}
    for turn in range(args.turns + 1):
        yield {"messages": agent.copy(), "tools": TOOLS} | settings
        function = {"name": TOOLS[turn % 3]["function"]["name"], "arguments": json.dumps({"path": f"src/{turn}.py"})}
        call = {"id": f"call{turn:05}", "type": "function", "function": function}
        agent.append({"role": "assistant", "content": text(10), "tool_calls": [call]})
        agent.append({"role": "tool", "tool_call_id": call["id"], "content": text(args.result)})
        if turn % 2:
            chat.append({"role": "user", "content": text(20)})
            yield {"messages": chat.copy()} | settings
            chat.append({"role": "assistant", "content": text(args.tokens)})


def fetch(port, path, body=None):
    content = body and json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", content, {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise OSError(f"{path} answered {error.code}: {error.read().decode()}") from None


def replay(name, port, bodies):
    """Prints the time, and returns it with the tokens that each request had read."""
    fetch(port, "/v1/chat/completions", bodies[0] | {"messages": [{"role": "user", "content": "Warm up. " * 40}]})
    times, usages = [time.perf_counter()], []
    for body in bodies:
        usages.append(fetch(port, "/v1/chat/completions", body)["usage"])
        times.append(time.perf_counter())
    read = [usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    prompts, written = (sum(usage[key] for usage in usages) for key in ("prompt_tokens", "completion_tokens"))
    print(
        f"{name}: {times[-1] - times[0]:.1f} s, of which {times[1] - times[0]:.1f} s in the first turn. "
        f"Read {sum(read)} of {prompts} prompt tokens, and wrote {written}.",
        flush=True,
    )
    return times[-1] - times[0], read


def new_tokens(port, bodies):
    """For each prompt, the tokens past the longest beginning that it shares with an earlier one."""
    prompts = [fetch(port, "/tokenize", {key: body.get(key) for key in ("messages", "tools")}) for body in bodies]
    prompts = [[], *(prompt["tokens"] for prompt in prompts)]
    return [len(new) - max(common_length(new, old) for old in prompts[:i]) for i, new in enumerate(prompts) if i]


@contextlib.contextmanager
def llama_server(model, args, context):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(os.environ["LLAMA_CPP_DIR"]) / "build/bin/llama-server", "-m", model, "-t", args.threads]
    command += ["--host", "127.0.0.1", "--port", port, "--offline", "--jinja", "--chat-template-file", TEMPLATE]
    command += ["-np", 2, "-c", 2 * context, *args.peer_flags.split()]  # a slot for each conversation
    architecture = open_file(model).metadata["general.architecture"]
    command += ["--override-kv", f"{architecture}.context_length=int:{context}"]  # or it stops at the model's own
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(map(str, command), stdout=log, stderr=log) as process:
        try:
            while True:
                with contextlib.suppress(OSError):
                    fetch(port, "/health")
                    break
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"llama-server did not start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def random_file(args, folder):
    """A model with a real tokenizer, and so with that tokenizer's vocabulary."""
    if not args.tokenizer:
        raise SystemExit("A random model needs --tokenizer.")
    keys = {key: value for key, value in open_file(args.tokenizer).metadata.items() if key.startswith("tokenizer.")}
    model = random_model(args.model, layers=args.layers, vocabulary=len(keys["tokenizer.ggml.tokens"]))
    write_gguf(path := Path(folder) / f"{args.model}.gguf", model.metadata | keys, model.tensors)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", help=f"a GGUF file, or one of {', '.join(SHAPES)}")
    add("--tokenizer", help="a GGUF file whose tokenizer a random model takes")
    add("--layers", type=int, help="of a random model")
    add("--system", type=int, default=6000, help="tokens in the system prompt")
    add("--turns", type=int, default=20)
    add("--result", type=int, default=40, help="tokens in each tool result")
    add("-n", "--tokens", type=int, default=24, help="written in each turn")
    add("-t", "--threads", type=int, default=psutil.cpu_count(logical=False))
    add("--peer-flags", default="", help="more for llama-server, as in --peer-flags='-fa off'")
    add("--only", choices=("qcandle", "llama-server"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = random_file(args, folder) if args.model in SHAPES else args.model
        bodies = list(trace(args, qcandle.load_tokenizer(model)))
        context = args.system + 512 + args.turns * (args.result + 100)
        if args.only != "llama-server":
            with serving(model, "-t", args.threads, "-c", context, "--chat-template", "chatml") as server:
                ours, read = replay("qcandle", server.port, bodies)
                again = [max(0, a - b) for a, b in zip(read, new_tokens(server.port, bodies), strict=True)]
            print(f"qcandle read {sum(again)} tokens that were not new, and at most {max(again)} in a request.")
        if args.only != "qcandle":
            with llama_server(model, args, context) as port:
                theirs, _ = replay("llama-server", port, bodies)
        if not args.only:
            print(f"qcandle took {ours / theirs:.2f} of llama-server's time.")


if __name__ == "__main__":
    main()
