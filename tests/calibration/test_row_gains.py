import gguf
import numpy as np
import pytest

from qcandle import models
from qcandle.calibration import row_gains
from qcandle.calibration.named_program import named_program
from qcandle.calibration.samples import of_tokens
from qcandle.calibration.stream import Stream
from qcandle.program.ops import Linear
from qcandle.quant import codec
from qcandle.quant.formats import MXFP4, Q4_0, WRITABLE, QuantizedFormat
from qcandle.quant.quantizer import quantize_rows
from qcandle.quant.tensor import Tensor
from tests.calibration.test_families import calibrated, sample
from tests.support import oracles, tiny

SCALABLE = [format for format in WRITABLE.values() if isinstance(format, QuantizedFormat) and format is not MXFP4]
TOKENS = np.random.default_rng(0).integers(3, 256, (6, 100)).tolist()


@pytest.mark.parametrize("format", SCALABLE, ids=str)
def test_scaled_rows_decode_to_scaled_values_in_the_gguf_package(format):
    data = quantize_rows(np.random.default_rng(0).standard_normal((5, 512), np.float32), format)
    gains, kind = np.linspace(0.7, 1.4, 5), gguf.GGMLQuantizationType(format.id)
    scaled, original = (gguf.quants.dequantize(each, kind) for each in (codec.scale_rows(format, data, gains), data))
    assert codec.can_scale_rows(format) and oracles.relative_error(scaled, original * gains[:, None]) < 2e-3


def test_a_scale_does_not_overflow_and_a_power_of_two_is_not_scaled():
    data = quantize_rows(np.full((1, 32), 4e5, np.float32), Q4_0)
    assert np.isfinite(codec.dequantize(Q4_0, codec.scale_rows(Q4_0, data, np.array([1.4])))).all()
    assert not codec.can_scale_rows(MXFP4)


@pytest.mark.parametrize(("architecture", "name"), [("llama", "ffn_up"), ("llama", "ffn_down"), ("gpt2", "ffn_up")])
def test_rows_that_have_shrunk_are_restored(pool, architecture, name):
    program, _ = named_program(tiny.tiny_model(architecture))
    stream = Stream(program, of_tokens(TOKENS), pool)
    for op in program.ops:
        stream.run(op)
        if isinstance(op, Linear) and op.matrices[-1].name == f"blk.0.{name}.weight":
            break
    (projection,), x, expected = op.projections, stream.inputs(op), stream.values[op.outs[0]][:500]
    shrink = np.random.default_rng(1).uniform(0.85, 1, (len(op.matrices), expected.shape[1], 1))

    def weights(factors):
        return [Tensor.from_floats(matrix.dequantize() * own) for matrix, own in zip(op.matrices, factors, strict=True)]

    def error(factors):
        products = [stream.product(weight, x[500:]) for weight in weights(factors)]
        return oracles.relative_error(
            stream.epilogue(projection, products, slice(500, None)), stream.values[op.outs[0]][500:]
        )

    gains = row_gains.tune(projection, weights(shrink), x, expected, stream)
    assert error(shrink * gains[..., None]) < 0.25 * error(shrink)


@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_every_architecture_survives_tuning(pool, architecture, monkeypatch):
    monkeypatch.setattr(row_gains, "MOST_BITS", 9)
    file = tiny.tiny_model(architecture)
    tuned, plain = calibrated(file, [sample(file, tokens) for tokens in TOKENS], pool)
    errors = [oracles.relative_error(tiny.logits(each), tiny.logits(file)) for each in (tuned, plain)]
    assert errors[0] < errors[1]
