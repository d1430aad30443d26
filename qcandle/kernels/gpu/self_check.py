"""A small model with every op on the GPU against the numpy backend, before a card is trusted."""

import inspect
import math
from pathlib import Path

import numpy as np

from qcandle.base import cache
from qcandle.base.errors import QcandleError
from qcandle.kernels.backend import NO_BLOCK, Backend, Batch, Span
from qcandle.kernels.gpu.backend import GpuBackend
from qcandle.kernels.gpu.device import Gpu
from qcandle.kernels.reference import ReferenceBackend
from qcandle.program.functions import sigmoid, silu
from qcandle.program.graph import Graph
from qcandle.program.ops import Dense, Rope, Router
from qcandle.program.program import Program
from qcandle.program.state import Group, KVCache
from qcandle.quant.formats import Q4_K, Q6_K, BlockFormat
from qcandle.quant.quantizer import quantize_rows
from qcandle.quant.tensor import Tensor

TOLERANCE = 0.04  # relative error; rounding the inputs to int8 gives about a third of it


def random_layer(random: np.random.Generator, *shape: int, format: BlockFormat = Q4_K) -> Dense:
    rows = random.normal(0, shape[-1] ** -0.5, (math.prod(shape[:-1]), shape[-1]))
    return Dense(Tensor.from_bytes(format, shape, quantize_rows(rows, format)))


def _program() -> Program:
    random, g, ones = np.random.default_rng(0), Graph(), np.ones(256, np.float32)

    def dense(*shape: int, format: BlockFormat = Q4_K) -> Dense:
        return random_layer(random, *shape, 256, format=format)

    x = embedded = g.embed(dense(256).weight, 16.0)
    q, k, v = g.linears(g.rms_norm(x, ones, 1e-5), dense(256), dense(64), dense(64, format=Q6_K))
    rope = Rope(np.geomspace(1, 1e-4, 32, dtype=np.float32), True)
    bias = np.linspace(-1, 1, q.width // 64 * 5, dtype=np.float32).reshape(-1, 5)
    x = x + g.linear(g.attention(q, k, v, KVCache(1, 64, 64), rope=rope, bias=bias), dense(256))
    q, k, v, gates = g.split(
        g.convolution(embedded, random.normal(0, 0.5, (256, 4)).astype(np.float32)), 64, 64, 124, 4
    )
    q, k, (decay, beta) = g.l2_norm(q, 32, 1e-6, 4.0), g.l2_norm(k, 32, 1e-6), map(sigmoid, g.split(gates, 2, 2))
    scanned = g.linear_attention(q, k, v, decay, 32, beta=beta)
    gated, bonus = g.gated_linear_attention(q, k, v, sigmoid(q), 32, ones[:64], removal=(k, k * 0.5))
    averaged = g.decaying_average(q, k, ones[:64], ones[:64])
    gate, up = g.linears(g.rms_norm(x, ones, 1e-5), dense(256), dense(256))
    x = x + g.linear(silu(gate) * up, dense(256))
    routing = g.route(g.split(embedded, 4, 252)[0], Router(2))  # exact scores, so that rounding changes no choice
    mixed = g.experts(embedded, routing, [dense(4, 256)], silu, dense(4, 256))
    queries = g.concatenate(g.split(embedded, 16, 240)[0], g.head_linear(embedded, dense(1, 32).weight))
    latent = g.attention(queries, g.split(embedded, 48, 208)[0], None, KVCache(1, 48, 32, latent=True))
    return g.finish(x=x, scanned=scanned, gated=gated + bonus, averaged=averaged, mixed=mixed, latent=latent)


def _results(backend: Backend) -> list[np.ndarray]:
    """Each output for a prompt, and then for one decoded token."""
    for block, group in enumerate(backend.layout.block_bytes, 1):  # the page, then the recurrent state
        backend.blocks.allocate(block, group)
    pages = {Group(paged=True): [1]}
    spans = Span(list(range(40)), 0, 40, pages, [NO_BLOCK] + [2] * 40), Span([7], 40, 1, pages, [2, 2])
    results = [values for span in spans for values in backend.run(Batch([span])).values()]
    backend.close()
    return results


def compare(actual: list[np.ndarray], expected: list[np.ndarray], tolerance: float = TOLERANCE) -> None:
    rows = (pair for outputs in zip(actual, expected, strict=True) for pair in zip(*outputs, strict=True))
    error = np.max([np.linalg.norm(row - right) / np.linalg.norm(right) for row, right in rows])
    if not error < tolerance:
        raise QcandleError(f"its results differ from the numpy backend's by {error:.0%}")


def cache_key(kind: type[GpuBackend], device: Gpu) -> str:
    """Of this card, driver and version of the kernels."""
    folders = Path(__file__).parent, Path(inspect.getfile(kind)).parent
    sources = (path.read_bytes() for folder in folders for path in sorted(folder.glob("*.*")))
    return cache.digest(device.description, *sources)


def check(kind: type[GpuBackend], device: Gpu) -> None:
    """Raises QcandleError if it fails. A pass is remembered."""

    def run() -> bytes:
        program = _program()
        compare(_results(kind(program, device)), _results(ReferenceBackend(program)))
        return b"passed"

    cache.cached("kernels", cache_key(kind, device), run)
