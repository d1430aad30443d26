"""How a file wants its hidden states turned into one vector, or one score, for each text."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from qcandle.loaders.model_file import Metadata
from qcandle.models.config_reader import LARGEST, ConfigReader
from qcandle.quant.tensor import Tensor

Pooling = Literal["none", "mean", "cls", "last"]
POOLINGS: tuple[Pooling, ...] = ("none", "mean", "cls", "last")
"""By their number in `<architecture>.pooling_type`."""
RANK = 4
"""The pooling type of a reranker."""

OURS = "qcandle.embedding."  # what GGUF has no key for
NORMALIZE, MAX_LENGTH = OURS + "normalize", OURS + "max_length"
PROMPT = OURS + "prompt."  # and the prompt's name
RERANK_TEMPLATE = "tokenizer.chat_template.rerank"

CLASSIFIER, DENSE = ("cls", "cls.output"), ("dense_2", "dense_3")
"""The layers that may follow the pooling: those of a reranker, and sentence-transformers' Dense modules."""
SCORES = "cls.output.weight"


class HeadLayer(NamedTuple):
    name: str
    weight: np.ndarray
    bias: np.ndarray
    tanh: bool

    def __call__(self, x: np.ndarray) -> np.ndarray:
        y = np.einsum("ij,j->i", self.weight, x) + self.bias  # BLAS would start threads beside the backend's
        return np.tanh(y) if self.tanh else y


def head_names(tensors: Mapping[str, Tensor]) -> list[str]:
    layers = [name for name in (CLASSIFIER if SCORES in tensors else DENSE) if f"{name}.weight" in tensors]
    return [full for name in layers for full in (f"{name}.weight", f"{name}.bias") if full in tensors]


def read_head(keys: ConfigReader, tensors: Mapping[str, Tensor], width: int) -> list[HeadLayer]:
    """The layers after the pooling, if any. They take one row for each text, so they need no backend."""
    layers = []
    for name in (full.removesuffix(".weight") for full in head_names(tensors) if full.endswith(".weight")):
        weight, bias = tensors[f"{name}.weight"], tensors.get(f"{name}.bias")
        if weight.columns != width or not weight.rows or (bias and bias.shape != (weight.rows,)):
            raise keys.error(f"the tensors of {name} should map {width} values to as many as their bias has")
        offsets = bias.dequantize() if bias else np.zeros(weight.rows, np.float32)
        tanh, width = keys.flag(f"{OURS}{name}.tanh", name == "cls"), weight.rows
        layers.append(HeadLayer(name, weight.dequantize().reshape(width, -1), offsets, tanh))
    return layers


class EmbeddingSettings(NamedTuple):
    pooling: Pooling
    normalize: bool
    max_length: int  # in tokens
    lowercase: bool
    prompts: Mapping[str, str]  # by name; one may go before each text
    default_prompt: str  # a name, or empty
    pools_prompt: bool  # its tokens count in the mean
    rerank_template: str  # with {query} and {document}. Without one, special tokens join the pair,
    two_separators: bool  # and RoBERTa has two between the texts

    @staticmethod
    def read(name: str, metadata: Metadata, causal: bool) -> "EmbeddingSettings":
        """Where a file is silent, only a causal model's last token has seen the text, and llama.cpp normalizes."""
        keys = ConfigReader(name, metadata)
        number = keys.integer(f"{keys.text('general.architecture')}.pooling_type", 0, low=0, high=RANK)
        return EmbeddingSettings(
            pooling=POOLINGS[number] if 0 < number < RANK else "last" if causal else "mean",
            normalize=keys.flag(NORMALIZE, True),
            max_length=keys.integer(MAX_LENGTH, LARGEST, low=2),
            lowercase=keys.flag(OURS + "lowercase", False),
            prompts={key.removeprefix(PROMPT): keys.text(key) for key in metadata if key.startswith(PROMPT)},
            default_prompt=keys.text(OURS + "default_prompt", ""),
            pools_prompt=keys.flag(OURS + "include_prompt", True),
            rerank_template=keys.text(RERANK_TEMPLATE, ""),
            two_separators=keys.flag("tokenizer.ggml.add_sep_token", keys.text("tokenizer.ggml.model") != "bert"),
        )
