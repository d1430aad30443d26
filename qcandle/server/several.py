"""Several models by name. A request's name is only ever compared with theirs: it is no path and no repository."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Callable

from starlette.exceptions import HTTPException

from qcandle.api.offers import Offer
from qcandle.base.errors import SettingError
from qcandle.server.models import ModelCard, ServedModel
from qcandle.server.residency import Residency

_MOST_LISTED = 100


class SeveralModels:
    """`scan` gives the offers as they are now, and may block. With `any_name`, every request gets the first."""

    def __init__(self, scan: Callable[[], list[Offer]], residency: Residency, any_name: bool = False) -> None:
        self._scan, self._residency, self._any_name = scan, residency, any_name
        self._offers, self._scanned, self._scanning = scan(), 0.0, asyncio.Lock()

    async def refresh(self) -> None:
        """Those who wait together share one scan."""
        asked = time.monotonic()
        async with self._scanning:
            if self._scanned <= asked:
                start = time.monotonic()
                self._offers = await asyncio.to_thread(self._scan)
                self._scanned = start
                self._residency.keep_only(self._offers)

    def cards(self) -> list[ModelCard]:
        return list(map(self._card, self._offers))

    def card(self, name: str | None) -> ModelCard:
        return self._card(self._offer(name))

    @contextlib.asynccontextmanager
    async def hold(self, name: str | None) -> AsyncIterator[ServedModel]:
        if not ((offer := self._find(name)) and self._residency.loaded(offer)):
            await self.refresh()
        async with self._residency.hold(self._offer(name)) as model:
            yield model

    def unload(self, name: str | None) -> bool:
        self._residency.retire(self._offer(name))
        return True

    def check_health(self) -> None:
        """A model that can no longer run is unloaded, and its next request loads it again."""

    def _card(self, offer: Offer) -> ModelCard:
        card = ModelCard(offer.name, offer.description)
        if not (resident := self._residency.loaded(offer)):
            return card
        if offer.name != resident.offer.name and any(each.name == resident.offer.name for each in self._offers):
            return dataclasses.replace(card, loaded=True)
        expires = time.time() + (0 if resident.retired else resident.seconds_left)
        return dataclasses.replace(card, loaded=True, memory=resident.memory, expires=expires)

    def _find(self, name: str | None) -> Offer | None:
        """By its name, or else in any case without its owner or its tag, where that leaves one model."""
        if self._any_name:
            return self._offers[0]
        if exact := [offer for offer in self._offers if offer.name == name]:
            return exact[0]
        wanted = (name or "").lower().removeprefix("hf.co/").removesuffix(":latest")
        for forms in (_full_names, _short_names):
            if found := [offer for offer in self._offers if wanted in forms(offer.name.lower())]:
                return found[0] if len({offer.key for offer in found}) == 1 else None
        return None

    def _offer(self, name: str | None) -> Offer:
        if offer := self._find(name):
            return offer
        names = [offer.name for offer in self._offers]
        more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
        choice = f"The models are {', '.join(names[:_MOST_LISTED])}{more}."
        choice = choice if names else "This server has no models. Get one with `qcandle pull` on its machine."
        if not name:
            raise SettingError("model", f"is required. {choice}")
        raise HTTPException(404, f"The model {name[:200]!r} was not found. {choice}")


def _full_names(name: str) -> set[str]:
    return {name.removeprefix("ollama:").removesuffix(":latest"), name.removesuffix(":latest")}


def _short_names(name: str) -> set[str]:
    names = _full_names(name)
    names |= {each.rpartition("/")[2] for each in names}
    return (names | {each.rpartition(":")[0] for each in names}) - {"", "ollama"}
