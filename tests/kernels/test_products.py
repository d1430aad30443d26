"""The products that only some instruction sets or machines get: Winograd's, matrix instructions, and compact types."""

import numpy as np
import pytest

from qcandle.base import system
from qcandle.base.errors import QcandleError
from qcandle.jit import isa
from qcandle.kernels.cpu import CpuBackend
from qcandle.kernels.cpu.compact import arrangement
from qcandle.kernels.cpu.encoding import encoding_for
from qcandle.program.graph import Graph
from qcandle.program.ops import Dense
from qcandle.quant.formats import FORMATS, Q4_K, CompactFormat
from qcandle.quant.tensor import Tensor
from tests.support import programs
from tests.support.instruction_sets import EXTENSIONS, use
from tests.support.oracles import relative_error

COMPACT = [format.name for format in FORMATS.values() if isinstance(format, CompactFormat)]
CHANGED = {  # by each extension
    "zen4": ["Q4_K", "Q4_0", "Q4_1", "Q2_K", "Q3_K", "Q1_0"],
    "amx": ["Q4_K", "Q6_K", "Q8_0"],
    "i8mm": ["Q4_K", "Q6_K", "Q8_0", "Q4_1", "IQ4_XS", "NVFP4", "IQ2_XS"],
    "avx512vbmi": [],
}
TOKENS = list(range(71))


def check(program, pieces, tolerance=2e-6):
    whole = programs.run(program, CpuBackend(program, threads=1), [sum(pieces)], TOKENS)
    assert relative_error(whole, programs.expected(program, sum(pieces), tokens=TOKENS)) < tolerance
    assert np.array_equal(programs.run(program, CpuBackend(program, threads=3), pieces, TOKENS), whole)


@pytest.mark.parametrize(
    ("extension", "name"),
    [
        pytest.param(each, name, id=f"{each.name}-{name}")
        for each in EXTENSIONS
        for name in CHANGED[each.name.removesuffix("-stand-in")]
    ],
)
def test_extensions(extension, name, monkeypatch):
    use(extension, monkeypatch)
    format = FORMATS[name]
    limits = encoding_for(format, extension).limits
    check(programs.product(format, limits=limits), [1, 2, 3, 8, 9, 19, 29])
    if name not in COMPACT:
        check(programs.product(format, programs.extreme_codes(format), limits), [1, 8, 20], 1e-5)


@pytest.mark.parametrize("name", COMPACT)
def test_compact_types_keep_their_size(name):
    assert arrangement(FORMATS[name]).size == FORMATS[name].size


def _looking_up_differently():
    """Every type on the best x86 instruction set, and one of each kind on the others that gather in their own way."""
    best, kinds = isa.available()[0], {"avx512": ["IQ1_M"], "avx2": ["IQ1_M", "IQ3_XXS", "TQ1_0"]}
    kinds |= {"neon": kinds["avx2"]} | ({best.name: COMPACT} if best.family == "x86" else {})
    return [
        pytest.param(each, name, id=f"{each.name}-{name}")
        for each in isa.available()
        for name in kinds.get(each.name, [])
    ]


@pytest.mark.parametrize(("instructions", "name"), _looking_up_differently())
def test_compact_types_run_at_their_stored_size_when_memory_is_short(instructions, name, monkeypatch):
    use(instructions, monkeypatch)
    format = FORMATS[name]
    program = programs.product(format, limits=encoding_for(format, instructions).limits)
    with_room = programs.run(program, CpuBackend(program), [1], TOKENS)
    assert (CpuBackend(program).matrices[program.matrices[-1]].held is format) == instructions.byte_permutes
    with monkeypatch.context() as patch:
        patch.setattr(system, "available_memory", lambda: 100_000)
        backend = CpuBackend(program)
        others = [CpuBackend(program, threads=3), CpuBackend(embedding := programs.embedding(format))]
    assert backend.matrices[program.matrices[-1]].held is format
    whole = programs.run(program, backend, [36], TOKENS)
    assert relative_error(whole, programs.expected(program, 36, tokens=TOKENS)) < 2e-6
    assert np.array_equal(whole[:1], with_room)
    assert np.array_equal(programs.run(program, others[0], [1, 2, 4, 29], TOKENS), whole)
    rows = programs.run(embedding, others[1], [71], TOKENS)
    assert relative_error(rows, programs.expected(embedding, 71, tokens=TOKENS)) < 1e-7


def test_many_threads_share_the_tokens_of_a_small_matrix():
    program = programs.product(Q4_K)
    backend = CpuBackend(program, threads=16)
    assert np.array_equal(*(programs.run(program, b, [71], TOKENS) for b in (backend, CpuBackend(program, threads=1))))
    step, counts = backend._plan.steps[-1], list(backend._plan.counts.values())
    assert [step.factor * counts[step.count](tokens, tokens, tokens) for tokens in (1, 71, 256)] == [3, 9, 33]


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_an_input_that_is_not_finite_reaches_the_result(bad):
    g, inputs = Graph(), np.zeros((71, 256), np.float32)
    inputs[1:], inputs[1, 9] = np.linspace(-1, 1, 256), bad
    program = g.finish(out=g.linear(g.embed(Tensor.from_floats(inputs)), Dense(programs.random_tensor(Q4_K, (5, 256)))))
    zeros, fine = programs.run(program, CpuBackend(program), [2], [0, 2])
    assert not zeros.any() and fine.all()
    with pytest.raises(QcandleError, match=r"NaN|finite"):
        programs.run(program, CpuBackend(program), [1], [1])
