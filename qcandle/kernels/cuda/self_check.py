"""A small model on the GPU against the numpy backend, before `--device auto` trusts a card."""

from pathlib import Path

import numpy as np

from qcandle.base import cache
from qcandle.base.errors import QcandleError
from qcandle.kernels.backend import Backend, Batch, Span
from qcandle.kernels.cuda import CudaBackend
from qcandle.kernels.cuda.device import Device
from qcandle.kernels.reference import ReferenceBackend
from qcandle.program.graph import Graph
from qcandle.program.ops import Dense, Program, Rope
from qcandle.quant.formats import Q4_K, Q6_K, BlockFormat
from qcandle.quant.quantizer import quantize_rows
from qcandle.quant.tensor import Tensor

TOLERANCE = 0.04  # relative error; rounding the inputs to int8 gives about a third of it


def _program() -> Program:
    random, g, ones = np.random.default_rng(0), Graph(), np.ones(256, np.float32)

    def dense(format: BlockFormat = Q4_K, rows: int = 256) -> Dense:
        return Dense(
            Tensor.from_bytes(format, (rows, 256), quantize_rows(random.normal(0, 1 / 16, (rows, 256)), format))
        )

    x = g.embed(dense().weight, 16.0)
    q, k, v = g.linears(g.rms_norm(x, ones, 1e-5), dense(), dense(rows=64), dense(Q6_K, 64))
    x = x + g.linear(g.attention(q, k, v, 64, rope=Rope(np.geomspace(1, 1e-4, 32, dtype=np.float32), True)), dense())
    return g.finish(x + g.linear(g.gated(g.rms_norm(x, ones, 1e-5), dense(), dense()), dense()))


def _results(backend: Backend) -> np.ndarray:
    """A prompt, then one decoded token."""
    pages: dict[int | None, list] = {None: [backend.new_page(None)]}
    results = [backend.run(Batch([span])) for span in (Span(list(range(40)), 0, 40, pages), Span([7], 40, 1, pages))]
    backend.close()
    return np.concatenate(results)


def check(device: Device) -> None:
    """Raises QcandleError if it fails. A pass is remembered for this card, driver and version of the kernels."""

    def run() -> bytes:
        program = _program()
        expected, actual = _results(ReferenceBackend(program)), _results(CudaBackend(program, device))
        error = (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
        if not error < TOLERANCE:
            raise QcandleError(f"its results differ from the numpy backend's by {error:.0%}")
        return b"passed"

    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.*")))
    cache.cached("kernels", cache.digest(device.description, *sources), run)
