"""`qcandle convert`."""

import argparse
import re
from dataclasses import fields
from typing import TYPE_CHECKING

from qcandle.base.report import log, size
from qcandle.calibration.recipe import DEFAULT_TOKENS, Recipe
from qcandle.cli.listing import table
from qcandle.cli.options import add_legacy_options, add_lora_option
from qcandle.converter.mixes import MIXES, mix_named

if TYPE_CHECKING:
    from qcandle.api.conversion import Conversion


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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a GGUF, GGML or llama2.c file, safetensors, a PEFT adapter, or owner/repo")
    add("-q", "--quant", action="append", help=f"one or more of {', '.join(MIXES)} (default: Q4_K_M)")
    add("-o", "--output", metavar="OUT", help="a file or a folder (default: ./NAME-QUANT.gguf)")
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
    add = parser.add_argument_group("better quality at the same size").add_argument
    add("--calibrate", action="store_true", help="run the model on text, and quantize to keep its outputs; slow")
    add("--calibration-text", metavar="FILE", help="calibrate on this text, and not on generated text")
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
    from qcandle.api.conversion import Conversion, names_folder, summary

    settings = {name: getattr(args, name) for name in ("context", "norm_eps", "rope_base", "lora", "base")}
    recipe = Recipe(**{field.name: getattr(args, field.name) for field in fields(Recipe)})
    asked = [mix_named(name) for names in args.quant or () for name in names.split(",")]
    mixes: list[str | None] = list(dict.fromkeys(asked))
    if len(mixes) > 1 and not names_folder(args.output):
        mixes = [asked[-1]]
        log.warning("%s is one file, so only %s is written. For a file each, give -o FOLDER/.", args.output, *mixes)
    conversions = [
        Conversion.prepare(args.source, mix, dict(args.tensor_type), args.tokenizer, recipe=recipe, **settings)
        for mix in mixes or [None]
    ]
    for later in () if args.dry_run else conversions[1:]:  # before any work
        later.check_output(later.lay_out(args.output, args.split_size), args.force)
    while conversions:  # each lets go of its calibrated tensors before the next
        tower = conversions[0].tower(args.output, args.mmproj_type, args.force)
        finish(conversions.pop(0), args.output, args.dry_run, args.split_size, args.threads, args.force)
        if tower and args.dry_run:
            print(f"Would write {summary(tower[1])}")
        elif tower:
            tower[0].write(tower[1], args.threads, args.force)


def finish(
    conversion: "Conversion",
    output: str | None,
    dry_run: bool = False,
    split_size: int | None = None,
    threads: int | None = None,
    overwrite: bool = True,
) -> None:
    """Writes the file and prints its path, or prints the plan."""
    from qcandle.api.conversion import summary

    conversion.calibrate(output, split_size, threads, overwrite, dry_run)
    parts = conversion.lay_out(output, split_size)
    if dry_run:
        rows = [
            (name, list(new.shape), conversion.source.tensors[name].format, new.format, size(new.nbytes))
            for name, new in conversion.result().tensors.items()
        ]
        print(table([("tensor", "shape", "from", "to", "size"), *rows]), f"Would write {summary(parts)}", sep="\n")
    else:
        print(conversion.write(parts, threads, overwrite))
