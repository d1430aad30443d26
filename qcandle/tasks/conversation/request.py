"""What a caller can ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from qcandle.base.checks import checked_number
from qcandle.base.errors import SettingError
from qcandle.tasks.generation.settings import SamplingSettings
from qcandle.text.messages import Message


@dataclass(frozen=True)
class TextRequest:
    prompt: str | Sequence[int]
    settings: SamplingSettings
    suffix: str | None = None  # the text after the part to write, for a model that can fill in the middle
    prompt_logprobs: bool = False


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Message]
    settings: SamplingSettings
    tools: Sequence[Any] = ()  # OpenAI's tools, their inner functions, or Python functions
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None  # the prompt shows all tools, and only these may be called
    parallel_tool_calls: bool = True
    reasoning: bool | None = None  # None: as the template has it
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None  # in tokens; -1 is no limit
    template_args: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    truncate: bool = False  # a chat that is too long loses its oldest turns

    def __post_init__(self) -> None:
        if self.tool_choice not in ("auto", "none", "required"):
            raise SettingError("tool_choice", f"must be auto, none or required, not {self.tool_choice!r:.40}.")
        for name, (kind, wanted) in _KINDS.items():
            if not isinstance(value := getattr(self, name), kind):
                raise SettingError(name, f"must be {wanted}, not {value!r:.40}.")
        checked_number("reasoning_budget", self.reasoning_budget, int, -1, optional=True)

    @property
    def reasons(self) -> bool | None:
        """Whether the model is to reason, if the request says."""
        if self.reasoning is False or self.reasoning_effort == "none" or self.reasoning_budget == 0:
            return False
        return True if self.reasoning or self.reasoning_effort or (self.reasoning_budget or 0) > 0 else None


_KINDS: dict[str, tuple[Any, str]] = {
    "tools": (list | tuple, "a list"),
    "allowed_tools": (list | tuple | None, "a list of names"),
    "reasoning": (bool | None, "true or false"),
    "reasoning_effort": (str | None, "a word such as low, medium or high"),
    "template_args": (Mapping, "a dictionary"),
    **dict.fromkeys(
        ("parallel_tool_calls", "continue_final_message", "add_generation_prompt"), (bool, "true or false")
    ),
}
