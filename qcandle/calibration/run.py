"""The steps of a calibration: get samples, balance the channels, choose types if there is a budget, and quantize."""

import functools
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from qcandle.adapters.channel_scales import ChannelScales
from qcandle.base import cache, report, sources, system
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.calibration import balance, budget, corpus, layers, sensitivity
from qcandle.calibration.material import Material
from qcandle.calibration.named_program import cost, named_program
from qcandle.calibration.progress import SavedProgress
from qcandle.calibration.recipe import Recipe
from qcandle.calibration.samples import Sample
from qcandle.calibration.workers import Workers
from qcandle.converter.encode import encode
from qcandle.converter.plan import Plan
from qcandle.jit import isa
from qcandle.loaders.model_file import ModelFile
from qcandle.program.program import Program
from qcandle.quant.formats import Q8_0
from qcandle.quant.tensor import Tensor

Result = tuple[dict[str, Tensor], ChannelScales]
"""The tensors that calibration has changed, in their planned types, and the scales of their channels."""


def _working_bytes(program: Program, tokens: int) -> int:
    """Roughly the most that calibration holds: copies of the widest input and its covariance, and some weights."""
    widest = max(matrix.columns for matrix in program.matrices)
    weights = max(sum(m.shape[-2] * m.columns for m in op.matrices) for op in program.ops[:-1] if cost(op))
    return 4 * (3 * tokens * widest + 4 * widest**2 + weights)


class Calibration:
    """Of one model, for any number of plans. Whatever can be refused quickly is refused here.

    Each step's result is kept in the cache, so the same calls after a kill go on from there. Temporary files go in
    `folder` if the cache has no room.
    """

    def __init__(self, file: ModelFile, recipe: Recipe, workers: Workers, folder: Path | None) -> None:
        self._file, self._recipe, self._workers, self._folder = file, recipe, workers, folder
        self._saved: list[SavedProgress] = []
        program, context = named_program(file)
        self._material = Material(file, recipe, context, workers.threads)
        if (needed := _working_bytes(program, self._material.tokens)) > (free := system.available_memory()):
            raise QcandleError(
                f"Calibration needs about {report.size(needed)} of memory but only {report.size(free)} is free. "
                "Close other programs, or lower --calibration-tokens."
            )

    @functools.cached_property
    def _fingerprint(self) -> str:
        return corpus.fingerprint(self._file)

    @functools.cached_property
    def _samples(self) -> list[Sample]:
        return self._material.samples(self._fingerprint)

    @functools.cached_property
    def _key(self) -> str:
        """Covers the model, the samples and the arithmetic."""
        code = map(sources.digest, sorted(sources.imported_files(Path(__file__))))
        samples = (sample.digest() for sample in self._samples)
        return cache.digest(self._fingerprint, isa.current().name, np.__version__, *code, *samples)

    def _cached(self, settings: object, make: Callable[[], Any]) -> Any:
        key = cache.digest(self._key, repr(settings))
        return json.loads(
            cache.cached("calibration", key, lambda: json.dumps(make(), default=np.ndarray.tolist).encode())
        )

    def _balanced(self, names: Collection[str]) -> tuple[ModelFile, ChannelScales]:
        """Of the matrices, only those in `names` may change."""
        stored = self._cached(
            sorted(names), lambda: vars(balance.scales(self._file, names, self._samples, self._workers))
        )
        scales = ChannelScales(**{axis: {n: np.array(e) for n, e in each.items()} for axis, each in stored.items()})
        return ModelFile(self._file.name, self._file.metadata, self._file.tensors | scales.rescaled(self._file)), scales

    def fit_budget(self, plan: Plan, fixed: Collection[str], headers: int) -> Plan:
        """New types for the matrices that are not `fixed`. The file's `headers` take that many bytes."""
        tensors, choices = self._file.tensors, budget.choices(self._file, fixed)
        weights = sum(tensor.rows * tensor.columns for tensor in tensors.values())
        total = self._recipe.target_size or headers + int((self._recipe.bits or 0) * weights / 8)
        rest = headers + sum(budget.size(tensors[name], plan[name]) for name in plan.keys() - choices.keys())
        least, most = (rest + sum(budget.size(tensors[n], f[end]) for n, f in choices.items()) for end in (0, -1))
        if total < least:
            raise QcandleError(
                f"The model cannot be that small: it takes at least {least:,} bytes, which is "
                f"{np.ceil(800 * (least - headers) / weights) / 100:.2f} bits per weight. Allow more."
            )
        if total >= most:
            log.info("Everything fits in Q8_0, which is as good as the original.")
            return plan | dict.fromkeys(choices, Q8_0)
        changing, seed = (
            layers.formats(self._file, plan | {n: f[0] for n, f in choices.items()}),
            self._recipe.seed or 0,
        )

        def measure() -> dict[str, list[float]]:
            costs = sensitivity.measure(self._balanced(changing)[0], choices, self._samples, seed, self._workers)
            return {name: [costs[name][format] for format in formats] for name, formats in choices.items()}

        stored = self._cached(
            (seed, sorted(changing), {n: [f.name for f in each] for n, each in choices.items()}), measure
        )
        costs = {name: dict(zip(formats, stored[name], strict=True)) for name, formats in choices.items()}
        return plan | budget.allocate(self._file, costs, total - rest)

    def quantize(self, plan: Plan) -> Result:
        return self.quantize_all([plan])[0]

    def quantize_all(self, plans: list[Plan]) -> list[Result]:
        """Plans that quantize the same matrices go through the model together. Each gets what it would alone."""
        choices, results = [layers.formats(self._file, plan) for plan in plans], dict[int, Result]()
        for names in dict.fromkeys(map(frozenset, choices)):
            group = {index: each for index, each in enumerate(choices) if each.keys() == names}
            file, scales = self._balanced(names)
            norms = (scales.rows | scales.columns).keys() - names
            for index, matrices in zip(group, self._quantize(file, list(group.values())), strict=True):
                encoded = {name: encode(name, file.tensors[name], plans[index][name]) for name in norms}
                results[index] = encoded | matrices, scales
        return [results[index] for index in range(len(plans))]

    def _quantize(self, file: ModelFile, choices: list[layers.Formats]) -> list[dict[str, Tensor]]:
        types = [{name: format.name for name, format in each.items()} for each in choices]
        size = sum(budget.size(file.tensors[name], format) for each in choices for name, format in each.items())
        self._saved.append(saved := SavedProgress(cache.digest(self._key, repr(types)), size, self._folder))
        try:
            return layers.quantize(file, choices, self._samples, self._workers, saved)
        except BaseException:
            saved.remove(unless_saved=True)
            raise

    def finish(self) -> None:
        """Once the results are written: removes what was kept for resuming."""
        while self._saved:
            self._saved.pop().remove()
