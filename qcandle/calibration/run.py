"""The steps of a calibration: get tokens, choose types if there is a budget, and quantize."""

import functools
from collections.abc import Collection
from pathlib import Path

import numpy as np

from qcandle.adapters.channel_scales import ChannelScales
from qcandle.base import cache, report, system
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.base.version import VERSION
from qcandle.calibration import budget, corpus, layers, sensitivity
from qcandle.calibration.recipe import Recipe
from qcandle.calibration.spool import Spool
from qcandle.calibration.stream import named_program, working_bytes
from qcandle.calibration.workers import Workers
from qcandle.converter.encode import encode
from qcandle.converter.mixes import fitting_format
from qcandle.converter.plan import Plan, quantizable
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.formats import Q4_K, Q6_K, Q8_0
from qcandle.quant.tensor import Tensor
from qcandle.text import chunks
from qcandle.text.tokenizer import Tokenizer


class Calibration:
    """Temporary files go in `folder`. Whatever can be refused quickly is refused here."""

    def __init__(self, file: ModelFile, recipe: Recipe, workers: Workers, folder: Path | None) -> None:
        self._file, self._recipe, self._workers, self._folder = file, recipe, workers, folder
        program, context = named_program(file)
        self._tokenizer, self._length = Tokenizer(file.metadata), min(chunks.LENGTH, context)
        self._count = -(-recipe.tokens(program.matrices[0].columns) // self._length)
        self._given = None if recipe.calibration_text is None else self._read(recipe.calibration_text)
        needed = working_bytes(program, self._count * self._length if self._given is None else self._given.size)
        if needed > (free := system.available_memory()):
            raise QcandleError(
                f"Calibration needs about {report.size(needed)} of memory but only {report.size(free)} is free. "
                "Close other programs, or lower --calibration-tokens."
            )

    def _read(self, path: chunks.PathName) -> np.ndarray:
        """Of a long text, a random sample of its chunks."""
        random, kept = np.random.default_rng(self._recipe.seed or 0), list[list[int]]()
        tokens = chunks.read_tokens(path, self._tokenizer, parse_special=True)
        for seen, chunk in enumerate(chunks.cut(tokens, self._tokenizer, self._length, path), 1):
            if seen <= self._count:
                kept.append(chunk)
            elif (place := random.integers(seen)) < self._count:
                kept[place] = chunk
        if len(kept) < self._count / 2:
            log.warning("%s gives only %d tokens. A longer text calibrates better.", path, len(kept) * self._length)
        return np.array(kept)

    @functools.cached_property
    def _proxy(self) -> ModelFile:
        """A plainly quantized copy, which runs fast and takes little memory."""
        spool, tensors = Spool(self._folder), dict(self._file.tensors)
        matrices = {name: t for name, t in quantizable(self._file).items() if t.format.block == 1}
        with report.progress("Making a temporary copy", sum(t.nbytes for t in matrices.values())) as advance:
            for name, tensor in matrices.items():
                format = fitting_format(Q4_K if name.startswith("blk.") else Q6_K, tensor.columns)
                tensors[name] = spool.keep(encode(name, tensor, format), self._workers)
                advance(tensor.nbytes)
        return ModelFile(self._file.name, self._file.metadata, tensors)

    @functools.cached_property
    def _chunks(self) -> np.ndarray:
        if self._given is not None:
            return self._given
        count, seed = self._count * self._length, self._recipe.seed or 0

        def generate() -> bytes:
            return np.array(corpus.generate(self._proxy, count, seed, self._workers.threads), "<i4").tobytes()

        key = cache.digest(VERSION, corpus.fingerprint(self._file), f"{count} {seed}")
        tokens = np.frombuffer(cache.cached("calibration", key, generate), "<i4").tolist()
        return np.array(list(chunks.cut(iter(tokens), self._tokenizer, self._length, "The generated text")))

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
        seed = self._recipe.seed or 0
        costs = sensitivity.measure(self._file, self._proxy, choices, self._chunks, seed, self._workers)
        return plan | budget.allocate(self._file, costs, total - rest)

    def quantize(self, plan: Plan) -> tuple[dict[str, Tensor], ChannelScales]:
        tokens = self._chunks
        self.__dict__.pop("_proxy", None)
        return layers.quantize(self._file, plan, tokens, self._workers, Spool(self._folder))

    def quantize_all(self, plans: list[Plan]) -> list[tuple[dict[str, Tensor], ChannelScales]]:
        return [self.quantize(plan) for plan in plans]

    def finish(self) -> None:
        """Once the results are written."""
        self.__dict__.pop("_chunks", None)
