"""How much a model's outputs suffer from noise in each of its matrices.

All the probes go through the model together, a stage at a time, so memory follows one layer. Each shares the clean
model's activations until it meets its first noisy matrix.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from qcandle.base import report
from qcandle.calibration import proxy
from qcandle.calibration.named_program import NamedProgram, Stage, cost, named_program
from qcandle.calibration.pieces import EMBEDDING, OUTPUT, Piece
from qcandle.calibration.samples import Sample, spread
from qcandle.calibration.stream import Stream, with_matrices
from qcandle.calibration.workers import Workers
from qcandle.converter.encode import encode
from qcandle.converter.plan import quantizable
from qcandle.loaders.model_file import ModelFile
from qcandle.measure import perplexity
from qcandle.program.ops import Embed, Lookup, Op
from qcandle.quant.formats import F32, Q8_0
from qcandle.quant.tensor import Tensor

BANDS = 6  # matrices of one kind are probed together in this many runs of layers
NOISE = 0.25  # of a matrix's root mean square
LINEAR = 0.3  # a larger divergence is no longer proportional to the noise's power
TOKENS, LENGTH = 1152, 96  # in all, and from the start of each sample
_ROWS = 256  # per task


class _Probe(NamedTuple):
    names: tuple[str, ...]
    level: float


def use(piece: Piece) -> str:
    """The name of a matrix that multiplies. A tied embedding's two uses are told apart, as if it were not tied."""
    return OUTPUT if piece.name == EMBEDDING else piece.name


def _pieces(op: Op) -> list[Piece]:
    return [matrix for matrix in op.matrices if isinstance(matrix, Piece)] if cost(op) else []


def _table(op: Op) -> str | None:
    table = (
        op.table if isinstance(op, Embed) else getattr(op.rows, "__self__", None) if isinstance(op, Lookup) else None
    )
    return table.name if isinstance(table, Piece) else None


def _noisy(values: np.ndarray, level: float, *seeds: int) -> np.ndarray:
    noise = np.random.default_rng(seeds).random(values.shape, np.float32) - 0.5
    return values + noise * (level * np.sqrt(12 * np.square(values).mean(1, keepdims=True)))


def _groups(names: Collection[str]) -> list[tuple[str, ...]]:
    kinds: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for name in names:
        match = re.fullmatch(r"(.*)blk\.(\d+)\.(.*)", name)
        kinds[match[1] + match[3] if match else name].append((int(match[2]) if match else 0, name))
    runs = (np.array_split([name for _, name in sorted(kind)], min(BANDS, len(kind))) for kind in kinds.values())
    return [tuple(band.tolist()) for bands in runs for band in bands]


class _Prober:
    def __init__(self, file: ModelFile, samples: list[Sample], seed: int, workers: Workers) -> None:
        self._program: NamedProgram = named_program(file)[0]
        self._quantizable, self._samples, self._seed, self._workers = quantizable(file), samples, seed, workers

    def divergences(self, probes: list[_Probe], advance: Callable[[float], None]) -> dict[_Probe, float]:
        clean, forks = Stream(self._program, self._samples, self._workers), dict[_Probe, Stream]()
        result, found = self._program.result, dict.fromkeys(probes, 0.0)
        for stage in self._program.stages():
            pieces = [piece for op, _ in stage for piece in _pieces(op) if piece.name in self._quantizable]
            plain: dict[Tensor, Tensor] = {piece: self._held(proxy.quantized(piece.name, piece)) for piece in pieces}
            names = {*map(use, pieces), *(_table(op) for op, _ in stage)}
            forks |= {probe: clean.fork() for probe in probes if probe not in forks and names & {*probe.names}}
            self._run(clean, stage, plain, _Probe((), 0))
            for probe, stream in forks.items():
                self._run(stream, stage, plain, probe)
                if result in stream.values:
                    found[probe] = self._divergence(stream.values.pop(result), clean.values[result])
            advance(sum(cost(op) for op, _ in stage) / sum(map(cost, self._program.ops)))
        return found

    def _held(self, tensor: Tensor) -> Tensor:
        data = np.concatenate(self._workers.each(lambda rows: tensor.read(rows.start, rows.stop), tensor.rows, _ROWS))
        tensor.release(0, tensor.rows)
        return Tensor.from_bytes(tensor.format, tensor.shape, data)

    def _with_noise(self, piece: Piece, tensor: Tensor, level: float) -> Tensor:
        def read(start: int, stop: int) -> np.ndarray:
            seeds = self._seed, piece.first + start, *piece.name.encode()
            return _noisy(tensor.floats(start, stop), level, *seeds).view(np.uint8)

        return self._held(encode(piece.name, Tensor(F32, tensor.shape, read), Q8_0))

    def _run(self, stream: Stream, stage: Stage, plain: dict[Tensor, Tensor], probe: _Probe) -> None:
        for op, live in stage:
            chosen = (piece for piece in _pieces(op) if use(piece) in probe.names)
            noisy: dict[Tensor, Tensor] = {
                piece: self._with_noise(piece, plain[piece], probe.level) for piece in chosen
            }
            if op is self._program.ops[-1]:  # as in perplexity, the second half of each sample is scored
                scored = np.r_[tuple(slice((s.start + s.stop) // 2, s.stop) for s in stream.spans(op.outs[0]))]
                stream.values |= {value: stream.values[value][scored] for value in op.inputs}
            stream.run(with_matrices(op, plain | noisy))
            if _table(op) in probe.names:
                stream.values[op.outs[0]] = _noisy(stream.values[op.outs[0]], probe.level, self._seed)
            stream.keep(live)

    def _divergence(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """KL divergence; or of an encoder, the squared error of its hidden states as a share of their power."""
        if "logits" not in self._program.outputs:
            return float(np.mean(np.square(actual - expected).sum(1) / (np.square(expected).sum(1) + 1e-30)))
        tally = perplexity.Tally()
        tally.add([0] * len(actual), actual, expected)
        return tally.divergence.value


def gains(
    file: ModelFile, names: Collection[str], samples: list[Sample], seed: int, workers: Workers
) -> dict[str, float]:
    """The divergence that each matrix would cause if it had noise as large as itself, and the effect were linear."""
    prober, groups = _Prober(file, spread(samples, TOKENS, LENGTH), seed, workers), _groups(names)
    faint = _Probe(groups[len(groups) // 2], 0.002)  # any change at all makes activations round differently
    pending, measured = [faint, *(_Probe(group, NOISE) for group in groups)], dict[_Probe, float]()
    while pending:
        with report.progress("Measuring sensitivity", 1) as advance:
            measured |= prober.divergences(pending, advance)
        strong = (probe for probe in pending if not measured[probe] <= LINEAR and probe.level > 0.01)
        pending = [_Probe(probe.names, probe.level / 3) for probe in strong]
    floor = measured.pop(faint)
    return {  # of a group's probes, the last counts
        name: max(divergence - floor, divergence / 4) / probe.level**2 / len(probe.names)
        for probe, divergence in measured.items()
        for name in probe.names
    }
