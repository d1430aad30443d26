"""Importance matrices in llama.cpp's two file formats: the mean square of each input of each matrix."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.calibration.named_program import named_program
from qcandle.calibration.pieces import EMBEDDING, Piece
from qcandle.calibration.samples import Sample
from qcandle.calibration.stream import observe
from qcandle.calibration.workers import Workers
from qcandle.converter.writer import write_gguf
from qcandle.loaders import binary, gguf
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.tensor import Tensor

FEW_TOKENS = 32  # the mean square of fewer is mostly noise

_SUMS, _COUNTS = ".in_sum2", ".counts"
_REMEDY = "Make one for this model with `qcandle imatrix`."


@dataclass
class Importance:
    """By tensor: sums of squared inputs [experts, columns], and the tokens [experts, 1] that they cover."""

    sums: dict[str, np.ndarray] = field(default_factory=dict)
    counts: dict[str, np.ndarray] = field(default_factory=dict)

    def gather(
        self, file: ModelFile, samples: list[Sample], workers: Workers, advance: Callable[[float], None]
    ) -> None:
        """Adds what each matrix is fed on the samples."""

        def visit(pieces: list[Piece], x: np.ndarray) -> None:
            squares = np.einsum("ij,ij->j", x, x, dtype=float)
            for name, first in {piece.name: piece.first for piece in pieces}.items():  # a fused matrix counts once
                tensor = file.tensors[name]
                experts = tensor.rows // tensor.shape[-2]
                self.sums.setdefault(name, np.zeros((experts, tensor.columns)))[first // tensor.shape[-2]] += squares
                self.counts.setdefault(name, np.zeros((experts, 1)))[first // tensor.shape[-2]] += len(x)

        observe(named_program(file)[0], samples, workers, visit, advance)

    def write(self, path: str | os.PathLike[str], dataset: str, chunks: int, length: int) -> None:
        """A tied embedding is left out: weighted for its use as the output matrix, it would suffer as a table."""
        metadata = {"general.type": "imatrix", "imatrix.datasets": [dataset]}
        tensors = {
            name + suffix: Tensor.from_floats(values[name])
            for name in sorted(self.sums.keys() - {EMBEDDING})
            for suffix, values in ((_SUMS, self.sums), (_COUNTS, self.counts))
        }
        write_gguf(path, metadata | {"imatrix.chunk_count": chunks, "imatrix.chunk_size": length}, tensors)


def _read_gguf(path: str, suffix: str) -> dict[str, np.ndarray]:
    tensors = gguf.read_gguf(path).tensors
    return {name.removesuffix(suffix): tensor.dequantize() for name, tensor in tensors.items() if name.endswith(suffix)}


def _topped_up(name: str, sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """An expert that saw few tokens gets typical ones besides. Only down matrices each have inputs of their own."""
    typical = sums.sum(0, float) / counts.sum()
    missing = np.maximum(FEW_TOKENS - counts.reshape(-1, 1), 0)
    return (sums + missing * (typical.mean() if "_down_" in name else typical)).astype(np.float32)


def _read_dat(file: binary.Reader) -> dict[str, np.ndarray]:
    entries = {}
    for _ in range(file.limited(file.unpack("i", "the header")[0], binary.MAX_TENSORS, "the number of entries")):
        name = file.sized("i", binary.MAX_NAME, "a name").decode(errors="replace")
        count = file.limited(file.unpack("ii", f"entry {name!r}")[1], 1 << 30, f"the length of entry {name!r}")
        entries[name] = file.array(np.dtype("<f4"), count, f"entry {name!r}")
    return entries


def _from_last_norm(model: ModelFile) -> dict[str, np.ndarray]:
    """An estimate for the output matrix, which llama-imatrix leaves out: its inputs grow with the last norm's weights.

    Half of it is even, since the inputs before the norm are unknown, and a tied embedding is also a table.
    """
    name = "output.weight" if "output.weight" in model.tensors else EMBEDDING
    norm, matrix = model.tensors.get("output_norm.weight"), model.tensors.get(name)
    if norm is None or matrix is None or norm.shape != (matrix.columns,):
        return {}
    power = np.square(norm.floats(0, 1))
    return {name: power + power.mean()} if np.isfinite(power).all() else {}  # a damaged norm is reported as such


def read(path: str | os.PathLike[str], model: ModelFile, needed: set[str]) -> dict[str, np.ndarray]:
    """[experts, columns] for the matrices that it covers, and the output matrix. Only proportions in a row matter."""
    reader = binary.Reader(os.path.expanduser(path))
    if reader.data[:4] == gguf.MAGIC:
        entries, counts = _read_gguf(reader.path, _SUMS), _read_gguf(reader.path, _COUNTS)
    else:
        try:
            entries, counts = _read_dat(reader), {}
        except QcandleError:
            raise QcandleError(f"{path} is not an importance matrix, or it is cut off. {_REMEDY}") from None
    weights = {}
    for name in sorted(entries.keys() & model.tensors.keys()):
        values, shape = entries[name], model.tensors[name].shape
        if values.size != (size := int(np.prod(shape[:-2])) * shape[-1]):
            raise QcandleError(f"{path} has {values.size} values for {name}, but {model.name} needs {size}. {_REMEDY}")
        if not np.isfinite(values).all() or (values < 0).any():
            raise QcandleError(f"{path} has negative or non-finite values for {name}. {_REMEDY}")
        weights[name], seen = values.reshape(-1, shape[-1]), counts.get(name, np.zeros(0))
        if "_exps." in name and seen.size == len(weights[name]) and seen.min() >= 0 and 0 < seen.sum() < np.inf:
            weights[name] = _topped_up(name, weights[name], seen)
    if not weights:
        raise QcandleError(f"{path} has no importance weights for any tensor of {model.name}. {_REMEDY}")
    if missing := sorted(name for name in needed - weights.keys() if "blk." in name):
        log.warning("%s lacks %d matrices, such as %s. They are quantized without it.", path, len(missing), missing[0])
    return _from_last_norm(model) | weights
