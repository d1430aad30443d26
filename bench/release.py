"""This checkout against an earlier commit, alternately: prefill, decode, start-up and peak memory.

python bench/release.py 027695f smol.gguf
"""

import argparse
import json
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import child

from qcandle.base import system

ROOT = Path(__file__).parent.parent


def run(source: Path, *arguments: object) -> child.Finished:
    """With -P, the folder that this runs in cannot shadow `source`."""
    variables = {"PYTHONPATH": str(source), "PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode
    return child.run(sys.executable, "-P", "-m", "qcandle", *arguments, "--device", "cpu", **variables)


def measures(model: Path, args: argparse.Namespace) -> dict[str, Callable[[Path], float]]:
    def rate(source: Path, prefill: int, decode: int) -> float:
        result = run(source, "bench", model, "-p", prefill, "-n", decode, "-r", 1, "--json")
        return json.loads(result.output)[0]["tokens_per_second"]

    def answer(source: Path, tokens: int) -> child.Finished:
        return run(source, "run", model, "-p", "The capital of France is", "--temperature", 0, "-n", tokens)

    return {
        f"prefill {args.p}, tokens/s": lambda source: rate(source, args.p, 0),
        f"decode {args.n}, tokens/s": lambda source: rate(source, 0, args.n),
        "first token, ms": lambda source: 1e3 * answer(source, 1).first_output_seconds,
        "peak memory, MB": lambda source: answer(source, 32).peak_bytes / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("-p", type=int, default=512, help="tokens to prefill")
    parser.add_argument("-n", type=int, default=128, help="tokens to decode")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        earlier = Path(folder)
        subprocess.run(["git", "archive", "-o", earlier / "source.tar", args.commit, "qcandle"], cwd=ROOT, check=True)
        with tarfile.open(earlier / "source.tar") as archive:
            archive.extractall(earlier, filter="data")
        print(f"{system.cpu_name()}. Medians of {args.rounds} rounds.\n")
        print(f"| Model | Measure | This checkout | {args.commit} | Ratio |\n|---|---|---|---|---|")
        for model in args.models:
            for source in (ROOT, earlier):  # compiles the kernels
                run(source, "bench", model, "-p", 32, "-n", 2, "-r", 1)
                run(source, "run", model, "-p", "Hello", "-n", 2)
            for name, measure in measures(model, args).items():
                pairs = [(measure(ROOT), measure(earlier)) for _ in range(args.rounds)]
                (new, old), ratio = map(median, zip(*pairs, strict=True)), median(a / b for a, b in pairs)
                print(f"| {model.stem} | {name} | {new:.1f} | {old:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
