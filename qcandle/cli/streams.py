"""Standard input, and plain text and timings as they come."""

import contextlib
import select
import sys
from collections import abc
from collections.abc import Callable, Iterator

from qcandle.api.conversation import Completion, Reasoning, Reply, Text
from qcandle.base import report
from qcandle.base.text_files import read_stream

LONG_PROMPT = 256  # tokens to process, from which progress is shown


def piped_input() -> str | None:
    """None on a terminal."""
    if sys.stdin is None or sys.stdin.isatty():
        return None
    with contextlib.suppress(OSError, ValueError):  # Windows cannot poll a pipe
        if not select.select([sys.stdin], [], [], 2)[0]:
            report.log.info("Waiting for standard input. If there is none, add < /dev/null.")
    return read_stream(sys.stdin.buffer, "Standard input")


def pieces(reply: Reply) -> abc.Generator[tuple[str, str], None, None]:
    """New reasoning and new answer, after a progress bar if the prompt is long."""
    job = reply.job
    with contextlib.ExitStack() as bar, contextlib.closing(reply.events()) as events:
        advance: Callable[[float], None] | None = None
        unread = 0

        def follow() -> None:
            nonlocal advance, unread
            if job.done or len(job.tokens) > job.prompt_length:
                bar.close()
            elif advance:
                advance(unread - job.unread)
            elif job.unread >= LONG_PROMPT:
                advance = bar.enter_context(report.progress(f"Reading {job.unread} tokens", job.unread))
            unread = job.unread

        job.notify = follow
        for event in events:
            if isinstance(event, Reasoning | Text):
                yield (event.text, "") if isinstance(event, Reasoning) else ("", event.text)


def writer(markdown: bool) -> Callable[[Iterator[tuple[str, str]]], None]:
    """Markdown is rendered only on a terminal."""
    if not (markdown and sys.stdout.isatty()):
        return write_plain
    from qcandle.cli.markdown import write_markdown

    return write_markdown


def write_plain(stream: Iterator[tuple[str, str]]) -> None:
    """Thinking goes to standard error, so that standard output has only the result. Both end with a newline."""
    ends = {sys.stderr: "\n", sys.stdout: ""}
    for texts in stream:
        for output, text in zip(ends, texts, strict=True):
            if text:
                ends[output] = text[-1]
                output.write(text)
                output.flush()
    for output, end in ends.items():
        print(end="" if end == "\n" else "\n", file=output, flush=True)


def timings(result: Completion) -> str:
    def rate(tokens: int, seconds: float) -> str:
        return f" at {tokens / seconds:.1f} tokens/s" if tokens > 0 and seconds > 0 else ""

    new, cached = result.prompt_tokens - result.cached_tokens, result.cached_tokens
    steps = result.completion_tokens - (result.finish_reason == "length")  # the first token came with the prompt
    return (
        f"Prompt: {new} tokens{rate(new, result.prompt_seconds)}{f', after {cached} cached' if cached else ''}. "
        f"Generated: {result.completion_tokens} tokens{rate(steps, result.generation_seconds)}."
    )


def note_limit(result: Completion, context: int) -> None:
    if result.finish_reason == "length" and result.prompt_tokens + result.completion_tokens >= context:
        report.log.warning("The text stops here because the context of %d tokens is full. See --context.", context)
