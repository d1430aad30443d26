"""`qcandle transcribe`: speech to text or subtitles."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections import Counter
from collections.abc import Generator
from pathlib import Path

from qcandle.api.transcription import WRITERS, Segment, Transcription, language_code
from qcandle.base import atomic, report
from qcandle.base.errors import QcandleError, SettingError
from qcandle.cli import options

_SUFFIXES = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}
_SHORT = 60  # seconds, up to which no progress is shown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Whisper model: a file, a folder of safetensors, or owner/repo[:QUANT]")
    add("audio", metavar="AUDIO", nargs="+", help="WAV, MP3, M4A, FLAC, OGG or a video; - is standard input")
    add("--language", metavar="L", help="the spoken language, such as en or French (default: detected)")
    add("--translate", action="store_true", help="write English, whatever is spoken")
    add("--format", choices=_SUFFIXES, help="default: text, or what the name of -o says")
    add("-p", "--prompt", type=options.text_argument, metavar="TEXT", help="names, terms and a style to follow")
    add("--temperature", type=float, default=0.0, metavar="X", help="of the first attempt at each window (0)")
    add("-o", "--output", metavar="FILE|FOLDER", help="a folder gets a file for each recording (default: printed)")
    add("--overwrite", action="store_true", help="replace output files that exist")
    options.add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    named = (name for name, suffix in _SUFFIXES.items() if (args.output or "").lower().endswith(suffix))
    args.format = args.format or next(named, "text")
    try:
        language_code(args.language)
        outputs = _outputs(args)
        with options.load_model(args, args.model) as model:
            transcriber, failed = model.transcriber, 0
            for name, output in zip(args.audio, outputs, strict=True):
                audio, name = (sys.stdin.buffer, "Standard input") if name == "-" else (name, name)
                try:
                    with transcriber.start(
                        audio, args.language, args.translate, args.prompt, args.temperature, name
                    ) as job:
                        _write(job, name, output, args)
                except QcandleError as error:
                    if len(args.audio) == 1 or isinstance(error, SettingError):
                        raise
                    report.log.error("%s", error)
                    failed += 1
    except SettingError as error:
        raise QcandleError(f"--{error}") from None
    if failed:
        raise QcandleError(f"{failed} of {len(args.audio)} recordings were not transcribed.")


def _outputs(args: argparse.Namespace) -> list[Path | None]:
    """Where each transcript goes. What would fail is refused now, before the model loads."""
    for name in args.audio:
        if name == "-" and (sys.stdin is None or sys.stdin.isatty()):
            raise QcandleError("There is no audio on standard input. Pipe it in, or give a file.")
        if name != "-" and not os.path.exists(os.path.expanduser(name)):
            raise QcandleError(f"{name} does not exist. Give the path of a recording.")
    if not args.output:
        if len(args.audio) > 1 and args.format in ("srt", "vtt"):
            raise QcandleError("Each recording needs a subtitle file of its own. Add -o FOLDER/.")
        return [None] * len(args.audio)
    target = Path(args.output).expanduser()
    if target.is_dir() or args.output.endswith(("/", os.sep)):
        stems = ("stdin" if name == "-" else Path(name).stem for name in args.audio)
        paths = [target / (stem + _SUFFIXES[args.format]) for stem in stems]
    elif len(args.audio) > 1:
        raise QcandleError(f"Several recordings need a folder. Use -o {args.output}/.")
    else:
        paths = [target]
    recordings = {os.path.realpath(os.path.expanduser(name)) for name in args.audio}
    for path, count in Counter(paths).items():
        if count > 1:
            raise QcandleError(f"{count} recordings would be written to {path}. Transcribe them to different folders.")
        if os.path.realpath(path) in recordings:
            raise QcandleError(f"{path} is one of the recordings. Choose another output.")
        if path.exists() and not args.overwrite:
            raise QcandleError(f"{path} exists. Choose another output, or pass --overwrite.")
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    return [*paths]


def _write(job: Transcription, name: str, output: Path | None, args: argparse.Namespace) -> None:
    watched = not output and args.format != "json" and sys.stdout.isatty()  # the text is then its own progress
    with contextlib.ExitStack() as stack:
        file = sys.stdout
        if output:
            file = stack.enter_context(stack.enter_context(atomic.staged([output]))[0].open("w", encoding="utf-8"))
        elif len(args.audio) > 1 and args.format == "text":
            print(f"==> {name} <==")
        segments = stack.enter_context(contextlib.closing(_segments(job, not watched)))
        if args.format == "json":
            result = dataclasses.asdict(job.result(list(segments)))
            print(json.dumps({"file": name} | result, ensure_ascii=False), file=file)
        else:
            for piece in WRITERS[args.format](segments):
                print(piece, end="", file=file, flush=True)
    if output:
        report.log.info("Wrote %s.", output)


def _segments(job: Transcription, show_progress: bool) -> Generator[Segment, None, None]:
    total, done, found = job.stated_duration or 0, 0.0, False
    shown = show_progress and total > _SHORT
    with report.progress("Transcribing", total) if shown else contextlib.nullcontext() as advance:
        for window in job:
            yield from window
            found |= bool(window)
            if advance:
                advance(min(job.seconds_done, total) - done)
                done = min(job.seconds_done, total)
    if not found:
        report.log.info("No speech was found.")
