"""Brings RWKV's checkpoints into one form: those with its authors' names, transformers', candle's and fla-hub's."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.models import transforms
from qcandle.models.config_reader import MOST, ConfigReader
from qcandle.models.weights import take
from qcandle.quant.tensor import Tensor

_RENAMES = (  # in this order
    (r"^rwkv\.", ""),
    (r"^layers\.", "blocks."),
    (r"^embeddings\.", "emb."),
    (r"^norm\.", "ln_out."),
    (r"^head\.", "lm_head."),
    (r"\.pre_(ln|norm)\.", ".ln0."),
    (r"\.attn_norm\.", ".ln1."),
    (r"\.ffn_norm\.", ".ln2."),
    (r"\.g_norm\.", ".ln_x."),
    (r"\.(attention|attn)\.", ".att."),
    (r"\.feed_forward\.", ".ffn."),
    *((rf"\.{name[0]}_proj\.", f".{name}.") for name in ("receptance", "key", "value", "output")),
    (r"\.time_(?:mix|maa)_(w[12])$", r".\1"),
    (r"\.time_(?:mix|maa)_([a-z])[a-z]*$", r".x_\1"),
    (r"\.time_decay", ".decay"),
    (r"_lora\.lora\.2\.bias$", "0"),
    (r"(?<!\.weight)(?<!\.bias)$", ".weight"),
)
_MARKS = {"rwkv7": "k_k", "rwkv6": "decay_w1", "rwkv5": "time_faaaa", "rwkv4": "time_first"}  # the first decides


def plain_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def version(names: Iterable[str]) -> str | None:
    """The architecture of a checkpoint with tensors of these names, if it is RWKV's."""
    first = {plain_name(name).rpartition(".0.")[2] for name in names if ".0." in name}
    return next((name for name, mark in _MARKS.items() if {"ln0.weight", f"att.{mark}.weight"} <= first), None)


def flattened(tensor: Tensor) -> Tensor:
    return Tensor.from_floats(tensor.dequantize().ravel())


def stacked_shifts(settings: ConfigReader, tensors: dict[str, Tensor], names: Iterable[str], width: int) -> Tensor:
    """Removes these vectors from `tensors`, and gives them as `time_mix_lerp_fused` holds them."""
    shares = np.stack([take(settings, tensors, name, (width,)).dequantize() for name in names])
    return Tensor.from_floats(shares[:, None, None])


def _transposed(tensor: Tensor) -> Tensor:
    """Its last two axes."""
    if len(tensor.shape) == 2 and tensor.format.block == 1:
        return transforms.transpose(tensor)
    return Tensor.from_floats(tensor.dequantize().swapaxes(-1, -2))


class Checkpoint:
    """Changes `tensors`, which have plain names, so that each has the shape that it has in GGUF."""

    def __init__(self, config: ConfigReader, tensors: dict[str, Tensor], shifts: str) -> None:
        self._config, self.tensors = config, tensors
        self._vocabulary, self._width = self._matrix("emb.weight")
        numbers = (re.match(r"blocks\.(\d{1,9})\.", name) for name in tensors)
        self._layers = min(1 + max((int(number[1]) for number in numbers if number), default=0), MOST)
        for name in list(tensors):
            self._reshape(name)
        if (decay := tensors.get("blocks.0.att.decay.weight")) and decay.columns < self._width:
            raise QcandleError(
                f"{config.source} has a decay for each head, as RWKV 5.0 and 5.1 do, which is not supported. "
                "Use a model of version 5.2 or later."
            )
        for layer in range(self._layers):
            self._stack(f"blocks.{layer}.att.", shifts)

    def sizes(self) -> dict[str, Any]:
        sizes = {"vocab_size": self._vocabulary, "embedding_length": self._width, "block_count": self._layers}
        return sizes | {"feed_forward_length": self._matrix("blocks.0.ffn.key.weight")[0]}

    def shape(self, name: str) -> tuple[int, ...]:
        """Of a matrix of the last layer's time mix."""
        return self._matrix(f"blocks.{self._layers - 1}.att.{name}.weight")

    def _matrix(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise self._config.error(f"the tensor {name} is missing")
        if len(shape := self.tensors[name].shape) != 2:
            raise self._config.error(f"the tensor {name} has shape {list(shape)}, but should be a matrix")
        return shape

    def _reshape(self, name: str) -> None:
        tensor = self.tensors.pop(name)
        if low_rank := re.fullmatch(r"(.*\.[wavg])_lora\.lora\.([02])\.weight", name):
            name = f"{low_rank[1]}{'1' if low_rank[2] == '0' else '2'}.weight"
        elif (low_rank := re.search(r"[._][wavg]([12])\.weight$", name)) and len(tensor.shape) > 1:
            if tensor.shape[-2 if low_rank[1] == "1" else -1] == self._width:  # it is [inputs, outputs]
                tensor = _transposed(tensor)
        elif name.endswith(".decay.weight"):
            tensor = flattened(tensor)
        elif len(tensor.shape) > 2 and tensor.rows == 1:
            tensor = replace(tensor, shape=(tensor.columns,))
        self.tensors[name] = tensor

    def _stack(self, prefix: str, shifts: str) -> None:
        tensors, joined = self.tensors, f"{prefix}x_x.weight"
        if joined in tensors and tensors[joined].rows > 1:  # fla-hub's first layout
            stack = take(self._config, tensors, joined, (len(shifts), self._width))
            stack = replace(stack, shape=(len(shifts), 1, 1, self._width))
        else:
            stack = stacked_shifts(self._config, tensors, (f"{prefix}x_{each}.weight" for each in shifts), self._width)
        tensors[f"{prefix}shifts.weight"] = stack
