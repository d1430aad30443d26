"""Shows a reply on a terminal as it is generated.

Finished blocks are printed once and scroll away. Only the last block is drawn again.
"""

import re
import time
from collections.abc import Iterator

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])  # or vector<int> would vanish


def write_markdown(stream: Iterator[tuple[str, str]]) -> None:
    """`stream` yields new thinking, which is dimmed, and new answer."""
    console = Console()
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)
    text, due, gap = "", 0.0, ""
    try:
        for thinking, answer in stream:
            if thinking:
                console.out(_CONTROL.sub("", thinking), style="dim", end="", highlight=False)
                gap = "\n" if thinking.endswith("\n") else "\n\n"
            text += _CONTROL.sub("", answer)
            if text and (now := time.monotonic()) >= due:
                console.out(gap, end="")
                live.start()
                finished, text = split_blocks(text)
                live.update(SegmentLines(_lines(console, text)[1 - console.height :], new_lines=True))
                if finished:
                    console.print(SegmentLines([*_lines(console, finished), []], new_lines=True))
                live.refresh()
                due, gap = now + min(max(0.06, 15 * (time.monotonic() - now)), 0.5), ""  # drawing delays the model
    finally:
        live.update("")
        live.stop()
        console.out(gap, end="")
        console.print(SegmentLines(_lines(console, text), new_lines=True))


def split_blocks(text: str) -> tuple[str, str]:
    """The blocks that later text cannot change, and the rest."""
    lines = text.split("\n")
    tokens = _PARSER.parse("\n".join(lines[:-1]))
    starts = [token.map[0] for token in tokens if token.map and token.level == 0]
    cut = max((start for start in starts if start and not lines[start - 1].strip()), default=0)
    return "\n".join(lines[:cut]), "\n".join(lines[cut:])


def _lines(console: Console, text: str) -> list[list[Segment]]:
    markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    markdown.parsed = _PARSER.parse(text)
    for token in (child for block in markdown.parsed for child in block.children or ()):
        if token.type == "softbreak":  # models mean their line breaks, as in a poem
            token.type = "hardbreak"
    lines = console.render_lines(markdown, pad=False)
    filled = [index for index, line in enumerate(lines) if any(segment.text.strip() for segment in line)]
    return lines[filled[0] : filled[-1] + 1] if filled else []
