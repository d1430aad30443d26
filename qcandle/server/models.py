"""Where a request gets its model."""

import contextlib
import math
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.exceptions import HTTPException

from qcandle.api.conversation import Conversation, SamplingSettings
from qcandle.api.description import Description
from qcandle.api.loaded import LoadedModel
from qcandle.base.errors import QcandleError

BROKEN = "The server can no longer run the model. Its log has the cause. Restart it."


@dataclass(frozen=True)
class ModelCard:
    """What can be said of a model without loading it."""

    name: str
    description: Description
    loaded: bool = False
    memory: int = 0  # bytes, if it is loaded, and not counted under another of its names
    expires: float = math.inf  # the Unix time at which it is unloaded, unless a request comes first


class ServedModel:
    """`changes` are those to the model's sampling defaults."""

    def __init__(self, name: str, loaded: LoadedModel, changes: Mapping[str, Any]) -> None:
        self.name, self.loaded, self._changes = name, loaded, changes
        self._conversation: Conversation | None = None
        self.retired: Callable[[], bool] = lambda: False  # it is unloaded as soon as its requests end
        self.load_seconds = 0.0  # that the request has waited for the model
        self.keep_alive: float | None = None  # a request may set the seconds for which the model stays when idle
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

    def close(self) -> None:
        if self._conversation:  # a cancelled request may still be in its last step
            self._conversation.driver.stop(QcandleError("The model is closed."))
            self._conversation.driver.join()
        self.loaded.close()


class Models(Protocol):
    """Its methods run on the event loop. They raise a 404 for a name that they do not know."""

    async def refresh(self) -> None:
        """Brings the cards up to date."""

    def cards(self) -> list[ModelCard]: ...

    def card(self, name: str | None) -> ModelCard: ...

    def hold(self, name: str | None) -> contextlib.AbstractAsyncContextManager[ServedModel]:
        """The model, which stays loaded until the block ends. `name` is None if the request has none."""

    def unload(self, name: str | None) -> bool:
        """Once no request uses it. False if this server never unloads."""

    def check_health(self) -> None: ...


class OneModel:
    """It answers to any name, and stays loaded."""

    def __init__(self, model: ServedModel) -> None:
        model.loaded.images.download_now()
        self._model, self._description = model, model.loaded.description

    async def refresh(self) -> None:
        pass

    def cards(self) -> list[ModelCard]:
        return [self.card(self._model.name)]

    def card(self, name: str | None) -> ModelCard:
        memory = self._description.file_bytes + self._model.loaded.state_bytes
        return ModelCard(self._model.name, self._description, True, memory)

    @contextlib.asynccontextmanager
    async def hold(self, name: str | None) -> AsyncIterator[ServedModel]:
        yield self._model

    def unload(self, name: str | None) -> bool:
        return False

    def check_health(self) -> None:
        if not self._model.healthy:
            raise HTTPException(503, BROKEN)
