"""Intel's AMX: eight tile registers of up to 16 rows of 64 bytes. This has run only on a stand-in for them."""

import contextlib
import struct
from collections.abc import Iterator

from qcandle.jit.vector import I8, I64, Code, Value

ROWS, ROW_BYTES = 16, 64


class Tiles:
    """Multiplies 16 rows of `depth` signed bytes by 16 columns of unsigned ones, which come four to a lane."""

    _SUMS, _LEFT, _RIGHT = range(4), range(4, 6), range(6, 8)  # each takes turns, since tiles are not renamed

    def __init__(self, k: Code) -> None:
        self._k, self._lefts, self._products = k, 0, 0

    @contextlib.contextmanager
    def configured(self, depth: int) -> Iterator[None]:
        widths, rows = [ROW_BYTES] * 4 + [depth] * 2 + [ROW_BYTES] * 2, [ROWS] * 6 + [depth // 4] * 2
        self._call("ldtilecfg", self._k.pointer(self._k.data(struct.pack("<B15x8H16x8B8x", 1, *widths, *rows))))
        yield
        self._call("tilerelease")

    def multiply(self, left: Value, stride: int, rights: list[tuple[Value, Value]]) -> None:
        """Each of `rights` is the address of an operand, and that of its int32 [16, 16] product with `left`."""
        a, self._lefts = self._LEFT[self._lefts % 2], self._lefts + 1
        self._move("tileloadd64", a, left, stride)
        for right, out in rights:
            sums, b = self._SUMS[self._products % 4], self._RIGHT[self._products % 2]
            self._products += 1
            self._call("tilezero", sums)
            self._move("tileloadd64", b, right, ROW_BYTES)
            self._call("tdpbsud", sums, a, b)
            self._move("tilestored64", sums, out, ROW_BYTES)

    def _move(self, name: str, tile: int, address: Value, stride: int) -> None:
        self._call(name, tile, self._k.pointer(address), self._k.constant(I64, stride))

    def _call(self, name: str, *operands: int | Value) -> None:
        self._k.call(f"llvm.x86.{name}", None, *(self._k.typed(I8, operand) for operand in operands))
