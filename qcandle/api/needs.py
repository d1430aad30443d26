"""What running a model would take, from its headers."""

from dataclasses import replace

import numpy as np

from qcandle import models
from qcandle.base import system
from qcandle.loaders.model_file import ModelFile
from qcandle.measure import estimate
from qcandle.program.state import KVType
from qcandle.quant.tensor import Tensor


class Needs:
    def __init__(self, file: ModelFile, context: int | None = None, kv_type: KVType = "f16") -> None:
        file, main = without_values(file), models.main_program(file)
        self._program, self.context = models.build(file, context, main)
        built = [(self._program, self.context)]
        if models.identify(file).encoder_decoder:
            built.append(models.build(file, self.context, "encoder"))
        self._kv_type, self.parts = kv_type, [estimate.memory(*each, kv_type) for each in built]
        self.peak_bytes = estimate.peak_bytes(self.parts, len(file.metadata.get("tokenizer.ggml.tokens", ())))
        self.weight_bytes = sum(part.weights for part in self.parts)
        self.state_bytes = sum(part.state for part in self.parts)
        self.model_bytes = self.peak_bytes - estimate.peak_bytes([], 0) - self.state_bytes  # what loading it adds
        self.generates = main == "decoder"

    def speed(self, threads: int | None = None) -> estimate.Speed:
        return estimate.speed(self._program, self.context, threads or system.default_threads(), self._kv_type)


def without_values(file: ModelFile) -> ModelFile:
    """Its vectors are ones. Building a program checks their values, which a file of headers lacks."""
    vectors = {name: tensor for name, tensor in file.tensors.items() if len(tensor.shape) == 1}
    ones = {name: Tensor.from_floats(np.ones(tensor.shape)) for name, tensor in vectors.items()}
    return replace(file, tensors=file.tensors | ones)
