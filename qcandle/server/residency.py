"""Which models are in memory: they are loaded when asked for, and unloaded for room or when idle.

Loads take turns, in the order in which they were asked for. One that needs room retires the least recently used models,
idle ones first. A retired model takes no new request and is unloaded when its last one ends, so a busy model cannot
keep another out for ever. A request holds one model only, so none waits in a circle.
"""

import asyncio
import contextlib
import copy
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from starlette.exceptions import HTTPException

from qcandle.api.offers import Footprint, Offer
from qcandle.base import report, system
from qcandle.base.errors import OutOfMemoryError, QcandleError
from qcandle.base.report import log
from qcandle.server.errors import LoadError
from qcandle.server.models import ServedModel

TICK = 0.25
"""Seconds between two looks at the idle times, and at how state has grown."""

_DEFAULT_SHARE = 0.8  # of the memory that is free at the start


@dataclass(eq=False)
class Resident:
    """A model, from when it is first asked for until it is unloaded."""

    offer: Offer
    keep_alive: float
    users: int = 0  # requests that run on it or wait for it
    last_use: float = field(default_factory=time.monotonic)
    footprint: Footprint = Footprint(0, 0, 0)  # noqa: RUF009
    model: ServedModel | None = None
    error: Exception | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # it has a model or an error
    retired: bool = False
    closing: bool = False

    @property
    def state_bytes(self) -> int:
        return self.model.loaded.state_bytes if self.model else 0

    @property
    def memory(self) -> int:
        return self.footprint.shared + self.footprint.own + self.state_bytes

    @property
    def seconds_left(self) -> float:
        return self.keep_alive - (0 if self.users else time.monotonic() - self.last_use)


def _bytes(residents: Iterable[Resident]) -> int:
    """With the state that each has, or the least that it is promised."""
    residents = list(residents)
    shared = {each.offer.base: each.footprint.shared for each in residents}
    return sum(shared.values()) + sum(
        each.footprint.own + max(each.state_bytes, each.footprint.least_state) for each in residents
    )


class Residency:
    """Its methods belong to the event loop's thread.

    A model that alone passes a `budget` that was given is refused. One that passes the default runs alone.
    """

    def __init__(self, changes: Mapping[str, Any], budget: int | None, keep_alive: float) -> None:
        self.budget = int(_DEFAULT_SHARE * system.available_memory()) if budget is None else budget
        self._strict, self._changes, self._keep_alive = budget is not None, changes, keep_alive
        self._current: dict[object, Resident] = {}  # those that take requests, by their offers' keys
        self._in_memory: list[Resident] = []  # also those that are loading, retired or closing
        self._turn, self._changed = asyncio.Lock(), asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    def loaded(self, offer: Offer) -> Resident | None:
        present = (each for each in reversed(self._in_memory) if each.model and not each.closing)
        return next((each for each in present if each.offer.key == offer.key), None)

    def preload(self, offer: Offer) -> None:
        """Before the event loop runs. Its errors are raised as they are."""
        resident = Resident(offer, self._keep_alive, footprint=self._checked(offer.footprint(), offer))
        resident.model = self._open(offer, None)
        resident.settled.set()
        self._current[offer.key] = resident
        self._in_memory.append(resident)

    @contextlib.asynccontextmanager
    async def hold(self, offer: Offer) -> AsyncIterator[ServedModel]:
        start, model = time.perf_counter(), None
        if not (resident := self._current.get(offer.key)):
            resident = self._current[offer.key] = Resident(offer, self._keep_alive)
            self._spawn(self._load(resident))
        resident.users += 1
        try:
            self.review()
            await resident.settled.wait()
            if not resident.model:
                raise copy.copy(resident.error) if resident.error else HTTPException(503, "The server is stopping.")
            model = copy.copy(resident.model)  # each request has its own name for it
            model.name, model.load_seconds = offer.name, time.perf_counter() - start
            model.retired = lambda: resident.retired
            yield model
        finally:
            if model and model.keep_alive is not None:
                resident.keep_alive = model.keep_alive
            resident.users, resident.last_use = resident.users - 1, time.monotonic()
            self.review()

    def retire(self, offer: Offer) -> None:
        if resident := self._current.get(offer.key):
            self._retire(resident)
            self.review()

    def keep_only(self, offers: Iterable[Offer]) -> None:
        for key in self._current.keys() - {offer.key for offer in offers}:
            self._retire(self._current[key])
        self.review()

    def review(self) -> None:
        """Unloads what is due, and divides the room for state. It runs again every `TICK` while a model is loaded."""
        for each in self._in_memory:
            if each.model and (not each.model.healthy or (not each.users and each.seconds_left <= 0)):
                self._retire(each)
        staying = self._by_dispensability()
        busy = [each for each in self._in_memory if each.users]
        while staying and not staying[0].users and not self._fit({*staying, *busy}):  # state has grown
            self._retire(staying.pop(0))
        for each in self._in_memory:
            if each.retired and not each.users and not each.closing:
                each.closing = True
                self._spawn(self._unload(each))
        spare = self.budget - _bytes(busy)  # idle models make way as it is used
        for each in busy:
            if each.model and (self._strict or len(busy) > 1):
                each.model.loaded.limit_state(max(each.footprint.least_state, each.state_bytes) + max(0, spare))
            elif each.model:
                each.model.loaded.limit_state(1 << 62)  # only the free memory limits it
        self._changed.set()
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(TICK, self.review) if self._in_memory else None

    def close(self) -> None:
        """After the event loop has ended."""
        for resident in self._in_memory:
            _close(resident)

    def _by_dispensability(self) -> list[Resident]:
        return sorted((each for each in self._in_memory if not each.retired), key=lambda r: (r.users > 0, r.last_use))

    def _fit(self, residents: set[Resident]) -> bool:
        return len(residents) == 1 or _bytes(residents) <= self.budget

    def _retire(self, resident: Resident) -> None:
        if not resident.retired:
            resident.retired = True
            del self._current[resident.offer.key]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _load(self, resident: Resident) -> None:
        offer = resident.offer
        try:
            resident.footprint = self._checked(await asyncio.to_thread(offer.footprint), offer)
            async with self._turn:
                if await self._make_room(resident):
                    await self._load_now(resident)
        except Exception as error:
            resident.error = _load_error(offer, error)
        finally:
            if not resident.model:
                self._retire(resident)
            resident.settled.set()
        self.review()

    async def _make_room(self, new: Resident) -> bool:
        """False if all who wanted the model have left meanwhile."""
        while new.users:
            staying = self._by_dispensability()
            ending = {each for each in self._in_memory if each.retired and each.users}
            if not self._fit({new, *ending, *(each for each in staying if each.users)}):
                ending.clear()  # unloading the idle ones would not spare the wait for these
            while staying and not self._fit({new, *ending, *staying}):
                self._retire(staying.pop(0))
            self.review()
            if self._fit({new, *self._in_memory}) and not any(each.closing for each in self._in_memory):
                return True
            self._changed.clear()
            await self._changed.wait()
        return False

    async def _load_now(self, resident: Resident) -> None:
        offer, start = resident.offer, time.perf_counter()
        lender = next((each for each in self._in_memory if each.model and each.offer.base == offer.base), None)
        pinned = [resident, lender] if lender else [resident]
        self._in_memory.append(resident)
        for each in pinned:
            each.users += 1
        try:
            resident.model = await asyncio.to_thread(self._open, offer, lender.model if lender else None)
        finally:
            resident.last_use = time.monotonic()
            for each in pinned:
                each.users -= 1
        used = report.size(_bytes(self._in_memory)), report.size(self.budget)
        log.info("Loaded %s in %.1f s. The models take %s of %s.", offer.name, time.perf_counter() - start, *used)

    def _open(self, offer: Offer, lender: ServedModel | None) -> ServedModel:
        loaded = offer.load(lender.loaded if lender else None)
        try:
            return ServedModel(offer.name, loaded, self._changes)
        except BaseException:
            loaded.close()
            raise

    def _checked(self, footprint: Footprint, offer: Offer) -> Footprint:
        if self._strict and (needed := footprint.shared + footprint.own + footprint.least_state) > self.budget:
            sizes = f"needs {report.size(needed)}, and --memory allows {report.size(self.budget)}"
            raise OutOfMemoryError(f"{offer.name} {sizes}. Raise that, lower --context, or use a smaller model.")
        return footprint

    async def _unload(self, resident: Resident) -> None:
        was_loaded = bool(resident.model)
        try:
            await asyncio.to_thread(_close, resident)
        finally:
            self._in_memory.remove(resident)
        if was_loaded:
            log.info("Unloaded %s.", resident.offer.name)
        self.review()


def _close(resident: Resident) -> None:
    model, resident.model = resident.model, None
    if model:
        model.close()
    del model
    system.release_free_memory()


def _load_error(offer: Offer, error: Exception) -> Exception:
    """For the clients. It has no traceback, which would keep what was loaded in memory."""
    if isinstance(error, MemoryError | OutOfMemoryError):
        return OutOfMemoryError(str(error))
    known = isinstance(error, QcandleError | OSError)
    log.error("%s could not be loaded. %s", offer.name, error, exc_info=not known)
    return LoadError(f"{offer.name} could not be loaded. The server's log has the cause.")
