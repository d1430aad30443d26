"""A Ray cluster of three nodes on loopback. A process of its own holds it until its standard input closes."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


class Cluster:
    def __init__(self, process):
        self._process, self.address = psutil.Process(process.pid), process.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:")

    def processes(self):
        """Only this cluster's."""
        return self._process.children(recursive=True)

    def workers(self, title, count):
        """Waits for so many whose process title has `title`."""
        deadline = time.monotonic() + 120
        while len(found := [each for each in self.processes() if title in _title(each)]) != count:
            assert time.monotonic() < deadline, found
            time.sleep(0.05)
        return found

    def addresses(self):
        """Every address that one of its sockets is bound or connected to."""
        found = set()
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                sockets = process.net_connections("inet")
                found |= {end.ip.removeprefix("::ffff:") for each in sockets for end in (each.laddr, each.raddr) if end}
        return found


def _title(process):
    try:
        return "".join(process.cmdline()[:1])
    except psutil.Error:
        return ""


def environment():
    """For the cluster, and for the commands that join it."""
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


@contextlib.contextmanager
def running_cluster():
    patient = {"RAY_worker_register_timeout_seconds": "300", "RAY_health_check_failure_threshold": "20"}
    command, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=os.environ | patient) as process:
        yield Cluster(process)


def _hold():
    from qcandle.cluster.session import without_dashboard

    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder, without_dashboard():
        from ray import cluster_utils
        from ray._private import utils

        utils.write_ray_address = lambda *_: None  # where others' `ray.init()` would find it
        cluster = cluster_utils.Cluster()
        try:
            for cpus in (0, 2, 2):
                cluster.add_node(
                    num_cpus=cpus, resources={"TPU": 0}, object_store_memory=100 << 20, node_ip_address="127.0.0.1",
                    include_dashboard=False, **{} if cpus else {"temp_dir": folder},
                )  # fmt: skip
            print(cluster.address, flush=True)
            sys.stdin.read()
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    _hold()
