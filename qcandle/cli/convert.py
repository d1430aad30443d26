"""`qcandle convert`."""

import argparse
import re
from dataclasses import fields
from typing import TYPE_CHECKING

from qcandle.base.report import size
from qcandle.calibration.recipe import DEFAULT_TOKENS, Recipe
from qcandle.cli.listing import table
from qcandle.cli.options import add_legacy_options, add_lora_option, text_argument
from qcandle.converter.mixes import MIXES

if TYPE_CHECKING:
    from qcandle.api.conversion import Conversion
    from qcandle.api.publishing import Publication

_OPTIONS = (
    *("split_size", "threads", "mmproj_type", "report", "report_text"),
    *("tokenizer", "context", "norm_eps", "rope_base", "lora", "base"),
)


def byte_count(text: str) -> int:
    """`2GB`, `2g`, `1.5 GiB` or `500000`."""
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def tensor_type(text: str) -> tuple[str, str]:
    pattern, _, name = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"{text!r} is not REGEX=TYPE, such as ffn_down=Q6_K")
    return pattern, name


def key_value(text: str) -> tuple[str, str]:
    key, equals, value = text_argument(text).partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE, such as general.author=Ada")
    return key.strip(), value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a GGUF, GGML or llama2.c file, safetensors, a PEFT adapter, or owner/repo")
    add("-q", "--quant", action="append", help=f"one or more of {', '.join(MIXES)} (default: Q4_K_M)")
    add("-o", "--output", metavar="OUT", help="a file, or a folder for several mixes (default: ./NAME-QUANT.gguf)")
    add("--force", action="store_true", help="replace the output if it exists")
    add("--tensor-type", type=tensor_type, action="append", default=[], metavar="REGEX=TYPE",
        help="the type of the matrices whose names contain REGEX; repeatable, and the first match decides")  # fmt: skip
    add("--split-size", type=byte_count, metavar="SIZE", help="write parts of this size, such as 2GB")
    add("--dry-run", action="store_true", help="print each tensor's type and the size, and write nothing")
    add("-t", "--threads", type=int, metavar="N", help="CPU threads (default: the physical cores)")
    add("--tokenizer", metavar="PATH", help="take the tokenizer from this file, folder or repository")
    add_lora_option(add, "merge")
    add(
        "--mmproj-type",
        metavar="TYPE",
        help="of the vision tower, which gets a file of its own (default: Q8_0), or none",
    )
    add("--base", metavar="MODEL", help="if SOURCE is an adapter, its base model (default: the one that it names)")
    add = parser.add_argument_group("publishing").add_argument
    add("--report", action="store_true", help="compare the files with the source, and write README.md and a chart")
    add("--report-text", action="append", metavar="FILE", help="report on this text, not the built-in; repeatable")
    add("--name", type=text_argument, help="the model's name, in its metadata and in its files' names")
    add("--chat-template", metavar="NAME|FILE", help="store this template: chatml, llama3 and so on, or a Jinja file")
    add("--metadata", type=key_value, action="append", default=[], metavar="KEY=VALUE",
        help="set a GGUF key, such as general.author=Ada, or with no value remove it; repeatable")  # fmt: skip
    add = parser.add_argument_group("better quality at the same size").add_argument
    add("--calibrate", action="store_true", help="run the model on text, and quantize to keep its outputs; slow")
    add("--calibration-text", metavar="FILE", help="calibrate on this text, and not on generated text")
    add("--calibration-audio", metavar="PATH", help="for Whisper: a recording, or a folder of them")
    default = "{} to {}, by the model's width".format(*DEFAULT_TOKENS)
    add("--calibration-tokens", type=int, metavar="N", help=f"more are slower and a little better (default: {default})")
    add("--seed", type=int, metavar="N", help="for the calibration text that the model generates (default: 0)")
    add(
        "--target-size", type=byte_count, metavar="SIZE", help="calibrate, and choose the types that fit, such as 900MB"
    )
    add("--bits", type=float, metavar="X", help="the same, for this many bits per weight")
    add("--imatrix", metavar="FILE", help="weight errors by an importance matrix: faster, but not as good")
    add_legacy_options(parser).add_argument("-c", "--context", type=int, metavar="N", help="the trained context")


def run(args: argparse.Namespace) -> None:
    from qcandle.api.publishing import Publication
    from qcandle.converter.edits import Argument, Edits

    options = {name: getattr(args, name) for name in _OPTIONS}
    options["recipe"] = Recipe(**{field.name: getattr(args, field.name) for field in fields(Recipe)})
    metadata = {key: Argument(value) if value else None for key, value in args.metadata}
    options |= {"edits": Edits(args.name, args.chat_template, metadata), "tensor_types": dict(args.tensor_type)}
    _carry_out(
        Publication.prepare(args.source, args.output, args.quant or (), overwrite=args.force, **options), args.dry_run
    )


def finish(
    conversion: "Conversion",
    output: str | None,
    dry_run: bool = False,
    split_size: int | None = None,
    threads: int | None = None,
) -> None:
    """For the scripts in convert/, which replace their output."""
    from qcandle.api.publishing import Publication

    _carry_out(Publication([conversion], output, split_size, threads, overwrite=True), dry_run)


def _carry_out(publication: "Publication", dry_run: bool) -> None:
    """Writes the files and prints the models' paths, or prints the plans."""
    from qcandle.api.conversion import summary

    if not dry_run:
        print(*publication.write(), sep="\n")
        return
    publication.calibrate(dry_run=True)
    for conversion, parts in zip(publication.conversions, publication.lay_out(), strict=True):
        rows = [
            (name, list(new.shape), conversion.source.tensors[name].format, new.format, size(new.nbytes))
            for name, new in conversion.result().tensors.items()
        ]
        print(table([("tensor", "shape", "from", "to", "size"), *rows]), f"Would write {summary(parts)}", sep="\n")
    for parts in publication.new_towers():
        print(f"Would write {summary(parts)}")
    if publication.report:
        print(f"Would write {publication.report.card}")
