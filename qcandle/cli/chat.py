"""`qcandle chat`: a conversation on a terminal, or one answer."""

import argparse
import sys

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.cli import options, streams
from qcandle.cli.session import Session, image_part

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = f"a model file, a folder of safetensors, or owner/repo[:QUANT] (default: {DEFAULT_MODEL})"
    parser.add_argument("model", metavar="MODEL", nargs="?", default=DEFAULT_MODEL, help=summary)
    add, text = parser.add_argument, options.text_argument
    add("-p", "--prompt", type=text, metavar="TEXT", help="answer this, followed by any piped text, and exit")
    add("--image", action="append", default=[], metavar="FILE", help="show it with the first question; may be repeated")
    add("--system", type=text, metavar="TEXT", help="the system prompt")
    options.add_generation_options(parser)
    options.add_template_options(parser)
    options.add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    changes, piped = options.setting_changes(args), streams.piped_input()
    question = "\n\n".join(filter(None, [args.prompt, (piped or "").strip("\n")]))
    interactive = args.prompt is None and piped is None
    if not interactive and not question.strip():
        raise QcandleError("There is nothing to answer. Give a question with -p TEXT, or pipe one in.")
    images = [image_part(name) for name in args.image]
    with options.load_model(args, args.model) as model:
        model.generator.check_continues("chat")
        session = Session(model.conversation, changes, args.system, images)
        if interactive and sys.stdin is not None:
            from qcandle.cli.repl import converse

            session.check_template()  # fails before anything is typed
            log.info("Chatting with %s. /help for help, Ctrl-D to leave.", model.name)
            converse(session)
        else:
            log.info("%s", streams.timings(session.ask(question)))
