"""This checkout against an earlier commit, alternately: prefill, decode, start-up and peak memory.

python bench/release.py 027695f smol.gguf

A shared machine drifts from second to second, so both stay loaded and take short turns, in changing order.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median, quantiles

import child

from qcandle.base import system

ROOT = Path(__file__).parent.parent
WORKER = """import random, sys, qcandle
model = qcandle.load(sys.argv[1], "cpu")
settings = {"temperature": 0, "logit_bias": dict.fromkeys(model.tokenizer.end_ids, -100)}
for line in sys.stdin:
    prompt, tokens = map(int, line.split())
    result = model.generate(random.choices(range(len(model.tokenizer)), k=prompt), max_tokens=tokens + 1, **settings)
    print(tokens / result.generation_seconds if tokens else prompt / result.prompt_seconds, flush=True)"""

Measure = Callable[[], float]


@contextlib.contextmanager
def measures(source: Path, model: Path, args: argparse.Namespace) -> Iterator[dict[str, Measure]]:
    """With -P, the folder that this runs in cannot shadow `source`. An installed package has its bytecode."""
    python, variables = (sys.executable, "-P"), {"PYTHONPATH": str(source), "PYTHONDONTWRITEBYTECODE": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def rate(prompt: int, tokens: int) -> float:
        time.sleep(0.02)  # for the other's threads to go to sleep
        print(prompt, tokens, file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    def answer(tokens: int) -> child.Finished:
        options = ["-p", "The capital of France is", "--temperature", 0, "-n", tokens, "--device", "cpu"]
        return child.run(*python, "-m", "qcandle", "run", model, *options, **variables)

    with subprocess.Popen([*python, "-c", WORKER, model], env=os.environ | variables, **pipes) as worker:
        yield {
            f"prefill {args.p}, tokens/s": lambda: rate(args.p, 0),
            f"decode {args.n}, tokens/s": lambda: rate(1, args.n),
            "first token, ms": lambda: 1e3 * answer(1).first_output_seconds,
            "peak memory, MB": lambda: answer(32).peak_bytes / 1e6,
        }


def compare(new: Measure, old: Measure, rounds: int) -> str:
    pairs = [(new(), old()) if number % 2 else (old(), new())[::-1] for number in range(rounds + 1)][1:]
    low, ratio, high = quantiles([a / b for a, b in pairs], method="inclusive")
    return (
        " | ".join(f"{median(side):.1f}" for side in zip(*pairs, strict=True))
        + f" | {ratio:.2f} ({low:.2f}, {high:.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("-p", type=int, default=256, help="tokens to prefill")
    parser.add_argument("-n", type=int, default=16, help="tokens to decode")
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        earlier = Path(folder)
        subprocess.run(["git", "archive", "-o", earlier / "source.tar", args.commit, "qcandle"], cwd=ROOT, check=True)
        with tarfile.open(earlier / "source.tar") as archive:
            archive.extractall(earlier, filter="data")
        print(f"{system.cpu_name()}. Medians of {args.rounds} rounds.\n")
        print(f"| Model | Measure | This checkout | {args.commit} | Ratio (quartiles) |\n|---|---|---|---|---|")
        for model in args.models:
            with measures(ROOT, model, args) as new, measures(earlier, model, args) as old:
                for name in new:
                    rounds = 2 if "memory" in name else args.rounds
                    print(f"| {model.stem} | {name} | {compare(new[name], old[name], rounds)} |", flush=True)


if __name__ == "__main__":
    main()
