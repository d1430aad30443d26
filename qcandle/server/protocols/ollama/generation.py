"""`/api/chat` and `/api/generate`."""

import itertools
import re
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from qcandle.api.conversation import ChatRequest, SamplingSettings, TextRequest
from qcandle.api.preset import OLLAMA_SETTINGS
from qcandle.base import units
from qcandle.base.errors import SettingError
from qcandle.server.models import Models, ServedModel
from qcandle.server.protocols import tools
from qcandle.server.protocols.body import IMAGES_LIMIT, List, Part, Payload, note_ignored
from qcandle.server.protocols.content import image_part, text_part
from qcandle.server.protocols.ollama.base import OllamaBody
from qcandle.server.protocols.ollama.view import OllamaView, envelope
from qcandle.server.protocols.sampling import Stops
from qcandle.server.protocols.work import Generation, Json, Output, Work


class Options(Part):
    """Those whose values need translating. Some clients write whole numbers as floats."""

    num_predict: Annotated[int, Field(strict=False)] | None = None
    top_k: Annotated[int, Field(strict=False)] | None = None
    repeat_last_n: Annotated[int, Field(strict=False)] | None = None
    seed: Annotated[int, Field(strict=False)] | None = None
    stop: str | Stops | None = None

    def changes(self, context: int) -> Json:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return {
            "max_tokens": self.num_predict if (self.num_predict or 0) > 0 else self.num_predict and -1,
            "top_k": self.top_k,
            "repeat_last_n": context if self.repeat_last_n == -1 else self.repeat_last_n,
            "seed": None if self.seed == -1 else self.seed,
            "stop": stops and [text for text in stops if text],
        }


class GeneratingBody(OllamaBody):
    """One with nothing to answer only loads its model, or with a `keep_alive` of 0 unloads it."""

    images_limit: ClassVar = IMAGES_LIMIT
    image_pattern: ClassVar = re.compile(rb'"images"\s*:\s*\[(?:\s*"[^"]{64,}+"\s*,?)++')

    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    truncate: bool = True

    @property
    @abstractmethod
    def empty(self) -> bool: ...

    @staticmethod
    @abstractmethod
    def content(text: str, extra: Json) -> Json: ...

    @abstractmethod
    def generation(self, model: ServedModel) -> Generation: ...

    @classmethod
    async def without_model(cls, payload: Payload, models: Models) -> Output | None:
        body = cls.parse(payload) if b'"keep_alive"' in payload.content else None
        if not (body and body.empty and body.keep_alive is not None) or units.seconds("keep_alive", body.keep_alive):
            return None
        await models.refresh()
        name = cls.model_name(payload)
        return body._status(models.card(name).name, "unload" if models.unload(name) else "load")

    def work(self, model: ServedModel) -> Work:
        return self._status(model.name, "load") if self.empty else self.generation(model)

    def _status(self, model: str, reason: str) -> Output:
        return Output.of(envelope(model, reason) | self.content("", {}))

    def _settings(self, model: ServedModel) -> SamplingSettings:
        note_ignored("option", self.options.keys() - OLLAMA_SETTINGS.keys())
        changes = {name: self.options.get(theirs) for theirs, name in OLLAMA_SETTINGS.items()}
        changes |= Options.checked(self.options, "options").changes(model.conversation.context)
        changes["logprobs"] = self.top_logprobs if self.logprobs else None
        if self.format != "":
            changes["json_schema"] = {"type": "object"} if self.format == "json" else self.format
        try:
            return model.settings(changes)
        except SettingError as error:
            names = {name: f"options.{theirs}" for theirs, name in OLLAMA_SETTINGS.items()} | {"json_schema": "format"}
            problem = str(error).removeprefix(error.name).lstrip()
            raise SettingError(names.get(error.name, error.name), problem) from None

    def _chat(self, model: ServedModel, messages: list[Json], **more: Any) -> ChatRequest:
        thinking: Json = {"reasoning_effort" if isinstance(self.think, str) else "reasoning": self.think}
        return ChatRequest(messages, self._settings(model), truncate=self.truncate, **thinking, **more)


def _with_images(text: str, images: list[str]) -> str | list[Json]:
    """An image is base64, and never a path or an address."""
    urls = (image if image.startswith("data:") else f"data:image/*;base64,{image}" for image in images)
    return [*map(image_part, urls), *([text_part(text)] if text else [])] if images else text


class Call(Part):
    class Function(Part):
        name: str
        arguments: Json = {}

    id: str = ""
    function: Function


class Message(Part):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: List[str] = []
    tool_calls: List[Call] = []
    tool_name: str = ""
    tool_call_id: str = ""


class Tool(Part):
    class Function(Part):
        name: str
        description: str | None = None
        parameters: Json | None = None

    function: Function


class ChatBody(GeneratingBody):
    messages: List[Message] = []
    tools: List[Tool] = []

    @property
    def empty(self) -> bool:
        return not self.messages

    @staticmethod
    def content(text: str, extra: Json) -> Json:
        return {"message": {"role": "assistant", "content": text} | extra}

    def generation(self, model: ServedModel) -> Generation:
        """A last message of the assistant's is continued."""
        functions = [tools.function(**dict(tool.function)) for tool in self.tools]
        last = self.messages[-1]
        continued = last.role == "assistant" and not last.tool_calls
        request = self._chat(
            model, self._messages(), tools=functions, continue_final_message=continued,
            add_generation_prompt=not continued,
        )  # fmt: skip
        return Generation(model.conversation.replies(request), OllamaView(self.stream, model, self.content))

    def _messages(self) -> list[Json]:
        """Templates pair calls and results by id, which Ollama's may lack. They are then paired by name and order."""
        messages, unanswered, numbers = [], dict[str, str](), itertools.count()
        for each in self.messages:
            message: Json = {"role": each.role, "content": _with_images(each.content, each.images)}
            if each.thinking:
                message["reasoning_content"] = each.thinking
            if each.tool_calls:
                calls = [(call.id or f"call{next(numbers):05}", call.function) for call in each.tool_calls]
                message["tool_calls"] = [{"id": id, "type": "function", "function": dict(call)} for id, call in calls]
                unanswered = {id: call.name for id, call in calls}
            if each.role == "tool":
                fitting = (id for id, name in unanswered.items() if each.tool_name in ("", name))
                id = each.tool_call_id or next(fitting, None) or f"call{next(numbers):05}"
                message |= {"tool_call_id": id, "name": unanswered.pop(id, each.tool_name) or None}
            messages.append(message)
        return messages


class GenerateBody(GeneratingBody):
    refused: ClassVar = {"template": ("",)}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: List[str] = []
    raw: bool = False
    context: List[int] = []

    @property
    def empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @staticmethod
    def content(text: str, extra: Json) -> Json:
        return {"response": text} | extra

    def generation(self, model: ServedModel) -> Generation:
        """A model with no chat template continues the prompt as it is."""
        conversation, request = model.conversation, self._request(model)
        continuable = isinstance(request, ChatRequest) and not self.images
        if self.context and not continuable:
            raise SettingError("context", "needs a chat model, and no raw, suffix or images. Leave it out.")
        if self.context:
            turn = conversation.prompt(request)
            turn = turn[1:] if turn[:1] == conversation.tokenizer.encode("")[:1] else turn  # no second BOS
            request = TextRequest([*self.context, *turn], request.settings)
        (reply,) = conversation.replies(request)
        return Generation([reply], OllamaView(self.stream, model, self.content, reply.prompt if continuable else None))

    def _request(self, model: ServedModel) -> ChatRequest | TextRequest:
        if not (self.raw or self.suffix) and (model.loaded.task == "chat" or self.system or self.images):
            system = [{"role": "system", "content": self.system}] if self.system else []
            return self._chat(model, [*system, {"role": "user", "content": _with_images(self.prompt, self.images)}])
        for name in ("system", "images"):
            if getattr(self, name):
                raise SettingError(name, "cannot be combined with raw or suffix. Leave one out.")
        return TextRequest(self.prompt, self._settings(model), suffix=self.suffix or None)
