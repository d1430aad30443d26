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
from qcandle.jit.isa import Isa
from qcandle.kernels.cpu.matrix import Matrices, Matrix, load_matrices
from qcandle.quant.tensor import Origin, Tensor

_UNWRITTEN = 1 << 26  # bytes that are repacked before they are written out


def map_matrices(tensors: list[Tensor], isa: Isa, threads: int) -> dict[Tensor, Matrix]:
    """Those that are computed at load and are in no file, such as an adapter's, stay in private memory."""
    origins = {tensor: tensor.origin for tensor in tensors if tensor.origin}
    private = load_matrices([tensor for tensor in tensors if tensor not in origins], isa, threads)
    if not origins:
        return private
    matrices = Matrices(list(origins), isa)
    path = _path(origins, isa)
    try:
        if not (path.is_file() and path.stat().st_size == matrices.nbytes):
            _write(path, matrices, threads)
        matrices.place(system.map_file(path))
    except OSError as error:
        raise QcandleError(
            f"Running from mapped pages takes a copy of {report.size(matrices.nbytes)} in {path.parent}, which failed: "
            f"{error.strerror}. Free some disk space, or set QCANDLE_CACHE to another folder."
        ) from None
    return private | matrices.of


def _path(origins: dict[Tensor, Origin], isa: Isa) -> Path:
    """NAME-FILE-MATRICES-STATE.bin. The state covers the model's files and the code that repacks them."""
    model = Path(next(iter(origins.values())).path)
    chosen = cache.digest(isa.name, repr([(origin.part, tensor.shape) for tensor, origin in origins.items()]))
    code = map(sources.digest, sorted(sources.imported_files(Path(__file__))))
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
