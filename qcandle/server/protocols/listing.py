"""`GET /v1/models`, which OpenAI and Anthropic both have."""

from datetime import UTC, datetime

from qcandle.server.models import ModelCard
from qcandle.server.protocols.work import Json


def describe(card: ModelCard, anthropic: bool) -> Json:
    model = {"id": card.name, "object": "model", "created": card.created, "owned_by": "qcandle"}
    inputs = ["audio"] if card.task == "transcribe" else ["text", "image"] if card.reads_images else ["text"]
    model |= {"max_model_len": card.context, "task": card.task, "loaded": card.loaded, "input_modalities": inputs}
    if anthropic:
        model |= {"type": "model", "display_name": card.name, "max_input_tokens": card.context, "lifecycle": "active"}
        model["created_at"] = datetime.fromtimestamp(card.created, UTC).isoformat()
    return model


def page(cards: list[ModelCard], anthropic: bool) -> Json:
    names: list[str | None] = [card.name for card in cards] or [None]
    paging = {"has_more": False, "first_id": names[0], "last_id": names[-1]} if anthropic else {}
    return {"object": "list", "data": [describe(card, anthropic) for card in cards]} | paging
