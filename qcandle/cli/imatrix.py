"""`qcandle imatrix`: an importance matrix for `convert --imatrix` or llama.cpp's llama-quantize."""

import argparse
import os
from itertools import islice
from pathlib import Path

from qcandle.base import report
from qcandle.cli import options, texts

TOKENS = 8192  # go through the model together


def add_arguments(parser: argparse.ArgumentParser) -> None:
    texts.add_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", default="imatrix.gguf", metavar="OUT", help="default: imatrix.gguf")
    add("--force", action="store_true", help="replace the output if it exists")
    add("--parse-special", action="store_true", help="read control tokens in the text as such")
    add("-t", "--threads", type=int, metavar="N", help="CPU threads (default: the physical cores)")
    add("-c", "--context", type=int, metavar="N", help="tokens in a chunk (512)")
    add("--tokenizer", metavar="PATH", help="take the tokenizer from this file, folder or repository")
    options.add_lora_option(add)
    options.add_legacy_options(parser)


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from qcandle.api import resolve
    from qcandle.calibration import imatrix, workers
    from qcandle.converter import writer

    texts.check(args, least_length=1)
    output = Path(os.path.expanduser(args.output))
    writer.check_output(output, [Path(os.path.expanduser(name)) for name in (args.model, args.file)], args.force)
    settings = {"norm_eps": args.norm_eps, "rope_base": args.rope_base}
    with workers.start(args.threads) as pool:
        file = resolve.open_model(
            args.model, args.tokenizer, args.threads, unquantized=True, lora=args.lora, **settings
        )
        chunks, count, length = texts.read(args, [file], args.parse_special)
        importance, done = imatrix.Importance(), 0
        with report.progress("Measuring", count) as advance:
            while batch := list(islice(chunks, max(1, TOKENS // length))):
                importance.gather(file, np.array(batch), pool, lambda share: advance(share * len(batch)))
                done += len(batch)
    importance.write(output, Path(args.file).name, done, length)
    print(output)
