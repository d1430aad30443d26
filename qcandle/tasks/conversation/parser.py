"""Splits a reply's marked text into reasoning, content and tool calls, as it arrives."""

import contextlib
import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from qcandle.tasks.conversation import patterns
from qcandle.tasks.conversation.arguments import read_arguments
from qcandle.tasks.conversation.forms import CallForm
from qcandle.tasks.conversation.layout import Layout, ReasoningStyle
from qcandle.tasks.conversation.text_stream import CutOffError, Parsing, TextStream
from qcandle.tasks.generation.events import Event, Reasoning, Text, ToolCallArguments, ToolCallStart
from qcandle.tasks.generation.marks import MARK
from qcandle.tasks.generation.result import ToolCall
from qcandle.tasks.generation.schemas import Schema

_FILLER = re.compile(r"[\s;,]*")  # between calls that nothing wraps


class Listener(Protocol):
    """Told of each change of part at once, since the next token's constraint depends on it."""

    def emit(self, event: Event) -> None: ...

    def begin_reasoning(self, style: ReasoningStyle) -> None: ...

    def end_reasoning(self, style: ReasoningStyle, following: str) -> bool:
        """Whether the text that follows may stay."""

    def begin_call(self, text: str) -> bool:
        """Whether this is the beginning of a valid call."""

    def end_call(self) -> None: ...


@dataclass(frozen=True)
class Expected:
    """What one reply may have."""

    layout: Layout
    forms: list[CallForm]
    functions: dict[str, Schema]  # their parameters, by name
    parallel: bool = True
    calls_in_text: bool = True  # else only before any content
    opened: ReasoningStyle | None = None  # the prompt ends inside it
    continued: bool = False  # the prompt ends inside the text of a part


def trigger(form: CallForm, layout: Layout) -> tuple[str, bool]:
    """The shortest beginning of a call that can be nothing else, and whether it counts in the middle of a text.

    A form with no marker of its own is known only by its whole head, at the start of a message.
    """
    others = [*(style.open for style in layout.styles), *layout.answers, layout.ending, layout.next_message]
    lead = re.split(patterns.SLOT, form.head)[0].strip()
    marked = lead.startswith(("<", "]<")) or bool(patterns.MARKER.match(lead))
    ends = [match.end() for match in patterns.MARKER.finditer(lead) if marked]
    for end in [*ends, len(lead)] if marked or layout.next_message else []:
        if lead and not any(patterns.squeezed(other).startswith(patterns.squeezed(lead[:end])) for other in others):
            return lead[:end], marked
    return form.head, False


class ReplyParser:
    def __init__(self, expected: Expected, listener: Listener) -> None:
        self.content, self.reasoning, self.calls = list[str](), list[str](), list[ToolCall]()
        self.finished = False  # the model began a call that it may not make, so the reply ends before it
        self._expected, self._listener, self._stream = expected, listener, TextStream()
        self._names, self._started = tuple(expected.functions), 0
        self._triggers = dict(trigger(form, expected.layout) for form in expected.forms)
        self._gap: str | None = None  # after a marker: what replaces the white space there, if more content comes
        self._steps = self._reply()
        next(self._steps)

    def feed(self, text: str, final: bool = False) -> None:
        self._stream.text += text
        self._stream.ended = final
        with contextlib.suppress(CutOffError):
            next(self._steps, None)

    def _reply(self) -> Parsing[None]:
        expected = self._expected
        if expected.opened:
            yield from self._reasoning(expected.opened, trim=not expected.continued)
        elif expected.continued:
            yield from self._content()
        while not (self.finished or (self._stream.ended and not self._stream.text)):
            if not (yield from self._opening()):
                yield from self._content()

    def _opening(self) -> Parsing[bool]:
        """Reads reasoning or calls, if the message begins with them."""
        layout, stream = self._expected.layout, self._stream
        styles = {s.open: s for s in layout.styles if not self.content or re.search(MARK, s.open)}
        while True:
            filler = _FILLER.match(stream.text).end() if self._started else 0  # type: ignore[union-attr]
            text, candidates = stream.text[filler:], [*styles, *layout.answers, *self._triggers]
            found = next(((p, m) for p in candidates if (m := patterns.regex(p, self._names).match(text))), None)
            if found or stream.ended or not (text == "" or any(patterns.beginning(p).match(text) for p in candidates)):
                break
            yield
        if not found:
            return False
        pattern, match = found
        if pattern in self._triggers:
            return (yield from self._calls(filler))
        stream.take(filler + match.end())
        if pattern in styles:
            yield from self._reasoning(styles[pattern], trim=True)
        else:
            self._gap = "\n\n" if self.content else ""
        return pattern in styles

    def _reasoning(self, style: ReasoningStyle, trim: bool) -> Parsing[None]:
        def emit(text: str) -> None:
            nonlocal trim
            if text := re.sub(MARK, "", text.lstrip() if trim else text):
                trim = False
                self.reasoning.append(text)
                self._listener.emit(Reasoning(text))

        self._listener.begin_reasoning(style)
        if found := (yield from self._stream.until(self._markers([style.close]), emit)):
            marker = self._stream.take(len(found[1][0]))
            emit(marker.removesuffix(marker.lstrip()).removesuffix(style.close.removesuffix(style.close.lstrip())))
            self._gap = self._gap or ""
            if not self._listener.end_reasoning(style, self._stream.text):
                self._stream.text = ""

    def _content(self) -> Parsing[None]:
        """Reads to the end, or to where another part may begin."""
        expected, stream, layout = self._expected, self._stream, self._expected.layout
        separators = [form.separator for form in expected.forms if len((form.separator or "").strip()) > 2]
        dropped = [pattern for pattern in (layout.next_message, *separators) if pattern]
        dropped += [layout.ending] if layout.ending and not layout.next_message.startswith(layout.ending) else []
        kept = [style.open for style in layout.styles if re.search(MARK, style.open) and not layout.next_message]
        anywhere = expected.calls_in_text or self._started
        calls = [pattern for pattern, in_text in self._triggers.items() if in_text and anywhere]
        markers = [*calls, *dropped, *kept]
        while found := (yield from stream.until(self._markers(markers), self._write)):
            pattern, length = markers[found[0]], len(found[1][0])
            if pattern in dropped:
                stream.take(length)
            if pattern not in calls or (yield from self._calls(0)):
                return
            self._write(stream.take(length))

    def _markers(self, markers: Iterable[str]) -> list[tuple[re.Pattern[str], re.Pattern[str]]]:
        return [(patterns.regex(marker, self._names), patterns.beginning(marker)) for marker in markers]

    def _write(self, text: str) -> None:
        text = re.sub(MARK, "", text)
        if self._gap is not None and (text := text.lstrip()):
            text, self._gap = (self._gap if self.content else "") + text, None
        if text:
            self.content.append(text)
            self._listener.emit(Text(text))

    def _calls(self, skipped: int) -> Parsing[bool]:
        """False if what looked like a call is none."""
        stream, forms = self._stream, self._expected.forms
        if not self._listener.begin_call(stream.text[skipped:].lstrip()):
            return False
        if self._started and not self._expected.parallel:
            self.finished = True
            return True
        space = stream.text[: len(stream.text) - len(stream.text.lstrip())]
        try:
            stream.take(skipped)
            index, match = yield from stream.expect(*(patterns.regex(form.head, self._names) for form in forms))
        except CutOffError:
            self._write(stream.take(len(stream.text)))
            raise
        form = forms[index]
        ends = [patterns.regex(pattern, self._names) for pattern in (form.tail, form.again) if pattern is not None]
        while True:
            again, match = yield from self._call(form, match, ends)
            if not again:
                break
        self._listener.end_call()
        self._gap = self._gap or space or " "
        return True

    def _call(self, form: CallForm, head: re.Match[str], ends: list[re.Pattern[str]]) -> Parsing[tuple[int, re.Match]]:
        index, name, pieces = self._started, head["name"], list[str]()
        id = head["id"] if patterns.ID in form.head else None
        if not id or any(call.id == id for call in self.calls):
            id = secrets.token_hex(5)[:9]  # a length that every template takes

        def emit(text: str) -> None:
            if text:
                pieces.append(text)
                self._listener.emit(ToolCallArguments(index, text))

        def record() -> None:
            with contextlib.suppress(ValueError, RecursionError):
                self.calls.append(ToolCall(id, name, json.loads(text := "".join(pieces)), text))

        self._started += 1
        self._listener.emit(ToolCallStart(index, id, name))
        try:
            end = yield from read_arguments(self._stream, form, self._expected.functions[name], ends, emit)
        except CutOffError:
            record()  # a stop string or the limit may have cut off no more than the closing tag
            raise
        record()
        return end
