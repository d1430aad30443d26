"""Small programs that exercise each op on ragged shapes, for comparing a backend with the numpy one."""

import numpy as np

from qcandle.kernels.reference import ReferenceBackend
from qcandle.program.graph import Graph
from qcandle.program.ops import Dense, Rope
from qcandle.quant.formats import F16, F32, Q4_0, Q4_K, Q6_K, Q8_0
from qcandle.quant.tensor import Tensor
from qcandle.runtime.engine import Engine, Feed, Sequence
from tests.support.blocks import random_tensor

VOCABULARY = 71
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 700).tolist()


def _vector(size, seed):
    return np.random.default_rng(seed).uniform(0.5, 1.5, size).astype(np.float32)


def _inputs(g, width, seed=0):
    return g.embed(random_tensor(F32, (VOCABULARY, width), seed), width**0.5)


def columns_for(format):
    """Two slabs, and the start of a third where the block size allows it."""
    return 512 + {1: 45, 32: 96, 128: 128}.get(format.block, 0)


def embedding(format):
    g = Graph()
    return g.finish(g.embed(random_tensor(format, (VOCABULARY, columns_for(format))), 3.0))


def product(format, matrix=None):
    """Its inputs are exact in int8, so it can be held to float32's accuracy."""
    g, columns = Graph(), columns_for(format)
    inputs = np.random.default_rng(1).integers(-127, 128, (VOCABULARY, columns)).astype(np.float32)
    inputs[0], inputs[1], inputs[2] = 127, -127, 0
    inputs[3:, ::32] = 127
    matrix = matrix or random_tensor(format, (77, columns))
    return g.finish(g.linear(g.embed(Tensor.from_floats(inputs / 64)), Dense(matrix, _vector(matrix.rows, 2))))


def feed_forward(center, activation, width=100):
    g = Graph()
    x = _inputs(g, width) + g.embed_positions(random_tensor(F16, (len(TOKENS), width)))

    def norm(x, size, seed):
        weight = _vector(size, seed)
        return g.layer_norm(x, weight, _vector(size, seed + 1), 1e-5) if center else g.rms_norm(x, weight, 1e-5)

    gate, up = (Dense(random_tensor(F32, (45, width), seed), _vector(45, seed)) for seed in (1, 2))
    x = x + g.linear(g.gated(norm(x, width, 3), gate, up, activation), Dense(random_tensor(F32, (width, 45))))
    x = x + norm(g.linear(norm(x, width // 5, 4), Dense(random_tensor(F32, (width, width))), activation), width, 5)
    return g.finish(g.linear(x, Dense(random_tensor(F32, (33, width))), cap=2.0))


def attention(head_size, heads, kv_heads, pairs=0, interleaved=False, **settings):
    g = Graph()
    q, k, v = (_inputs(g, count * head_size, seed) for seed, count in enumerate((heads, kv_heads, kv_heads)))
    rope = Rope((0.9 ** np.arange(pairs)).astype(np.float32), interleaved, 1.3) if pairs else None
    return g.finish(g.attention(q, k, v, head_size, rope=rope, **settings))


ATTENTIONS = {
    "grouped": {"head_size": 64, "heads": 9, "kv_heads": 3, "pairs": 32, "interleaved": True},
    "window and cap": {"head_size": 128, "heads": 8, "kv_heads": 2, "pairs": 64, "window": 100, "cap": 3.0},
    "ragged head": {"head_size": 44, "heads": 2, "kv_heads": 2, "pairs": 7, "scale": 0.3},
    "one kv head": {"head_size": 8, "heads": 7, "kv_heads": 1, "window": 300},
}


def experts(normalize, formats=(F32, F32, F32), width=52, hidden=40):
    g, shapes = Graph(), ((7, hidden, width), (7, hidden, width), (7, width, hidden))
    matrices = [random_tensor(format, shape, seed) for seed, (format, shape) in enumerate(zip(formats, shapes))]  # noqa: B905
    router = Dense(random_tensor(F32, (7, width)))
    return g.finish(g.experts(_inputs(g, width), router, *matrices, used=3, normalize=normalize))


def model(layers=2, format=None):
    """A whole model in one format or in several, with local and global attention and a tied output."""
    g, table = Graph(), random_tensor(format or Q6_K, (VOCABULARY, 256))
    x, rope = g.embed(table, 16.0), Rope((0.7 ** np.arange(16)).astype(np.float32), True)
    hidden = 256 if format and format.block > 32 else 288
    shapes = [(Q4_K, 256, 256), (Q4_K, 64, 256), (Q6_K, 64, 256), (Q8_0, 256, 256)]
    shapes += [(Q4_K, hidden, 256), (Q4_K, hidden, 256), (Q4_0, 256, hidden)]
    for layer in range(layers):
        *qkv, out, gate, up, down = (
            Dense(random_tensor(format or f, shape, 7 * layer + i)) for i, (f, *shape) in enumerate(shapes)
        )
        heads = g.linears(g.rms_norm(x, _vector(256, layer), 1e-5), *qkv)
        x = x + g.linear(g.attention(*heads, 32, rope=rope, window=None if layer % 2 else 90), out)
        x = x + g.linear(g.gated(g.rms_norm(x, _vector(256, 9), 1e-5), gate, up), down)
    return g.finish(g.linear(g.rms_norm(x, _vector(256, 10), 1e-5), Dense(table)))


def run(program, backend, pieces, tokens=TOKENS):
    """The results for the first sum(pieces) tokens, fed in pieces of those lengths."""
    engine, sequence, results = Engine(program, backend, len(tokens)), Sequence(), []
    for count in pieces:
        results += engine.step([Feed(sequence, tokens[len(sequence.tokens) :][:count], count)])
    return np.concatenate(results)


def expected(program, count, kv_type="f16", tokens=TOKENS):
    return run(program, ReferenceBackend(program, kv_type), [count], tokens)
