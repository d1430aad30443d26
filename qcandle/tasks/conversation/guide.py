"""Steers a reply: which grammar binds its current part, and when its reasoning must end."""

import weakref
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from qcandle.tasks.conversation.layout import ReasoningStyle
from qcandle.tasks.conversation.parser import Expected, ReplyParser
from qcandle.tasks.generation.events import Event, ToolCallArguments
from qcandle.tasks.generation.guide import Guide
from qcandle.tasks.generation.marks import Marks
from qcandle.tasks.generation.result import Completion

if TYPE_CHECKING:
    from qcandle.tasks.generation.grammar import Matcher


class ChatGuide(Guide):
    """`whole` binds the reply from its start, except for its reasoning. Without it, `call` binds each call."""

    def __init__(
        self, marks: Marks, expected: Expected, whole: "Matcher | None", call: "Matcher | None", budget: int | None
    ) -> None:
        super().__init__(marks, whole and whole.copy())
        self._whole, self._call, self._budget = whole, call, budget
        self._style: ReasoningStyle | None = None  # while the model reasons
        self._reasoning_tokens, self._held = 0, ""
        self._forced: deque[int] = deque()  # the rest of what closes the reasoning
        self._new: list[Event] = []
        self._ends = sorted(marks.tokenizer.end_ids)
        self._parser = ReplyParser(expected, weakref.proxy(self))  # a cycle would keep the grammars' memory

    @property
    def constrains(self) -> bool:
        return super().constrains or self._budget is not None or self._whole is not None

    def forbid(self, logits: np.ndarray) -> None:
        if self._style and not self._forced and self._budget is not None and self._reasoning_tokens >= self._budget:
            self._forced += self.marks.tokens(self._style.close)
        if self._forced:
            logits[:] = -np.inf
            logits[self._forced[0]] = 0
        elif self._style and self._whole:  # an answer is owed
            logits[self._ends] = -np.inf
        else:
            super().forbid(logits)

    def take(self, token: int) -> bool:
        if self._forced:
            self._forced.popleft()
        elif self._style:
            self._reasoning_tokens += 1
        return super().take(token)

    def read(self, text: str, held: str, final: bool) -> bool:
        self._held = held
        if text or final:
            self._parser.feed(text, final)
        self.events += self._new
        self._new.clear()
        return self._parser.finished

    def completed(self, result: Completion) -> Completion:
        parser = self._parser
        return replace(
            result,
            content="".join(parser.content),
            reasoning="".join(parser.reasoning),
            tool_calls=parser.calls,
            reasoning_tokens=self._reasoning_tokens,
            finish_reason="tool_calls" if parser.calls and result.finish_reason == "stop" else result.finish_reason,
        )

    def emit(self, event: Event) -> None:
        last = self._new[-1] if self._new else None
        if isinstance(event, ToolCallArguments) and isinstance(last, ToolCallArguments):
            self._new[-1] = replace(last, text=last.text + event.text)
        else:
            self._new.append(event)

    def begin_reasoning(self, style: ReasoningStyle) -> None:
        self._style, self.matcher = style, None

    def end_reasoning(self, style: ReasoningStyle, following: str) -> bool:
        self._style = None
        if not self._whole:
            return True
        span = style.open.strip() + style.close.strip()
        self.matcher = self._whole.after(self.marks.tokens(span + following + self._held))
        if self.matcher:
            return True
        self.matcher = self._whole.after(self.marks.tokens(span)) or self._whole.copy()
        return False

    def begin_call(self, text: str) -> bool:
        if self._call:
            self.matcher = self._call.after(self.marks.tokens(text + self._held))
        return self.matcher is not None

    def end_call(self) -> None:
        if self._call:
            self.matcher = None
