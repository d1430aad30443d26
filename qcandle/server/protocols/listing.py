"""`GET /v1/models`, which OpenAI and Anthropic both have."""

from datetime import UTC, datetime

from qcandle.server.models import ModelCard
from qcandle.server.protocols.work import Json


def describe(card: ModelCard, anthropic: bool) -> Json:
    about, created = card.description, int(card.description.modified)
    model = {"id": card.name, "object": "model", "created": created, "owned_by": "qcandle"}
    inputs = ["audio"] if about.task == "transcribe" else ["text", "image"] if about.reads_images else ["text"]
    model |= {"max_model_len": about.context, "task": about.task, "loaded": card.loaded, "input_modalities": inputs}
    if anthropic:
        model |= {"type": "model", "display_name": card.name, "max_input_tokens": about.context, "lifecycle": "active"}
        model["created_at"] = datetime.fromtimestamp(created, UTC).isoformat()
    return model


def page(cards: list[ModelCard], anthropic: bool) -> Json:
    names: list[str | None] = [card.name for card in cards] or [None]
    paging = {"has_more": False, "first_id": names[0], "last_id": names[-1]} if anthropic else {}
    return {"object": "list", "data": [describe(card, anthropic) for card in cards]} | paging
