"""The guard pages catch a kernel that is one byte out."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from qcandle.base import system
from qcandle.jit import isa
from qcandle.jit.compiler import Kernel
from qcandle.jit.vector import I8
from tests.support.guard_pages import guarded

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems report a fault in other ways")

SIZE = 100
BUFFERS = {"allocated": lambda: system.allocate(SIZE), "numpy": lambda: np.zeros(SIZE, np.uint8)}


@Kernel
def copy_byte(k, /, buffer, source, target):
    k.store(buffer + target, k.load(buffer + source, I8))


def copy_within(kind, source, target):
    with guarded():
        buffer = BUFFERS[kind]()
        buffer[0] = 7
        copy_byte(isa.current())(buffer, source, target)
        return buffer.tolist()


@pytest.mark.parametrize("kind", BUFFERS)
def test_the_first_and_last_bytes_are_in_bounds(kind):
    assert copy_within(kind, 0, SIZE - 1) == [7, *[0] * (SIZE - 2), 7]


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize(("source", "target"), [(SIZE, 0), (0, SIZE)], ids=["read", "write"])
def test_the_byte_after_the_end_is_a_segmentation_fault(kind, source, target):
    program = (
        "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        f"from tests.harness.test_guard_pages import copy_within; copy_within({kind!r}, {source}, {target})"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2]).returncode == -signal.SIGSEGV


@pytest.mark.parametrize("kind", BUFFERS)
def test_a_write_before_the_start_is_reported(kind):
    with pytest.raises(AssertionError, match="before the start"):
        copy_within(kind, 0, -1)
