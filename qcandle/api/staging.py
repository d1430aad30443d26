"""Loads a model in stages. Whoever holds the stages gets a small order for each, and opens the file itself."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qcandle import models
from qcandle.api import resolve
from qcandle.base.errors import QcandleError
from qcandle.loaders.model_file import ModelFile
from qcandle.program.program import Program
from qcandle.runtime.devices import create_backend
from qcandle.runtime.pipelining import StagedEngine
from qcandle.runtime.stages import Description, Handover, Pipeline, Stage, Work, Workers, balanced_cuts, split_at

__all__ = ["Description", "Handover", "Stage", "StageOrder", "Staging", "Work"]


@dataclass(frozen=True)
class StageOrder:
    model: str | os.PathLike[str]
    opening: dict[str, Any]  # for `open_model`
    placement: dict[str, Any]  # for `create_backend`
    fingerprint: str
    program: str
    context: int
    cuts: list[int]
    index: int

    def load(self, device: str, threads: int | None) -> Stage:
        """The file is mapped, and only the matrices of this stage's layers are read."""
        file = resolve.open_model(self.model, threads=threads, **self.opening)
        if file.fingerprint() != self.fingerprint:
            raise QcandleError(f"{file.name} is another model there. Give every machine the same file.")
        whole, context = models.build(file, self.context, self.program)
        part = split_at(whole, self.cuts)[self.index]
        return Stage(create_backend(part, context, device=device, threads=threads, whole=whole, **self.placement))


@dataclass(frozen=True)
class Staging:
    stages: int
    workers: Callable[[list[StageOrder]], Workers]

    def engine(
        self, model: str | os.PathLike[str], opening: dict[str, Any], placement: dict[str, Any], file: ModelFile,
        name: str, program: Program, context: int,
    ) -> StagedEngine:  # fmt: skip
        """For the program of this `name`. One that is not the main one may have too few layers for all the stages."""
        most = self.stages if name == models.main_program(file) else len(program.split_points()) + 1
        cuts, fingerprint = balanced_cuts(program, min(self.stages, most)), file.fingerprint()
        orders = [
            StageOrder(model, opening, placement, fingerprint, name, context, cuts, index)
            for index in range(len(cuts) + 1)
        ]
        return StagedEngine(Pipeline(program, self.workers(orders)), context)
