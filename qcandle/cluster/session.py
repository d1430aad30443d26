"""Starts or joins a Ray cluster, with everything turned off that would reach an address outside it."""

import atexit
import contextlib
import importlib.util
import logging
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

from qcandle.base.errors import QcandleError

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",  # which would query a Prometheus server
    "RAY_ENABLE_AUTO_CONNECT": "0",  # no call may start a cluster with the defaults
    # On every system: take loopback as this process's address, and not the one that a socket to 8.8.8.8 has.
    # A driver that joins a cluster still gets the address of its node.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_gpu_metrics_collection": "0",
    "RAY_enable_ray_event": "0",
    "RAY_DASHBOARD_AGGREGATOR_AGENT_EVENTS_EXPORT_ADDR": "",
    "RAY_task_events_report_interval_ms": "0",  # only the dashboard reads them
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",  # see `without_dashboard`
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_num_workers_soft_limit": "0",  # of idle workers
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run` it would upload this folder, and install packages
    # After 0.1 s the router would pass over a busy replica, and with it the conversation's cached prefix.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "3",
    "RAY_SERVE_MAX_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "3",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
}

OBJECT_STORE = 512 << 20
"""Bytes, on a cluster of our own. Ray would take 30% of the memory, and only activations and rows go there."""

_CONNECT_TIMEOUT = 10
_AGENT_FLAG = "--dashboard_agent_command="


def check_address(address: str) -> None:
    if missing := [name for name in ("ray", "pyarrow", "starlette") if not importlib.util.find_spec(name)]:
        raise QcandleError(f"Several workers need {' and '.join(missing)}. Run: pip install 'qcandle[ray]'")
    if address not in ("local", "auto") and not re.fullmatch(r"[^/\s]+:[0-9]{1,5}", address):
        raise QcandleError(
            f"--ray takes local, auto, or the HOST:PORT that `ray start --head` printed, not {address!r}. "
            "Run this command on one of the cluster's machines."
        )


@contextlib.contextmanager
def without_dashboard() -> Iterator[None]:
    """For starting a node, and it must come before Ray is imported.

    Ray starts its dashboard's process even with `include_dashboard=False`, and that asks the metadata addresses of
    three cloud providers where it is, even with usage statistics off. No setting prevents it. Nor does one leave out
    each node's agent, which collects metrics. A node waits only 15 s for its agents to say which ports they took,
    which a busy machine misses, so it is told the ports.
    """
    os.environ.update(SETTINGS)
    from ray._private import services

    start_raylet, start_process = services.start_raylet, services.start_ray_process

    def with_ports(*arguments: Any, **settings: Any) -> Any:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            settings["runtime_env_agent_port"] = probe.getsockname()[1]
        unused = dict.fromkeys(("metrics_agent_port", "metrics_export_port"), -1)
        return start_raylet(*arguments, **settings | unused)

    def without_agent(command: list[str], *arguments: Any, **settings: Any) -> Any:
        if any(word.startswith(_AGENT_FLAG) for word in command):  # a raylet, which insists on some process
            idle = subprocess.list2cmdline([sys.executable, "-S", "-c", "import sys; sys.stdin.read()"])
            command = [*command, _AGENT_FLAG + idle, "--dashboard_agent_listen_port=-1"]
        return start_process(command, *arguments, **settings)

    with (
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.node.Node.start_monitor"),  # the autoscaler's
        mock.patch("ray._private.node.Node.start_log_monitor"),
        mock.patch.multiple(services, start_raylet=with_ports, start_ray_process=without_agent),
    ):
        yield


def connect(address: str, workers: int) -> None:
    """Until the process ends. A `local` cluster listens on loopback, and has room for so many `workers`."""
    if address == "local" and "ray" not in sys.modules:  # other users of this machine can reach loopback
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # or it prints errors about Ray Data's own use of it
    with without_dashboard():
        import ray

        if ray.is_initialized():
            return
        settings = _local_node(workers) if address == "local" else {}
        if ":" in address:
            _check_listening(address)
        on_termination = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **settings)
        except Exception as error:  # which is all that some of them are
            raise QcandleError(f"Cannot use Ray at {address}: {error}") from None
        if callable(on_termination):
            signal.signal(signal.SIGTERM, on_termination)


def _local_node(workers: int) -> dict[str, Any]:
    import ray

    folder = tempfile.mkdtemp(prefix="ray-")  # of its own, so that `ray status` and others' drivers do not find it
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    atexit.register(ray.shutdown, wait_for_processes=True)  # which runs first
    return {
        "num_cpus": workers + 1,
        "resources": {"TPU": 0},  # where it finds one, Ray asks Google's metadata server about it
        "object_store_memory": OBJECT_STORE,
        "include_dashboard": False,
        "_temp_dir": folder,
    }


def _check_listening(address: str) -> None:
    """Ray would try for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise QcandleError(f"No Ray cluster answers at {address}: {error}. Start one, or use --ray local.") from None
