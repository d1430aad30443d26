"""`qcandle perplexity`: how well a model predicts a text, and how far it is from a reference."""

import argparse
import contextlib
import json

from qcandle.base import report
from qcandle.base.errors import QcandleError
from qcandle.cli import options, texts
from qcandle.cli.listing import table
from qcandle.program.state import KVType


def add_arguments(parser: argparse.ArgumentParser) -> None:
    texts.add_arguments(parser)
    parser.add_argument(
        "--reference", metavar="MODEL", help="the original to compare with; safetensors stay unquantized"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options.add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    from qcandle import models
    from qcandle.api import resolve
    from qcandle.measure import perplexity
    from qcandle.runtime.devices import create_engine

    texts.check(args, least_length=3)
    settings = {"norm_eps": args.norm_eps, "rope_base": args.rope_base}
    files = [resolve.open_model(args.model, args.tokenizer, args.threads, lora=args.lora, **settings)]
    if args.reference is not None:
        reference = resolve.open_model(args.reference, threads=args.threads, unquantized=True)
        if reference.metadata.get("tokenizer.ggml.tokens") and not files[0].shares_tokens(reference):
            raise QcandleError(f"{args.reference} and {args.model} have different tokens. Compare forms of one model.")
        files.append(reference)
    chunks, count, length = texts.read(args, files)
    tally = perplexity.Tally()
    with contextlib.ExitStack() as stack:
        engines = []
        where = {"device": args.device, "threads": args.threads, "gpu_layers": args.gpu_layers}
        where["cpu_experts"] = args.cpu_experts
        for file in files:
            kv_type: KVType = args.kv_type if file is files[0] else "f16"
            engines.append(create_engine(*models.build(file, length), kv_type=kv_type, **where))
            stack.callback(engines[-1].close)
        advance = stack.enter_context(report.progress("Scoring", count))
        for chunk in chunks:
            tally.add(chunk, *(perplexity.scored_logits(engine, chunk) for engine in engines))
            advance(1)
    result = tally.result()
    print(json.dumps({"model": args.model, "context": length} | result) if args.json else _listing(result, length))


def _listing(result: dict[str, float], length: int) -> str:
    def with_error(key: str, digits: int) -> str:
        return f"{result[key]:.{digits}f} +/- {result[key + '_error']:.{digits}f}"

    rows = [("Perplexity", with_error("perplexity", 4))]
    if "kl_divergence" in result:
        rows += [
            ("Reference's perplexity", with_error("reference_perplexity", 4)),
            ("KL divergence, mean", with_error("kl_divergence", 5)),
            ("KL divergence, 99th percentile", f"{result['kl_divergence_p99']:.3g}"),
            ("Same top token", f"{result['top_token_agreement']:.1%}"),
        ]
    return table([*rows, ("Tokens scored", f"{result['tokens']:,} in {result['chunks']:,} chunks of {length}")])
