"""Serving on Ray Serve. This process listens and checks each request, and Serve's router takes it to a replica."""

import contextlib
import logging
import socket
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from starlette.exceptions import HTTPException

from qcandle.base.errors import QcandleError, UnavailableError
from qcandle.base.report import log
from qcandle.cluster.affinity import conversation_key
from qcandle.cluster.job import Job
from qcandle.cluster.replica import LOST, End, Message, Replica, Start
from qcandle.server.admission import Admission
from qcandle.server.errors import Failure
from qcandle.server.models import ModelCard, ServedModel
from qcandle.server.protocols.body import Body, Payload
from qcandle.server.protocols.work import Batch, Output, View
from qcandle.server.service import LARGE_BODY, Service, Stream, in_thread
from qcandle.server.usage import Usage

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_ATTEMPTS = 3
_HEALTH_PERIOD = 2  # seconds


class Replicas:
    """`Models`, for one model that is elsewhere."""

    def __init__(self, application: str, cards: list[ModelCard]) -> None:
        self._application, self._cards = application, cards
        self._running, self.stopped = True, threading.Event()
        threading.Thread(target=self._watch, name="qcandle-replicas", daemon=True).start()

    async def refresh(self) -> None:
        pass

    def cards(self) -> list[ModelCard]:
        return self._cards

    def card(self, name: str | None) -> ModelCard:
        return self._cards[0]

    def hold(self, name: str | None) -> contextlib.AbstractAsyncContextManager[ServedModel]:
        raise TypeError("The replicas hold the model.")

    def unload(self, name: str | None) -> bool:
        return False

    def check_health(self) -> None:
        if not self._running:
            raise HTTPException(503, "No replica is running. Ray Serve starts them again where there is room.")

    def _watch(self) -> None:
        while not self.stopped.wait(_HEALTH_PERIOD):
            try:
                deployments = serve.status().applications[self._application].deployments.values()
                self._running = any(each.replica_states.get("RUNNING") for each in deployments)
            except (RayError, RayServeException, KeyError):
                self._running = False


class _RelayedView(View):
    def __init__(self, start: Start) -> None:
        super().__init__(stream=True)
        self.media_type, self.ping, self.ending = start.media_type, start.ping, start.if_lost

    def write(self, batch: Batch) -> bytes:
        raise TypeError("The replica writes the events.")

    def write_failure(self, failure: Failure) -> bytes:
        return self.ending


class _RequestAdmission(Admission):
    def load(self) -> tuple[int, int]:
        """In requests, since only the replicas know of sequences."""
        held = sum(super().load())
        return min(held, self._slots), max(0, held - self._slots)


class ReplicatedService(Service):
    def __init__(self, handle: Any, models: Replicas, slots: int, queue_length: int) -> None:
        super().__init__(models, slots, queue_length)
        self._handle, self.admission = handle, _RequestAdmission(slots, queue_length)

    @contextlib.asynccontextmanager
    async def answer(self, kind: type[Body], payload: Payload, usage: Usage) -> AsyncIterator[Output | Stream]:
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self.metrics.record, usage)
            stack.enter_context(self.admission.reservation())
            self.models.check_health()
            large = len(payload.content) > LARGE_BODY
            key = await in_thread(self._large_bodies, _key, kind, payload) if large else _key(kind, payload)
            messages = await stack.enter_async_context(contextlib.aclosing(self._messages(kind, payload, key)))
            if isinstance(first := await anext(messages), Start):
                view = _RelayedView(first)
                yield Stream(view, _chunks(messages, view, usage))
            else:
                assert isinstance(first, End)
                _finish(first, usage)
                assert first.output
                yield first.output

    async def _messages(self, kind: type[Body], payload: Payload, key: str | None) -> AsyncGenerator[Message, None]:
        """If the replica stops before any of the answer has gone out, another one answers."""
        handle, started, begun = self._handle.options(session_id=key) if key else self._handle, False, False
        for _ in range(_ATTEMPTS):
            response, ended = handle.remote(kind, payload), False
            try:
                async for message in response:
                    if not (started and isinstance(message, Start)):
                        started, begun, ended = True, isinstance(message, bytes), isinstance(message, End)
                        yield message
                return
            except (RayError, RayServeException) as error:
                log.warning("A replica has stopped: %s", str(error).splitlines()[0])
                if begun:
                    break
            finally:
                if not ended:
                    response.cancel()
        raise UnavailableError(LOST)


def _key(kind: type[Body], payload: Payload) -> str | None:
    return None if payload.content_type.startswith("multipart/") else conversation_key(kind.fields(payload))


async def _chunks(messages: AsyncIterator[Message], view: _RelayedView, usage: Usage) -> AsyncIterator[bytes]:
    async for message in messages:
        if isinstance(message, End):
            view.ending = message.ending
            _finish(message, usage)
        elif isinstance(message, bytes):
            yield message


def _finish(end: End, usage: Usage) -> None:
    vars(usage).update(vars(end.usage))
    if end.error:
        raise end.error


@contextlib.contextmanager
def deployed(job: Job, changes: Mapping[str, Any], queue_length: int, port: int) -> Iterator[Service]:
    """The replicas run until the block ends. They replace any that a server on this machine and `port` left."""
    name = f"qcandle-{socket.gethostname()}-{port}"
    slots, quiet = job.options["parallel"], {"log_level": "ERROR", "enable_access_log": False}
    logging.getLogger("ray.serve").addFilter(lambda record: False)  # what matters comes back as an exception
    router = RequestRouterConfig(
        request_router_class=_ROUTER, request_router_kwargs={"num_fallback_replicas": job.replicas - 1}
    )
    deployment = serve.deployment(
        Replica, num_replicas=job.replicas, ray_actor_options=job.replica_resources(), max_ongoing_requests=slots,
        request_router_config=router, logging_config=quiet, health_check_period_s=_HEALTH_PERIOD,
        graceful_shutdown_wait_loop_s=0.1, graceful_shutdown_timeout_s=2,
    )  # fmt: skip
    serve.start(proxy_location="Disabled", logging_config=quiet)
    log.info("Loading %d replica%s.", job.replicas, "s" * (job.replicas > 1))
    try:
        try:  # with no route, a proxy that the cluster already has does not offer it without the API key
            handle = serve.run(deployment.bind(job, changes, queue_length), name=name, route_prefix=None)
        except RuntimeError as error:
            raise QcandleError(f"The replicas cannot start. {str(error).strip().splitlines()[-1]}") from None
        models = Replicas(name, handle.cards.remote().result())
        try:
            answers = handle.options(method_name="answer", stream=True)
            yield ReplicatedService(answers, models, slots * job.replicas, queue_length)
        finally:
            models.stopped.set()
    finally:
        with contextlib.suppress(RayError, RayServeException, TimeoutError):
            serve.delete(name)
