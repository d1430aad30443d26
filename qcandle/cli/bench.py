"""`qcandle bench`"""

import argparse
import json
from pathlib import Path
from typing import Any

from qcandle.base import system
from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError
from qcandle.cli.options import add_model_options, load_model
from qcandle.measure.benchmark import Benchmark, Workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL")
    add("-p", "--prompt-tokens", type=int, default=512, metavar="N", help="tokens to prefill; 0 skips the test (512)")
    add("-n", "--decode-tokens", type=int, default=128, metavar="N", help="tokens to decode; 0 skips the test (128)")
    add("-d", "--depth", type=int, default=0, metavar="N", help="tokens already in the context (0)")
    add("-b", "--batch", type=int, default=1, metavar="N", help="sequences decoded together (1)")
    add("-r", "--repetitions", type=int, default=5, metavar="N", help="timed runs of each test (5)")
    add("--profile", action="store_true", help="also time each op, against the ceiling that bounds it")
    add("--json", action="store_true", help="print a list of objects")
    add_model_options(parser)


def _workloads(args: argparse.Namespace) -> list[Workload]:
    for name, least in (("prompt_tokens", 0), ("decode_tokens", 0), ("depth", 0), ("batch", 1), ("repetitions", 1)):
        checked_number("--" + name.replace("_", "-"), getattr(args, name), int, least)
    both = (
        Workload("prefill", args.prompt_tokens, args.depth),
        Workload("decode", args.decode_tokens, args.depth, args.batch),
    )
    if not any(workload.tokens for workload in both):
        raise QcandleError("With -p 0 and -n 0 there is nothing to measure. Raise one of them.")
    return [workload for workload in both if workload.tokens]


def _show(row: dict[str, Any], width: int) -> None:
    test = (
        f"{row['test']} {row['tokens']}"
        + f" x{row['sequences']}" * (row["sequences"] > 1)
        + f" @{row['depth']}" * (row["depth"] > 0)
    )
    read = f"{row['gigabytes_per_second']:.1f}" if row["gigabytes_per_second"] else "-"
    rate = f"{row['tokens_per_second']:.1f} ± {row['stddev']:.1f}"
    print(
        f"{Path(row['model']).name:{width}}  {row['device']:10} {row['threads']:7}  {test:20} {rate:>17} {read:>7}",
        flush=True,
    )
    for cost in row.get("profile", ()):
        share = cost["seconds"] / sum(each["seconds"] for each in row["profile"])
        limit = f"{cost['share']:4.0%} of the {cost['bound']} ceiling" if cost["bound"] else ""
        print(f"    {cost['label']:20} {1000 * cost['seconds']:9.1f} ms {share:6.1%}  {limit}".rstrip())


def run(args: argparse.Namespace) -> None:
    workloads, rows = _workloads(args), list[dict[str, Any]]()
    width = max(5, *(len(Path(name).name) for name in args.models))
    for name in args.models:
        with load_model(args, name) as model:
            for workload in workloads:
                benchmark = Benchmark(model.engine_for("decoder") if model.reranks else model.engine, workload)
                rate, stddev, read = benchmark.measure(args.repetitions)
                row = {"model": name, **vars(workload), "tokens_per_second": rate, "stddev": stddev}
                row |= {
                    "gigabytes_per_second": read and read / 1e9,
                    "threads": args.threads or system.default_threads(),
                }
                row |= {"device": model.engine.backend.device}
                if args.profile:
                    row["profile"] = [cost._asdict() for cost in benchmark.profile()]
                if not args.json:
                    if not rows:
                        print(f"{'model':{width}}  {'device':10} threads  {'test':20} {'tokens/s':>17} {'GB/s':>7}")
                    _show(row, width)
                rows.append(row)
    if args.json:
        print(json.dumps(rows, indent=2))
