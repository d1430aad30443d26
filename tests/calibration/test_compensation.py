import gguf
import numpy as np
import pytest

from qcandle.calibration import workers
from qcandle.calibration.compensation import compensate
from qcandle.calibration.covariance import ROUNDING, Covariance
from qcandle.calibration.fit import Fit
from qcandle.jit import isa
from qcandle.quant.formats import Q4_0, Q4_K, WRITABLE, BlockFormat, GridFormat, QuantizedFormat
from qcandle.quant.quantizer import quantize_rows
from tests.support.instruction_sets import EXTENSIONS

FORMATS = [format for format in WRITABLE.values() if isinstance(format, QuantizedFormat)]
COLUMNS = 768


def inputs(count, seed):
    """Correlated, and of unequal strength, as in a model."""
    fixed, random = np.random.default_rng(0), np.random.default_rng(seed)
    mixing, strength = fixed.standard_normal((24, COLUMNS)), fixed.lognormal(0, 0.5, COLUMNS)
    x = random.standard_normal((count, 24)) @ mixing / 2 + random.standard_normal((count, COLUMNS))
    return (x * strength).astype(np.float32)


def covariance(x):
    with workers.start(2) as pool:
        return Covariance.of(x, pool)


def decoded(format, data):
    return gguf.quants.dequantize(data, gguf.GGMLQuantizationType(format.id))


WEIGHTS = np.random.default_rng(1).standard_normal((37, COLUMNS), np.float32) * 0.05
SEEN, UNSEEN = inputs(6000, 2), inputs(500, 3)


def error(format, data):
    return np.square(UNSEEN @ (decoded(format, data) - WEIGHTS).T).sum()


def gain(format):
    weighted = quantize_rows(WEIGHTS, format, np.square(SEEN).mean(0))
    return error(format, compensate(WEIGHTS, format, covariance(SEEN).factor(format.group))) / error(format, weighted)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_type_halves_the_error_of_importance_weights_on_new_inputs(format):
    assert gain(format) < 0.5


def refined(values, format, x):
    found = covariance(x)
    return compensate(values, format, found.factor(format.group), found.descent(format.group))


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_coordinate_descent_lowers_the_cost_of_rows_and_raises_none(format):
    random = np.random.default_rng(5)
    x = random.standard_normal((COLUMNS, COLUMNS), np.float32) * random.lognormal(0, 0.3, COLUMNS).astype(np.float32)
    found = covariance(x)
    costs = found.matrix + np.diag(found.added(ROUNDING))
    plain = compensate(WEIGHTS, format, found.factor(format.group))
    misses = (decoded(format, data) - WEIGHTS for data in (plain, refined(WEIGHTS, format, x)))
    before, after = ((miss @ costs * miss).sum(1) for miss in misses)
    assert (after < 1.0001 * before).all() and after.sum() < 0.995 * before.sum()


@pytest.mark.parametrize("name", [other.name for other in isa.available()[1:] if other not in EXTENSIONS])
def test_other_instruction_sets_do_as_well(name, monkeypatch):
    usual = gain(Q4_K)
    monkeypatch.setenv("QCANDLE_ISA", name)
    assert gain(Q4_K) == pytest.approx(usual, rel=0.1)


def test_a_fit_removes_errors_that_the_inputs_predict_and_does_not_learn_noise():
    x = SEEN[: 4 * COLUMNS]

    def predicted(errors):
        with workers.start(2) as pool:
            return UNSEEN @ Fit(x, pool).to_outputs(errors)(0 * WEIGHTS, slice(None)).T

    assert predicted(np.random.default_rng(4).standard_normal((len(x), 37), np.float32)).var() < 0.01
    assert (predicted(x @ WEIGHTS.T) - UNSEEN @ WEIGHTS.T).var() < 0.2 * (UNSEEN @ WEIGHTS.T).var()


def test_the_factor_agrees_with_lapack():
    with workers.start(2) as pool:
        whole = covariance(SEEN[:1000]).extended(SEEN[1000:], pool)
    exact = SEEN.T.astype(float) @ SEEN
    assert np.linalg.norm(whole.matrix - exact) < 2e-3 * np.linalg.norm(exact)  # its inputs are rounded to bytes
    assert np.allclose(whole.added(ROUNDING), covariance(SEEN).added(ROUNDING), rtol=0.01)
    factor, matrix = whole.factor(32), whole.matrix + np.diag(whole.added(ROUNDING)).astype(float)
    scale = matrix.diagonal().mean()
    assert np.allclose(factor.lower, np.linalg.cholesky(matrix[np.ix_(factor.order, factor.order)] / scale), atol=1e-4)
    assert np.allclose(factor.solve(WEIGHTS) * scale, np.linalg.solve(matrix / scale, WEIGHTS.T).T, atol=1e-3)


@pytest.mark.parametrize(
    "x",
    [SEEN[:0], SEEN[:1], 0 * SEEN[:9], np.tile(SEEN[:1], (5000, 1)), SEEN * (np.arange(COLUMNS) == 5), SEEN * 1e12],
    ids=["none", "one", "zeros", "repeated", "one column", "huge"],
)
def test_singular_covariances_still_give_good_weights(x):
    values = decoded(Q4_0, refined(WEIGHTS, Q4_0, x))
    assert np.linalg.norm(values - WEIGHTS) < 0.15 * np.linalg.norm(WEIGHTS)


@pytest.mark.parametrize("format", [format for format in FORMATS if isinstance(format, GridFormat)], ids=str)
def test_a_group_of_vectors_makes_up_for_its_own_errors(format):
    """Values eight columns apart have nearly the same input, and those of different groups are unrelated."""
    random = np.random.default_rng(6)
    shared = random.standard_normal((6000, COLUMNS // format.group, 1, 8)).repeat(format.group // 8, 2)
    x = (shared.reshape(6000, -1) + 0.2 * random.standard_normal((6000, COLUMNS))).astype(np.float32)
    results = compensate(WEIGHTS, format, covariance(x).factor(format.group)), quantize_rows(WEIGHTS, format)
    compensated, plain = (np.square(x[:500] @ (decoded(format, data) - WEIGHTS).T).sum() for data in results)
    assert compensated < 0.85 * plain
    values = decoded(format, refined(np.outer([0, 1e-30, 0.5], np.ones(COLUMNS)).astype(np.float32), format, x))
    assert not values[:2].any() and values[2].mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("format", [format for format in FORMATS if isinstance(format, BlockFormat)], ids=str)
def test_degenerate_rows(format):
    rows = np.zeros((5, COLUMNS), np.float32)
    rows[1], rows[2], rows[3], rows[4, 100] = 1e-30, 0.5, -0.5, 3
    values = decoded(format, refined(rows, format, SEEN))
    assert not values[0].any() and np.abs(values - rows).max(1) == pytest.approx(0, abs=0.12)
