"""Process start to first token against llama-cpp-python, the cost of the first run ever, and peak memory.

python bench/startup.py smol.gguf
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from qcandle import system

PROMPT = "The capital of France is"
PEER = """import sys, llama_cpp
threads = int(sys.argv[3])
model = llama_cpp.Llama(sys.argv[1], n_threads=threads, n_threads_batch=threads, verbose=False)
print(model(sys.argv[2], max_tokens=1, temperature=0)["choices"][0]["text"], flush=True)"""


def measure(*arguments: object, **settings: str) -> tuple[float, int]:
    """Seconds until Python with these arguments first prints, and its peak resident bytes."""
    start, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | settings)
    process.stdout.read(1)
    seconds = time.perf_counter() - start
    process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    args, threads = parser.parse_args(), system.default_threads()
    print("| Model | First token, s | llama-cpp-python, s | Ratio | First run ever, s | Peak MB, 32 tokens | File MB |")
    print("|---|---|---|---|---|---|---|")
    for model in args.models:
        run = ["-m", "qcandle", "run", model, "-p", PROMPT, "--temperature", 0, "--device", "cpu", "-n"]
        peak = [measure(*run, 32)[1] for _ in range(2)][-1]
        pairs = [(measure(*run, 1)[0], measure("-c", PEER, model, PROMPT, threads)[0]) for _ in range(args.rounds)]
        with tempfile.TemporaryDirectory() as empty:
            cold = measure(*run, 1, QCANDLE_CACHE=empty)[0]
        (ours, theirs), ratio = map(median, zip(*pairs, strict=True)), median(a / b for a, b in pairs)
        sizes = f"{peak / 1e6:.0f} | {model.stat().st_size / 1e6:.0f}"
        print(f"| {model.stem} | {ours:.2f} | {theirs:.2f} | {ratio:.2f} | {cold:.1f} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
