"""`qcandle bench`"""

import argparse
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from qcandle.base import system
from qcandle.base.checks import checked_number, checked_threads
from qcandle.base.errors import QcandleError
from qcandle.base.report import size
from qcandle.base.version import VERSION
from qcandle.cli.options import add_model_options, load_model
from qcandle.jit import isa
from qcandle.measure.benchmark import Benchmark, Workload

_COLUMNS = {"model": 0, "size": 8, "device": 6, "threads": 7, "test": 22, "tokens/s": 15, "GB/s": 6}  # least widths
_LEAST = {"prompt_tokens": 0, "decode_tokens": 0, "depth": 0, "batch": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL")
    sweep = parser.add_argument_group("tests", "These and -t take lists, such as 0,4096. Every combination is run.")
    for flags, default, summary in (
        (("-p", "--prompt-tokens"), 512, "tokens to prefill; 0 skips the test"),
        (("-n", "--decode-tokens"), 128, "tokens to decode; 0 skips the test"),
        (("-d", "--depth"), 0, "tokens already in the context"),
        (("-b", "--batch"), 1, "sequences decoded together"),
    ):
        sweep.add_argument(*flags, type=integers, default=[default], metavar="N", help=f"{summary} ({default})")
    add = parser.add_argument
    add("-r", "--repetitions", type=int, default=5, metavar="N", help="timed runs of each test (5)")
    add("--profile", action="store_true", help="also time each op, against the ceiling that bounds it")
    add("--json", action="store_true", help="print a list of objects instead of Markdown")
    add_model_options(parser, threads=integers)


def integers(text: str) -> list[int]:
    return list(dict.fromkeys(map(int, text.split(","))))


def _workloads(args: argparse.Namespace) -> list[Workload]:
    checked_number("--repetitions", args.repetitions, int, 1)
    for name, least in _LEAST.items():
        checked_number("--" + name.replace("_", "-"), min(getattr(args, name)), int, least)
    workloads = []
    for depth in args.depth:
        workloads += [Workload("prefill", tokens, depth) for tokens in args.prompt_tokens if tokens]
        workloads += [Workload("decode", n, depth, batch) for n in args.decode_tokens if n for batch in args.batch]
    if not workloads:
        raise QcandleError("With -p 0 and -n 0 there is nothing to measure. Raise one of them.")
    return workloads


def _rows(args: argparse.Namespace, machine: dict[str, str]) -> Iterator[dict[str, Any]]:
    workloads, counts = _workloads(args), [checked_threads(count) for count in args.threads or [None]]
    for name, threads in itertools.product(args.models, counts):
        with load_model(argparse.Namespace(**vars(args) | {"threads": threads}), name) as model:
            if model.transcribes:
                raise QcandleError(f"{name} is a speech model, and reads no tokens. Time `qcandle transcribe` instead.")
            engine = model.engine_for("decoder") if model.reranks else model.engine
            for workload in workloads:
                benchmark = Benchmark(engine, workload)
                rate, stddev, read = benchmark.measure(args.repetitions)
                row = {"model": name, **vars(workload), "tokens_per_second": rate, "stddev": stddev}
                row |= {"gigabytes_per_second": read and read / 1e9, "threads": threads or system.default_threads()}
                row |= {"device": engine.backend.device, "file_bytes": model.file_bytes, **machine}
                if args.profile:
                    row["profile"] = [cost._asdict() for cost in benchmark.profile()]
                yield row


def _test(row: dict[str, Any]) -> str:
    batch, depth = f" x{row['sequences']}" * (row["sequences"] > 1), f" @{row['depth']}" * (row["depth"] > 0)
    return f"{row['test']} {row['tokens']}{batch}{depth}"


def _line(cells: Iterable[object], widths: Iterable[int]) -> str:
    escaped = (str(cell).replace("|", "\\|") for cell in cells)
    return "| " + " | ".join(cell.ljust(width) for cell, width in zip(escaped, widths, strict=True)) + " |"


def _header(widths: dict[str, int]) -> str:
    return _line(widths, widths.values()) + "\n" + _line(("-" * width for width in widths.values()), widths.values())


def _show_profile(row: dict[str, Any]) -> None:
    widths, total = {"op": 20, "ms": 9, "share": 6, "ceiling": 14}, sum(cost["seconds"] for cost in row["profile"])
    print(f"\n{Path(row['model']).name}, {_test(row)}, threads: {row['threads']}\n\n{_header(widths)}")
    for cost in row["profile"]:
        ceiling = f"{cost['share']:.0%} of {cost['bound']}" if cost["bound"] else ""
        cells = cost["label"], f"{1000 * cost['seconds']:.1f}", f"{cost['seconds'] / total:.1%}", ceiling
        print(_line(cells, widths.values()))


def run(args: argparse.Namespace) -> None:
    machine = {"cpu": system.cpu_name(), "isa": isa.current().name, "version": VERSION}
    if args.json:
        print(json.dumps(list(_rows(args, machine)), indent=2))
        return
    widths = _COLUMNS | {"model": max(5, *(len(Path(name).name) for name in args.models))}
    rows = list[dict[str, Any]]()
    for row in _rows(args, machine):
        if not rows:
            print("qcandle {version} on {cpu} ({isa})\n".format(**machine), _header(widths), sep="\n")
        rate, read = f"{row['tokens_per_second']:.1f} ± {row['stddev']:.1f}", row["gigabytes_per_second"]
        cells = Path(row["model"]).name, size(row["file_bytes"]), row["device"], row["threads"], _test(row), rate
        print(_line((*cells, f"{read:.1f}" if read else ""), widths.values()), flush=True)
        rows.append(row)
    for row in rows if args.profile else ():
        _show_profile(row)
