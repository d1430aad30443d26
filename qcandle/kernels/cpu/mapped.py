"""Weights in file-backed pages, which the system can evict, and which processes share.

The kernels need repacked weights, so what is mapped is a repacked copy in the cache folder, written once.
"""

import contextlib
import errno
import mmap
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qcandle.base import atomic, cache, report, sources, system
from qcandle.base.errors import QcandleError
from qcandle.base.version import VERSION
from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Isa, Machine
from qcandle.jit.vector import I64, Value
from qcandle.kernels.cpu.matrix import Matrices, Matrix, loading_matrices
from qcandle.kernels.cpu.plan import Plan
from qcandle.kernels.layout import STRIP
from qcandle.program.ops import Experts
from qcandle.quant.tensor import Origin, Tensor

_UNWRITTEN = 1 << 26  # bytes that are repacked before they are written out
_READ_AHEAD = 1 << 17  # Linux may cut a longer request short
_WILL_NEED = 3  # MADV_WILLNEED


def map_matrices(tensors: list[Tensor], isa: Isa, threads: int) -> dict[Tensor, Matrix]:
    """Those that are computed at load and are in no file, such as an adapter's, stay in private memory."""
    origins = {tensor: tensor.origin for tensor in tensors if tensor.origin}
    with loading_matrices([tensor for tensor in tensors if tensor not in origins], isa, threads) as private:
        pass
    if not origins:
        return private
    matrices = Matrices(list(origins), isa)
    path, fits = _path(origins, isa, matrices.widened), matrices.nbytes <= system.available_memory()
    try:
        if not (path.is_file() and path.stat().st_size == matrices.nbytes):
            _write(path, matrices, threads)
        matrices.place(system.map_file(path, huge_pages=fits))  # a huge page spans several experts
    except OSError as error:
        raise QcandleError(
            f"Running from mapped pages takes a copy of {report.size(matrices.nbytes)} in {path.parent}, which failed: "
            f"{error.strerror}. Free some disk space, or set QCANDLE_CACHE to another folder."
        ) from None
    for matrix in matrices.of.values():
        matrix.paged_out = not fits
    return private | matrices.of


def read_ahead(plan: Plan, op: Experts, groups: np.ndarray) -> None:
    """Asks for just the chosen experts, all at once. Page faults would read them in turn, with their neighbours.

    That suits a step which uses most of them, so it asks for none.
    """
    matrices = (plan.matrices[tensor] for tensor in op.matrices)
    runs = [
        (matrix.data.ctypes.data + panel * matrix.panel_bytes, matrix.strips * matrix.strip_bytes)
        for matrix in matrices
        for panel in range(STRIP // plan.isa.lanes * matrix.paged_out)
    ]
    if runs and (advise := system.advise_function()):
        kernel = _advise(plan.isa, len(runs), mmap.PAGESIZE)
        selected, used, few = op.x.selected, op.used, op.experts // 2
        count = plan.count(("few", selected, used, few), lambda *n: n[selected] * used * (n[selected] * used <= few))
        plan.step("read experts", kernel, count, groups=groups, runs=np.array(runs, np.int64), advise=advise)


@Kernel
def _advise(
    k: Machine, count: int, page: int, /, first: Value, last: Value, scratch: Value, *,
    groups: Value, runs: Value, advise: Value,
) -> None:  # fmt: skip
    """Tasks are groups. `runs` is [count](address, bytes of each expert)."""
    with k.loop(first, last) as group, k.loop(0, count) as run:
        (expert, _, tokens), (address, size) = k.load_row(groups, group, 3), k.load_row(runs, run, 2)
        start = address + expert * size
        with k.when(tokens > 0), k.loop(start // page * page, start + size, _READ_AHEAD) as piece:
            k.call_address(advise, piece, (start + size - piece).min(_READ_AHEAD), k.constant(I64, _WILL_NEED))


def _path(origins: dict[Tensor, Origin], isa: Isa, widened: bool) -> Path:
    """NAME-FILE-MATRICES-STATE.bin. The state covers the model's files and the code that repacks them."""
    model = Path(next(iter(origins.values())).path)
    chosen = cache.digest(
        isa.name, repr(widened), repr([(origin.part, tensor.shape) for tensor, origin in origins.items()])
    )
    code = map(sources.digest, sorted(sources.imported_files(Path(__file__).with_name("matrix.py"))))
    state = cache.digest(VERSION, repr([origin.state for origin in origins.values()]), *code)
    name = re.sub(r"[^\w.-]", "_", model.stem)[:60]
    return cache.folder() / "repacked" / f"{name}-{cache.path_digest(model)}-{chosen[:8]}-{state[:8]}.bin"


def _write(path: Path, matrices: Matrices, threads: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    atomic.remove_abandoned(path.parent)
    for stale in path.parent.glob(f"*-{'-'.join(path.name.split('-')[-3:-1])}-*.bin"):
        with contextlib.suppress(OSError):
            stale.unlink()
    if shutil.disk_usage(path.parent).free < matrices.nbytes:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    report.log.warning(
        "Writing a repacked copy of the weights (%s) to %s. This happens once; `qcandle cache` lists it.",
        report.size(matrices.nbytes), path.parent,
    )  # fmt: skip
    with (
        atomic.staged([path]) as (partial,),
        _new_mapping(partial, matrices.nbytes) as mapping,
        report.progress("Repacking", matrices.nbytes) as advance,
    ):
        matrices.place(np.frombuffer(mapping, np.uint8))
        try:
            for size in matrices.fill(threads, _UNWRITTEN):
                mapping.flush()
                system.release_mapped(mapping, 0, len(mapping))
                advance(size)
        finally:
            matrices.place(np.empty(0, np.uint8))


@contextlib.contextmanager
def _new_mapping(path: Path, size: int) -> Iterator[mmap.mmap]:
    with path.open("w+b") as file:
        system.reserve_file(file, size)
        mapping = mmap.mmap(file.fileno(), size)
        system.prefer_huge_pages(mapping)
        yield mapping
        mapping.close()  # Windows renames no mapped file
