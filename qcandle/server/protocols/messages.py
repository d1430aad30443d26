"""The requests of Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

import re
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from qcandle.api.conversation import ChatRequest
from qcandle.base.errors import SettingError
from qcandle.server.errors import anthropic_error
from qcandle.server.models import ServedModel
from qcandle.server.protocols import tools
from qcandle.server.protocols.body import IMAGES_LIMIT, List, Part
from qcandle.server.protocols.content import Transcript, image_part, text_part
from qcandle.server.protocols.messages_view import MessageView
from qcandle.server.protocols.sampling import Format, Limit, SamplingBody, Stops
from qcandle.server.protocols.work import Generation, Json, Output, Work

# Claude Code opens the system prompt with this. It changes with each request, so no prefix could be reused.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\s]*;?)*\s*")


class TextBlock(Part):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class Base64Source(Part):
    type: Literal["base64"]
    media_type: str
    data: str


class UrlSource(Part):
    type: Literal["url"]
    url: str


class ImageBlock(Part):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, Field(discriminator="type")]

    def part(self) -> Json:
        source = self.source
        return image_part(source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}")


class TextSource(Part):
    type: Literal["text"]
    data: str


class DocumentBlock(Part):
    """Plain text only."""

    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""

    def part(self) -> Json:
        return text_part("\n".join(filter(None, (self.title, self.context, self.source.data))))


class SearchResultBlock(Part):
    type: Literal["search_result"]
    source: str
    title: str
    content: List[TextBlock]

    def part(self) -> Json:
        return text_part("\n".join((self.title, self.source, *(block.text for block in self.content))))


class ToolReferenceBlock(Part):
    """The result of a client's search for tools. The prompt has them all already."""

    type: Literal["tool_reference"]
    tool_name: str

    def part(self) -> Json:
        return text_part(self.tool_name)


ContentBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ThinkingBlock(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class ToolResultBlock(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | List[Annotated[ContentBlock, Field(discriminator="type")]] = ""
    is_error: bool = False

    def parts(self) -> list[Json]:
        parts = [text_part(self.content)] if isinstance(self.content, str) else [each.part() for each in self.content]
        return [text_part("Error:"), *parts] if self.is_error else parts


Block = Annotated[ContentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class Message(Part):
    role: Literal["user", "assistant", "system"]
    content: str | List[Block]

    def add_to(self, transcript: Transcript) -> None:
        blocks = [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        for block in sorted(blocks, key=lambda block: block.type != "tool_result"):  # results follow their calls
            if isinstance(block, ToolResultBlock):
                transcript.add_result(block.tool_use_id, block.parts())
            elif isinstance(block, ToolUseBlock):
                transcript.add_call(block.id, block.name, block.input)
            elif isinstance(block, ThinkingBlock):
                transcript.add_reasoning(block.thinking)
            else:
                transcript.add(self.role, [block.part()])


class Tool(Part):
    type: str = "custom"  # the others are Anthropic's own, whose schemas only its models know
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Part):
    type: str = "disabled"
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputConfig(Part):
    effort: str | None = None
    format: Format | None = None


class MessagesBody(SamplingBody):
    images_limit: ClassVar = IMAGES_LIMIT
    error_form: ClassVar = anthropic_error
    refused: ClassVar = {"mcp_servers": ([],), "container": ()}

    messages: Annotated[List[Message], Field(min_length=1)]
    system: str | List[TextBlock] = ""
    max_tokens: Limit | None = None
    stop_sequences: Stops = []
    tools: List[Tool] = []
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: Format | None = None  # the earlier name of output_config.format
    chat_template_kwargs: Json = {}

    def prepare(self, model: ServedModel) -> Work:
        request = self.request(model)
        (reply,) = model.conversation.replies(request)
        return Generation([reply], MessageView(self.stream, model.name, reply, bool(request.reasoning)))

    def request(self, model: ServedModel) -> ChatRequest:
        form = self.output_config.format or self.output_format
        constraint = form.changes("output_config.format") if form else {}
        stop = self.stops(self.stop_sequences, "stop_sequences")
        messages, thinks = self._messages(), self.thinking.type != "disabled"
        prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return ChatRequest(
            messages,
            self.settings(model, max_tokens=self.max_tokens, stop=stop, **constraint),
            **self._tool_choice(),
            reasoning=thinks,
            reasoning_effort=self.output_config.effort if thinks else None,
            reasoning_budget=self.thinking.budget_tokens if thinks else None,
            template_args=self.chat_template_kwargs,
            continue_final_message=prefilled,
            add_generation_prompt=not prefilled,
        )

    def _messages(self) -> list[Json]:
        transcript = Transcript()
        for text in [self.system] if isinstance(self.system, str) else [block.text for block in self.system]:
            if text := _BILLING.sub("", text):
                transcript.add("system", [text_part(text)])
        for message in self.messages:
            message.add_to(transcript)
        if not transcript.messages:
            raise SettingError("messages", "must have some content.")
        return transcript.finished()

    def _tool_choice(self) -> Json:
        functions = []
        for index, tool in enumerate(self.tools):
            if tool.type == "custom":
                if not tool.name:
                    raise SettingError(f"tools[{index}].name", "is required.")
                functions.append(tools.function(tool.name, tool.description, tool.input_schema, tool.strict))
        tools.skip_hosted([tool.type for tool in self.tools if tool.type != "custom"], functions)
        choice = self.tool_choice
        if choice.type == "tool":
            return tools.choice(functions, "required", [choice.name], False)
        mode = "required" if choice.type == "any" else choice.type
        return tools.choice(functions, mode, None, not choice.disable_parallel_tool_use)


class CountTokensBody(MessagesBody):
    def prepare(self, model: ServedModel) -> Work:
        return Output.of({"input_tokens": len(model.conversation.prompt(self.request(model)))})
