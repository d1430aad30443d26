import sys
from pathlib import Path

import numpy as np
import pytest

import qcandle
from qcandle import QcandleError
from qcandle.base import sources
from qcandle.jit import compiler, isa
from qcandle.jit.compiler import Kernel
from qcandle.jit.vector import I16
from qcandle.kernels.cpu import product
from qcandle.quant.formats import IQ4_XS, Q4_K, Q8_0


@Kernel
def apply(k, name, /, source, target, count):
    with k.loop(0, count, k.lanes) as index:
        if name == "from_half":
            k.store(target + index * 4, k.from_half(k.load(source + index * 2, I16.of(k.lanes))))
        else:
            result = getattr(k, name)(k.load(source + index * 4, k.floats))
            k.store(target + index * (result.type.bits // 8), result)


def applied(name, values, kind):
    results = np.empty(len(values), kind)
    apply(isa.current(), name)(values, results, len(values))
    return results


def test_float16_conversions_match_numpy(instruction_set):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert np.array_equal(applied("from_half", halves, np.float32), halves.astype(np.float32), equal_nan=True)
    floats = np.random.default_rng(0).integers(0, 1 << 32, 1 << 18, np.uint32).view(np.float32)
    ties = (halves[:0x7C00].astype(np.float32) + halves[1:0x7C01].astype(np.float32)) / 2
    with np.errstate(all="ignore"):
        for values in (floats, ties):
            assert np.array_equal(applied("to_half", values, np.float16), values.astype(np.float16), equal_nan=True)


def test_exp(instruction_set):
    values = np.linspace(-86.9, 87.9, 4096, dtype=np.float32)
    assert np.abs(applied("exp", values, np.float32) / np.exp(values.astype(float)) - 1).max() < 4e-7
    edges = applied("exp", np.float32([0, -88, -np.inf, np.nan] * 4), np.float32)
    assert np.array_equal(edges[:4], [1, 0, 0, np.nan], equal_nan=True)


DOT_PRODUCTS = {
    "amx": "tdpbsud",
    "avx512vnni": "vpdpbusd\t%zmm",
    "avx512": "vpmaddubsw\t%zmm",
    "avxvnni": "{vex}\tvpdpbusd\t%ymm",
    "avx2": "vpmaddubsw",
    "i8mm": "smmla",
    "neon": "sdot",
}


@pytest.mark.parametrize("name", [name for name in DOT_PRODUCTS if isa.ISAS[name].family == isa.available()[0].family])
def test_each_instruction_set_of_this_family_compiles_to_its_dot_product(name):
    for format in (Q4_K, Q8_0, IQ4_XS):
        module, machine = product.strip_product.module(isa.ISAS[name], (format, "many"))
        assert DOT_PRODUCTS[name] in machine.emit_assembly(module)


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Counts compilations. Each use of the kernel is as in a new process."""
    count, compile = [], Kernel._compile
    monkeypatch.setenv("QCANDLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Kernel, "_compile", lambda *arguments: count.append(1) or compile(*arguments))

    def use():
        monkeypatch.setattr(compiler, "_loaded", {})
        assert applied("round", np.float32([1.4, 2.6] * 8), np.float32)[:2].tolist() == [1, 3]
        return len(count)

    return use


def test_machine_code_is_cached_and_damage_only_costs_time(compilations, tmp_path):
    assert (compilations(), compilations()) == (1, 1)
    (entry,) = (tmp_path / "cache" / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert (compilations(), compilations()) == (2, 2)


def test_a_cache_that_cannot_be_written_only_costs_time(compilations, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert (compilations(), compilations()) == (1, 2)


def test_the_key_of_machine_code_covers_every_file_that_builds_it():
    ran = set()
    sys.setprofile(lambda frame, *_: ran.add(Path(frame.f_code.co_filename)))
    try:
        product.strip_product.module(isa.ISAS["generic"], (Q4_K, "many"))
    finally:
        sys.setprofile(None)
    covered = sources.imported_files(Path(product.__file__), Path(compiler.__file__))
    ours = {path for path in ran if Path(qcandle.__file__).parent in path.parents}
    assert len(ours) > 5 and ours <= covered
    assert not any("server" in path.parts for path in covered)


def test_an_absent_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("QCANDLE_ISA", "sparc")
    with pytest.raises(QcandleError, match=r"sparc.*generic"):
        isa.current()
