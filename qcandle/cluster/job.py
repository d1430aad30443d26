"""What a command asks of a cluster: which model, in how many copies and stages. Workers get it as it is."""

import contextlib
import functools
import importlib.util
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from qcandle.api.loaded import LoadedModel, load_model
from qcandle.api.resolve import open_model
from qcandle.base import system
from qcandle.base.checks import checked_number, checked_threads
from qcandle.base.errors import QcandleError
from qcandle.cluster import session

if TYPE_CHECKING:
    from qcandle.server.service import Service

MOST_WORKERS = 1024


@dataclass(frozen=True)
class Job:
    address: str
    model: str
    options: dict[str, Any]  # of `load_model`
    stages: int
    replicas: int  # 0 for one on each node
    folder: str  # that relative paths start from
    sharing: int = 0  # workers on one machine; 0 until it has joined the cluster

    @staticmethod
    def checked(address: str, model: str, options: dict[str, Any], stages: int | None, replicas: int | None) -> "Job":
        stages = checked_number("--stages", stages, int, 1, MOST_WORKERS, optional=True) or 1
        replicas = checked_number("--replicas", replicas, int, 1, MOST_WORKERS, optional=True) or int(stages > 1)
        checked_number("--parallel", options.get("parallel", 1), int, 1)
        checked_threads(options.get("threads"))
        if options.get("device", "auto") not in ("auto", "cpu", "cuda"):
            raise QcandleError("On Ray, --device is auto, cpu or cuda: Ray chooses each worker's GPU.")
        session.check_address(address)
        return Job(address, model, options, stages, replicas, os.getcwd())

    @property
    def replicated(self) -> bool:
        """Whether workers hold whole copies. One copy in stages is driven by the command's own process."""
        return self.stages == 1 or self.replicas > 1

    @property
    def gpus(self) -> int:
        """For each worker that holds weights."""
        return int(self.options["device"] == "cuda")

    def joined(self) -> "Job":
        """Joins the cluster, and settles what depends on it."""
        if self.sharing:
            return self
        session.connect(self.address, max(self.replicas, 1) * self.stages)
        import ray

        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        replicas, resources = self.replicas or len(nodes), ray.cluster_resources()
        workers, device = replicas * self.stages, self.options.get("device", "auto")
        if device == "auto":
            device = "cuda" if 0 < workers <= resources.get("GPU", 0) and _has_cupy() else "cpu"
        for kind in ("CPU", "GPU")[: 1 + (device == "cuda")]:
            if max(workers, 1) > resources.get(kind, 0):
                have = f"the cluster has {resources.get(kind, 0):g}"
                raise QcandleError(
                    f"{max(workers, 1)} workers need a {kind} each, but {have}. Add nodes, or use fewer."
                )
        sharing = -(-workers // len({node["NodeManagerHostname"] for node in nodes}))
        return replace(self, replicas=replicas, sharing=sharing, options=self.options | {"device": device})

    def enter_worker(self) -> int:
        """Sets this process up as a worker, and returns its number of threads."""
        with contextlib.suppress(OSError):  # then only absolute paths and names can work here
            os.chdir(self.folder)
        return self.options.get("threads") or max(1, system.default_threads() // self.sharing)

    def load(self) -> LoadedModel:
        """One copy, driven by this process."""
        if self.stages == 1:
            return load_model(self.model, **self.options)
        from qcandle.api.staging import Staging

        staging = Staging(self.stages, functools.partial(_stage_actors, self))
        return load_model(self.model, **self.options | {"device": "cpu"}, staging=staging)

    def served(
        self, changes: Mapping[str, Any], queue_length: int, listener: socket.socket
    ) -> contextlib.AbstractContextManager["Service"]:
        """The application is named for where it listens, so a server that is started again replaces its replicas."""
        opening = {name: self.options.get(name) for name in ("tokenizer", "threads", "lora", "norm_eps", "rope_base")}
        open_model(self.model, **opening)  # a wrong name fails now, and replicas share one download or conversion
        job = self.joined()
        from qcandle.cluster.serving import deployed

        return deployed(job, changes, queue_length, f"qcandle-{socket.gethostname()}-{listener.getsockname()[1]}")

    def load_replica(self) -> LoadedModel:
        return replace(self, options=self.options | {"threads": self.enter_worker()}).load()

    def replica_resources(self) -> dict[str, Any]:
        """If it has stages, they hold the weights."""
        return {"num_cpus": 1, "num_gpus": self.gpus} if self.stages == 1 else {"num_cpus": 0}


def _has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


def _stage_actors(job: Job, orders: list) -> Any:
    """Ray starts only now, when the model is known to be sound and to have enough layers."""
    job = job.joined()
    from qcandle.cluster.stage_actors import StageActors

    return StageActors(job, orders)
