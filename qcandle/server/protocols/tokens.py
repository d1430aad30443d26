"""`/tokenize` and `/detokenize`, which take llama-server's fields and vLLM's, and answer with those of both."""

import contextlib
from typing import ClassVar

from qcandle.api.conversation import ChatRequest
from qcandle.base.errors import QcandleError, SettingError
from qcandle.server.models import ServedModel
from qcandle.server.protocols.body import Body, List
from qcandle.server.protocols.sampling import first
from qcandle.server.protocols.work import Json, Output, Work


class TokenizeBody(Body):
    limit: ClassVar = 1 << 20  # the context does not bound this work

    content: str | None = None
    add_special: bool | None = None
    parse_special: bool = True
    with_pieces: bool = False
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: List[Json] | None = None
    tools: List[Json] = []
    add_generation_prompt: bool = True
    chat_template_kwargs: Json = {}

    def prepare(self, model: ServedModel) -> Work:
        ids = self._ids(model)
        pieces = {id: {"id": id, "piece": _piece(model, id)} for id in set(ids)} if self.with_pieces else None
        tokens = [pieces[id] for id in ids] if pieces else ids
        return Output.of({"tokens": tokens, "count": len(ids), "max_model_len": model.context}, 2 if pieces else 0)

    def _ids(self, model: ServedModel) -> list[int]:
        if self.messages is not None:
            options: Json = {"template_args": self.chat_template_kwargs, "tools": self.tools}
            options["add_generation_prompt"] = self.add_generation_prompt
            return model.conversation.prompt(ChatRequest(self.messages, model.settings({}), **options))
        if (text := first(self.content, self.prompt)) is None:
            raise SettingError("content", "is required, or else prompt or messages.")
        add_special = first(self.add_special, self.add_special_tokens, self.content is None)  # each peer's default
        return model.loaded.tokenizer.encode(text, add_special, self.parse_special)


def _piece(model: ServedModel, id: int) -> str | list[int]:
    piece = model.loaded.tokenizer.token_bytes(id, special=True)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


class DetokenizeBody(Body):
    limit: ClassVar = TokenizeBody.limit

    tokens: List[int]

    def prepare(self, model: ServedModel) -> Work:
        text = model.loaded.tokenizer.decode(self.tokens, special=True)
        return Output.of({"content": text, "prompt": text})


class TokenizerInfoBody(Body):
    """vLLM's. With it, lm-evaluation-harness needs no tokenizer of its own."""

    method: ClassVar = "GET"

    def prepare(self, model: ServedModel) -> Work:
        tokenizer = model.loaded.tokenizer
        ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        info = {name: None if id is None else tokenizer.decode([id], special=True) for name, id in ids.items()}
        with contextlib.suppress(QcandleError):  # it has none
            info["chat_template"] = model.loaded.generator.template.source if model.loaded.generates else None
        return Output.of(info)
