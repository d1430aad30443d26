"""Running from mapped pages: against the usual load, and against llama.cpp under a memory limit.

python bench/mapped.py smol.gguf
python bench/mapped.py experts.gguf --limit 0.6

A limit needs Linux, and the right to make a control group below this process's own.
"""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import child
import peer
from release import compare

from qcandle.api.loaded import load_model
from qcandle.base import cache, system
from qcandle.measure.benchmark import Benchmark, Workload


def against_usual(model: Path, rounds: int) -> None:
    def first_token(flag: str) -> float:
        return 1e3 * child.qcandle("run", model, "-p", "Hi", "-n", 1, "--device", "cpu", flag).first_output_seconds

    with load_model(model, "cpu", mmap=True) as mapped, load_model(model, "cpu", mmap=False) as usual:
        for workload in (Workload("prefill", 128), Workload("decode", 16)):
            rates = (Benchmark(loaded.engine, workload).rate for loaded in (mapped, usual))
            print(f"| {model.stem} | {workload.test}, tokens/s | {compare(*rates, rounds)} |", flush=True)
    times = compare(lambda: first_token("--mmap"), lambda: first_token("--no-mmap"), rounds)
    print(f"| {model.stem} | first token, ms | {times} |", flush=True)


@contextlib.contextmanager
def memory_limit(size: int) -> Iterator[list[object]]:
    """Yields what to put before a command. The limit covers the file pages that the command reads in."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    controller, setting = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    group = Path("/sys/fs/cgroup", controller, groups[controller].lstrip("/"), f"qcandle-{os.getpid()}")
    group.mkdir()
    try:
        (group / setting).write_text(str(size))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
    finally:
        group.rmdir()


def against_peer(model: Path, share: float, rounds: int) -> None:
    """Every run starts with no page cached. llama.cpp's own repacking would not fit, so it is turned off."""
    load_model(model, "cpu", mmap=True).close()
    files = [model, *cache.folder().glob(f"repacked/*-{cache.path_digest(model)}-*")]

    def rate(command: list[object], key: str) -> float:
        for path in files:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with memory_limit(int(share * model.stat().st_size)) as limited:
            return json.loads(child.run(*limited, *command).output)[0][key]

    for test, prompt, tokens in (("prefill", 256, 0), ("decode", 0, 64)):
        flags = [model, "-p", prompt, "-n", tokens, "-r", 1, "-t", system.default_threads()]
        ours = [sys.executable, "-m", "qcandle", "bench", *flags, "--device", "cpu", "--json"]
        theirs = [peer.tool("llama-bench"), "-m", *flags, "--repack", 0, "-o", "json"]
        rates = compare(partial(rate, ours, "tokens_per_second"), partial(rate, theirs, "avg_ts"), rounds)
        print(f"| {model.stem} | {test}, tokens/s | {rates} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--limit", type=float, metavar="SHARE", help="of the file's size")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(f"{system.cpu_name()}. Medians of {args.rounds} rounds.\n")
    print(f"| Model | Measure | Mapped | {'llama.cpp' if args.limit else 'Usual'} | Ratio (quartiles) |")
    print("|---|---|---|---|---|")
    for model in args.models:
        if args.limit:
            against_peer(model, args.limit, args.rounds)
        else:
            against_usual(model, args.rounds)


if __name__ == "__main__":
    main()
