"""One copy of a served model, in a Ray Serve replica."""

import asyncio
import contextlib
import ipaddress
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

import ray
import ray.serve._private.replica
from starlette.exceptions import HTTPException

from qcandle.base.errors import QcandleError
from qcandle.cluster.job import Job
from qcandle.cluster.loading import load_replica
from qcandle.server.errors import Failure
from qcandle.server.models import ModelCard, OneModel, ServedModel
from qcandle.server.protocols.body import Body, Payload
from qcandle.server.protocols.work import Output
from qcandle.server.service import Service
from qcandle.server.usage import Usage

LOST = "The replica that was answering has stopped. Send the request again."


@dataclass
class Start:
    """Of a stream."""

    media_type: str
    ping: bytes
    if_lost: bytes  # what ends it if the replica stops


@dataclass
class End:
    usage: Usage
    output: Output | None = None  # unless it was a stream
    error: Exception | None = None
    ending: bytes = b""  # of a stream that has failed


Message = Start | bytes | End


class Replica:
    def __init__(self, job: Job, changes: Mapping[str, Any], queue_length: int) -> None:
        _keep_to_loopback()
        model = load_replica(job)
        models = OneModel(ServedModel(model.name, model, changes))
        self._service = Service(models, job.options["parallel"], queue_length)

    async def cards(self) -> list[ModelCard]:
        return self._service.models.cards()

    async def check_health(self) -> None:
        self._service.models.check_health()

    async def answer(self, kind: type[Body], payload: Payload) -> AsyncIterator[Message]:
        """Serve sends a message at a time, at a cost for each, so the chunks that are ready go as one."""
        messages = asyncio.Queue[Message]()
        answering = asyncio.create_task(self._answer(kind, payload, messages))
        try:
            while not isinstance(message := await messages.get(), End):
                ready = [message, *(messages.get_nowait() for _ in range(messages.qsize()))]
                if isinstance(ready[0], Start):
                    yield ready[0]
                if chunks := [each for each in ready if isinstance(each, bytes)]:
                    yield b"".join(chunks)
                if isinstance(message := ready[-1], End):
                    break
            yield message
        finally:
            answering.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await answering

    async def _answer(self, kind: type[Body], payload: Payload, messages: asyncio.Queue[Message]) -> None:
        end, view = End(Usage()), None
        try:
            async with self._service.answer(kind, payload, end.usage) as answer:
                if isinstance(answer, Output):
                    end.output = answer
                else:
                    view = answer.view
                    lost = view.write_loss(Failure.of(HTTPException(503, LOST)))
                    messages.put_nowait(Start(view.media_type, view.ping, lost))
                    async for chunk in answer.chunks:
                        messages.put_nowait(chunk)
        except Exception as error:
            failure = Failure.of(error)
            known = isinstance(failure.error, QcandleError | HTTPException)
            end.error = failure.error if known else HTTPException(failure.status, failure.message)
            end.ending = view.write_failure(failure) if view else b""
        messages.put_nowait(end)


def _keep_to_loopback() -> None:
    """Serve gives each replica a gRPC port on every interface, even in a cluster that is otherwise on loopback."""
    module, host = ray.serve._private.replica, ray.util.get_node_ip_address()
    if ipaddress.ip_address(host).is_loopback:
        add_port, address = module.add_port_to_grpc_server, f"[{host}]:0" if ":" in host else f"{host}:0"
        module.add_port_to_grpc_server = lambda server, everywhere: add_port(server, address)
