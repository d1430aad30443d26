"""`qcandle batch`: answers a file of requests in OpenAI's batch format, and resumes where it was stopped."""

import argparse
import contextlib
import importlib.util
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qcandle.base import cache
from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError
from qcandle.base.report import log, progress
from qcandle.cli import options

if TYPE_CHECKING:
    from qcandle.batch.rows import Line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file, a folder of safetensors, or owner/repo[:QUANT]")
    add("-i", "--input", type=Path, required=True, metavar="IN.jsonl", help="one request on each line")
    add("-o", "--output", type=Path, required=True, metavar="OUT.jsonl", help="one row for each; resumed if it exists")
    add("--parallel", type=int, default=8, metavar="N", help="sequences decoded together (default: 8)")
    options.add_generation_options(parser, schema=False)
    options.add_template_options(parser)
    options.add_model_options(parser)
    options.add_cluster_options(parser, replicas=True)


def run(args: argparse.Namespace) -> None:
    if missing := [name for name in ("starlette", "prometheus_client") if not importlib.util.find_spec(name)]:
        raise QcandleError(f"A batch needs {' and '.join(missing)}. Run: pip install 'qcandle[server]'")
    from qcandle.batch.output import open_output
    from qcandle.batch.rows import count_lines, read_lines

    changes, source, target = options.setting_changes(args), args.input.expanduser(), args.output.expanduser()
    checked_number("--parallel", args.parallel, int, 1)
    options.cluster_job(args, args.model)  # a wrong flag fails now
    total = count_lines(source)
    if target.exists() and target.samefile(source):
        raise QcandleError(f"{target} is also the input. Choose another -o.")
    identity = _identity(args, changes)
    with open_output(target) as output:
        lines = output.resume(read_lines(source, identity))
        if output.rows:
            log.info("%s already has %d of the %d rows.", target, output.rows, total)
        if output.rows < total:
            rows = _answers(args, changes, lines)
            with contextlib.closing(rows), progress("Answering", total - output.rows) as advance:
                for row in rows:
                    output.write(row)
                    advance(1)
    say = log.warning if output.errors else log.info
    say("%s has %d answers and %d error rows.", target, output.rows - output.errors, output.errors)


def _identity(args: argparse.Namespace, changes: dict[str, Any]) -> str:
    """Of what decides the answers, so that a resumed file is all from one model with one set of flags."""
    from qcandle.api.resolve import open_model

    file = open_model(
        args.model, args.tokenizer, args.threads, lora=args.lora, norm_eps=args.norm_eps, rope_base=args.rope_base
    )
    given = {name: value for name, value in changes.items() if value is not None}
    return cache.digest(file.fingerprint(), ascii([sorted(given.items()), args.chat_template, args.template_arg]))


def _answers(
    args: argparse.Namespace, changes: dict[str, Any], lines: "Iterator[Line]"
) -> Generator[bytes, None, None]:
    from qcandle.batch.answering import Answerer

    if (job := options.cluster_job(args, args.model)) and job.replicated:
        job = job.joined()
        from qcandle.cluster import data

        yield from data.answer(job, changes, lines)
        return
    with (
        options.load_model(args, args.model) as model,
        contextlib.closing(Answerer(model, changes, args.parallel)) as answerer,
    ):
        yield from answerer.answer(lines)
