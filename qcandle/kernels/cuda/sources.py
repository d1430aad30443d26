"""Assembles a specialized CUDA source, and packs a kernel's arguments."""

import functools
import re
import struct
from pathlib import Path
from typing import Any

from qcandle.kernels.cuda import expressions
from qcandle.kernels.cuda.formats import struct_body
from qcandle.kernels.gpu.source import KernelSource

OPTIONS = ("--std=c++17",)


@functools.cache
def read(name: str) -> str:
    """With the files that it includes."""
    return re.sub(r'#include "(.+)"', lambda match: read(match[1]), (Path(__file__).parent / name).read_text())


class Source(KernelSource):
    suffix = ".cu"

    def text(self, platform: str | None = None) -> str:
        parts = [f"#define {name} {int(value)}" for name, value in self.constants]
        parts += [platform or read("platform.cuh"), read("common.cuh"), read("slab.cuh")]
        parts += [f"struct {format.name} {{\n{struct_body(format)}\n}};" for format in dict.fromkeys(self.formats)]
        parts += [f"typedef {format.name} F{index};" for index, format in enumerate((self.formats * 3)[:3])]
        parts += [expressions.struct(f"E{index}", each) for index, each in enumerate((self.expressions * 3)[:3])]
        return "\n".join([*parts, self.body()])

    def body(self) -> str:
        return read(self.file)


@functools.cache
def _fields(file: str, kernel: str) -> list[str]:
    alias = re.search(rf"typedef (\w+)_arguments {kernel}_arguments;", read(file))
    body = read(file).split(f"struct {alias[1] if alias else kernel}_arguments {{")[1].split("};")[0]
    return re.findall(r"(\w+)(?:\[\d+\])?;", re.sub("//.*", "", body))


def _pack(value: Any) -> bytes:
    if isinstance(value, list | tuple):
        return b"".join(map(_pack, value))
    return (
        struct.pack("d", value) if isinstance(value, float) else struct.pack("q", getattr(value, "address", value) or 0)
    )


def pack_arguments(source: Source, kernel: str, arguments: dict[str, Any]) -> bytes:
    """A `Real` must be given as a float, an array of structs as nested lists, and a null pointer as None."""
    names = _fields(source.file, kernel)
    assert arguments.keys() == set(names), (kernel, set(names) ^ arguments.keys())
    return _pack([arguments[name] for name in names])
