"""Runs a test on each instruction set that this machine has, and on a stand-in for each kind of VNNI that it lacks.

A stand-in has the same lanes, tiles and input encoding, and builds the missing instructions from AVX2 ones.
`EXTENSIONS` differ from another set only in some products, so only the tests of those run on them.
"""

from dataclasses import replace

import pytest

from qcandle.jit import isa
from qcandle.jit.vector import F32, I8, I16, I32
from tests.support import amx

AVX2 = isa.ISAS["avx2"]
STAND_INS = [
    replace(missing, name=f"{missing.name}-stand-in", cpu=AVX2.cpu, features=AVX2.features)
    for missing in isa.ISAS.values()
    if missing.dot == "vnni" and missing not in isa.available() and AVX2 in isa.available()
]
_ALL = [*isa.available(), *STAND_INS]
EXTENSIONS = [each for each in _ALL if each.many != "vectors" or each.name.startswith("avx512vbmi")]


def _by_halves(k, name, kind, *operands):
    lanes = operands[0].type.lanes
    halves = [
        k.call(name, kind, *(x.pick(range(start, start + lanes // 2)) for x in operands)) for start in (0, lanes // 2)
    ]
    return k.join(*halves)


def _emulating(call):
    def emulate(k, name, result, *operands):
        if k.isa in STAND_INS and ("tile" in name or "tdp" in name):
            return amx.emulate(k, name.removeprefix("llvm.x86."), *operands)
        if k.isa not in STAND_INS or ".avx512." not in name:
            return call(k, name, result, *operands)
        if "pshuf" in name:
            return _by_halves(k, "llvm.x86.avx2.pshuf.b", I8.of(32), *operands)
        if "permvar.sf" in name:
            tables = (operands[0].view(I32).pick([*range(start, start + 8)] * 2) for start in (0, 8))
            low, high = (_by_halves(k, "llvm.x86.avx2.permd", I32.of(8), table, operands[1]) for table in tables)
            return (low ^ (low ^ high) & (operands[1] << 28).shift_signed(31)).view(F32)
        if "gather" in name:
            zeros, table, indices = k.constant(I32.of(8), 0), operands[1], operands[2]
            rest = k.constant(I32.of(8), -1), k.constant(I8, 4)
            halves = (indices.pick(range(start, start + 8)) for start in (0, 8))
            return k.join(*(k.call("llvm.x86.avx2.gather.d.d.256", zeros.type, zeros, table, x, *rest) for x in halves))
        if "pmaddw" in name:
            return _by_halves(k, "llvm.x86.avx2.pmadd.wd", I32.of(8), *operands)
        if "vpdpwssd" in name:
            return operands[0] + k.dot_words(*operands[1:])
        total, unsigned, signed = operands[0], operands[1].view(I16), operands[2].view(I16)
        for a, b in ((unsigned & 255, (signed << 8).shift_signed(8)), (unsigned >> 8, signed.shift_signed(8))):
            total += k.dot_words(a, b)
        return total

    return emulate


def use(choice, monkeypatch):
    if choice in STAND_INS:
        monkeypatch.setattr(isa, "current", lambda: choice)
        monkeypatch.setattr(isa.Machine, "pin", lambda k, x: x)  # no register here holds 16 lanes
        monkeypatch.setattr(isa.Machine, "call", _emulating(isa.Machine.call))
    else:
        monkeypatch.setenv("QCANDLE_ISA", choice.name)


@pytest.fixture(params=[each for each in _ALL if each not in EXTENSIONS], ids=lambda choice: choice.name)
def instruction_set(request, monkeypatch):
    use(request.param, monkeypatch)
    return request.param
