"""What a generation reports while it runs. The last event is always its `Completion`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from qcandle.tasks.generation.result import Completion, Logprob


@dataclass(frozen=True)
class Text:
    type: ClassVar[Literal["text"]] = "text"
    text: str


@dataclass(frozen=True)
class Reasoning:
    type: ClassVar[Literal["reasoning"]] = "reasoning"
    text: str


@dataclass(frozen=True)
class ToolCallStart:
    type: ClassVar[Literal["tool_call_start"]] = "tool_call_start"
    index: int  # among the calls of this reply
    id: str
    name: str


@dataclass(frozen=True)
class ToolCallArguments:
    """A call's pieces, joined, are a JSON object, whatever form the model wrote it in."""

    type: ClassVar[Literal["tool_call_arguments"]] = "tool_call_arguments"
    index: int
    text: str


@dataclass(frozen=True)
class Logprobs:
    type: ClassVar[Literal["logprobs"]] = "logprobs"
    entries: list[Logprob]


@dataclass(frozen=True)
class PromptLogprobs:
    type: ClassVar[Literal["prompt_logprobs"]] = "prompt_logprobs"
    entries: list[Logprob]


Event = Text | Reasoning | ToolCallStart | ToolCallArguments | Logprobs | PromptLogprobs | Completion
