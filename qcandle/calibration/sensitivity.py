"""Estimates the KL divergence that each type would cause in each matrix.

It is the product of two measurements. Noise is added to a few matrices at a time, which shows how much the model's
predictions suffer from an error there. And some rows of each matrix are quantized to each type, with compensation,
which shows how large that type's error is beside the noise's.
"""

import contextlib
import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from qcandle import models
from qcandle.base import report
from qcandle.calibration.compensation import compensate
from qcandle.calibration.covariance import ROUNDING, Covariance
from qcandle.calibration.layers import EMBEDDING
from qcandle.calibration.stream import Piece, named_program, observe
from qcandle.calibration.workers import Workers
from qcandle.converter.encode import encode
from qcandle.loaders.model_file import ModelFile
from qcandle.measure import perplexity
from qcandle.quant import codec
from qcandle.quant.formats import F32, Q8_0, QuantizedFormat
from qcandle.quant.tensor import Tensor
from qcandle.runtime.devices import create_engine
from qcandle.runtime.engine import Feed
from qcandle.runtime.sequence import Sequence

OUTPUT = "output.weight"
TABLES = EMBEDDING, "per_layer_token_embd.weight"  # their rows are looked up

BANDS = 6  # matrices of one kind are probed together in this many runs of layers
NOISE = 0.25  # of a matrix's root mean square
SAMPLE_ROWS = 64
SURVEY_TOKENS = 4096
PROBES, PROBE_LENGTH = 12, 96

Costs = dict[str, dict[QuantizedFormat, float]]


@dataclass
class _Errors:
    """Squared errors in a matrix's output: from each type, and from noise as large as the matrix."""

    noise: float = 1e-30
    types: dict[QuantizedFormat, float] = field(default_factory=lambda: defaultdict(float))


def _sample(tensor: Tensor) -> np.ndarray:
    rows = np.unique(np.linspace(0, tensor.rows - 1, SAMPLE_ROWS).astype(int)).tolist()
    return np.vstack([tensor.floats(row, row + 1) for row in rows])


def _survey(
    file: ModelFile, choices: dict[str, list[QuantizedFormat]], chunks: np.ndarray, workers: Workers
) -> dict[str, _Errors]:
    """A tied embedding's two uses are listed apart, as if the model had an output matrix."""
    errors: dict[str, _Errors] = defaultdict(_Errors)

    def as_table(name: str, values: np.ndarray, format: QuantizedFormat, data: np.ndarray) -> None:
        errors[name].noise = float(np.square(values).sum()) + 1e-30
        errors[name].types[format] = float(np.square(codec.dequantize(format, data) - values).sum())

    def visit(pieces: list[Piece], x: np.ndarray) -> None:
        if not len(x) or not (pieces := [piece for piece in pieces if piece.name in choices]):
            return
        size = np.linalg.norm(x, axis=1, keepdims=True) + 1e-30  # a few tokens can be thousands of times the rest
        inputs = Covariance.of(x * np.minimum(1, 3 * np.median(size) / size), workers)
        covariance = inputs.matrix + np.diag(inputs.added(ROUNDING))
        for piece in pieces:
            piece.check(Q8_0)
        for group in {format.group for piece in pieces for format in choices[piece.name]}:
            factor = inputs.factor(group)
            for piece in pieces:
                values, entry = _sample(piece), errors[OUTPUT if piece.name == EMBEDDING else piece.name]
                weight = piece.rows / len(values)
                for format in (format for format in choices[piece.name] if format.group == group):
                    data = compensate(values, format, factor)
                    miss = codec.dequantize(format, data) - values
                    entry.types[format] += weight * float((miss @ covariance * miss).sum())
                    if format is Q8_0:
                        entry.noise += weight * float(np.square(values).mean(1).sum() * covariance.trace())
                    if piece.name == EMBEDDING:
                        as_table(EMBEDDING, values, format, data)

    with report.progress("Measuring each type's error", 1) as advance:
        observe(named_program(file)[0], chunks, workers, visit, advance)
    for name in [name for name in TABLES if name in choices and name not in errors]:
        values = _sample(file.tensors[name])
        for format in choices[name]:
            as_table(name, values, format, encode(name, Tensor.from_floats(values), format).read(0, len(values)))
    return errors


def _noisy(name: str, tensor: Tensor, level: float, seed: int) -> Tensor:
    def read(start: int, stop: int) -> np.ndarray:
        values = tensor.floats(start, stop)
        noise = np.random.default_rng([seed, start, *name.encode()]).random(values.shape, np.float32) - 0.5
        return (values + noise * (level * np.sqrt(12 * np.square(values).mean(1, keepdims=True)))).view(np.uint8)

    return encode(name, Tensor(F32, tensor.shape, read), Q8_0)


def _groups(names: list[str]) -> list[list[str]]:
    kinds: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for name in names:
        match = re.fullmatch(r"blk\.(\d+)\.(.*)", name)
        kinds[match[2] if match else name].append((int(match[1]) if match else 0, name))
    runs = (np.array_split([name for _, name in sorted(kind)], min(BANDS, len(kind))) for kind in kinds.values())
    return [band.tolist() for bands in runs for band in bands]


def _probe(proxy: ModelFile, names: list[str], chunks: np.ndarray, seed: int, threads: int | None) -> dict[str, float]:
    """The divergence that each matrix would cause if it had noise as large as itself, and the effect were linear."""
    tensors = {OUTPUT: proxy.tensors[EMBEDDING]} | proxy.tensors
    texts = [
        chunks[index, :PROBE_LENGTH].tolist()
        for index in np.unique(np.linspace(0, len(chunks) - 1, PROBES).astype(int))
    ]

    def logits(group: list[str], level: float) -> list[np.ndarray]:
        changed = tensors | {name: _noisy(name, tensors[name], level, seed) for name in group}
        program, context = models.build(ModelFile(proxy.name, proxy.metadata, changed))
        with contextlib.closing(create_engine(program, context, device="cpu", threads=threads)) as engine:
            return engine.step([Feed(Sequence(), text[:-1], len(text) // 2) for text in texts])

    def divergence(group: list[str], level: float) -> float:
        tally = perplexity.Tally()
        for text, actual, expected in zip(texts, logits(group, level), clean, strict=True):
            tally.add(text, actual, expected)
        return tally.divergence.value

    groups, clean, gains = _groups(names), logits([], 0), dict[str, float]()
    floor = divergence(groups[len(groups) // 2], 0.002)  # any change at all makes activations round differently
    with report.progress("Measuring sensitivity", len(groups)) as advance:
        for group in groups:
            level = NOISE
            while (measured := divergence(group, level)) > 0.3 and level > 0.01:  # too much to be linear
                level /= 3
            gains |= dict.fromkeys(group, max(measured - floor, measured / 4) / level**2 / len(group))
            advance(1)
    return gains


def measure(
    file: ModelFile,
    proxy: ModelFile,
    choices: dict[str, list[QuantizedFormat]],
    chunks: np.ndarray,
    seed: int,
    workers: Workers,
) -> Costs:
    """Each matrix's `choices` must include Q8_0. `proxy` is a quantized copy of `file`, which runs faster."""
    errors = _survey(file, choices, chunks[:: max(1, chunks.size // SURVEY_TOKENS)], workers)
    gains = _probe(proxy, list(errors), chunks, seed, workers.threads)
    costs: Costs = {name: dict.fromkeys(formats, 0.0) for name, formats in choices.items()}
    for name, entry in errors.items():
        for format, error in entry.types.items():
            costs[name if name in file.tensors else EMBEDDING][format] += gains[name] * error / entry.noise
    measured = [name for name in choices if name in errors and name.startswith("blk.")]
    for name in choices.keys() - errors.keys():
        if name.startswith("blk.") and measured:  # a head for multi-token prediction, which only drafts
            costs[name] = _typical_costs(file, costs, measured, name)
    return costs


def _typical_costs(file: ModelFile, costs: Costs, measured: list[str], name: str) -> dict[QuantizedFormat, float]:
    """Those of the median matrix, for each weight. An error's power falls by four with each bit."""

    def weights(name: str) -> int:
        return file.tensors[name].rows * file.tensors[name].columns

    def scale(name: str) -> float:
        smallest, cost = next(iter(costs[name].items()))
        return cost * 4**smallest.bits_per_weight / weights(name)

    typical = weights(name) * float(np.median(list(map(scale, measured))))
    return {format: typical / 4**format.bits_per_weight for format in costs[name]}
