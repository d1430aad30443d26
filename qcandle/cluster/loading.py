"""Loads one copy of a job's model: whole in this process, or in stages that this process drives."""

import functools
from dataclasses import replace
from typing import Any

from qcandle.api.loaded import LoadedModel, load_model
from qcandle.api.staging import Staging
from qcandle.cluster.job import Job


def load(job: Job) -> LoadedModel:
    if job.stages == 1:
        return load_model(job.model, **job.options)
    options: dict[str, Any] = job.options | {"device": "cpu"}
    return load_model(job.model, **options, staging=Staging(job.stages, functools.partial(_stage_actors, job)))


def load_replica(job: Job) -> LoadedModel:
    return load(replace(job, options=job.options | {"threads": job.enter_worker()}))


def _stage_actors(job: Job, orders: list) -> Any:
    """Ray starts only now, when the model is known to be sound and to have enough layers."""
    job = job.joined()
    from qcandle.cluster.stage_actors import StageActors

    return StageActors(job, orders)
