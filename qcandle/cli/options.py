"""Flags that several commands share."""

import argparse
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qcandle.model import Model

_MODEL_OPTIONS = ("threads", "context", "device", "tokenizer", "kv_type", "gpu_layers")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("-t", "--threads", type=int, metavar="N", help="CPU threads (default: the physical cores)")
    add("-c", "--context", type=int, metavar="N", help="most tokens in a sequence (default: the model's own)")
    add("--device", default="auto", help="auto (default), cpu or cuda[:N]")
    add("--gpu-layers", type=int, metavar="N", help="layers on the GPU; the rest run on the CPU")
    add("--kv-type", choices=("f16", "q8_0"), default="f16", help="KV cache type; q8_0 halves its memory")
    add("--tokenizer", metavar="PATH", help="take the tokenizer from this file, folder or repository")


def load_model(args: argparse.Namespace, model: str, **extra: Any) -> "Model":
    from qcandle.model import load

    return load(model, **{name: getattr(args, name) for name in _MODEL_OPTIONS}, **extra)
