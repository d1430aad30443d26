"""The settings of the attention that the families share."""

from dataclasses import replace

import numpy as np
import pytest

from qcandle.base.errors import QcandleError
from qcandle.calibration import attention, stream, workers
from qcandle.calibration.named_program import named_program
from qcandle.calibration.samples import of_tokens
from tests.support.tiny import TOKENS, logits, tiny_model


def with_counts(file, heads, kv_heads):
    counts = {"qwen35.attention.head_count": heads, "qwen35.attention.head_count_kv": kv_heads}
    return replace(file, metadata=file.metadata | counts)


@pytest.mark.parametrize("heads", [8, np.array([8] * 4), np.array([0, 8] * 2)])
def test_head_counts_for_each_layer(heads):
    file = tiny_model("qwen35", layers=4)
    assert np.array_equal(logits(with_counts(file, heads, np.array([0, 2] * 2))), logits(file))


@pytest.mark.parametrize("kv_heads", [[0, 0, 0, 0], [0, 2, 0, 4]])
def test_layers_with_attention_need_one_head_count(kv_heads):
    with pytest.raises(QcandleError, match="should have one head count"):
        logits(with_counts(tiny_model("qwen35", layers=4), 8, np.array(kv_heads)))


def test_calibration_sees_through_a_scale_of_the_queries():
    program, _ = named_program(tiny_model("mistral3", layers=1))
    qkv = next(op for op in program.ops if op.layer == 0 and op.matrices)
    with workers.start(1) as pool:
        values = stream.Stream(program, of_tokens([TOKENS]), pool)
        for op in program.ops[: program.ops.index(qkv) + 1]:
            values.run(op)
        assert len(attention.measure(qkv, program, values, pool)) == 3
