"""Process start to first token against llama-cpp-python, the cost of the first run ever, and peak memory.

python bench/startup.py smol.gguf
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import child

from qcandle.base import system

PROMPT = "The capital of France is"
PEER = """import sys, llama_cpp
threads = int(sys.argv[3])
model = llama_cpp.Llama(sys.argv[1], n_threads=threads, n_threads_batch=threads, verbose=False)
print(model(sys.argv[2], max_tokens=1, temperature=0)["choices"][0]["text"], flush=True)"""


def ours(model: Path, tokens: int, **environment: str) -> child.Finished:
    return child.qcandle("run", model, "-p", PROMPT, "--temperature", 0, "--device", "cpu", "-n", tokens, **environment)


def theirs(model: Path) -> child.Finished:
    return child.run(sys.executable, "-c", PEER, model, PROMPT, system.default_threads())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print("| Model | First token, s | llama-cpp-python, s | Ratio | First run ever, s | Peak MB, 32 tokens | File MB |")
    print("|---|---|---|---|---|---|---|")
    for model in args.models:
        peak = [ours(model, 32).peak_bytes for _ in range(2)][-1]
        pairs = [(ours(model, 1).first_output_seconds, theirs(model).first_output_seconds) for _ in range(args.rounds)]
        with tempfile.TemporaryDirectory() as empty:
            cold = ours(model, 1, QCANDLE_CACHE=empty).first_output_seconds
        (warm, peer), ratio = map(median, zip(*pairs, strict=True)), median(a / b for a, b in pairs)
        sizes = f"{peak / 1e6:.0f} | {model.stat().st_size / 1e6:.0f}"
        print(f"| {model.stem} | {warm:.2f} | {peer:.2f} | {ratio:.2f} | {cold:.1f} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
