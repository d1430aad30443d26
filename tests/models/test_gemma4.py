"""What Gemma 4's shared caches and per-layer embeddings mean for memory, work and calibration."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from qcandle import models
from qcandle.base.errors import QcandleError
from qcandle.calibration import budget, sensitivity, stream, workers
from qcandle.calibration.named_program import named_program
from qcandle.calibration.samples import of_tokens
from qcandle.converter.checkpoint import from_checkpoint
from qcandle.kernels.reference import stateless
from qcandle.quant.formats import Q4_0, Q8_0
from qcandle.runtime.devices import create_engine
from qcandle.runtime.engine import Feed
from qcandle.runtime.sequence import Sequence
from tests.support import tiny
from tests.support.oracles import relative_error

TABLE = "per_layer_token_embd.weight"


def test_only_the_tokens_rows_of_the_per_layer_table_are_read():
    file, rows = tiny.tiny_model("gemma4", "Q8_0"), []
    table = file.tensors[TABLE]
    file.tensors[TABLE] = replace(table, read=lambda *span: rows.extend(range(*span)) or table.read(*span))
    tiny.logits(file, [5, 200, 7], "cpu")
    assert rows == [5, 200, 7]


def test_a_prompt_skips_the_layers_that_share_a_cache_and_gets_the_same_bits():
    program, context = models.build(tiny.tiny_model("gemma4", "Q8_0", layers=5))
    assert len(program.states) == 2
    assert all(op.outs[0].selected for op in program.ops if op.layer > 1)
    whole = create_engine(program, context, device="cpu", threads=1).logits(tiny.TOKENS * 3)
    engine, sequence = create_engine(program, context, device="cpu", threads=3), Sequence()
    _, last = engine.step([Feed(Sequence(), [7, 8, 9]), Feed(sequence, (tiny.TOKENS * 3)[:-1], 2)])
    assert np.array_equal(np.vstack([last, *engine.step([Feed(sequence, tiny.TOKENS[-1:])])]), whole[-3:])


def test_calibration_runs_the_layers_that_share_a_cache():
    file, seen = tiny.tiny_model("gemma4", layers=5), []
    program, _ = named_program(file)
    with workers.start(1) as pool:
        stream.observe(program, of_tokens([tiny.TOKENS]), pool, lambda pieces, x: seen.append(x), lambda share: None)
    assert relative_error(stateless.project(seen[-1], program.ops[-1].projections[0], {}), tiny.logits(file)) < 5e-3


def test_a_size_budget_knows_what_the_per_layer_table_costs():
    file = tiny.tiny_model("gemma4", layers=1)
    choices = {TABLE: budget.choices(file, ())[TABLE]}
    with workers.start(1) as pool:
        costs = sensitivity.measure(file, choices, of_tokens([tiny.TOKENS]), 0, pool)[TABLE]
    assert costs[Q4_0] > 50 * costs[Q8_0] > 0


def test_each_kind_of_layer_needs_a_cache():
    with pytest.raises(QcandleError, match="shared_kv_layers leaves the global layers with no cache"):
        tiny.tiny_model("gemma4", settings={"attention.shared_kv_layers": 1})


def test_values_that_the_config_promises_must_be_there(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("gemma4-experts")[0], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attention_k_eq_v": False}))
    with pytest.raises(QcandleError, match=r"layers\.2\.self_attn\.v_proj\.weight is missing"):
        from_checkpoint(folder)
