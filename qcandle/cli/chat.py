"""`qcandle chat`: a conversation on a terminal, or one answer."""

import argparse
import contextlib
import os
import re
import sys

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.cli import options, streams, transcripts
from qcandle.cli.attachments import image_part
from qcandle.cli.chat_model import ChatModel
from qcandle.cli.session import Session
from qcandle.loaders.locate import split_name

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0"

_PATH = re.compile(r"^\S*[/\\]|\.(gguf|bin|safetensors)$")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = f"a file, a folder, owner/repo[:QUANT], or a name from `qcandle list` (default: {DEFAULT_MODEL})"
    parser.add_argument("model", metavar="MODEL", nargs="?", help=summary)
    add, text = parser.add_argument, options.text_argument
    add("question", type=text, nargs="?", metavar="QUESTION", help="answer this, followed by any piped text, and exit")
    add("-p", "--prompt", type=text, metavar="TEXT", help="the same")
    add("--resume", action="store_true", help="continue the last conversation, by default with its model")
    add("--image", action="append", default=[], metavar="FILE", help="show it with the first question; may be repeated")
    add("--system", type=text, metavar="TEXT", help="the system prompt")
    summary = "on, off, an effort (low, medium or high), or the most tokens to reason for"
    add("--reasoning", type=_reasoning, default={}, metavar="HOW", help=summary)
    options.add_generation_options(parser)
    options.add_template_options(parser)
    options.add_model_options(parser)
    options.add_cluster_options(parser)


def run(args: argparse.Namespace) -> None:
    if args.question is None and args.model and _is_question(args.model):
        args.model, args.question = None, options.text_argument(args.model)
    if args.question is not None and args.prompt is not None:
        raise QcandleError("The question is given twice. Put all of it in one pair of quotes.")
    given = args.prompt if args.question is None else args.question
    changes, piped = options.setting_changes(args) | args.reasoning, streams.piped_input()
    question = "\n\n".join(filter(None, [given, (piped or "").strip("\n")]))
    interactive = given is None and piped is None
    if not interactive and not question.strip():
        raise QcandleError("There is nothing to answer. Give a question with -p TEXT, or pipe one in.")
    images = [image_part(name) for name in args.image]
    earlier_model, messages = transcripts.latest() if args.resume else (None, [])
    if args.system:
        messages = [{"role": "system", "content": args.system}, *(m for m in messages if m["role"] != "system")]
    name = (earlier_model or DEFAULT_MODEL) if args.model is None else args.model
    with contextlib.closing(ChatModel(args, name)) as model:
        session = Session(model, changes, messages, saves=interactive or args.resume or sys.stdout.isatty())
        session.attached = images
        if interactive and sys.stdin is not None:
            from qcandle.cli.repl import converse

            session.check_template()  # fails before anything is typed
            log.info("Chatting with %s. /help for help, Ctrl-D to leave.", model.name)
            transcripts.show(messages if args.resume else [])
            converse(session)
        else:
            log.info("%s", streams.timings(session.ask(question)))


def _reasoning(text: str) -> dict[str, object]:
    if text in ("on", "off"):
        return {"reasoning": text == "on"}
    if text in ("low", "medium", "high"):
        return {"reasoning_effort": text}
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("give on, off, low, medium, high or a number of tokens")
    return {"reasoning_budget": int(text)}


def _is_question(argument: str) -> bool:
    """Several words, which neither are a path nor look like one."""
    return " " in argument and not os.path.exists(split_name(argument)[0]) and not _PATH.search(argument)
