"""CUDA's fast paths against the numpy backend. They are run as those of cuda_cases.py are."""

import copy

import numpy as np
import pytest

from qcandle.kernels.backend import SHORTLIST, Batch, Span
from qcandle.kernels.cuda import CudaBackend, paths
from qcandle.kernels.reference import ReferenceBackend
from qcandle.program.functions import sigmoid
from qcandle.program.graph import Graph
from qcandle.program.ops import Dense
from qcandle.quant.formats import F32, FORMATS, Q4_0, Q4_K, Q6_K, Q8_0
from qcandle.quant.tensor import Tensor
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence
from tests.kernels import cuda_cases
from tests.kernels.cuda_cases import ON_GPU
from tests.kernels.gpu_cases import Target
from tests.support import programs
from tests.support.blocks import random_tensor
from tests.support.oracles import relative_error

# Between them: groups of 16 and 32, a minimum, a zero, signed codes, and slabs that end in single words.
QUANTIZED = [each for each in FORMATS.values() if each.block > 1] if ON_GPU else [Q4_K, Q6_K, Q8_0]
ATTENTIONS = [name for name in programs.ATTENTIONS if "latent" not in name and (ON_GPU or name != "one kv head")]


@pytest.fixture
def using():
    """Gives a target with only these paths. With one processor, small matrices get the widest tiles."""
    expected, launched = [], set()

    def target(*names, launches, processors=16):
        def launcher(source, kernel, *rest):
            launched.add(kernel)
            return type(device).launcher(device, source, kernel, *rest)

        device = copy.copy(cuda_cases.device())
        device.paths, device.processors, device.launcher = frozenset(names), processors, launcher
        expected.append(launches)
        return Target(CudaBackend, device, ON_GPU)

    yield target
    assert launched >= set(expected)


@pytest.mark.parametrize("format", QUANTIZED, ids=str)
def test_product_of_a_batch(using, format):
    using("batches", launches="matmul").check(programs.product(format), [9, 41], 1e-3, tokens=list(range(50)))


@pytest.mark.parametrize("format", QUANTIZED if ON_GPU else [Q4_K], ids=str)
@pytest.mark.parametrize("tokens", [5, 50, 135])
def test_product_in_the_other_tiles(using, format, tokens):
    gpu = using("batches", "prompts", launches="matmul", processors=1)
    gpu.check(programs.product(format, random_tensor(format, (205, programs.columns_for(format)))), [tokens], 1e-3)


@pytest.mark.parametrize(("tokens", "processors"), [(20, 16), (70, 1)])
def test_products_of_several_matrices_with_epilogues(using, tokens, processors):
    """A gated pair, three that share a launch, and one of floats. The inputs are beyond float16's range."""
    g, random = Graph(), np.random.default_rng(0)
    x = g.embed(random_tensor(F32, (programs.VOCABULARY, 288)), 1e7)
    layers = [
        Dense(random_tensor(format, (rows, 288), seed), *np.float32(random.normal(0, [[1], [1e-6]], (2, rows))))
        for seed, (format, rows) in enumerate([(Q4_0, 77), (Q4_0, 77), (Q4_0, 45), (Q4_0, 135), (Q4_0, 8), (F32, 5)])
    ]
    gate, up, a, b, c, d = g.linears(x, *layers)
    other = g.embed(random_tensor(F32, (programs.VOCABULARY, 135), 1), 9.0)
    parts = [sigmoid(gate) * up, a, b * other, c + 1.0, d]
    while len(parts) > 1:
        parts[-2:] = [g.concatenate(*parts[-2:])]
    gpu = using("batches", "prompts", launches="matmul", processors=processors)
    gpu.check(g.finish(out=parts[0]), [tokens], 2e-3)


@pytest.mark.parametrize(("router", "formats", "pieces"), [
    ("normalized", (Q4_K, Q4_K, Q6_K), [4, 17, 45]),
    ("biased", (Q4_K, Q4_K), [300]),
])  # fmt: skip
def test_grouped_experts(using, router, formats, pieces):
    using("experts", launches="group").check(programs.experts(router, formats, 256, 256), pieces, 2e-3)


@pytest.mark.parametrize(
    ("name", "kv_type"),
    [(name, kv) for name in ATTENTIONS for kv in ("f16", "q8_0") if ON_GPU or kv == "f16" or name == "ragged head"],
)
def test_attention(using, name, kv_type):
    pieces = [17, 60, 1, 189, 300, 30] if ON_GPU else [19, 120, 1]
    using("attention", launches="flash").check(programs.attention(**programs.ATTENTIONS[name]), pieces, 2e-3, kv_type)


def test_attention_with_the_largest_head(using):
    using("attention", launches="flash").check(programs.attention(256, 2, 1, pairs=32), [70], 2e-3)


def test_attention_over_several_sequences_ignores_what_their_pages_held(using):
    gpu, program = using("attention", launches="flash"), programs.attention(**programs.ATTENTIONS["grouped"])

    def results(backend):
        engine, sequences = Engine(program, backend, 200), [Sequence() for _ in range(18)]
        prompts = [Feed(sequences[i], programs.TOKENS[n : 2 * n], n) for i, n in enumerate([23, 1, 66, 2])]
        return np.concatenate(engine.step(prompts) + engine.step([Feed(each, [5]) for each in sequences]))

    def allocate(block, group):
        type(backend.blocks).allocate(backend.blocks, block, group)
        gpu.device.upload(backend.blocks.address(block), np.full(backend.layout.block_bytes[group], 255, np.uint8))

    backend = gpu.backend(program)
    backend.blocks.allocate = allocate
    assert relative_error(results(backend), results(ReferenceBackend(program))) < 2e-3


def test_bidirectional_attention(using):
    program, lengths = programs.attention(32, 4, 2, causal=False), [5, 1, 70]
    actual = programs.packed(program, using("attention", launches="flash").backend(program), lengths)
    assert relative_error(actual, programs.packed(program, ReferenceBackend(program), lengths)) < 2e-3


def test_fusion_around_a_recurrent_scan(using):
    using("fusion", launches="fused").check(programs.recurrent(**programs.RECURRENCES["delta rule"]), [1, 3], 1e-5)


def test_a_whole_model_on_every_path(using):
    using(*paths.CHECKS, launches="fused").check(programs.model(1, Q4_K), [20, 9] if ON_GPU else [20], 5e-3)


def shortlisted(gpu, rows, among):
    g = Graph()
    backend = gpu.backend(g.finish(logits=g.embed(Tensor.from_floats(rows)) + 0.0))
    return backend.run(Batch([Span([row], 0, 1, shortlist=among) for row in range(len(rows))]))["logits"]


def test_a_shortlist_has_the_largest_logits_and_their_ties_but_no_padding(using):
    rows = np.random.default_rng(0).normal([[0], [-9]], 2, (2, 5003)).round(1).astype(np.float32)
    rows[:, 4990:] = 99
    for row, (ids, values) in zip(rows, shortlisted(using("top-k", launches="shortlist"), rows, 4990), strict=True):
        best = np.flatnonzero(row[:4990] >= np.sort(row[:4990])[-SHORTLIST])
        assert {*best} <= {*ids} <= {*range(4990)} and (row[ids.astype(int)] == values).all()


@pytest.mark.parametrize(("where", "value"), [(slice(300), 9.0), (7, np.nan), (1999, -np.inf)])
def test_whole_rows_come_back_if_too_many_tie_or_any_is_not_finite(using, where, value):
    rows = np.random.default_rng(0).standard_normal((2, 2000), np.float32)
    rows[1, where] = value
    np.testing.assert_array_equal(shortlisted(using("top-k", launches="shortlist"), rows, 1990), rows)
