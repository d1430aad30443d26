#!/usr/bin/env python3
"""Converts a Hugging Face checkpoint to GGUF, with the arguments of llama.cpp's convert_hf_to_gguf.py."""

import argparse
import sys

from qcandle.api.conversion import Conversion, names_folder
from qcandle.base.errors import QcandleError
from qcandle.cli import guarded
from qcandle.cli.convert import byte_count, finish
from qcandle.converter.plan import plan_types
from qcandle.loaders.json_file import read_json
from qcandle.loaders.locate import stable_folder
from qcandle.quant.formats import BF16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a folder of safetensors, or owner/repo")
    add("--outfile", help="a file or a folder, in which {ftype} or {FTYPE} is the type (default: the model's folder)")
    add("--outtype", default="auto", help="f32, f16, bf16, q8_0, any other mix, or auto: the checkpoint's 16-bit type")
    add("--model-name", help="the value of general.name")
    add("--metadata", metavar="FILE", help="a JSON object of GGUF keys to set")
    add("--mmproj", action="store_true", help="write the vision tower, and not the text model")
    add("--vocab-only", action="store_true", help="write no tensors")
    add("--split-max-size", type=byte_count, default=0, metavar="SIZE", help="write parts of this size, such as 2G")
    add("--dry-run", action="store_true", help="print the plan, and write nothing")
    add("--remote", action="store_true", help="write to the current folder; repositories need no flag")
    add("--verbose", "--use-temp-file", "--no-lazy", action="store_true", help="accepted, and not needed")
    args = parser.parse_args()

    conversion = Conversion.prepare(args.model, "F16" if args.outtype == "auto" else args.outtype)
    source = conversion.source
    if args.outtype == "auto" and any(tensor.format is BF16 for tensor in source.tensors.values()):
        conversion.mix, conversion.plan = "BF16", plan_types(source, "BF16")
    if args.mmproj:
        if not (tower := Conversion.of_tower(conversion.path, conversion.mix)):
            raise QcandleError(f"{args.model} has no vision tower that can be converted. Leave out --mmproj.")
        conversion, source = tower, tower.source
    if args.metadata:
        conversion.labels |= read_json(args.metadata)
    if args.model_name:
        conversion.labels["general.name"] = args.model_name
    if args.vocab_only:
        source.tensors = {}
    downloaded = args.remote or stable_folder(conversion.path) != conversion.path
    output = args.outfile or ("." if downloaded else str(conversion.path))
    for field in ("{}", "{ftype}", "{outtype}", "{FTYPE}", "{OUTTYPE}"):
        output = output.replace(field, conversion.mix if field.isupper() else conversion.mix.lower())
    if args.mmproj and names_folder(output):
        output = str(conversion.tower_path(output))
    finish(conversion, output, args.dry_run, args.split_max_size or None)


if __name__ == "__main__":
    sys.exit(guarded(main))
