"""Learns the form of a tool call by rendering probe calls through the chat template."""

import re
from dataclasses import replace

from qcandle.tasks.conversation import patterns
from qcandle.tasks.conversation.forms import PYTHON, CallForm, Members, Notation, json_form
from qcandle.tasks.conversation.layout import Layout, after_reasoning, is_harmony
from qcandle.tasks.conversation.patterns import END_OPTIONAL, ID, INDEX, NAME, OPTIONAL, TYPE, squeezed
from qcandle.tasks.conversation.probes import IDS, KEYS, NAMES, NUMBERS, STRINGS, Prober, assistant
from qcandle.tasks.generation.marks import Marks

_STRINGS, _NUMBERS = dict(zip(KEYS[:2], STRINGS, strict=True)), dict(zip(KEYS[2:], NUMBERS, strict=True))
_JSON = re.compile(rf'\{{\s*"{KEYS[0]}"(:\s*)"{STRINGS[0]}"(,\s*)"{KEYS[1]}":\s*"{STRINGS[1]}"\s*\}}')
_LONGEST_TAIL = 120  # a longer one runs on into instructions that no model writes
# Mistral's templates render ids that its models often leave out.
_OPTIONAL_ID = re.compile(rf', "id": "{ID}"|(?<={NAME})(?:{patterns.MARKER.pattern}){ID}')


def learn_forms(prober: Prober, layout: Layout) -> tuple[list[CallForm], bool]:
    """The forms that calls may take, the usual one first, and whether the template itself teaches that one."""
    marks, learned = prober.marks, _Learner(prober, layout).form()
    if is_harmony(prober):
        return _harmony(marks, layout, prober.accepted.several_calls and bool(learned)), bool(learned)
    taught = learned or (None if prober.accepted.calls else _mentioned(prober.source, marks))
    form = taught or json_form(marks.marked("<tool_call>\n"), marks.marked("\n</tool_call>"))
    if form.again and form.again.startswith(form.tail):  # nothing closes the list, so a later call is a form of its own
        later = replace(form, head=form.again.removeprefix(form.tail).lstrip(), again=None, native=False)
        return [replace(form, again=None), later], True
    return [form, *_variants(form, marks)], bool(taught)


def _harmony(marks: Marks, layout: Layout, parallel: bool) -> list[CallForm]:
    """The model names the function after the channel, and its template before."""
    kind = f"{OPTIONAL} <|constrain|>{END_OPTIONAL}{OPTIONAL} json{END_OPTIONAL}<|message|>"
    heads = [f"<|channel|>commentary to=functions.{NAME}", f" to=functions.{NAME}<|channel|>commentary"]
    heads += [head.replace("commentary", "analysis") for head in heads]
    separator = layout.next_message if parallel else None
    return [CallForm(marks.marked(head + kind), "", separator=separator, native=n < 2) for n, head in enumerate(heads)]


def _mentioned(source: str, marks: Marks) -> CallForm | None:
    """Some templates list the tools, and leave it to the client to render the calls."""
    start, end = marks.marked("<|tool_call_start|>"), marks.marked("<|tool_call_end|>")
    if "List of tools: " in source or len(start) == 1:  # LFM2
        members = Members("", ", ", ("=", ""))
        return CallForm(f"{start}[{NAME}(", f")]{end}", f"), {NAME}(", members=members, notation=PYTHON)
    for opener in ("<|tool_call|>", "[TOOL_CALLS]"):  # Granite 3, Mistral
        if opener in source:
            return json_form(marks.marked(opener), "", listed=True)
    if "<tool_call>" in source:
        return json_form(marks.marked("<tool_call>\n"), marks.marked("\n</tool_call>"))
    return json_form("", "", "parameters") if '"parameters":' in source else None  # Llama 3


def _variants(form: CallForm, marks: Marks) -> list[CallForm]:
    """Models that write a call as one JSON object, above all small ones, mix up the ways to wrap it."""
    if form.members or '"name"' not in form.head:
        return []
    tags = marks.marked("<tool_call>"), marks.marked("</tool_call>")
    wrappers = [(*tags, False), (*tags, True), ("", "", False), ("", "", True)]
    wrappers += [(marks.marked(opener), "", True) for opener in ("[TOOL_CALLS]", "<|tool_call|>")]
    forms = [json_form(open, close, listed=listed, native=False) for open, close, listed in wrappers]
    forms += [json_form(open, "", "parameters", native=False) for open in ("", marks.marked("<|python_tag|>"))]
    return [each for each in forms if squeezed(each.head) != squeezed(form.head)]


class _Learner:
    def __init__(self, prober: Prober, layout: Layout) -> None:
        self._prober, self._layout, self._prompt = prober, layout, prober.prompt()

    def form(self) -> CallForm | None:
        one, two = self._calls(_STRINGS), self._calls(_STRINGS, _STRINGS)
        if found := _JSON.search(one):
            form = CallForm(one[: found.start()], one[found.end() :], notation=Notation(('"',), found[2], found[1]))
            between = _JSON.split(two)[3:4]
            return self._with_more(form, between[0] if len(_JSON.findall(two)) == 2 else None)
        return self._members_form(one, two)

    def _calls(self, *arguments: dict) -> str:
        """The pattern that the model would write for these calls."""
        text, layout = self._prober.turn(assistant("", *arguments)), self._layout
        lead, found, rest = text.partition(NAMES[0])
        rest, ending = self._prober.until_end(found + rest), layout.ending.rstrip()
        lead, rest = after_reasoning(layout, self._prompt, lead), rest.rstrip().removesuffix(ending).rstrip()
        text = lead.removeprefix("".join(layout.answers[:1]) + layout.next_message) + rest if found else ""
        text = re.sub("|".join(IDS), ID, re.sub("|".join(NAMES), NAME, text))
        text = re.sub(r"""(?<=[":])[012](?![\w.])""", INDEX, text)
        return _OPTIONAL_ID.sub(lambda match: OPTIONAL + match[0] + END_OPTIONAL, text)

    def _members_form(self, one: str, two: str) -> CallForm | None:
        strings, numbers = _around(one, _STRINGS), _around(self._calls(_NUMBERS), _NUMBERS)
        if not (strings and numbers):
            return None
        (start, quoted, close, next, tail), (_, opener, closer, *rest) = strings, numbers
        empty = patterns.regex(tail).split(self._calls({}))[0] if tail.strip() else ""
        head = patterns.common_prefix(empty, start)
        if NAME not in head or rest != [next, tail]:
            return None
        quote = quoted.removeprefix(opener)
        if quote and not closer and quote == close:
            members = Members(start[len(head) :], next, (opener, ""))
            notation = PYTHON if quote in PYTHON.quotes else Notation((quote,), next, opener)
        elif close.strip():
            opener = re.sub(r"\b(number|integer)\b", TYPE, opener)
            members, notation = Members(start[len(head) :], next, (opener, closer), (quoted, close)), PYTHON
        else:
            return None
        between = re.search(f"{STRINGS[1]}{re.escape(close)}(.*?){re.escape(members.first)}{KEYS[0]}", two, re.DOTALL)
        return self._with_more(CallForm(head, tail, members=members, notation=notation), between and between[1])

    def _with_more(self, form: CallForm, between: str | None) -> CallForm | None:
        """`between` runs from the end of one call's arguments to the start of the next one's."""
        if NAME not in form.head or "qz" in form.head + form.tail or len(form.tail) > _LONGEST_TAIL:
            return None
        form = replace(form, head=form.head if self._layout.next_message else form.head.lstrip())
        if not between:
            return form
        if between.startswith(form.tail) and (rest := between[len(form.tail) :]).endswith(form.head):
            return replace(form, separator=rest.removesuffix(form.head))
        return replace(form, again=between)


def _around(text: str, arguments: dict) -> tuple[str, str, str, str, str] | None:
    """Of a call with two arguments: the text before the first key, around a value, before a key, and at the end."""
    pieces = re.split("|".join(str(word) for pair in arguments.items() for word in pair), text)
    if len(pieces) != 5 or pieces[1] != pieces[3]:
        return None
    close = patterns.common_prefix(pieces[2], pieces[4]).rstrip()
    return pieces[0], pieces[1], close, pieces[2][len(close) :], pieces[4][len(close) :]
