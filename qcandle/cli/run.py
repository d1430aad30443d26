"""`qcandle run`: continues raw text."""

import argparse
import contextlib
import sys
from dataclasses import replace

from qcandle.api.conversation import TextRequest
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.cli import options, streams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, a folder of safetensors, or owner/repo[:QUANT]")
    summary = "the text to continue (default: standard input)"
    parser.add_argument("-p", "--prompt", type=options.text_argument, metavar="TEXT", help=summary)
    options.add_generation_options(parser)
    options.add_model_options(parser)
    options.add_cluster_options(parser)


def run(args: argparse.Namespace) -> None:
    changes = options.setting_changes(args)
    prompt = streams.piped_input() if args.prompt is None else args.prompt
    if prompt is None:
        raise QcandleError("There is no text to continue. Give it with -p TEXT, or pipe it in.")
    with options.load_model(args, args.model) as model:
        conversation = model.conversation
        (reply,) = conversation.replies(TextRequest(prompt, conversation.defaults.updated(changes)))
        job = reply.job
        if sys.stdout.isatty() and not job.source and job.prompt_length < streams.LONG_PROMPT:  # it reads as one text
            print(prompt, end="", file=sys.stderr, flush=True)
        with contextlib.closing(streams.pieces(reply)) as stream:
            streams.write_plain(stream)
        streams.note_limit(replace(job.result(), prompt_tokens=job.prompt_length), model.engine.context)  # a decoder's
        log.info("%s", streams.timings(job.result()))
