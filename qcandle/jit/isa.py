"""The instruction sets: how each is detected, and the few primitives that differ between them."""

import functools
import os
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from qcandle.base import system
from qcandle.base.errors import QcandleError
from qcandle.jit.vector import BOOL, F32, HALF, I8, I16, I32, Code, Operand, Value


@dataclass(frozen=True)
class Isa:
    name: str
    family: Literal["x86", "arm", "any"]
    lanes: int  # of 32 bits
    registers: int
    dot: Literal["vnni", "pairs", "sdot", "plain"]  # see `Machine.dot`
    cpu: str  # what LLVM compiles for; fixed, so that every machine gets the code that was tuned
    features: tuple[str, ...] = ()
    stream_level: int = 1  # the cache into which reads from main memory are prefetched
    few: int = 8  # up to this many tokens, weights are unpacked in registers; for more, once into scratch memory
    prefetch_inputs: bool = False  # products are so fast that the next tile's inputs would be late
    many: Literal["vectors", "winograd", "i8mm", "amx"] = "vectors"  # how several tokens are multiplied

    @property
    def byte_permutes(self) -> bool:
        """Whether one instruction looks up 128 bytes."""
        return "avx512vbmi" in self.features


_V3 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd")
_VNNI = Isa(
    "avx512vnni", "x86", 16, 32, "vnni", "x86-64-v4", (*_V4, "avx512vnni"), stream_level=2, few=16, prefetch_inputs=True
)
_VBMI = replace(_VNNI, name="avx512vbmi", features=(*_VNNI.features, "avx512vbmi"))
_NEON = Isa("neon", "arm", 4, 32, "sdot", "generic", ("dotprod",))

ISAS = {
    isa.name: isa
    for isa in (  # best first
        replace(_VBMI, name="zen4", features=(*_VBMI.features, "sse4a"), many="winograd"),  # only AMD has SSE4a
        _VBMI,
        # After the one that it extends, so only QCANDLE_ISA chooses it: it has not run on a processor that has it.
        replace(_VBMI, name="amx", features=(*_VBMI.features, "amx-tile", "amx-int8"), many="amx"),
        _VNNI,
        Isa("avx512", "x86", 16, 32, "pairs", "x86-64-v4", _V4),
        Isa("avxvnni", "x86", 8, 16, "vnni", "x86-64-v3", (*_V3, "avxvnni")),
        Isa("avx2", "x86", 8, 16, "pairs", "x86-64-v3", _V3),
        replace(_NEON, name="i8mm", features=("dotprod", "i8mm"), many="i8mm"),
        _NEON,
        Isa("generic", "any", 4, 16, "plain", "generic"),
    )
}

_FAMILIES = {"x86_64": "x86", "aarch64": "arm", "arm64": "arm"}  # by the first part of an LLVM triple


@functools.cache
def available() -> tuple[Isa, ...]:
    import llvmlite.binding as llvm

    # The process's own triple decides: `platform.machine()` says ARM64 to an emulated x64 Python on Windows.
    family = _FAMILIES.get(llvm.get_process_triple().partition("-")[0], "any")
    try:
        present = {name for name, on in llvm.get_host_cpu_features().items() if on}
    except RuntimeError:
        present = set()
    if family == "arm":
        present |= system.extra_arm_features()
    return tuple(isa for isa in ISAS.values() if isa.family in (family, "any") and present >= set(isa.features))


def current() -> Isa:
    """The best that this machine has, or the one that `QCANDLE_ISA` names."""
    name = os.environ.get("QCANDLE_ISA", "").strip().lower()
    if not name:
        return available()[0]
    if ISAS.get(name) not in available():
        names = ", ".join(isa.name for isa in available())
        raise QcandleError(f"QCANDLE_ISA is {name!r}, but this machine runs only: {names}.")
    if ISAS[name].many == "amx" and not system.request_amx():
        raise QcandleError("QCANDLE_ISA is 'amx', but the system does not grant it. It needs Linux 5.16 or later.")
    return ISAS[name]


_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits


class Machine(Code):
    """Code for one instruction set."""

    def __init__(self, isa: Isa, parameters: int) -> None:
        super().__init__(parameters)
        self.isa, self.lanes = isa, isa.lanes
        self.ints, self.floats = I32.of(isa.lanes), F32.of(isa.lanes)

    def zeros(self) -> Value:
        return self.constant(self.floats, 0)

    def lane_numbers(self) -> Value:
        return self.constant(self.ints, range(self.lanes))

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        a, b, c = self.unify(a, b, c)
        return a * b + c if self.isa.family == "any" else self.call(f"llvm.fma.{a.type.suffix}", a.type, a, b, c)

    def round(self, x: Value) -> Value:
        """The nearest integer, as a float, for |x| < 2 ** 22."""
        return x + _ROUNDER - _ROUNDER

    def round_to_int(self, x: Value) -> Value:
        return (x + _ROUNDER).view(I32) - 0x4B400000

    def exp(self, x: Value) -> Value:
        """Within 4e-7; exactly 1 at 0, and 0 below -87. It levels off at 88, and NaN stays NaN."""
        bounded = self.typed(x.type, 88.0).min(x)
        shifted = self.fma(bounded, 1.4426950408889634, _ROUNDER)
        twos = shifted - _ROUNDER
        rest = self.fma(twos, 2.12194440e-4, self.fma(twos, -0.693359375, bounded))
        series = self.typed(x.type, 1 / 720)
        for coefficient in (1 / 120, 1 / 24, 1 / 6, 0.5, 1.0, 1.0):
            series = self.fma(series, rest, coefficient)
        return (x < -87.0).where(0.0, series * (shifted.view(I32) + 127 << 23).view(F32))

    def log(self, x: Value) -> Value:
        """Within 3e-7, for positive normal numbers. NaN stays NaN."""
        twos = (x.view(I32) - 0x3F3504F3).shift_signed(23)  # leaves a factor between the roots of 1/2 and of 2
        rest = (x.view(I32) - (twos << 23)).view(F32)
        ratio = (rest - 1.0) / (rest + 1.0)
        series = self.typed(x.type, 2 / 9)
        for coefficient in (2 / 7, 2 / 5, 2 / 3, 2.0):
            series = self.fma(series, ratio * ratio, coefficient)
        return self.fma(twos.to(F32), 0.6931471805599453, series * ratio) + x * 0.0

    def from_half(self, bits: Value) -> Value:
        """float16, given as int16, to float32."""
        if self.isa.family != "any":
            return bits.view(HALF).to(F32)
        wide = bits.to(I32, unsigned=True)  # without the instruction LLVM would call a library that we lack
        moved = (wide & 0x7FFF) << 13
        size = (moved >= 0x7C00 << 13).where(moved | 0x7F800000, (moved.view(F32) * 2.0**112).view(I32))
        return (size | (wide & 0x8000) << 16).view(F32)

    def to_half(self, x: Value) -> Value:
        """float32 to the nearest float16, as int16."""
        if self.isa.family != "any":
            return x.to(HALF).view(I16)
        size = x.view(I32) & 0x7FFFFFFF
        normal = size - (112 << 23) + 0xFFF + (size >> 13 & 1) >> 13
        tiny = (size.view(F32) + 0.5).view(I32) - 0x3F000000
        bits = (size > 0x7F800000).where(0x7E00, (size < 113 << 23).where(tiny, normal.min(0x7C00)))
        return (bits | x.view(I32) >> 16 & 0x8000).to(I16)

    def dot(self, total: Value, codes: Value, values: Value) -> Value:
        """Adds to each lane the products of its four bytes of `codes` with its four signed bytes of `values`.

        `vnni` takes unsigned codes, and `sdot` and `plain` signed ones. `pairs` takes codes up to 128 and keeps two
        wrapping int16 sums per lane, which `dot_words` joins.
        """
        match self.isa.dot:
            case "vnni":  # in the operand types of older LLVM releases, which newer ones accept too
                return self.call(f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", self.ints, total, codes, values)
            case "pairs":
                name = "avx2.pmadd.ub.sw" if self.lanes == 8 else "avx512.pmaddubs.w.512"
                pairs = self.call(f"llvm.x86.{name}", I16.of(2 * self.lanes), codes.view(I8), values.view(I8))
                return (total.view(I16) + pairs).view(I32)
            case "sdot":
                return self.call(
                    "llvm.aarch64.neon.sdot.v4i32.v16i8", self.ints, total, codes.view(I8), values.view(I8)
                )
        a, b = codes.view(I16), values.view(I16)
        pairs = (a << 8).shift_signed(8) * (b << 8).shift_signed(8) + a.shift_signed(8) * b.shift_signed(8)
        return total + self.join_pairs(pairs.view(I32))

    def signed_pairs(self, codes: Value, values: Value) -> Value:
        """What `pairs` gives for signed codes: the signs move to `values`."""
        a, b = codes.view(I8), values.view(I8)
        moved = self.call("llvm.x86.avx2.psign.b", a.type, b, a) if self.lanes == 8 else (a < 0).where(-b, b)
        return self.dot(self.constant(self.ints, 0), abs(a).view(I32), moved.view(I32))

    def join_pairs(self, pairs: Value) -> Value:
        """The sum of each lane's two int16."""
        return self.dot_words(pairs, self.constant(self.ints, 0x10001))

    def dot_two_by_two(self, total: Value, a: Value, b: Value) -> Value:
        """Adds the 2 x 2 dot products of two rows of eight signed bytes in `a` with two in `b`."""
        return self.call("llvm.aarch64.neon.smmla.v4i32.v16i8", self.ints, total, a.view(I8), b.view(I8))

    def dot_words(self, a: Value, b: Value) -> Value:
        """In each lane, the sum of the products of two int16 pairs."""
        if self.isa.family == "x86":
            name = "avx2.pmadd.wd" if self.lanes == 8 else "avx512.pmaddw.d.512"
            return self.call(f"llvm.x86.{name}", self.ints, a.view(I16), b.view(I16))
        products = a.view(I16).to(I32) * b.view(I16).to(I32)
        return products.pick(range(0, 2 * self.lanes, 2)) + products.pick(range(1, 2 * self.lanes, 2))

    def add_dot_words(self, total: Value, a: Value, b: Value) -> Value:
        if self.isa.dot == "vnni":
            return self.call(f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}", self.ints, total, a, b)
        return total + self.dot_words(a, b)

    def lookup(self, table: tuple[int, ...], indices: Value) -> Value:
        """Replaces each byte by its entry in a table of at most 16; or with `byte_permutes` of 64, by its low bits."""
        kind, index = I8.of(4 * self.lanes), indices.view(I8)
        if len(table) == 64:
            return self.call("llvm.x86.avx512.permvar.qi.512", kind, self.constant(kind, table), index).view(I32)
        entries = self.constant(kind, (table + (0,) * 16)[:16] * (self.lanes // 4))
        if self.isa.family == "x86":
            name = "avx2.pshuf.b" if self.lanes == 8 else "avx512.pshuf.b.512"
            return self.call(f"llvm.x86.{name}", kind, entries, index).view(I32)
        if self.isa.family == "arm":
            return self.call("llvm.aarch64.neon.tbl1.v16i8", kind, entries, index).view(I32)
        result = self.constant(kind, 0)
        for code, entry in enumerate(table):
            result = result | index.equals(code).to(I8) & entry
        return result.view(I32)

    def lookup_float(self, table: tuple[int, ...], indices: Value) -> Value:
        """Each lane's entry in a table of 16 signed bytes, as a float."""
        if self.lanes == 16:
            return self.call("llvm.x86.avx512.permvar.sf.512", self.floats, self.constant(self.floats, table), indices)
        if self.isa.family == "any":
            return self.gather(np.array(table, np.float32).view(np.uint32), indices).view(F32)
        return self.lookup(table, indices << 24).shift_signed(24).to(F32)

    def look_up_bytes(self, table: np.ndarray, indices: list[tuple[Value, Value | None]]) -> list[Value]:
        """An entry for each byte, from vectors of the indices' low and high bytes. Needs `byte_permutes`."""
        kind, address = I8.of(64), self.data(table.astype(np.uint8).tobytes())

        def lower_half(low: Value, high: Value | None, size: int) -> Value:
            return low.view(I8) >= 0 if high is None or size == 256 else (high.view(I8) & size // 512).equals(0)

        def part(start: int, size: int) -> list[Value]:
            if size == 128:
                first, second = (self.load(address + start + offset, kind) for offset in (0, 64))
                name = "llvm.x86.avx512.vpermi2var.qi.512"
                return [self.call(name, kind, first, low.view(I8), second) for low, _ in indices]
            halves = zip(indices, part(start, size // 2), part(start + size // 2, size // 2), strict=True)
            return [self.pin(lower_half(*index, size).where(lower, upper)) for index, lower, upper in halves]

        return [entries.view(I32) for entries in part(0, len(table))]

    def gather(self, table: np.ndarray, indices: Value) -> Value:
        """Each lane's 32-bit entry."""
        start = self.pointer(self.data(table.astype("<u4").tobytes()))
        if self.isa.family != "x86":
            places = (
                self.emit(start.type, f"getelementptr i32, {start}, {indices[lane]}") for lane in range(self.lanes)
            )
            return self.vector([self.emit(I32, f"load i32, {place}") for place in places])
        name, mask = (
            ("avx2.gather.d.d.256", self.ints) if self.lanes == 8 else ("avx512.mask.gather.dpi.512", BOOL.of(16))
        )
        scale = self.constant(I8 if self.lanes == 8 else I32, 4)
        return self.call(
            f"llvm.x86.{name}", self.ints, self.constant(self.ints, 0), start, indices, self.constant(mask, -1), scale
        )

    def pin(self, x: Value) -> Value:
        """The same vector, computed here and now. Left alone, LLVM regroups integer sums until registers run out."""
        if self.isa.family == "any":
            return x
        register = "v" if self.isa.family == "x86" else "w"
        return self.emit(x.type, f'call {x.type} asm sideeffect "", "={register},0"({x})')

    def pause(self) -> None:
        """A hint inside a spin loop."""
        if self.isa.family == "x86":
            self.call("llvm.x86.sse2.pause", None)
        elif self.isa.family == "arm":
            self.call("llvm.aarch64.isb", None, self.constant(I32, 15))
