"""The fast paths that have never run on hardware. Each is used only on a card where it agrees with the numpy backend.

Without one, the kernels that it replaces do its work.
"""

import contextlib
import copy
import functools
import itertools
import os
from collections.abc import Callable

import numpy as np

from qcandle.base import cache
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.kernels.backend import SHORTLIST, Backend, Batch, Span
from qcandle.kernels.cuda import CudaBackend
from qcandle.kernels.cuda.device import Device, Link
from qcandle.kernels.gpu import self_check
from qcandle.kernels.gpu.device import GpuMemoryError
from qcandle.kernels.reference import ReferenceBackend
from qcandle.program.functions import silu
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.program.ops import Rope, Router
from qcandle.program.program import Program
from qcandle.program.state import PAGE, Group, KVCache, KVType
from qcandle.quant.formats import Q6_K
from qcandle.quant.tensor import Tensor

VARIABLE = "QCANDLE_CUDA_PATHS"
TOLERANCE = 0.01  # relative error of the worst row; rounding to float16 gives about a fifth of it
_VOCABULARY = 67


def _inputs(g: Graph, width: int, seed: int = 0) -> Node:
    return g.embed(Tensor.from_floats(np.random.default_rng(seed).standard_normal((_VOCABULARY, width))))


def _compare(device: Device, program: Program, pieces: tuple[int, ...], kv_type: KVType = "f16") -> None:
    """Feeds one sequence in pieces of these lengths."""
    pages, spans, end = list(range(1, 2 + sum(pieces) // PAGE)), [], 0
    for count in pieces:
        start, end = end, end + count
        tokens = [position % _VOCABULARY for position in range(start, end)]
        spans.append(Span(tokens, start, count, {Group(paged=True): pages[: -(-end // PAGE)]}))
    results = []
    for backend in (CudaBackend(program, device, kv_type), ReferenceBackend(program, kv_type)):
        for page in pages if program.states else ():
            backend.blocks.allocate(page, Group(paged=True))
        results.append([rows for span in spans for rows in backend.run(Batch([span])).values()])
        backend.close()
    self_check.compare(results[0], results[1], TOLERANCE)


def _products(device: Device, pieces: tuple[int, ...]) -> None:
    """A piece for each size of tile. A prompt gets those of a batch where a matrix has few rows."""
    device.paths |= {"batches"}
    g, dense = Graph(), functools.partial(self_check.random_layer, np.random.default_rng(0))
    gate, up = g.linears(_inputs(g, 512), dense(256, 512), dense(256, 512))
    _compare(device, g.finish(out=g.linear(silu(gate) * up, dense(200, 256, format=Q6_K))), pieces)


def _experts(device: Device) -> None:
    g, dense = Graph(), functools.partial(self_check.random_layer, np.random.default_rng(0))
    routing, up = g.route(_inputs(g, 3, 1), Router(2)), [dense(3, 256, 256), dense(3, 256, 256)]
    out = g.experts(_inputs(g, 256), routing, up, lambda gate, up: silu(gate) * up, dense(3, 40, 256, format=Q6_K))
    _compare(device, g.finish(out=out), (7, 20, 73))


def _attention(device: Device) -> None:
    g, rope = Graph(), Rope(np.geomspace(1, 1e-4, 64, dtype=np.float32), False)
    q, k, v = (_inputs(g, heads * 128, seed) for seed, heads in enumerate((4, 2, 2)))
    program = g.finish(out=g.attention(q, k, v, KVCache(2, 128, 128), rope=rope))
    _compare(device, program, (50, 20))
    _compare(device, program, (50, 20), "q8_0")


def _fusion(device: Device) -> None:
    g, weight = Graph(), np.linspace(1, 2, 1200, dtype=np.float32)
    a, b = g.split(silu(g.rms_norm(_inputs(g, 1200), weight, 1e-5)), 400, 800)
    _compare(device, g.finish(out=g.concatenate(g.l2_norm(a, 40, 1e-6, 4.0), b, 10)), (1, 3))


def _top_k(device: Device) -> None:
    g, width = Graph(), 3000
    backend = CudaBackend(g.finish(logits=_inputs(g, width) * 2.0), device)
    whole, (ids, values) = (backend.run(Batch([Span([1], 0, 1, shortlist=n)]))["logits"][0] for n in (0, width))
    backend.close()
    if not ({*np.argsort(-whole)[:SHORTLIST]} <= {*ids} <= {*range(width)} and all(whole[ids.astype(int)] == values)):
        raise QcandleError("it does not list the largest logits")


CHECKS: dict[str, Callable[[Device], None]] = {
    "batches": functools.partial(_products, pieces=(7, 19, 33)),
    "prompts": functools.partial(_products, pieces=(19, 33, 65)),
    "experts": _experts,
    "attention": _attention,
    "fusion": _fusion,
    "top-k": _top_k,
}


def allowed() -> list[str]:
    setting = os.environ.get(VARIABLE, "").strip() or "all"
    known = [*CHECKS, "nccl"]
    names = {"all": known, "none": []}.get(setting, [name.strip() for name in setting.split(",")])
    if not set(known) >= set(names):
        raise QcandleError(f"{VARIABLE} is {setting!r}, but must be all, none, or some of {','.join(known)}.")
    return names


def _failure(device: Device, name: str) -> bytes:
    """Empty if it passes."""
    alone = copy.copy(device)
    alone.paths, alone.processors = frozenset([name]), 1  # so that small matrices get the tiles of large ones
    log.info("Checking the GPU's kernels for %s, once.", name)
    try:
        CHECKS[name](alone)
    except GpuMemoryError:
        raise
    except (QcandleError, RuntimeError, ValueError) as error:
        reason = f"{error}\n".splitlines()[0] or type(error).__name__
        log.warning("The GPU's fast path for %s failed its check, and stays off: %s", name, reason)
        return reason.encode()
    return b""


def _check_alive(device: Device, name: str) -> None:
    """After a kernel's fault, every call fails until the process ends."""
    try:
        probe = device.allocate(4)
        device.download(probe.address, np.empty(1, np.float32))
    except RuntimeError:
        raise QcandleError(
            f"The GPU's fast path for {name} has stopped CUDA in this process. Start again, and it will not be used."
        ) from None


def verified(device: Device, names: list[str]) -> frozenset[str]:
    """Those that pass. Each result is remembered for this card, driver and version of the kernels."""
    key, passed = self_check.cache_key(CudaBackend, device), set()
    for name in (name for name in names if name in CHECKS):
        with contextlib.suppress(GpuMemoryError):  # the card is too full to tell
            if not cache.cached("kernels", cache.digest(key, name), functools.partial(_failure, device, name)):
                passed.add(name)
            else:
                _check_alive(device, name)
    return frozenset(passed)


def _verified_link(source: Device, target: Device) -> Link | None:
    """It is checked each time, since it depends on the board as well as the cards."""
    sent, arrived = np.arange(1 << 18, dtype=np.int32), np.empty(1 << 18, np.int32)
    try:
        if not (link := target.link_from(source)):
            return None
        here = source.allocate(sent.nbytes)
        source.upload(here.address, sent)
        source.synchronize()
        there = target.allocate(sent.nbytes)
        link(there.address, here)
        target.download(there.address, arrived)
        if not np.array_equal(sent, arrived):
            raise QcandleError("it has delivered other bytes")
    except (QcandleError, RuntimeError) as error:
        log.warning("Rows pass from %s to %s through the host, since NCCL failed: %s", source.name, target.name, error)
        return None
    return link


def connect(stages: list[Backend]) -> None:
    """Links each two that follow one another and are wholly on GPUs."""
    for before, after in itertools.pairwise(stages):
        if isinstance(before, CudaBackend) and isinstance(after, CudaBackend) and "nccl" in allowed():
            before.link = _verified_link(before.gpu, after.gpu)
