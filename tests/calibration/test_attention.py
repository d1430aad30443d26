import numpy as np
import pytest

from qcandle.calibration import attention, stream, workers
from qcandle.calibration.compensation import compensate, compensate_heads
from qcandle.calibration.covariance import Covariance
from qcandle.calibration.named_program import named_program
from qcandle.calibration.samples import of_tokens
from qcandle.kernels.reference.attention import attention_weights, rotate
from qcandle.program.ops import Activations, Attention, Rope
from qcandle.program.state import KVCache
from qcandle.quant import codec
from qcandle.quant.formats import Q4_0
from tests.support import tiny


def attention_op(window=None, interleaved=True, causal=True):
    rope = Rope(np.array([0.3, 0.01, 1e-4], np.float32), interleaved, magnitude=1.2)
    out, q, k, v = map(Activations, (32, 32, 16, 16))
    return Attention((out,), q, k, v, KVCache(2, 8, 8, window), 0.3, rope, causal=causal)


def attend(op, q, k, v):
    q, k = (rotate(x, op, np.arange(len(q))) for x in (q, k))
    mixed = attention_weights(op, q, k) @ v.reshape(k.shape).transpose(1, 0, 2)[:, None]
    return mixed.transpose(2, 0, 1, 3).reshape(len(q), -1)


@pytest.mark.parametrize(
    ("window", "interleaved", "causal"), [(None, True, True), (9, False, True), (None, True, False)]
)
def test_gradients_agree_with_finite_differences(window, interleaved, causal):
    op, random = attention_op(window, interleaved, causal), np.random.default_rng(0)
    outer, *inputs = (random.standard_normal((70, width)) for width in (32, 32, 16, 16))
    for index, gradient in enumerate(attention.gradients(op, outer, *inputs)):
        step = 1e-5 * random.standard_normal(gradient.shape)
        moved = [x + step if place == index else x for place, x in enumerate(inputs)]
        change = ((attend(op, *moved) - attend(op, *inputs)) * outer).sum()
        assert (gradient * step).sum() == pytest.approx(change, rel=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "qwen3moe", "gemma3", "phi3", "falcon", "gpt2"])
def test_each_attention_is_measured_and_early_values_count_most(architecture):
    program, found = named_program(tiny.tiny_model(architecture))[0], []
    with workers.start(2) as pool:
        walk = stream.Stream(program, of_tokens([tiny.TOKENS, tiny.TOKENS[::-1]]), pool)
        for op in program.ops[:-1]:
            walk.run(op)
            found += filter(None, [attention.measure(op, program, walk, pool)])
    assert len(found) == 2
    for q, k, v in found:
        assert (len(q.heads), len(k.heads)) == (8, program.states[0].heads)
        costs = np.square(v.tokens).sum(1)
        assert costs[:, 0].min() > 10 * costs[:, -1].max()


def test_a_faint_token_that_all_attend_to_keeps_its_value():
    random = np.random.default_rng(0)
    weights, x = (random.standard_normal(shape, np.float32) for shape in ((16, 256), (2048, 256)))
    x[::64] = x[0] / 3
    hessian = attention.OutputHessian(tokens=np.tile(np.diag([100, *[1] * 63]).astype(np.float32), (32, 1, 1)))
    with workers.start(2) as pool:
        factors = [Covariance.of(inputs, pool).factor(32) for inputs in (x, hessian.weigh(x, pool))]
    plain, weighed = (codec.dequantize(Q4_0, compensate(weights, Q4_0, factor)) - weights for factor in factors)
    assert np.square(weighed @ x[0]).sum() < 0.2 * np.square(plain @ x[0]).sum()


@pytest.mark.parametrize("size", [16, 80])
def test_the_rows_of_a_head_make_up_for_each_other(size):
    random = np.random.default_rng(0)
    weights, keys = random.standard_normal((3 * size, 128), np.float32), random.standard_normal((3, 3, size))
    costs = keys.transpose(0, 2, 1) @ keys + 0.1 * np.eye(size)
    with workers.start(1) as pool:
        factor = Covariance.of(np.eye(128, dtype=np.float32), pool).factor(32)

    def cost(data):
        errors = (codec.dequantize(Q4_0, data) - weights).reshape(3, size, -1)
        return (costs @ errors * errors).sum()

    assert cost(compensate_heads(weights, Q4_0, factor, costs)) < 0.4 * cost(compensate(weights, Q4_0, factor))
