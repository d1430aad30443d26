"""Where a request gets its model."""

import contextlib
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.exceptions import HTTPException

from qcandle.api.conversation import Conversation, SamplingSettings
from qcandle.api.loaded import LoadedModel

BROKEN = "The server can no longer run the model. Its log has the cause. Restart it."


@dataclass(frozen=True)
class ModelCard:
    """What can be said of a model without loading it."""

    name: str
    created: int  # Unix time
    context: int
    task: str  # one of `models.TASKS`
    reads_images: bool
    loaded: bool


class ServedModel:
    """`changes` are those to the model's sampling defaults."""

    def __init__(self, name: str, loaded: LoadedModel, changes: Mapping[str, Any]) -> None:
        self.name, self.loaded, self._changes = name, loaded, changes
        self._conversation: Conversation | None = None
        if loaded.generates:
            self.settings({})  # a wrong flag or template fails now, and the first request does not wait

    @property
    def conversation(self) -> Conversation:
        """It may block: an embedding model that can also generate loads its decoder only if it is asked to."""
        self._conversation = self._conversation or self.loaded.conversation
        return self._conversation

    @property
    def healthy(self) -> bool:
        return not self._conversation or self._conversation.driver.healthy

    @property
    def context(self) -> int:
        loaded = self.loaded
        if loaded.generates or loaded.transcribes:
            return loaded.engine.context
        return (loaded.reranker if loaded.reranks else loaded.embedder).max_length

    def settings(self, changes: Mapping[str, Any]) -> SamplingSettings:
        return self.conversation.defaults.updated(self._changes).updated(changes)


class Models(Protocol):
    """Its methods run on the event loop. They raise a 404 for a name that they do not know."""

    def cards(self) -> list[ModelCard]: ...

    def card(self, name: str) -> ModelCard: ...

    def hold(self, name: str | None) -> contextlib.AbstractAsyncContextManager[ServedModel]:
        """The model, which stays loaded until the block ends. `name` is None if the request has none."""

    def check_health(self) -> None: ...


class OneModel:
    """It answers to any name."""

    def __init__(self, model: ServedModel) -> None:
        self._model, loaded = model, model.loaded
        self._card = ModelCard(model.name, int(time.time()), model.context, loaded.task, loaded.reads_images, True)

    def cards(self) -> list[ModelCard]:
        return [self._card]

    def card(self, name: str) -> ModelCard:
        return self._card

    @contextlib.asynccontextmanager
    async def hold(self, name: str | None) -> AsyncIterator[ServedModel]:
        yield self._model

    def check_health(self) -> None:
        if not self._model.healthy:
            raise HTTPException(503, BROKEN)
