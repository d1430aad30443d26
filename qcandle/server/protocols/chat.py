"""OpenAI's `/v1/chat/completions`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from qcandle.api.conversation import (
    ChatRequest,
    Event,
    Logprob,
    Logprobs,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallStart,
)
from qcandle.base.errors import SettingError
from qcandle.server.models import ServedModel
from qcandle.server.protocols import tools
from qcandle.server.protocols.body import IMAGES_LIMIT, List, Part, checked_as
from qcandle.server.protocols.choices import ChoicesBody, ChoicesView
from qcandle.server.protocols.sampling import Limit, first
from qcandle.server.protocols.work import Generation, Json, Work


class Message(Part):
    """The template gets it as it was sent, and checks its content."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    audio: Any = None
    function_call: Any = None

    @field_validator("audio", "function_call")
    @classmethod
    def _unused(cls, value: Any) -> None:
        if value:
            raise ValueError("is not supported by this server. Leave it out.")


class Function(Part):
    name: str
    parameters: Json | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function


class AllowedTools(Part):
    mode: Literal["auto", "required"] = "auto"
    tools: List[Tool]


class AllowedChoice(Part):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Literal["none", "auto", "required"] | Annotated[Tool | AllowedChoice, Field(discriminator="type")]


class ChatBody(ChoicesBody):
    images_limit: ClassVar = IMAGES_LIMIT
    refused: ClassVar = {
        "audio": (),
        "modalities": (["text"],),
        "functions": ([],),
        "function_call": ("none",),
        "web_search_options": (),
        "best_of": (1,),
    }

    messages: Annotated[List[Annotated[Json, checked_as(Message)]], Field(min_length=1)]
    tools: List[Annotated[Json, checked_as(Tool)]] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    reasoning_effort: str | None = None
    thinking_budget_tokens: Limit | None = None  # llama-server's
    thinking_token_budget: Limit | None = None  # vLLM's
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def prepare(self, model: ServedModel) -> Work:
        replies = model.conversation.replies(self.request(model), self.n)
        return Generation(replies, ChatView(self, model))

    def request(self, model: ServedModel) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise SettingError("top_logprobs", "needs logprobs to be true.")
        budget = first(self.thinking_budget_tokens, self.thinking_token_budget)
        return ChatRequest(
            self.messages,
            self.settings(model, logprobs=self.top_logprobs if self.logprobs else None),
            **self._tool_choice(),
            reasoning_effort=self.reasoning_effort,
            reasoning_budget=None if budget == -1 else budget,
            template_args=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=first(self.add_generation_prompt, not self.continue_final_message),
        )

    def _tool_choice(self) -> Json:
        match self.tool_choice:
            case Tool(function=function):
                return tools.choice(self.tools, "required", [function.name], False)
            case AllowedChoice(allowed_tools=allowed):
                names = [tool.function.name for tool in allowed.tools]
                return tools.choice(self.tools, allowed.mode, names, self.parallel_tool_calls)
            case mode:
                return tools.choice(self.tools, mode, None, self.parallel_tool_calls)


class ChatView(ChoicesView):
    def __init__(self, body: ChatBody, model: ServedModel) -> None:
        super().__init__(body, model, 1, "chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion")
        self._introduced: set[int] = set()

    def _choice(self, index: int, events: list[Event]) -> Json:
        message: Json = {} if index in self._introduced else {"role": "assistant"}
        self._introduced.add(index)
        calls = self._calls(events)
        message["content"] = "".join(e.text for e in events if isinstance(e, Text)) or (None if calls else "")
        if reasoning := "".join(event.text for event in events if isinstance(event, Reasoning)):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        entries = [self._logprob(entry) for event in events if isinstance(event, Logprobs) for entry in event.entries]
        return {"delta" if self.stream else "message": message, "logprobs": {"content": entries} if entries else None}

    def _calls(self, events: list[Event]) -> list[Json]:
        calls: dict[int, Json] = {}
        for event in events:
            if isinstance(event, ToolCallStart):
                function = {"name": event.name, "arguments": ""}
                calls[event.index] = {"id": event.id, "type": "function", "function": function}
            elif isinstance(event, ToolCallArguments):
                calls.setdefault(event.index, {"function": {"arguments": ""}})["function"]["arguments"] += event.text
        return [call | {"index": index} if self.stream else call for index, call in calls.items()]

    def _logprob(self, entry: Logprob) -> Json:
        def describe(token: int, logprob: float) -> Json:
            return {"token": self._spelling(token), "logprob": logprob, "bytes": tuple(self._bytes(token))}

        return describe(entry.token, entry.logprob) | {"top_logprobs": [describe(*pair) for pair in entry.top.items()]}
