"""qcandle against llama.cpp, alternately, on the same files and threads, with the machine's ceilings.

python bench/compare.py smol.gguf
python bench/compare.py smol.gguf -p 0 -d 4096
"""

import argparse
import json
from pathlib import Path
from statistics import median

import child
import peer

from qcandle.base import system
from qcandle.jit import isa
from qcandle.kernels.cpu import ceilings


def ours(flags: list) -> dict:
    return json.loads(child.qcandle("bench", *flags, "--device", "cpu", "--json").output)[0]


def theirs(flags: list, flash: str) -> float:
    avx2 = isa.current().name == "avx2" and isa.available()[0].name != "avx2"
    result = child.run(peer.tool("llama-bench", avx2), "-m", *flags, "-fa", flash, "-o", "json")
    return json.loads(result.output)[0]["avg_ts"]


def compare(model: str, test: str, args: argparse.Namespace) -> str:
    """A table row. The peer's better flash-attention setting is found first."""
    prefill = test == "prefill"
    flags = [model, "-p", args.p * prefill, "-n", args.n * (not prefill), "-d", args.d, "-t", args.t, "-r", args.r]
    trials = {flash: theirs(flags, flash) for flash in ("off", "on")}
    flash, rounds = max(trials, key=trials.__getitem__), []
    for number in range(args.rounds):
        result = ours(flags)
        rate, read = result["tokens_per_second"], result["gigabytes_per_second"] or 0
        share = 0 if prefill else read * 1e9 / ceilings.read_rate(args.t)  # measured each round, since it drifts
        peer_rate = theirs(flags, flash) if number else trials[flash]
        rounds.append((rate, peer_rate, rate / peer_rate, read, share))
    rate, peer_rate, ratio, read, share = map(median, zip(*rounds, strict=True))
    work = f"{test} {args.p if prefill else args.n}" + f" at depth {args.d}" * (args.d > 0)
    traffic = "" if prefill else f"{read:.1f} ({share:.0%})"
    return f"| {Path(model).stem} | {work} | {rate:.1f} | {peer_rate:.1f} | {flash} | {ratio:.2f} | {traffic} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("-p", type=int, default=512, help="tokens to prefill; 0 skips it")
    parser.add_argument("-n", type=int, default=128, help="tokens to decode; 0 skips it")
    parser.add_argument("-d", type=int, default=0, help="context depth")
    parser.add_argument("-t", type=int, default=system.default_threads(), help="threads")
    parser.add_argument("-r", type=int, default=1, help="timed runs within a round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{system.cpu_name()}, {isa.current().name}, {args.t} threads. Medians of {args.rounds} rounds.")
    read, operations = ceilings.read_rate(args.t), ceilings.operation_rate(args.t)
    print(f"Ceilings: read {read / 1e9:.1f} GB/s, int8 {operations / 1e9:.0f} GOP/s\n")
    print("| Model | Work | qcandle | llama.cpp | Its flash attention | Ratio | GB/s (of the ceiling) |")
    print("|---|---|---|---|---|---|---|")
    for model in args.models:
        for test in ["prefill"] * (args.p > 0) + ["decode"] * (args.n > 0):
            print(compare(model, test, args), flush=True)


if __name__ == "__main__":
    main()
