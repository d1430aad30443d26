"""Every op on a GPU backend against the numpy backend. A module that imports these supplies the fixture `gpu`."""

import numpy as np
import pytest

from qcandle import models
from qcandle.kernels.gpu import self_check
from qcandle.kernels.reference import ReferenceBackend
from qcandle.models.architecture import LAYER_NORM_EPS, tensor_rows
from qcandle.models.config_reader import ConfigReader
from qcandle.models.low_rank import Adapted, LowRank
from qcandle.models.vision import TOWERS
from qcandle.program import functions
from qcandle.quant.formats import F16, F32, FORMATS, Q4_0, Q4_K, Q6_K
from qcandle.quant.tensor import Tensor
from qcandle.runtime import devices
from qcandle.runtime.embedded import Embeddings
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence
from tests.support import programs, tiny
from tests.support.oracles import relative_error

each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=str)


class Target:
    """A kind of backend on a device. One that is not `real` is emulated, and gets shorter texts."""

    def __init__(self, kind, device, real):
        self.kind, self.device, self.name, self.real = kind, device, device.name, real

    def backend(self, program, kv_type="f16"):
        return self.kind(program, self.device, kv_type)

    def check(self, program, pieces, tolerance, kv_type="f16", tokens=programs.TOKENS):
        actual = programs.run(program, self.backend(program, kv_type), pieces, tokens)
        expected, cuts = programs.expected(program, sum(pieces), kv_type, tokens), np.cumsum(pieces)[:-1]
        assert max(map(relative_error, np.split(actual, cuts), np.split(expected, cuts))) < tolerance


@each_format
def test_embedding(gpu, format):
    gpu.check(programs.embedding(format), [71], 2e-7, tokens=list(range(71)))


def test_lookups(gpu):
    gpu.check(programs.lookups(Q6_K), [1, 2, 20], 2e-7)


@each_format
def test_fused_product(gpu, format):
    gpu.check(programs.product(format), [1, 1, 2, 5], 1e-5, tokens=list(range(9)))


@each_format
def test_product_of_a_prompt(gpu, format):
    gpu.check(programs.product(format), [19], 6e-4, tokens=list(range(19)))


def test_scaled_products(gpu):
    gpu.check(programs.scaled_products(), [1, 2, 17], 2e-3)


@pytest.mark.parametrize(("center", "activation"), [(False, "silu"), (True, "gelu_tanh")])
def test_norms_activations_and_sums(gpu, center, activation):
    gpu.check(programs.feed_forward(center, activation), [1, 3, 20], 1e-5)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("name", programs.ATTENTIONS)
def test_attention(gpu, name, kv_type):
    pieces = [1, 2, 60, 1, 1, 189, 5, 1, 300, 1, 7, 30] if gpu.real else [1, 2, 126, 1, 2]
    gpu.check(programs.attention(**programs.ATTENTIONS[name]), pieces, 1e-3, kv_type)


def test_a_shared_cache_is_read_only_for_the_tokens_that_want_an_output(gpu):
    program = programs.attention(**programs.ATTENTIONS["wide values, shared"], window=40)
    backends = gpu.backend(program), ReferenceBackend(program)
    assert relative_error(*(programs.last_rows(program, backend) for backend in backends)) < 1e-3


@pytest.mark.parametrize("router", programs.ROUTERS)
def test_experts(gpu, router):
    gpu.check(programs.experts(router), [1, 2, 17], 1e-5)


def test_experts_with_biases_and_no_gate(gpu):
    gpu.check(programs.experts("softmax", (F32, F32)), [1, 2, 17], 1e-5)


@pytest.mark.parametrize("name", ["sigmoid", "softplus", "tanh", "gelu", "relu"])
def test_elementwise_functions(gpu, name):
    gpu.check(programs.elementwise(getattr(functions, name)), [71], 1e-6, tokens=list(range(71)))


@pytest.mark.parametrize(("format", "inputs", "tolerance"), [(F32, 45, 1e-5), (Q4_0, 288, 0.01)], ids=str)
def test_head_products(gpu, format, inputs, tolerance):
    gpu.check(programs.head_products(format, inputs), [1, 3, 20], tolerance)


def test_broadcasts_slices_and_epilogues(gpu):
    gpu.check(programs.broadcasts_and_slices(), [1, 3, 20], 1e-5)


@pytest.mark.parametrize("name", programs.RECURRENCES)
def test_convolution_and_linear_attention(gpu, name):
    gpu.check(programs.recurrent(**programs.RECURRENCES[name]), [1, 2, 20, 1], 1e-5)


@pytest.mark.parametrize("name", programs.RWKV_RECURRENCES)
def test_rwkv_recurrences(gpu, name):
    gpu.check(programs.RWKV_RECURRENCES[name](), [1, 2, 20, 1], 1e-5)


def test_bidirectional_attention_over_packed_texts(gpu):
    program, lengths = programs.attention(32, 4, 2, causal=False), [5, 1, 70]
    actual = programs.packed(program, gpu.backend(program), lengths)
    assert relative_error(actual, programs.packed(program, ReferenceBackend(program), lengths)) < 2e-4


def test_quantized_experts(gpu):
    gpu.check(programs.experts("normalized", (Q4_K, Q6_K, Q4_0), 256, 96), [1, 2, 17], 0.03)


@pytest.mark.parametrize(("format", "tolerance"), [(F16, 3e-3), (None, 0.1)], ids=["floats", "mixed"])
def test_whole_model(gpu, format, tolerance):
    gpu.check(programs.model(format=format), [20, 1, 3], tolerance)


@pytest.mark.parametrize("architecture", ["qwen3next", "lfm2moe"])
def test_hybrids_with_experts(gpu, architecture):
    program, _ = models.build(tiny.tiny_model(architecture, width=32, hidden=32, heads=2))
    gpu.check(program, [10, 1], 3e-3)


def test_low_rank_updates(gpu):
    file, random = tiny.tiny_model(layers=1, width=32, hidden=32, heads=2), np.random.default_rng(0)
    for name, tensor in file.tensors.items():
        if len(tensor.shape) == 2:
            b, a = (
                0.2 * random.standard_normal(shape, np.float32) for shape in [(tensor.rows, 3), (3, tensor.columns)]
            )
            file.tensors[name] = Adapted.of(tensor, LowRank.of(b, a))
    gpu.check(models.build(file)[0], [20, 1, 3], 3e-3)


@pytest.mark.parametrize("architecture", ["qwen35", "bert"])
def test_whole_family(gpu, architecture):
    file = tiny.tiny_model(architecture, "F16", vocabulary=programs.VOCABULARY, context=len(programs.TOKENS) // 2)
    program, _ = models.build(file, program=models.main_program(file))
    gpu.check(program, [20, 1, 3] if program.causal else [24], 5e-3, tokens=programs.TOKENS[:24])


@pytest.mark.parametrize("architecture", ["gemma3", "qwen35"])
def test_embeddings_of_an_image(gpu, architecture):
    """Gemma's see each other beyond a window's worth of keys, and Qwen's have coordinates."""
    settings = {"rope.dimension_sections": np.int32([3, 3, 2, 0]), "rope.freq_base": 10.0}
    file = tiny.tiny_model(architecture, width=32, hidden=32, heads=2, window=5, settings=settings)
    program, rows = models.build(file)[0], np.random.default_rng(0).standard_normal((12, 32), np.float32)

    def logits(backend):
        engine, sequence = Engine(program, backend, 200), Sequence()
        prompt = [1, 2, 3, *Embeddings("image", (3, 4), lambda: rows, engine).tokens(0), 4, 5]
        steps = [Feed(Sequence(), [7]), Feed(sequence, prompt, len(prompt))], [Feed(sequence, [6])]
        return np.concatenate([rows for feeds in steps for rows in engine.step(feeds)])

    assert relative_error(logits(gpu.backend(program)), logits(ReferenceBackend(program))) < 3e-3


@pytest.mark.parametrize("kind", ["qwen3vl_merger", "gemma4v"])
def test_vision_towers(gpu, kind):
    """Their RoPE has two axes, and Gemma's products are clipped."""
    sizes = {"block_count": 1, "embedding_length": 32, "feed_forward_length": 32, "attention.head_count": 2}
    sizes |= {"projection_dim": 32, "patch_size": 2, "image_size": 8, "projector.scale_factor": 2}
    sizes |= {"image_max_tokens": 5, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, LAYER_NORM_EPS: 1e-6}
    tower, random = TOWERS[kind](ConfigReader(kind, sizes)), np.random.default_rng(0)
    tower.table_rows = 10
    means = {"_min": -1, "_max": 1}
    tensors = {
        row.name: Tensor.from_floats(random.normal(means.get(row.name[-4:], 0), 0.3, row.shape))
        for table in tower.tables()
        for row in tensor_rows(*table)
    }
    for program in tower.build(tensors)[1]:
        inputs = {name: random.standard_normal((20, x.width), np.float32) for name, x in program.inputs.items()}
        inputs["coordinates"] = random.integers(0, 9, (20, 3))
        actual, expected = (
            Engine(program, backend, 20).step([Feed(Sequence(), [0] * 20, 20, inputs=inputs)])[0]
            for backend in (gpu.backend(program), ReferenceBackend(program))
        )
        assert relative_error(actual, expected) < 3e-3


def test_sequences_share_a_step_and_a_prefix(gpu):
    program = programs.model(format=F16)

    def logits(backend):
        engine, first = Engine(program, backend, 200), Sequence()
        engine.step([Feed(first, programs.TOKENS[:70], 0)])
        second = first.fork(66)
        together = engine.step([Feed(first, [1]), Feed(second, [2]), Feed(Sequence(), [3])])
        return np.concatenate(together + engine.step([Feed(second, [4, 5]), Feed(first, [6])]))

    assert relative_error(logits(gpu.backend(program)), logits(ReferenceBackend(program))) < 3e-3


@pytest.mark.parametrize("layers", [1, 2])
def test_cross_attention(gpu, layers):
    """With one layer on the GPU, each device computes its own part of the fixed state."""

    def backend(program):
        return devices.create_engine(program, 100, device=gpu.name, gpu_layers=layers).backend

    actual, expected = (programs.encoder_decoder(each, 32, 1) for each in (backend, ReferenceBackend))
    assert len(actual.backend.fillers) == 3 - layers
    for lengths in ([1], [3, 66]):
        assert relative_error(*(programs.translated(each, lengths, (4, 1)) for each in (actual, expected))) < 3e-3


@pytest.mark.parametrize("architecture", ["t5", "whisper"])
def test_encoder_decoder_family(gpu, monkeypatch, architecture):
    monkeypatch.setattr(tiny, "SOURCE", tiny.SOURCE[:20])
    monkeypatch.setattr(tiny, "MEL", tiny.MEL[:20])
    file = tiny.tiny_model(architecture, "F16", width=32, hidden=32, heads=1)
    assert relative_error(*(tiny.logits(file, tiny.TOKENS[:3], device) for device in (gpu.name, "numpy"))) < 5e-3


def test_offloaded_layers(gpu):
    program = programs.model(3, format=F16)
    backend = devices.create_engine(program, 100, device=gpu.name, gpu_layers=1).backend
    assert backend.device == f"cpu+{gpu.name}"
    assert relative_error(programs.run(program, backend, [20, 1, 2]), programs.expected(program, 23)) < 3e-3


@pytest.mark.parametrize("layers", [2, 4])
def test_gemma4_keeps_its_per_layer_table_on_the_host(gpu, layers):
    """Its last two layers share a cache."""
    settings = {"attention.shared_kv_layers": 1, "attention.sliding_window_pattern": np.array([1, 0, 0, 0], bool)}
    file = tiny.tiny_model("gemma4", layers=4, width=32, hidden=32, heads=2, settings=settings)
    program, _ = models.build(file)
    backend = devices.create_engine(program, 100, device=gpu.name, gpu_layers=layers).backend
    assert backend.device == (gpu.name if layers == 4 else f"cpu+{gpu.name}")
    assert relative_error(programs.run(program, backend, [5, 1]), programs.expected(program, 6)) < 3e-3


def test_self_check(gpu):
    self_check.check(gpu.kind, gpu.device)
