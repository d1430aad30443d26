import numpy as np
import pytest

from qcandle.jit import isa
from qcandle.jit.compiler import Kernel
from qcandle.quant import level_table
from qcandle.quant.formats import IQ4_NL, MXFP4


@Kernel
def nearest(k, table, as_code, /, count, *, values):
    with k.loop(0, count, k.lanes) as at:
        k.store(values + at * 4, level_table.nearest(k, table, k.load(values + at * 4, k.floats), as_code))


@pytest.mark.parametrize("format", [IQ4_NL, MXFP4], ids=str)
@pytest.mark.parametrize("as_code", [False, True])
def test_every_value_gets_its_nearest_level(format, as_code, instruction_set):
    levels = np.unique(format.table)
    midpoints = np.float32(levels[1:] + levels[:-1]) / 2
    edges = [midpoints, np.nextafter(midpoints, np.float32("inf")), [-np.inf, -1e30, 1e30, np.inf]]
    values = np.resize(np.concatenate([*edges, np.linspace(-1.3, 1.3, 4000) * levels.max()], dtype=np.float32), 4096)
    expected = levels[midpoints.searchsorted(values)].tolist()
    nearest(isa.current(), format.table, as_code)(len(values), values=values)
    assert values.tolist() == (list(map(format.table.index, expected)) if as_code else expected)
