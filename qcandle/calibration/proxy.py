"""A plainly quantized copy of a model, which writes the text that the model is calibrated on.

It is the only time that a whole model is loaded. One that does not fit in memory runs from mapped pages.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from qcandle import models
from qcandle.base import cache, report
from qcandle.converter.encode import encode
from qcandle.converter.mixes import fitting_format
from qcandle.converter.plan import quantizable
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.formats import Q4_K, Q6_K
from qcandle.quant.tensor import Origin, Tensor
from qcandle.runtime.devices import create_engine
from qcandle.runtime.engine import Engine


def quantized(name: str, tensor: Tensor) -> Tensor:
    """Rows are quantized whenever they are read. A tensor that is quantized already stays as it is."""
    format = fitting_format(Q4_K if name.startswith("blk.") else Q6_K, tensor.columns)
    return encode(name, tensor, format) if tensor.format.block == 1 else tensor


def _counted(tensor: Tensor, advance: Callable[[float], None]) -> Tensor:
    def read(start: int, stop: int) -> np.ndarray:
        advance((stop - start) * tensor.columns)
        return tensor.read(start, stop)

    return Tensor(tensor.format, tensor.shape, read, tensor.release)


@contextlib.contextmanager
def engine(file: ModelFile, threads: int | None) -> Iterator[Engine]:
    """Of the decoder, with its encoder if it has one."""
    matrices, label = quantizable(file), f"calibration-{os.urandom(4).hex()}"
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_repacked, label)
        with report.progress("Making a temporary copy", sum(t.rows * t.columns for t in matrices.values())) as advance:
            tensors = file.tensors | {name: _counted(quantized(name, t), advance) for name, t in matrices.items()}
            mappable = {name: replace(t, origin=Origin(label, 0, (), name)) for name, t in tensors.items()}
            copy = ModelFile(file.name, file.metadata, mappable)

            def load(program: str) -> Engine:
                loaded = create_engine(*models.build(copy, program=program), device="cpu", threads=threads)
                return stack.enter_context(contextlib.closing(loaded))

            decoder = load("decoder")
            decoder.encoder = load("encoder") if decoder.encoded_width else None
        yield decoder


def _remove_repacked(label: str) -> None:
    for path in (cache.folder() / "repacked").glob(f"{label}-*"):
        with contextlib.suppress(OSError):
            path.unlink()
