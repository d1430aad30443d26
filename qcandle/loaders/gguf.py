"""GGUF versions 1 to 3, whole or split into parts."""

import os
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.loaders import binary
from qcandle.loaders.model_file import Metadata, ModelFile
from qcandle.quant import formats
from qcandle.quant.tensor import Tensor

MAGIC = b"GGUF"
ALIGNMENT = 32
STRING, ARRAY = 8, 9
NUMBERS = {
    kind: np.dtype(code)
    for kind, code in enumerate(("u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", None, None, "u8", "i8", "f8"))
    if code
}
PLAIN = (np.dtype("u4"), np.dtype("f4"), np.dtype("?"))
"""Scalars of these types are Python's int, float and bool. The others stay numpy scalars, and so keep their type."""

PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")

OLLAMA_MXFP4 = formats.Format("MXFP4 (Ollama)", 4, 32, 17)
"""In Ollama's first gpt-oss files, under the number of a withdrawn type. Its codes are in another order."""

_WITHDRAWN = {4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
_WITHDRAWN |= {36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8"}


def part_name(stem: str, index: int, count: int) -> str:
    return f"{stem}-{index + 1:05d}-of-{count:05d}.gguf"


def parts(path: Path) -> list[Path]:
    """Every part of the split file that `path` is named as a part of, or else only itself."""
    if not (match := PART.fullmatch(path.name)):
        return [path]
    return [path.with_name(part_name(match[1], index, int(match[3]))) for index in range(int(match[3]))]


def tensor_format(id: int) -> formats.Format:
    """A type of unknown size gets size 0: its tensors can be listed and nothing else."""
    return formats.by_id(id) or formats.Format(_WITHDRAWN.get(id, f"#{id}"), id, 1, 0)


class _Header(binary.Reader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if self.data[:4] != MAGIC:
            raise QcandleError(f"{path} is not a GGUF file: it starts with {self.data[:4]!r}. Give a .gguf file.")
        _, version = self.unpack("4sI", "the header")
        if version in (1 << 24, 2 << 24, 3 << 24):
            raise QcandleError(
                f"{path} is a big-endian GGUF file. Use a little-endian one, or run `gguf-convert-endian FILE little`."
            )
        if version not in (1, 2, 3):
            raise QcandleError(f"{path} has GGUF version {version}; versions 1 to 3 are supported. Update qcandle.")
        self.count = "I" if version == 1 else "Q"
        self.items = 0

    def contents(self) -> tuple[Metadata, dict[str, Tensor]]:
        tensor_count, key_count = self.unpack(2 * self.count, "the header")
        metadata = self.metadata(key_count)
        alignment, architecture = metadata.get("general.alignment", ALIGNMENT), metadata.get("general.architecture")
        return metadata, self.tensors(tensor_count, alignment, architecture)

    def text(self, limit: int, what: str) -> str:
        return self.sized(self.count, limit, what).decode(errors="surrogateescape")

    def value(self, kind: int, what: str, depth: int = 0) -> Any:
        if kind == STRING:
            return self.text(binary.MAX_STRING, what)
        if kind != ARRAY:
            number = self.numbers(kind, 1, what)[0]
            return number.item() if number.dtype in PLAIN else number
        kind, count = self.unpack("I" + self.count, what)
        if kind not in (STRING, ARRAY):
            return self.numbers(kind, count, what)
        self.require(self.position + 4 * count, what)
        self.items = self.limited(self.items + count, binary.MAX_ITEMS, f"the number of array items up to {what}")
        self.limited(depth + 1, binary.MAX_NESTING, f"the nesting of {what}")
        items: list[Any] = []
        while len(items) < count:
            if kind == STRING and self.count == "Q":
                items += self.short_strings(count - len(items))
            items += [self.value(kind, what, depth + 1) for _ in range(min(16, count - len(items)))]
        return items

    def numbers(self, kind: int, count: int, what: str) -> np.ndarray:
        if kind not in NUMBERS:
            raise self.damaged(f"{what} has the unknown value type {kind}")
        return self.array(NUMBERS[kind], count, what)

    def short_strings(self, most: int) -> list[str]:
        """As many of the next strings as have 1 to 255 bytes and no NUL, decoded at once: a vocabulary is mostly such.

        Each follows one byte of length and seven zeros, so the zeros show where they start.
        """
        window = np.frombuffer(self.data, np.uint8, min(self.left, 1 << 15, 32 * most), self.position).copy()
        zeros = np.flatnonzero(window == 0)
        last_zeros = zeros[6::7][: most + 1]
        starts = zeros[::7][: len(last_zeros)] - 1
        if len(starts) < 2 or starts[0] != 0:
            return []
        chained = (last_zeros == starts + 7)[:-1] & ((starts + 8 + window[starts])[:-1] == starts[1:])
        count = len(chained) if chained.all() else int(chained.argmin())
        window[starts[:count]] = 0
        self.position += int(starts[count])
        return window[: starts[count]].tobytes().decode(errors="surrogateescape").split("\0" * 8)[1:]

    def metadata(self, count: int) -> Metadata:
        metadata: Metadata = {}
        for _ in range(self.limited(count, binary.MAX_KEYS, "the number of keys")):
            key = self.text(binary.MAX_NAME, "a key")
            if key in metadata:
                raise self.damaged(f"the key {key!r} appears twice")
            metadata[key] = self.value(self.unpack("I", f"key {key!r}")[0], f"key {key!r}")
        return metadata

    def tensors(self, count: int, alignment: Any, architecture: Any) -> dict[str, Tensor]:
        if not isinstance(alignment, int | np.integer) or alignment < 1:
            raise self.damaged(f"general.alignment is {alignment!s:.40}, but must be a positive integer")
        entries = {}
        for _ in range(self.limited(count, binary.MAX_TENSORS, "the number of tensors")):
            name = self.text(binary.MAX_NAME, "a tensor's name")
            what = f"tensor {name!r}"
            rank = self.limited(self.unpack("I", what)[0], binary.MAX_DIMENSIONS, f"the rank of {what}")
            *shape, id, offset = self.unpack(f"{rank}{self.count}IQ", what)
            if name in entries:
                raise self.damaged(f"{what} appears twice")
            if offset % int(alignment):
                raise self.damaged(f"{what} is at offset {offset:,}, which is not a multiple of {alignment}")
            format = OLLAMA_MXFP4 if id == OLLAMA_MXFP4.id and str(architecture) == "gptoss" else tensor_format(id)
            entries[name] = (format, shape[::-1] or [1], offset)
        start = self.position + -self.position % int(alignment)
        tensors = {name: self.tensor(name, kind, shape, start + at) for name, (kind, shape, at) in entries.items()}
        for (offset, name), (following, other) in pairwise(sorted((entry[2], n) for n, entry in entries.items())):
            if offset + tensors[name].nbytes > following:
                raise self.damaged(f"the tensors {name!r} and {other!r} overlap")
        return tensors


def header_size(path: Path) -> int:
    """The bytes before the tensors' data."""
    header = _Header(path)
    header.contents()
    return header.position


def _read_part(path: Path) -> tuple[ModelFile, tuple[int, ...]]:
    """One file, and the values of its split keys."""
    header = _Header(path)
    metadata, tensors = header.contents()
    split = [metadata.pop(key, 0) for key in SPLIT_KEYS]
    if not all(isinstance(value, int | np.integer) for value in split):
        raise header.damaged("its split keys are not integers")
    return ModelFile(str(path), metadata, tensors), tuple(map(int, split))


def read_gguf(path: str | os.PathLike[str]) -> ModelFile:
    """Any part of a split file gives the whole model."""
    given, (_, count, total) = _read_part(Path(path))
    if count <= 1:
        return given
    paths = parts(Path(path))
    if len(paths) != count:
        raise QcandleError(f"{path} is one of {count} parts. Give them their names, like {part_name('x', 0, count)}.")
    if missing := [part for part in paths if not part.exists()]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise QcandleError(f"A split model lacks its part {missing[0]}{others}. Put all {count} parts in one folder.")
    whole = ModelFile(given.name, {}, {})
    for index, part in enumerate(paths):
        file, split = _read_part(part)
        if split != (index, count, total) or whole.tensors.keys() & file.tensors.keys():
            raise QcandleError(f"{part} is not part {index + 1} of the same model as {path}. Download it again.")
        whole.metadata = file.metadata | whole.metadata
        whole.tensors |= file.tensors
    if len(whole.tensors) != total:
        raise QcandleError(f"The parts of {path} hold {len(whole.tensors)} of {total} tensors. Download them again.")
    return whole
