#!/usr/bin/env python3
"""Converts a GGML, GGMF or GGJT file to GGUF, with the arguments of llama.cpp's convert_llama_ggml_to_gguf.py."""

import argparse
import sys
from pathlib import Path

from qcandle.api.conversion import Conversion
from qcandle.cli import guarded
from qcandle.cli.convert import finish
from qcandle.loaders.json_file import read_json


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-i", "--input", type=Path, required=True)
    add("-o", "--output", required=True)
    add("--name", help="the value of general.name")
    add("--desc", help="the value of general.description")
    add("--eps", type=float, help="the norm epsilon: 1e-6 for Llama 1, 1e-5 for Llama 2 (default: 5e-6)")
    add("-c", "--context-length", type=int, help="2048 (default) for Llama 1, 4096 for Llama 2")
    add("--rope-base", type=float, help="default: 10000; 1e6 for Code Llama")
    add("-m", "--model-metadata-dir", type=Path, help="take those three from its config.json, and its tokenizer")
    add("--vocab-dir", type=Path, help="take the tokenizer from this folder")
    add("--gqa", "--vocabtype", help="accepted, and not needed: the shapes and the files tell")
    add("--verbose", action="store_true", help="accepted, and not needed")
    args = parser.parse_args()

    config = read_json(args.model_metadata_dir / "config.json") if args.model_metadata_dir else {}
    conversion = Conversion.prepare(
        args.input,
        "COPY",
        tokenizer=args.vocab_dir or args.model_metadata_dir,
        context=config.get("max_position_embeddings") if args.context_length is None else args.context_length,
        norm_eps=config.get("rms_norm_eps") if args.eps is None else args.eps,
        rope_base=config.get("rope_theta") if args.rope_base is None else args.rope_base,
    )
    given = {"general.name": args.name, "general.description": args.desc}
    conversion.source.metadata |= {key: value for key, value in given.items() if value}
    finish(conversion, args.output)


if __name__ == "__main__":
    sys.exit(guarded(main))
