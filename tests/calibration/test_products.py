import numpy as np
import pytest

from qcandle.calibration import products, stream, workers
from qcandle.calibration.covariance import Covariance
from qcandle.calibration.named_program import named_program
from qcandle.calibration.samples import of_tokens
from qcandle.kernels.reference import stateless
from tests.support import oracles, tiny

ERRORS = {products.BYTES: 0.035, products.WORDS: 2e-4}


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(products, "SMALLEST", 16)
    with workers.start(2) as pool:
        yield pool


@pytest.mark.parametrize("precision", ERRORS, ids=["bytes", "words"])
def test_products_agree_with_floats(instruction_set, pool, precision):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((1100, columns), np.float32) for columns in (277, 48))
    a *= np.float32(10) ** random.integers(-9, 9, 277).astype(np.float32)
    a[:, :3] = b[:, :3] = 1, -1, 0  # the largest sums, and no scale at all
    a[:, 3] = b[:, 3] = np.arange(1100) % 64 < 2  # the largest pair of products
    bound = np.outer(np.linalg.norm(a, axis=0), np.linalg.norm(b, axis=0))
    for left, right in ((a, b), (np.asfortranarray(a), np.asfortranarray(b))):
        found = products.cross(left, right, pool, precision)
        assert (np.abs(found - a.T.astype(float) @ b) <= ERRORS[precision] * bound + 1e-20).all()
        assert oracles.relative_error(found[4:] / bound[4:, :1], a.T[4:] @ b / bound[4:, :1]) < ERRORS[precision]


def test_a_covariance_is_close_symmetric_and_semidefinite(instruction_set, pool):
    random = np.random.default_rng(0)
    x, weights = random.standard_normal((200, 288), np.float32), random.random((120, 1), np.float32)
    found = Covariance.of(x[:80], pool).extended(x[80:], pool, weights).matrix
    x[80:] *= weights
    assert oracles.relative_error(found, x.T @ x) < 0.02 and np.allclose(found, found.T, atol=1e-4)
    assert np.linalg.eigvalsh(found.astype(float)).min() > -1e-3  # of 200 tokens, so singular


@pytest.mark.parametrize("precision", ERRORS, ids=["bytes", "words"])
def test_nan_is_not_hidden(pool, precision):
    x = np.ones((200, 16), np.float32)
    x[70, 5] = np.nan
    assert np.array_equal(np.isnan(products.cross(x, x, pool, precision)[0]), np.arange(16) == 5)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt-oss", "rwkv7"])
def test_a_stream_in_words_gives_the_model_s_logits(pool, architecture, monkeypatch):
    monkeypatch.setattr(stream, "_TOKENS", 64)
    file, seen = tiny.tiny_model(architecture), []
    program, _ = named_program(file)
    stream.observe(program, of_tokens([tiny.TOKENS]), pool, lambda pieces, x: seen.append(x), lambda share: None)
    assert (
        oracles.relative_error(stateless.project(seen[-1], program.ops[-1].projections[0], {}), tiny.logits(file))
        < 5e-3
    )
