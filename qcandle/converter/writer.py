"""Writes GGUF files: a slab of rows at a time on all cores, and atomically."""

import contextlib
import os
import shutil
import struct
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qcandle.base import atomic, report, system
from qcandle.base.errors import QcandleError
from qcandle.loaders import gguf
from qcandle.loaders.model_file import Metadata
from qcandle.quant.tensor import Tensor

SLAB = 1 << 19  # values per task: small enough to stay in a core's cache while they are widened and quantized

_KINDS = {dtype: kind for kind, dtype in gguf.NUMBERS.items()}


class Part(NamedTuple):
    """One file to write."""

    path: Path
    header: bytes
    tensors: list[Tensor]


class WriteError(QcandleError):
    """The disk is full or read-only."""


def _string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> tuple[int, bytes]:
    """The GGUF type and bytes of a value. Python's numbers take the 32-bit types that llama.cpp expects."""
    if isinstance(value, str):
        return gguf.STRING, _string(value)
    if isinstance(value, list | tuple):
        if not value or isinstance(value[0], str):
            return gguf.ARRAY, struct.pack("<IQ", gguf.STRING, len(value)) + b"".join(map(_string, value))
        if isinstance(value[0], list | tuple | np.ndarray):
            return gguf.ARRAY, struct.pack("<IQ", gguf.ARRAY, len(value)) + b"".join(_value(v)[1] for v in value)
        value = np.array(value, {"i": np.int32, "f": np.float32}.get(np.array(value).dtype.kind))
    if isinstance(value, np.ndarray):
        return gguf.ARRAY, struct.pack("<IQ", _KINDS[value.dtype], value.size) + value.tobytes()
    if type(value) is int:
        value = np.uint32(value) if 0 <= value < 1 << 32 else np.int32(value) if -(1 << 31) <= value < 0 else value
    number = np.asarray(value, np.float32 if type(value) is float else None)
    return _KINDS[number.dtype], number.tobytes()


def _padded(size: int) -> int:
    return size + -size % gguf.ALIGNMENT


def _header(metadata: Metadata, tensors: dict[str, Tensor]) -> bytes:
    pieces = [gguf.MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        try:
            kind, data = _value(value)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):  # what JSON can hold and GGUF cannot
            raise QcandleError(f"GGUF cannot hold the value of {key}: {value!a:.60}. Correct the model.") from None
        pieces += [_string(key), struct.pack("<I", kind), data]
    offset = 0
    for name, tensor in tensors.items():
        rank = len(tensor.shape)
        pieces += [_string(name), struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], tensor.format.id, offset)]
        offset += _padded(tensor.nbytes)
    header = b"".join(pieces)
    return header.ljust(_padded(len(header)), b"\0")


def lay_out(path: Path, metadata: Metadata, tensors: dict[str, Tensor], split_size: int | None = None) -> list[Part]:
    """The files that a model takes. A part holds at most `split_size` bytes of tensors, or a single larger tensor."""
    metadata = {key: value for key, value in metadata.items() if key != "general.alignment"}
    groups: list[dict[str, Tensor]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        if split_size and used and used + _padded(tensor.nbytes) > split_size:
            groups.append({})
            used = 0
        groups[-1][name] = tensor
        used += _padded(tensor.nbytes)
    if len(groups) == 1:
        return [Part(path, _header(metadata, tensors), list(tensors.values()))]
    parts = []
    for index, group in enumerate(groups):
        numbers = np.uint16(index), np.uint16(len(groups)), np.int32(len(tensors))
        keys = ({} if index else metadata) | dict(zip(gguf.SPLIT_KEYS, numbers, strict=True))
        name = gguf.part_name(path.name.removesuffix(".gguf"), index, len(groups))
        parts.append(Part(path.with_name(name), _header(keys, group), list(group.values())))
    return parts


def total_size(parts: list[Part]) -> int:
    return sum(len(header) + sum(_padded(tensor.nbytes) for tensor in tensors) for _, header, tensors in parts)


def _slab(versions: tuple[Tensor, ...], start: int, stop: int) -> list[bytes]:
    """Of one tensor in each model. The source's pages are read once, and so is a version that models share."""
    data = {tensor: tensor.read(start, stop).tobytes() for tensor in set(versions)}
    for tensor in data:
        tensor.release(start, stop)
    return [data[each] + bytes(-each.nbytes % gguf.ALIGNMENT if stop == each.rows else 0) for each in versions]


def _stream(models: list[list[Tensor]], threads: int, write: Callable[[list[bytes]], None]) -> None:
    """Passes the tensors' bytes to `write` in order, a piece for each model. Only a few slabs per thread exist."""
    pending: deque[Future[list[bytes]]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for versions in zip(*models, strict=True):
            for start, stop in versions[0].slabs(SLAB):
                pending.append(pool.submit(_slab, versions, start, stop))
                if len(pending) > 4 * threads:
                    write(pending.popleft().result())
        while pending:
            write(pending.popleft().result())
    finally:
        pool.shutdown(cancel_futures=True)


def _sink(parts: list[Part], temporary: dict[Path, Path]) -> Generator[None, bytes, None]:
    """Is sent a model's tensor data, and starts each part when the one before is full."""
    for part in parts:
        with temporary[part.path].open("xb") as file:
            left = total_size([part]) - file.write(part.header)
            while left:
                left -= file.write((yield))
            file.flush()
            os.fsync(file.fileno())
    yield


def check_output(path: Path, inputs: list[Path], overwrite: bool) -> None:
    if not os.path.exists(path):
        return
    if any(file.exists() and path.samefile(file) for file in inputs):
        raise QcandleError(f"The output {path} is the input. Choose another name with -o.")
    if not path.is_file():
        raise QcandleError(f"The output {path} is not a regular file. Choose another name with -o.")
    if not overwrite:
        raise QcandleError(f"{path} exists. Choose another name with -o, or replace it with --force.")
    if system.in_use(path):
        raise WriteError(f"{path} is in use, so it cannot be replaced. Close the program that has it open.")


def write_parts(*models: list[Part], threads: int | None = None) -> None:
    """Several models go in one folder and in one pass, all or none. Their tensors must have the same shapes."""
    parts = [part for model in models for part in model]
    paths, size = [part.path for part in parts], total_size(parts)
    name = paths[0].name if len(models) == 1 else f"{len(models)} files"
    try:
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        atomic.remove_abandoned(paths[0].parent)  # they may be what fills the disk
        if size > (free := shutil.disk_usage(paths[0].parent).free):
            raise WriteError(
                f"{paths[0]}{', with the other mixes,' * (len(models) > 1)} needs {report.size(size)}, but its disk "
                f"has {report.size(free)} free. Make room, or write it elsewhere."
            )
        with (
            atomic.staged(paths) as temporary,
            report.progress(f"Writing {name}", size - sum(len(part.header) for part in parts)) as advance,
            contextlib.ExitStack() as stack,
        ):
            sinks = [_sink(model, dict(zip(paths, temporary, strict=True))) for model in models]
            for sink in sinks:
                next(stack.enter_context(contextlib.closing(sink)))

            def write(pieces: list[bytes]) -> None:
                for sink, piece in zip(sinks, pieces, strict=True):
                    if piece:
                        sink.send(piece)
                        advance(len(piece))

            tensors = [[tensor for part in model for tensor in part.tensors] for model in models]
            _stream(tensors, threads or system.default_threads(), write)
    except OSError as error:
        raise WriteError(f"Cannot write {paths[0]}: {error.strerror}. Make room, or write it elsewhere.") from None


def write_gguf(path: str | os.PathLike[str], metadata: Metadata, tensors: dict[str, Tensor]) -> None:
    write_parts(lay_out(Path(path), metadata, tensors))
