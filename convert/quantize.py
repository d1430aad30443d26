#!/usr/bin/env python3
"""Quantizes a GGUF file, with the arguments of llama.cpp's llama-quantize."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from qcandle.api.conversion import Conversion
from qcandle.base.errors import QcandleError
from qcandle.base.text_files import read_text
from qcandle.calibration.recipe import Recipe
from qcandle.cli import guarded
from qcandle.cli.convert import finish, tensor_type
from qcandle.converter import mixes
from qcandle.loaders import gguf
from qcandle.quant.formats import writable

_NUMBERED = {str(number): mix for mix, number in reversed(mixes.FILE_TYPES.items())}


def key_value(text: str) -> tuple[str, Any]:
    match = re.fullmatch(r"(.+?)=(?:(int|float|str):(.*)|(bool):(true|false))", text, re.DOTALL)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=TYPE:VALUE, with the type int, float, bool or str")
    if match[4]:
        return match[1], match[5] == "true"
    return match[1], {"int": int, "float": float, "str": str}[match[2]](match[3])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, usage="%(prog)s [options] INPUT [OUTPUT] TYPE [THREADS]")
    add = parser.add_argument
    add("input")
    add("rest", nargs="+", metavar="TYPE", help=f"{', '.join(mixes.MIXES)}, or llama.cpp's number for one")
    add("--allow-requantize", action="store_true", help="accept an input that is already quantized")
    add("--leave-output-tensor", action="store_true", help="keep the type of output.weight")
    add("--pure", action="store_true", help="give every matrix the same type")
    add("--imatrix", metavar="FILE", help="an importance matrix, in GGUF or the older .dat")
    add(
        "--include-weights", action="append", default=[], metavar="TEXT", help="use it only for names that contain this"
    )
    add("--exclude-weights", action="append", default=[], metavar="TEXT", help="do not use it for those")
    add("--output-tensor-type", metavar="TYPE")
    add("--token-embedding-type", metavar="TYPE")
    add("--tensor-type", type=tensor_type, action="append", default=[], metavar="REGEX=TYPE")
    add("--tensor-type-file", type=Path, metavar="FILE", help="REGEX=TYPE entries, separated by white space")
    add("--override-kv", type=key_value, action="append", default=[], metavar="KEY=TYPE:VALUE")
    add("--keep-split", action="store_true", help="write about as many parts as the input has")
    add("--dry-run", action="store_true", help="print the plan, and write nothing")
    args = parser.parse_intermixed_args()
    threads = args.rest.pop() if len(args.rest) > 1 and args.rest[-1].isdecimal() and _is_type(args.rest[-2]) else 0
    if len(args.rest) > 2:
        parser.error("give INPUT [OUTPUT] TYPE [THREADS]")
    args.threads, args.type = int(threads) or None, _NUMBERED.get(args.rest[-1], args.rest[-1])
    args.output = args.rest[0] if len(args.rest) == 2 else None
    if args.tensor_type_file:
        try:
            args.tensor_type += map(tensor_type, read_text(args.tensor_type_file).split())
        except argparse.ArgumentTypeError as error:
            parser.error(f"{args.tensor_type_file}: {error}")
    return args


def _is_type(word: str) -> bool:
    return word in _NUMBERED or mixes.canonical(word) in map(mixes.canonical, mixes.MIXES)


def main() -> None:
    args = parse()
    conversion = Conversion.prepare(
        args.input, args.type, dict(args.tensor_type), recipe=Recipe(args.imatrix), pure=args.pure
    )
    conversion.importance = {
        name: weights
        for name, weights in conversion.importance.items()
        if any(part in name for part in args.include_weights or [""])
        and not any(part in name for part in args.exclude_weights)
    }
    tensors, plan = conversion.source.tensors, conversion.plan
    output = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    for name, format in ((output, args.output_tensor_type), ("token_embd.weight", args.token_embedding_type)):
        if format and name in tensors:
            plan[name] = mixes.fitting_format(writable(format), tensors[name].columns)
    if args.leave_output_tensor and "output.weight" in tensors:
        plan["output.weight"] = tensors["output.weight"].format
    if not args.allow_requantize and any(t.format.block > 1 and t.format != plan[n] for n, t in tensors.items()):
        raise QcandleError(f"{args.input} is already quantized. Pass --allow-requantize to accept the further loss.")
    conversion.labels |= dict(args.override_kv)

    path = args.output or str(conversion.path.with_name(f"ggml-model-{conversion.mix}.gguf"))
    split_size = None
    if args.keep_split:
        sizes = [tensor.nbytes for tensor in conversion.result().tensors.values()]
        split_size = (
            sum(sizes) // len(gguf.parts(conversion.path)) + max(sizes, default=0) + gguf.ALIGNMENT * len(sizes)
        )
    finish(conversion, path, args.dry_run, split_size, args.threads)


if __name__ == "__main__":
    sys.exit(guarded(main))
