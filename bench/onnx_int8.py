"""An encoder or reranker in onnxruntime's dynamic int8, for `bench/embedding.py --onnx`. Needs onnx and onnxruntime.

python bench/onnx_int8.py intfloat/e5-small-v2 e5.onnx
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from onnxruntime.quantization import quantize_dynamic


class Positional(torch.nn.Module):
    """The exporter passes inputs by position."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def export(name: str, target: str) -> None:
    reranks = transformers.AutoConfig.from_pretrained(name).architectures[0].endswith("SequenceClassification")
    kind = transformers.AutoModelForSequenceClassification if reranks else transformers.AutoModel
    inputs = transformers.AutoTokenizer.from_pretrained(name)(["One", "and two"], padding=True, return_tensors="pt")
    model = Positional(kind.from_pretrained(name, attn_implementation="eager").float(), list(inputs)).eval()
    axes = {key: {0: "texts", 1: "tokens"} for key in inputs}
    with tempfile.TemporaryDirectory() as folder:
        floats = Path(folder, "model.onnx")
        torch.onnx.export(model, (*inputs.values(),), floats, input_names=list(inputs), dynamic_axes=axes, dynamo=False)
        quantize_dynamic(floats, target, per_channel=True, reduce_range=True)  # full bytes saturate without VNNI


if __name__ == "__main__":
    export(*sys.argv[1:])
