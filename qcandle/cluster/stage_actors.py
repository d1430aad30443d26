"""A model's stages as Ray actors. Each call takes the result of the one before, so Ray carries the activations."""

from collections.abc import Callable
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from qcandle.api.staging import Description, Handover, StageOrder, Work
from qcandle.base.errors import QcandleError, StateLostError, UnavailableError
from qcandle.base.report import log, size
from qcandle.cluster.job import Job

PLACEMENT_TIMEOUT = 60
"""Seconds to wait for free workers."""

_SHARE = 0.5  # of a CPU or GPU that a stage reserves, since a model with an encoder has two sets of stages
_STARTS = 3  # Ray may place a stage on a node that it does not yet know to be dead


@ray.remote
class StageActor:
    def load(self, job: Job, order: StageOrder) -> Description:
        self._stage = order.load(job.options["device"], job.enter_worker())
        return self._stage.describe()

    def run(self, work: Work, given: Handover) -> Handover:
        return self._stage.run(work, given)


class StageActors:
    """Ray may not restart one by itself: it would take the next step with none of its state."""

    def __init__(self, job: Job, orders: list[StageOrder]) -> None:
        self._job, self._orders, self._actors = job, orders, list[Any]()
        self._group: Any = None

    def start(self) -> list[Description]:
        for _ in range(_STARTS):
            self.stop()
            try:
                return self._start()
            except RayError as error:
                cause = cause_of(error)
                self.stop()
            except BaseException:
                self.stop()
                raise
        raise UnavailableError(f"The stages cannot start. {cause}")

    def _start(self) -> list[Description]:
        count, gpus = len(self._orders), self._job.gpus * _SHARE
        self._group = placement_group([{"CPU": _SHARE} | ({"GPU": gpus} if gpus else {})] * count, "SPREAD")
        if not self._group.wait(PLACEMENT_TIMEOUT):
            raise UnavailableError(f"The cluster has had no room for {count} stages for {PLACEMENT_TIMEOUT} seconds.")
        nodes, here = placement_group_table(self._group)["bundles_to_node_id"], ray.get_runtime_context().get_node_id()
        bundles = sorted(nodes, key=lambda bundle: nodes[bundle] == here)  # so that the logits cross no network
        for bundle in bundles:
            strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
            options = StageActor.options(num_cpus=_SHARE, num_gpus=gpus, scheduling_strategy=strategy)  # type: ignore[attr-defined]
            self._actors.append(options.remote())
        loading = [actor.load.remote(self._job, order) for actor, order in zip(self._actors, self._orders, strict=True)]
        hosts, stages = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}, list[Description]()
        for number, (bundle, result) in enumerate(zip(bundles, loading, strict=True), 1):
            name = f"Stage {number} of {count}, on {hosts[nodes[bundle]]}"
            try:
                stages.append(ray.get(result))
            except RayTaskError as error:
                raise UnavailableError(f"{name}, cannot load. {cause_of(error)}") from None
            log.info("%s, holds %s of weights.", name, size(stages[-1].weight_bytes))
        return stages

    def send(self, works: list[Work], given: Handover) -> Callable[[], Handover]:
        result: Any = given
        for actor, work in zip(self._actors, works, strict=True):
            result = actor.run.remote(work, result)
        return lambda: _received(result)

    def stop(self) -> None:
        actors, group, self._actors, self._group = self._actors, self._group, [], None
        if ray.is_initialized():
            for actor in actors:
                ray.kill(actor)
            if group:
                remove_placement_group(group)


def _received(result: Any) -> Handover:
    try:
        handover = ray.get(result)
    except RayError as error:
        raise StateLostError(f"A stage has stopped. {cause_of(error)}") from None
    return Handover({name: np.array(rows) for name, rows in handover.values.items()}, handover.capacities)  # writable


def cause_of(error: BaseException) -> str:
    while isinstance(error, RayTaskError):
        error = error.cause
    return str(error) if isinstance(error, QcandleError) else f"{type(error).__name__}: {str(error).splitlines()[0]}"
