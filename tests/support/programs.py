"""Small programs that exercise each op on ragged shapes, for comparing a backend with the numpy one."""

import numpy as np

from qcandle.kernels.reference import ReferenceBackend
from qcandle.program import functions
from qcandle.program.functions import sigmoid, silu, soft_cap
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.program.ops import Dense, Rope, Router
from qcandle.program.state import KVCache
from qcandle.quant import packing
from qcandle.quant.formats import F16, F32, NVFP4, Q4_0, Q4_K, Q6_K, Q8_0
from qcandle.quant.tensor import Tensor
from qcandle.runtime.encoder_input import EncoderInput
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence
from tests.support.blocks import random_tensor

VOCABULARY = 71
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 700).tolist()


def _vector(size, seed):
    return np.random.default_rng(seed).uniform(0.5, 1.5, size).astype(np.float32)


def _inputs(g, width, seed=0):
    return g.embed(random_tensor(F32, (VOCABULARY, width), seed), width**0.5)


def columns_for(format):
    """Two slabs, and the start of a third where the block size allows it."""
    return 512 + {1: 45, 32: 96, 64: 192, 128: 128}.get(format.block, 0)


def embedding(format):
    g = Graph()
    return g.finish(out=g.embed(random_tensor(format, (VOCABULARY, columns_for(format))), 3.0))


def lookups(format):
    """The second comes after an op whose output is as wide, and is no longer needed."""
    g = Graph()
    x = g.embed_mapped(random_tensor(format, (VOCABULARY, 256)))
    x = g.split(g.split(x, 1, 255)[0] * x, 64, 192)[0]
    return g.finish(out=x * g.of_positions(lambda positions: np.float32(positions)[:, None] + 1))


def scaled_products():
    """Random bytes, so that NVFP4's scales take every value, and a scale for each row of a layer and of experts."""
    g, data = Graph(), np.random.default_rng(0).integers(0, 256, 77 * NVFP4.row_bytes(704), np.uint8)
    x = g.embed(Tensor.from_floats(np.random.default_rng(1).choice([-1.0, 0.0, 1.0], (VOCABULARY, 704))))
    x = g.linear(x, Dense(Tensor.from_bytes(NVFP4, (77, 704), data), _vector(77, 0), _vector(77, 1) / 4000))
    gate, up, down = (
        Dense(random_tensor(F32, shape, seed), _vector(shape[:2], seed), _vector(shape[:2], seed + 3))
        for seed, shape in enumerate([(4, 40, 77), (4, 40, 77), (4, 77, 40)])
    )
    routing = g.route(g.linear(x, Dense(random_tensor(F32, (4, 77)))), Router(2))
    return g.finish(out=g.experts(x, routing, (gate, up), lambda gate, up: silu(gate) * up, down))


def extreme_codes(format):
    """A row of the lowest level, and one of the highest."""
    shape = (2, columns_for(format))
    fields = packing.unpack(format, random_tensor(format, shape).read(0, 2))
    fields.codes.reshape(2, -1)[:] = [[np.argmin(format.levels)], [np.argmax(format.levels)]]
    return Tensor.from_bytes(format, shape, packing.pack(format, fields))


def product(format, matrix=None, limits=(-127, 127)):
    """Its inputs are exact in int8 within these limits, so it can be held to float32's accuracy."""
    g, columns, (low, high) = Graph(), columns_for(format), limits
    inputs = np.random.default_rng(1).integers(low, high + 1, (VOCABULARY, columns)).astype(np.float32)
    inputs[0], inputs[1], inputs[2], inputs[3], inputs[4] = -low, low, 0, high, low
    inputs[3:, ::32], inputs[3:, 1::32] = low, high
    inputs[5::2] *= -1
    matrix = matrix or random_tensor(format, (77, columns))
    return g.finish(out=g.linear(g.embed(Tensor.from_floats(inputs / 64)), Dense(matrix, _vector(matrix.rows, 2))))


def feed_forward(center, activation, width=100):
    g, activate = Graph(), getattr(functions, activation)
    x = _inputs(g, width) + g.embed_positions(random_tensor(F16, (len(TOKENS), width)))

    def norm(x, size, seed):
        weight = _vector(size, seed)
        return g.layer_norm(x, weight, _vector(size, seed + 1), 1e-5) if center else g.rms_norm(x, weight, 1e-5)

    gate, up = (Dense(random_tensor(F32, (45, width), seed), _vector(45, seed)) for seed in (1, 2))
    gate, up = g.linears(norm(x, width, 3), gate, up)
    x = x + g.linear(activate(gate) * up, Dense(random_tensor(F32, (width, 45))))
    x = x + norm(activate(g.linear(norm(x, width // 5, 4), Dense(random_tensor(F32, (width, width))))), width, 5)
    return g.finish(out=soft_cap(g.linear(x, Dense(random_tensor(F32, (33, width)))), 2.0))


def elementwise(function, width=45):
    """Its inputs are spread over [-12, 12]."""
    g, inputs = Graph(), np.linspace(-12, 12, VOCABULARY * width).reshape(VOCABULARY, width)
    return g.finish(out=function(g.embed(Tensor.from_floats(inputs))))


def broadcasts_and_slices():
    """Operands that are repeated by whole vectors and by less, and epilogues of two products and two operands."""
    g = Graph()
    x, (a, b, c) = _inputs(g, 96), g.split(_inputs(g, 3 * 37, 1), 32, 1, 4)
    first, second, third, fourth = g.linears(x, *(Dense(random_tensor(F32, (96, 96), seed)) for seed in range(4)))
    mixed = ((a - first / (second * second + 1.0)) * _vector(96, 0)).value
    return g.finish(out=Node(96, x.store, mixed) * b + third * c - fourth * _vector(2, 1))


def head_products(format, inputs):
    """Five heads of 37 outputs, each joined to three other values."""
    g = Graph()
    products = g.head_linear(_inputs(g, 5 * inputs), random_tensor(format, (5, 37, inputs)))
    return g.finish(out=g.concatenate(_inputs(g, 15, 1), products, 5))


def attention(head_size, heads, kv_heads, pairs=0, interleaved=False, value_size=None, window=None, **settings):
    """With `shared`, a second op reads the first one's cache."""
    g, cache = Graph(), KVCache(kv_heads, head_size, value_size or head_size, window, settings.pop("latent", False))
    widths = heads * head_size, kv_heads * head_size, kv_heads * cache.value_size
    q, k, v = (_inputs(g, width, seed) for seed, width in enumerate(widths))
    settings["rope"] = Rope((0.9 ** np.arange(pairs)).astype(np.float32), interleaved, 1.3) if pairs else None
    shared, out = settings.pop("shared", False), g.attention(q, k, None if cache.latent else v, cache, **settings)
    return g.finish(out=out + g.attention(_inputs(g, q.width, 3), None, None, cache, **settings) if shared else out)


ATTENTIONS = {
    "grouped": {"head_size": 64, "heads": 9, "kv_heads": 3, "pairs": 32, "interleaved": True},
    "window and cap": {"head_size": 128, "heads": 8, "kv_heads": 2, "pairs": 64, "window": 100, "cap": 3.0},
    "ragged head": {"head_size": 44, "heads": 2, "kv_heads": 2, "pairs": 7, "scale": 0.3},
    "one kv head": {"head_size": 8, "heads": 7, "kv_heads": 1, "window": 300},
    "narrow values and sinks": {
        "head_size": 72,
        "value_size": 40,
        "heads": 4,
        "kv_heads": 2,
        "sinks": _vector(4, 0) * 3,
    },
    "position bias": {"head_size": 32, "heads": 4, "kv_heads": 2, "bias": _vector(4 * 41, 0).reshape(4, 41) * 3},
    "wide values, shared": {"head_size": 16, "value_size": 64, "heads": 2, "kv_heads": 1, "pairs": 4, "shared": True},
    "latent": {"head_size": 80, "value_size": 64, "heads": 16, "kv_heads": 1, "pairs": 8, "latent": True},
    "ragged latent": {"head_size": 43, "value_size": 37, "heads": 3, "kv_heads": 1, "window": 99, "latent": True},
}


def recurrent(key_size, value_size, heads, key_heads, taps, delta_rule=True, tiled=False):
    g, widths = Graph(), (key_heads * key_size, key_heads * key_size, heads * value_size, heads, heads)
    weight = np.random.default_rng(0).normal(0, taps**-0.5, (sum(widths), taps)).astype(np.float32)
    q, k, v, decay, beta = g.split(g.convolution(_inputs(g, sum(widths)), weight), *widths)
    q, k, beta = g.l2_norm(q, key_size, 1e-6), g.l2_norm(k, key_size, 1e-6), sigmoid(beta) if delta_rule else None
    return g.finish(out=g.linear_attention(q, k, v, sigmoid(decay + 2.0), key_size, beta=beta, tiled=tiled))


RECURRENCES = {
    "delta rule": {"key_size": 32, "value_size": 64, "heads": 6, "key_heads": 2, "taps": 4, "tiled": True},
    "ragged scan": {"key_size": 11, "value_size": 37, "heads": 4, "key_heads": 2, "taps": 2, "delta_rule": False},
}


def gated_recurrence(key_size, value_size, heads, removal=False, delayed=False, constant_decay=False):
    g, width = Graph(), heads * key_size
    q, k, a, rate, decay = (_inputs(g, width, seed) for seed in range(5))
    a, decay = g.l2_norm(a, key_size, 1e-6), _vector(width, 1) / 1.5 if constant_decay else sigmoid(decay + 2.0)
    settings = {"removal": (a, a * sigmoid(rate)) if removal else None, "delayed": delayed}
    v = _inputs(g, heads * value_size, 5)
    out, bonus = g.gated_linear_attention(q, k, v, decay, key_size, _vector(width, 2), **settings)
    return g.finish(out=out + bonus * v)


def decaying_average(channels=531):
    """Its keys go far beyond what `exp` can hold, in both directions."""
    g = Graph()
    k, v = _inputs(g, channels) * np.geomspace(0.1, 200, channels, dtype=np.float32), _inputs(g, channels, 1)
    return g.finish(out=g.decaying_average(k, v, _vector(channels, 2) - 0.5, _vector(channels, 3)))


RWKV_RECURRENCES = {
    "removal": lambda: gated_recurrence(64, 64, 3, removal=True),
    "ragged removal": lambda: gated_recurrence(11, 37, 2, removal=True),
    "delayed": lambda: gated_recurrence(12, 12, 3, delayed=True, constant_decay=True),
    "average": decaying_average,
}

ROUTERS = {
    "softmax": (Router(3, normalize=False), None, 1.0),
    "normalized": (Router(3), None, _vector(12, 1)),
    "biased": (Router(2), _vector(12, 2) / 4, 1.0),
    "grouped sigmoid": (Router(3, "sigmoid", groups=4, groups_used=2, group_top=2), _vector(12, 3) - 2, 2.5),
    "hundreds": (Router(10), None, _vector(512, 4)),
}


def experts(router, formats=(F32, F32, F32), width=52, hidden=40):
    """With two formats the experts have no gate, and have biases."""
    count = 512 if router == "hundreds" else 12
    g, shapes = Graph(), [(count, hidden, width)] * (len(formats) - 1) + [(count, width, hidden)]
    *up, down = (
        Dense(random_tensor(format, shape, seed), None if len(formats) == 3 else _vector(shape[:2], seed))
        for seed, (format, shape) in enumerate(zip(formats, shapes, strict=True))
    )
    x, activation = _inputs(g, width), (lambda gate, up: silu(gate) * up) if len(up) == 2 else functions.relu
    routing = g.route(g.linear(x, Dense(random_tensor(F32, (count, width)))), *ROUTERS[router])
    return g.finish(out=g.experts(x, routing, up, activation, down))


def model(layers=2, format=None):
    """A whole model in one format or in several, with local and global attention and a tied output."""
    g, table = Graph(), random_tensor(format or Q6_K, (VOCABULARY, 256))
    x, rope = g.embed(table, 16.0), Rope((0.7 ** np.arange(16)).astype(np.float32), True)
    hidden = 256 if format and format.block > 32 else 288
    shapes = [(Q4_K, 256, 256), (Q4_K, 64, 256), (Q6_K, 64, 256), (Q8_0, 256, 256)]
    shapes += [(Q4_K, hidden, 256), (Q4_K, hidden, 256), (Q4_0, 256, hidden)]
    for layer in g.layers(range(layers)):
        *qkv, out, gate, up, down = (
            Dense(random_tensor(format or f, shape, 7 * layer + i)) for i, (f, *shape) in enumerate(shapes)
        )
        heads = g.linears(g.rms_norm(x, _vector(256, layer), 1e-5), *qkv)
        x = x + g.linear(g.attention(*heads, KVCache(2, 32, 32, None if layer % 2 else 90), rope=rope), out)
        gate, up = g.linears(g.rms_norm(x, _vector(256, 9), 1e-5), gate, up)
        x = x + g.linear(silu(gate) * up, down)
    return g.finish(out=g.linear(g.rms_norm(x, _vector(256, 10), 1e-5), Dense(table)))


def encoder_decoder(backend, width=88, heads=2):
    """The engine of a decoder of two layers, and its encoder. `backend` makes one for a program."""
    g = Graph()
    x, cache = _inputs(g, width), KVCache(heads, width // heads, width // heads)
    encoder, g = g.finish(hidden=x + g.attention(x, x, x, cache, causal=False)), Graph()
    x = _inputs(g, width, 1)
    for layer in g.layers(range(2)):
        key, value = (Dense(random_tensor(F32, (width, width), 2 * layer + i), _vector(width, i)) for i in range(2))
        x = x + g.attention(x, x, x, KVCache(heads, width // heads, width // heads))
        x = x + g.cross_attention(x, key, value, heads)
    decoder = g.finish(out=g.linear(x, Dense(random_tensor(F32, (VOCABULARY, width)))))
    engine = Engine(decoder, backend(decoder), 200)
    engine.encoder = Engine(encoder, reader := backend(encoder), reader.max_tokens)
    return engine


def translated(engine, lengths, steps=(70, 1, 2)):
    """The results for encoder inputs of these lengths, decoded together so many tokens at a time."""
    sources = {Sequence(): EncoderInput(TOKENS[length : 2 * length]) for length in lengths}
    feeds = ([Feed(each, TOKENS[:count], 2, source=source) for each, source in sources.items()] for count in steps)
    return np.concatenate([np.concatenate(rows) for rows in zip(*map(engine.step, feeds), strict=True)])


def run(program, backend, pieces, tokens=TOKENS):
    """The results for the first sum(pieces) tokens, fed in pieces of those lengths."""
    engine, sequence, results = Engine(program, backend, len(tokens)), Sequence(), []
    for count in pieces:
        results += engine.step([Feed(sequence, tokens[len(sequence.tokens) :][:count], count)])
    return np.concatenate(results)


def packed(program, backend, lengths):
    """The results for different texts of these lengths, fed together."""
    feeds = [Feed(Sequence(), TOKENS[start : start + length], length) for start, length in enumerate(lengths)]
    return np.concatenate(Engine(program, backend, max(lengths)).step(feeds))


def last_rows(
    program, backend, steps=(((9, 2), (70, 0), (3, 3)), ((1, 0), (2, 0), (1, 0)), ((1, 1), (66, 20), (1, 0)))
):
    """Three sequences, which in each step get so many tokens, of which so many want an output."""
    engine, sequences, results = Engine(program, backend, len(TOKENS)), [Sequence() for _ in range(3)], []
    for step in steps:
        pairs = zip(sequences, step, strict=True)
        results += engine.step([Feed(each, TOKENS[count : 2 * count], outputs) for each, (count, outputs) in pairs])
    return np.concatenate(results)


def expected(program, count, kv_type="f16", tokens=TOKENS):
    return run(program, ReferenceBackend(program, kv_type), [count], tokens)
