import platform

import llvmlite.binding as llvm
import pytest

from qcandle.base import system
from qcandle.base.errors import QcandleError
from qcandle.jit import isa


@pytest.mark.parametrize(
    ("triple", "features", "best"),
    [
        ("x86_64-pc-windows-msvc", isa.ISAS["avx2"].features, "avx2"),
        ("x86_64-pc-windows-msvc", isa.ISAS["zen4"].features, "zen4"),
        ("x86_64-pc-windows-msvc", isa.ISAS["amx"].features, "avx512vbmi"),  # only QCANDLE_ISA chooses AMX
        ("aarch64-unknown-linux-gnu", ("i8mm",), "i8mm"),
        ("x86_64-pc-windows-msvc", ("sse4.2",), "generic"),
        ("aarch64-pc-windows-msvc", (), "neon"),
        ("arm64-apple-darwin24.0.0", (), "neon"),
        ("armv7l-unknown-linux-gnueabihf", ("dotprod",), "generic"),
    ],
)
def test_the_process_decides_on_an_arm_computer(monkeypatch, triple, features, best):
    monkeypatch.setattr(platform, "machine", lambda: "ARM64")
    monkeypatch.setattr(system, "extra_arm_features", lambda: {"dotprod"})
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: dict.fromkeys(features, True))
    assert isa.available.__wrapped__()[0].name == best


def test_amx_needs_the_systems_consent(monkeypatch):
    monkeypatch.setattr(isa, "available", lambda: (isa.ISAS["amx"],))
    monkeypatch.setattr(system, "request_amx", lambda: False)
    monkeypatch.setenv("QCANDLE_ISA", "amx")
    with pytest.raises(QcandleError, match="does not grant"):
        isa.current()
