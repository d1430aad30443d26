"""Estimates the KL divergence that each type would cause in each matrix.

It is the product of two measurements. Noise is added to a few matrices at a time, which shows how much the model's
predictions suffer from an error there. And some rows of each matrix are quantized to each type, with compensation,
which shows how large that type's error is beside the noise's.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from qcandle.base import report
from qcandle.calibration import probes
from qcandle.calibration.compensation import compensate
from qcandle.calibration.covariance import ROUNDING, Covariance
from qcandle.calibration.named_program import named_program
from qcandle.calibration.pieces import EMBEDDING, Piece
from qcandle.calibration.samples import Sample, spread
from qcandle.calibration.stream import observe
from qcandle.calibration.workers import Workers
from qcandle.converter.encode import encode
from qcandle.loaders.model_file import ModelFile
from qcandle.models import pooling
from qcandle.quant import codec
from qcandle.quant.formats import Q8_0, QuantizedFormat
from qcandle.quant.tensor import Tensor

TABLES = EMBEDDING, "per_layer_token_embd.weight"  # their rows are looked up

SAMPLE_ROWS = 64
SURVEY_TOKENS = 4096
HEAD = 100  # how much more than a typical matrix a head after pooling is taken to matter. It is small, and is not run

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
    file: ModelFile, choices: dict[str, list[QuantizedFormat]], samples: list[Sample], workers: Workers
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
                values, entry = _sample(piece), errors[probes.use(piece)]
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
        observe(named_program(file)[0], samples, workers, visit, advance, weighs_experts=True)
    for name in [name for name in TABLES if name in choices and name not in errors]:
        values = _sample(file.tensors[name])
        for format in choices[name]:
            as_table(name, values, format, encode(name, Tensor.from_floats(values), format).read(0, len(values)))
    return errors


def measure(
    file: ModelFile,
    choices: dict[str, list[QuantizedFormat]],
    samples: list[Sample],
    seed: int,
    workers: Workers,
) -> Costs:
    """Each matrix's `choices` must include Q8_0."""
    errors = _survey(file, choices, spread(samples, SURVEY_TOKENS, SURVEY_TOKENS), workers)
    gains = probes.gains(file, errors, samples, seed, workers)
    costs: Costs = {name: dict.fromkeys(formats, 0.0) for name, formats in choices.items()}
    for name, entry in errors.items():
        for format, error in entry.types.items():
            costs[name if name in file.tensors else EMBEDDING][format] += gains[name] * error / entry.noise
    measured = [name for name in choices if name in errors and "blk." in name]
    for name in choices.keys() - errors.keys() if measured else ():  # such as a head for multi-token prediction
        factor = HEAD if name in pooling.head_names(file.tensors) else 1
        costs[name] = {format: factor * cost for format, cost in _typical_costs(file, costs, measured, name).items()}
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
