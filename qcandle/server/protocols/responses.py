"""The requests of OpenAI's `/v1/responses` and `/v1/responses/input_tokens`."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from qcandle.api.conversation import ChatRequest
from qcandle.base.errors import SettingError
from qcandle.server.models import ServedModel
from qcandle.server.protocols import tools
from qcandle.server.protocols.body import IMAGES_LIMIT, List, Part, checked_as
from qcandle.server.protocols.content import Transcript, image_part, text_part
from qcandle.server.protocols.responses_view import CUSTOM_ARGUMENT, Callee, ResponseView
from qcandle.server.protocols.sampling import Format, Limit, SamplingBody
from qcandle.server.protocols.work import Generation, Json, Output, Work

STATELESS = "This server stores no responses: send the whole conversation as input."

_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
}


def _typed(default: str) -> BeforeValidator:
    return BeforeValidator(
        lambda item: item | {"type": item.get("type") or default} if isinstance(item, dict) else item
    )


def _qualified(namespace: str | None, name: str) -> str:
    """Chat templates know no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class TextContent(Part):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class RefusalContent(Part):
    type: Literal["refusal"]
    refusal: str

    def part(self) -> Json:
        return text_part(self.refusal)


class ImageContent(Part):
    type: Literal["input_image"]
    image_url: str
    detail: str | None = None

    def part(self) -> Json:
        return image_part(self.image_url, self.detail)


Content = str | List[Annotated[TextContent | RefusalContent | ImageContent, Field(discriminator="type")]]


def _parts(content: Content) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else [each.part() for each in content]


class CustomFormat(Part):
    syntax: str = ""
    definition: str = ""


class Tool(Part):
    """A function, a custom tool (whose input is free text), a namespace of these, or a tool that OpenAI hosts."""

    type: str
    name: str = ""
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: CustomFormat | None = None
    tools: List["Tool"] = []

    def functions(self, namespace: str | None = None) -> Iterator[tuple[Json, Callee]]:
        if self.type in ("function", "custom", "namespace") and not self.name:
            raise SettingError("tools", f"has a {self.type} with no name. Here the name stands beside the type.")
        name, description = _qualified(namespace, self.name), self.description
        if self.type == "function":
            yield tools.function(name, description, self.parameters, self.strict), Callee(self.name, namespace)
        elif self.type == "custom":
            if self.format and self.format.definition:
                description += f"\nThe input must follow this {self.format.syntax} grammar:\n{self.format.definition}"
            yield tools.function(name, description, _CUSTOM_PARAMETERS), Callee(self.name, namespace, custom=True)
        elif self.type == "namespace":
            for tool in self.tools:
                yield from tool.functions(self.name)


class MessageItem(Part):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def add_to(self, transcript: Transcript) -> None:
        transcript.add("system" if self.role == "developer" else self.role, _parts(self.content))


class ReasoningItem(Part):
    type: Literal["reasoning"]
    content: List[TextContent] = []
    summary: List[TextContent] = []

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_reasoning("\n".join(each.text for each in self.content or self.summary))


class CallItem(Part):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json = "{}"
    input: str = ""

    def add_to(self, transcript: Transcript) -> None:
        arguments = self.arguments if self.type == "function_call" else {CUSTOM_ARGUMENT: self.input}
        transcript.add_call(self.call_id, _qualified(self.namespace, self.name), arguments)


class OutputItem(Part):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self.call_id, _parts(self.output))


class ToolsItem(Part):
    """It makes more tools available, or only records the use of a hosted one, in a conversation begun elsewhere."""

    type: Literal["additional_tools", "tool_search_output", "tool_search_call", "web_search_call", "file_search_call"]
    tools: List[Tool] = []

    def add_to(self, transcript: Transcript) -> None:
        pass


class ReferenceItem(Part):
    type: Literal["item_reference", "compaction"]

    def add_to(self, transcript: Transcript) -> None:
        raise SettingError("input", f"has an item of type {self.type}. {STATELESS}")


Item = Annotated[
    Annotated[
        MessageItem | ReasoningItem | CallItem | OutputItem | ToolsItem | ReferenceItem, Field(discriminator="type")
    ],
    _typed("message"),
]


class ToolChoice(Part):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: List[Tool] = []


class ReasoningOptions(Part):
    effort: str | None = None


class TextOptions(Part):
    format: Format | None = None


class ResponseBody(SamplingBody):
    images_limit: ClassVar = IMAGES_LIMIT

    input: str | Annotated[List[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    tools: List[Annotated[Json, checked_as(Tool)]] = []  # the answer repeats them, and the choice
    tool_choice: Literal["none", "auto", "required"] | Annotated[Json, checked_as(ToolChoice)] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    text: TextOptions = Field(default_factory=TextOptions)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = {}
    chat_template_kwargs: Json = {}
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None

    @field_validator("previous_response_id", "conversation", "prompt", "background")
    @classmethod
    def _stateless(cls, value: Any) -> None:
        if value:
            raise ValueError(f"cannot be used. {STATELESS}")

    def prepare(self, model: ServedModel) -> Work:
        request = self.request(model)
        names = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "truncation"}
        repeated = {name: getattr(self, name) for name in (*sorted(names), "metadata")}
        repeated |= {"model": model.name, "temperature": request.settings.temperature, "top_p": request.settings.top_p}
        repeated["reasoning"] = {"effort": self.reasoning.effort, "summary": None}
        form = self.text.format.model_dump(by_alias=True, exclude_unset=True) if self.text.format else {"type": "text"}
        repeated["text"] = {"format": form}
        callees = {function["function"]["name"]: callee for function, callee in self._functions()}
        return Generation(model.conversation.replies(request), ResponseView(self.stream, repeated, callees))

    def request(self, model: ServedModel) -> ChatRequest:
        constraint = self.text.format.changes("text.format") if self.text.format else {}
        return ChatRequest(
            self._messages(),
            self.settings(model, max_tokens=self.max_output_tokens, **constraint),
            **self._tool_choice(),
            reasoning_effort=self.reasoning.effort,
            template_args=self.chat_template_kwargs,
            truncate=self.truncation == "auto",
        )

    def _messages(self) -> list[Json]:
        transcript = Transcript()
        if self.instructions:
            transcript.add("system", [text_part(self.instructions)])
        if isinstance(self.input, str):
            transcript.add("user", [text_part(self.input)])
        else:
            for item in self.input:
                item.add_to(transcript)
        return transcript.finished()

    def _functions(self) -> list[tuple[Json, Callee]]:
        offered = [Tool.checked(tool) for tool in self.tools]
        offered += [tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools]
        found = {
            function["function"]["name"]: (function, callee) for t in offered for function, callee in t.functions()
        }
        hosted = [tool.type for tool in offered if tool.type not in ("function", "custom", "namespace")]
        tools.skip_hosted(hosted, list(found))
        return list(found.values())

    def _tool_choice(self) -> Json:
        functions = [function for function, _ in self._functions()]
        if isinstance(self.tool_choice, str):
            return tools.choice(functions, self.tool_choice, None, self.parallel_tool_calls)
        choice = ToolChoice.checked(self.tool_choice)
        if choice.type != "allowed_tools":
            return tools.choice(functions, "required", [_qualified(choice.namespace, choice.name)], False)
        names = [function["function"]["name"] for tool in choice.tools for function, _ in tool.functions()]
        return tools.choice(functions, choice.mode, names, self.parallel_tool_calls)


class InputTokensBody(ResponseBody):
    def prepare(self, model: ServedModel) -> Work:
        count = len(model.conversation.prompt(self.request(model)))
        return Output.of({"object": "response.input_tokens", "input_tokens": count})
