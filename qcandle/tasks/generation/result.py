"""What a generation returns."""

import json
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Logprob:
    """Natural logarithms of the model's own probabilities, before penalties, temperature and constraints."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    arguments_json: str = field(repr=False)

    def message(self, result: Any) -> dict[str, Any]:
        """The message that gives the model this call's result."""
        content = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        return {"role": "tool", "tool_call_id": self.id, "content": content}


@dataclass(frozen=True)
class Completion:
    type: ClassVar[Literal["result"]] = "result"
    text: str  # all that the model wrote, with its reasoning and calls
    tokens: list[int]  # generated, without the end token
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int  # of the prompt, which did not have to be processed again
    prompt_seconds: float  # until the first token was chosen
    generation_seconds: float  # from then on
    logprobs: list[Logprob] | None  # one for each of `tokens`, if asked for
    content: str = ""  # the answer alone
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # without one that was cut off
    parsed: Any = None  # the answer to a JSON schema: an instance of its class, or else the JSON value
    stop: str | None = None  # the stop string that ended it
    reasoning_tokens: int = 0
    prompt_logprobs: list[Logprob] | None = None
    end_logprob: Logprob | None = None  # of the end token

    @property
    def completion_tokens(self) -> int:
        return len(self.tokens)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: item for key, item in optional.items() if item}
