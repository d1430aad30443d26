"""What is particular to bidirectional programs."""

import numpy as np
import pytest

from qcandle import models
from qcandle.kernels.cpu import CpuBackend
from qcandle.kernels.offload import SplitBackend
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence
from tests.support import tiny

TEXTS = [tiny.TOKENS * 3, tiny.TOKENS[:1], tiny.TOKENS[:70]]  # the first is longer than a segment and a bias's reach


@pytest.mark.parametrize("architecture", ["mpnet", "gemma-embedding"])
def test_layers_share_one_cache_and_give_the_same_bits_alone_packed_or_on_two_backends(architecture):
    file = tiny.tiny_model(architecture, layers=3, window=24 * (architecture != "mpnet"))
    program, context = models.build(file, program="encoder")
    assert len(program.states) == 1 and program.split_points() == [1, 2]
    parts = [CpuBackend(part, threads=2, max_tokens=context) for part in program.split(1)]
    engine = Engine(program, SplitBackend(program, parts), context)
    packed = engine.step([Feed(Sequence(), ids, len(ids)) for ids in TEXTS])
    engine.close()
    for ids, hidden in zip(TEXTS, packed, strict=True):
        assert np.array_equal(hidden, tiny.logits(file, ids, "cpu"))
        assert hidden == pytest.approx(tiny.logits(file, ids), abs=0.02)
