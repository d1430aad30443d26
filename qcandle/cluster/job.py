"""What a command asks of a cluster: which model, in how many copies and stages. Workers get it as it is."""

import contextlib
import importlib.util
import os
from dataclasses import dataclass, replace
from typing import Any

from qcandle.api.resolve import open_model
from qcandle.base import system
from qcandle.base.checks import checked_number, checked_threads
from qcandle.base.errors import QcandleError
from qcandle.cluster import session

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

    def check_model(self) -> None:
        """A wrong name fails before Ray starts, and replicas share one download or conversion."""
        names = ("tokenizer", "threads", "lora", "norm_eps", "rope_base")
        open_model(self.model, **{name: self.options[name] for name in names if name in self.options})

    def replica_resources(self) -> dict[str, Any]:
        """If it has stages, they hold the weights."""
        return {"num_cpus": 1, "num_gpus": self.gpus} if self.stages == 1 else {"num_cpus": 0}


def _has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None
