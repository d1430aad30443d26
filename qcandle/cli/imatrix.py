"""`qcandle imatrix`: an importance matrix for `convert --imatrix` or llama.cpp's llama-quantize."""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from qcandle.base import report
from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError
from qcandle.cli import options

if TYPE_CHECKING:
    from qcandle.calibration.samples import Sample
    from qcandle.loaders.model_file import ModelFile

TOKENS = 8192  # go through the model together


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "An encoder or T5 reads each line of -f as one chunk. For Whisper, -f is a recording or a folder."
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file, a folder of safetensors, or owner/repo[:QUANT]")
    add("-f", "--file", required=True, metavar="TEXT", help="a text file, run in chunks of 512 tokens, or of --context")
    add("--chunks", type=int, metavar="N", help="use only the first N chunks")
    add("-o", "--output", default="imatrix.gguf", metavar="OUT", help="default: imatrix.gguf")
    add("--force", action="store_true", help="replace the output if it exists")
    add("--parse-special", action="store_true", help="read control tokens in the text as such")
    add("-t", "--threads", type=int, metavar="N", help="CPU threads (default: the physical cores)")
    add("-c", "--context", type=int, metavar="N", help="tokens in a chunk (512)")
    add("--tokenizer", metavar="PATH", help="take the tokenizer from this file, folder or repository")
    options.add_lora_option(add)
    options.add_legacy_options(parser)


def _count(name: str, items: Callable[[], Iterator]) -> int:
    """0 for a pipe, which can be read only once."""
    path = Path(name).expanduser()
    return sum(1 for _ in items()) if path.is_file() or path.is_dir() else 0


def _samples(args: argparse.Namespace, file: "ModelFile") -> tuple[Iterator["Sample"], int, int]:
    """Also their number, or 0 if it is not known, and the most tokens in one."""
    from qcandle import models
    from qcandle.calibration import inputs
    from qcandle.calibration.samples import Sample
    from qcandle.measure import texts
    from qcandle.text.chunks import LENGTH
    from qcandle.text.tokenizer import Tokenizer

    if inputs.continues_text(file):
        length, tokenizer = texts.chunk_length([file], args.context), Tokenizer(file.metadata)
        chunks = partial(texts.read, args.file, tokenizer, length, args.chunks, args.parse_special)
        return map(Sample, chunks()), _count(args.file, chunks), length
    model, hears = models.identify(file), models.task(file) == "transcribe"
    length = model.encoder_context or min(args.context or LENGTH, model.context)

    def items() -> Iterator:
        return islice((inputs.windows if hears else inputs.lines)(args.file, length), args.chunks)

    count = _count(args.file, items)
    if hears:
        return inputs.transcribed(file, items(), args.threads), count, length
    samples = inputs.encoded(file, items(), length)
    return inputs.answered(file, samples, 0, args.threads) if model.encoder_decoder else samples, count, length


def run(args: argparse.Namespace) -> None:
    from qcandle.api import resolve
    from qcandle.calibration import imatrix, workers
    from qcandle.calibration.samples import batches
    from qcandle.converter import writer
    from qcandle.measure import texts

    for flag, value in (("--chunks", args.chunks), ("--context", args.context)):
        checked_number(flag, value, int, 1, (1 << 31) - 1, optional=True)
    texts.paths(args.file)
    output = Path(os.path.expanduser(args.output))
    writer.check_output(output, [Path(os.path.expanduser(name)) for name in (args.model, args.file)], args.force)
    settings = {"norm_eps": args.norm_eps, "rope_base": args.rope_base}
    with workers.start(args.threads) as pool:
        file = resolve.open_model(
            args.model, args.tokenizer, args.threads, unquantized=True, lora=args.lora, **settings
        )
        samples, count, length = _samples(args, file)
        if not (first := next(samples, None)):
            raise QcandleError(f"{args.file} is empty. Give the model's typical inputs with -f.")
        importance, done = imatrix.Importance(), 0
        with report.progress("Measuring", count) as advance:
            for batch in batches(chain([first], samples), TOKENS):
                importance.gather(file, batch, pool, lambda share: advance(share * len(batch)))  # noqa: B023
                done += len(batch)
    importance.write(output, Path(args.file).name, done, length)
    print(output)
