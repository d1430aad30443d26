"""`/api/tags`, `/api/ps` and `/api/show`, which load no model."""

import hashlib
import json
import re
from typing import ClassVar

from qcandle.api.description import Description
from qcandle.base.version import VERSION
from qcandle.server.errors import ollama_error
from qcandle.server.models import ModelCard, Models, ServedModel
from qcandle.server.protocols.body import Body, Payload
from qcandle.server.protocols.ollama.base import timestamp
from qcandle.server.protocols.work import Json, Output, Work

API_VERSION = "0.12.11"
"""The release of Ollama whose API this follows. Clients choose their features by it."""

_NEVER = 4102444800  # 2100, as a Unix time


class ListingBody(Body):
    limit: ClassVar = 1 << 16
    error_form: ClassVar = ollama_error
    method: ClassVar[str] = "GET"

    @classmethod
    async def without_model(cls, payload: Payload, models: Models) -> Output:
        await models.refresh()
        return Output.of(cls.listing(cls.fields(payload), models))

    @staticmethod
    def listing(fields: Json, models: Models) -> Json:
        raise NotImplementedError

    def prepare(self, model: ServedModel) -> Work:
        raise NotImplementedError


class VersionBody(ListingBody):
    @classmethod
    async def without_model(cls, payload: Payload, models: Models) -> Output:
        return Output.of({"version": API_VERSION, "qcandle_version": VERSION})


class TagsBody(ListingBody):
    @staticmethod
    def listing(fields: Json, models: Models) -> Json:
        return {"models": [_entry(card) for card in models.cards()]}


class RunningBody(ListingBody):
    @staticmethod
    def listing(fields: Json, models: Models) -> Json:
        def running(card: ModelCard) -> Json:
            expiry = timestamp(min(card.expires, _NEVER))
            return {"size": card.memory, "expires_at": expiry, "context_length": card.description.context}

        return {"models": [_entry(card) | running(card) for card in models.cards() if card.memory]}


class ShowBody(ListingBody):
    method: ClassVar = "POST"

    @staticmethod
    def listing(fields: Json, models: Models) -> Json:
        name = fields.get("model") or fields.get("name")
        about = models.card(name if isinstance(name, str) else None).description
        facts, family = dict(about.metadata), about.metadata.get("general.architecture")
        facts |= {"general.parameter_count": about.parameters, f"{family}.context_length": about.context}
        template = str(facts.pop("tokenizer.chat_template", ""))
        parameters = [
            f"{name} {json.dumps(value)}"
            for name, values in about.preset.parameters.items()
            for value in (values if isinstance(values, list) else [values])
        ]
        return {
            "modified_at": timestamp(about.modified),
            "template": template,
            "system": about.preset.system_prompt or "",
            "parameters": "\n".join(parameters),
            "license": str(facts.get("general.license", "")),
            "modelfile": "",
            "details": _details(about),
            "model_info": facts,
            "capabilities": _capabilities(about, template),
        }


def _entry(card: ModelCard) -> Json:
    """Clients tell models apart by `digest`. It is not that of the weights, which would have to be read."""
    about = card.description
    digest = hashlib.sha256(repr((card.name, about.file_bytes, about.modified)).encode()).hexdigest()
    entry = {"name": card.name, "model": card.name, "modified_at": timestamp(about.modified)}
    return entry | {"size": about.file_bytes, "digest": digest, "details": _details(about)}


def _details(about: Description) -> Json:
    family, count = str(about.metadata.get("general.architecture", "")), about.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    details = {"parent_model": "", "format": "gguf", "family": family, "families": [family]}
    return details | {"parameter_size": size, "quantization_level": about.quant}


def _capabilities(about: Description, template: str) -> list[str]:
    """Any chat model takes tools: one whose template has none gets them in its system prompt."""
    has = {
        "completion": about.task in ("chat", "complete"),
        "tools": about.task == "chat",
        "thinking": re.search("think|reasoning", template),
        "vision": about.reads_images,
        "embedding": about.task == "embed",
    }
    return [name for name, present in has.items() if present]
