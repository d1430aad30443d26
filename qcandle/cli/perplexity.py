"""`qcandle perplexity`: how well models predict a text, and how far they are from a reference."""

import argparse
import json
from typing import Any

from qcandle.base.errors import QcandleError, SettingError
from qcandle.base.report import size
from qcandle.cli import options
from qcandle.cli.listing import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a model file, a folder of safetensors, or owner/repo[:QUANT]")
    add("-f", "--file", action="append", metavar="TEXT",
        help="a text file, run in chunks of 512 tokens or of --context; repeatable (default: built-in)")  # fmt: skip
    add("--chunks", type=int, metavar="N", help="use only the first N chunks of each text")
    add("--reference", metavar="MODEL", help="the original to compare with; safetensors stay unquantized")
    add("--json", action="store_true", help="print a JSON object, or a list of them for several models")
    options.add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    from qcandle.api.evaluation import perplexity

    settings = {name: value for name, value in vars(args).items() if name not in ("models", "file", "json")}
    try:
        results = perplexity(list(args.models), args.file, **settings)
    except SettingError as error:
        raise QcandleError(f"--{error}") if error.name in ("chunks", "context") else error from None
    if args.json:
        print(json.dumps(results if len(results) > 1 else results[0]))
    else:
        print(_comparison(results) if len(results) > 1 else table([*_figures(results[0]).items(), _scored(results[0])]))


def _figures(result: dict[str, Any]) -> dict[str, str]:
    def with_error(key: str, digits: int) -> str:
        return f"{result[key]:.{digits}f} +/- {result[key + '_error']:.{digits}f}"

    figures = {"Perplexity": with_error("perplexity", 4)}
    if "kl_divergence" in result:
        figures |= {
            "Reference's perplexity": with_error("reference_perplexity", 4),
            "KL divergence, mean": with_error("kl_divergence", 5),
            "KL divergence, 99th percentile": f"{result['kl_divergence_p99']:.3g}",
            "Same top token": f"{result['top_token_agreement']:.1%}",
        }
    return figures


def _scored(result: dict[str, Any]) -> tuple[str, str]:
    return "Tokens scored", f"{result['tokens']:,} in {result['chunks']:,} chunks of {result['context']}"


def _comparison(results: list[dict[str, Any]]) -> str:
    """A row for each model, and below them what all have in common."""
    rows = [{"Model": each["model"], "Size": size(each["file_bytes"])} | _figures(each) for each in results]
    common = {name: row.pop(name) for row in rows for name in ["Reference's perplexity"] if name in row}
    above = table([list(rows[0]), *(list(row.values()) for row in rows)])
    return f"{above}\n\n{table([*common.items(), _scored(results[0])])}"
