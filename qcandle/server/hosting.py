"""The listening socket, and uvicorn from start to clean shutdown."""

import asyncio
import ipaddress
import signal
import socket

import uvicorn

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.server.app import Access, App
from qcandle.server.connection import Connection
from qcandle.server.service import Service

GRACE = 3
"""Seconds that requests get to finish after SIGTERM or Ctrl-C."""


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise QcandleError(f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token goes out at once
    return listener


def announce(host: str, port: int, name: str, access: Access) -> None:
    if not ipaddress.ip_address(host).is_loopback and not access.api_key:
        log.warning("Anyone who can reach %s can use this server. Protect it with --api-key.", host)
    shown = "localhost" if ipaddress.ip_address(host).is_unspecified else f"[{host}]" if ":" in host else host
    log.info("Serving %s at http://%s:%d/v1", name, f"[{host}]" if ":" in host else host, port)
    log.info("Chat in a browser at http://%s:%d/", shown, port)


def serve(listener: socket.socket, service: Service, access: Access) -> None:
    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await service.models.refresh()  # the idle time of a model that is loaded already begins
            await super().startup(sockets)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            asyncio.get_running_loop().call_later(GRACE, service.admission.stop)
            await super().shutdown(sockets)

    app = App(service, access)
    server = Server(
        uvicorn.Config(
            app, http=Connection, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=GRACE + 2
        )
    )
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it has shut down
        signal.signal(number, server.handle_exit)
    host, port = listener.getsockname()[:2]
    announce(host, port, ", ".join(card.name for card in service.models.cards()) or "no models yet", access)
    try:
        server.run([listener])
    finally:
        service.close()
    log.info("Stopped.")
