"""How a model marks its reasoning and its answer, learned from its chat template."""

import re
from dataclasses import dataclass, replace

from qcandle.tasks.conversation import patterns
from qcandle.tasks.conversation.probes import ANSWER, NAMES, THOUGHT, Prober, assistant
from qcandle.tasks.generation.marks import MARK, Marks

_USUAL = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))  # many templates never render reasoning


@dataclass(frozen=True)
class ReasoningStyle:
    open: str
    close: str
    known: bool = True  # the model was trained to write it, as far as its template and vocabulary tell


@dataclass(frozen=True)
class Layout:
    """All of it is patterns."""

    styles: tuple[ReasoningStyle, ...]
    answers: tuple[str, ...] = ()  # what may open the answer; the template writes the first
    ending: str = ""  # what closes the answer, before the end token
    next_message: str = ""  # if a reply is a series of messages, as in Harmony: what comes between two


def is_harmony(prober: Prober) -> bool:
    channel, start = map(prober.marks.marked, ("<|channel|>", "<|start|>assistant"))
    return len(channel) == 1 and prober.prompt().endswith(start)


def learn_layout(prober: Prober) -> Layout:
    marks = prober.marks
    if is_harmony(prober):  # its template leaves out the preambles that the model writes
        between = marks.marked("<|end|><|start|>assistant")
        analysis, *answers = (marks.marked(f"<|channel|>{n}<|message|>") for n in ("analysis", "final", "commentary"))
        answers += [marks.marked(f"<|channel|>final <|constrain|>{word}<|message|>") for word in ("json", "JSON")]
        return Layout((ReasoningStyle(analysis, between),), tuple(answers), marks.marked("<|end|>"), between)
    prompt, (lead, found, ending) = prober.prompt(), prober.turn(assistant(ANSWER)).partition(ANSWER)
    learned, series = _learn_style(prober, prompt)
    styles = {style.open.strip(): style for style in (*_usual_styles(prober.source, marks), *filter(None, [learned]))}
    layout = Layout(tuple(reversed(styles.values())), next_message=learned.close if learned and series else "")
    if not found:
        return layout
    opener, ending = after_reasoning(layout, prompt, lead), prober.until_end(ending)
    marked = lead.startswith(prompt) or bool(patterns.MARKER.search(opener))
    return replace(
        layout,
        answers=(opener,) if marked and opener.strip() else (),
        ending=ending if patterns.MARKER.search(ending) else "",
    )


def after_reasoning(layout: Layout, prompt: str, lead: str) -> str:
    """`lead`, the start of a rendered turn, without the prompt and any empty reasoning."""
    shared = len(patterns.common_prefix(prompt, lead))
    if not layout.next_message:
        for style in layout.styles:
            for marker in (style.close, style.open):
                if ends := [match.end() for match in patterns.regex(marker).finditer(lead)]:
                    return lead[max(ends[-1], shared) :].lstrip()
    return lead[shared:]


def _usual_styles(source: str, marks: Marks) -> list[ReasoningStyle]:
    styles = []
    for open, close in _USUAL[::-1]:
        control = len(marks.marked(open)) == 1
        known = control or open in source or close in source or open in marks.tokenizer._vocabulary.tokens
        if known or open == "<think>":
            styles.append(ReasoningStyle(open, close, known and not control))
        if control:
            styles.append(ReasoningStyle(marks.marked(open), marks.marked(close)))
    return styles


def _learn_style(prober: Prober, prompt: str) -> tuple[ReasoningStyle | None, bool]:
    """Also whether what closes the reasoning begins another message."""
    if not prober.accepted.reasoning:
        return None, False
    before, closes = "", list[str]()
    for message, following in (
        (assistant("", {}, reasoning=THOUGHT), NAMES[0]),
        (assistant(ANSWER, reasoning=THOUGHT), ANSWER),
    ):
        lead, found, rest = prober.turn(message).partition(THOUGHT)
        if found and following in rest:
            before, closes = lead, [*closes, rest.partition(following)[0]]
            last = following
    if not closes:
        return None, False
    open = before.removeprefix(prompt) if before.startswith(prompt) else ""
    header = re.search(rf"{MARK}[^\ud800-\udfff]*$", prompt)
    if open.strip() and header and header[0] in closes[-1]:
        return ReasoningStyle(open, closes[-1][: closes[-1].index(header[0]) + len(header[0])]), True
    if prompt.startswith(before) and prompt[len(before) :].strip():  # Apriel's prompt opens it with a sentence
        open = prompt[len(before) :]
    elif not open.strip():  # the prompt opens it
        opened = re.search(rf"(?:{MARK}\w+(?={MARK}))?(?:{patterns.MARKER.pattern})[^<\ud800-\udfff]*$", before)
        open = opened[0] if opened else ""
    close = patterns.common_prefix(closes[0], closes[-1])
    if last != ANSWER and (marker := patterns.MARKER.search(close)):  # the rest opens the call
        close = close[: marker.end()]
    close = close if close.strip() else closes[-1]
    return ReasoningStyle(open, close) if open.strip() and close.strip() else None, False
