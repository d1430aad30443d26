"""A variant of a family, and the switches that turn off each thing that makes it special.

A switch takes a checkpoint's folder and pytest's monkeypatch, and gives the converted model without that feature.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from qcandle.converter.checkpoint import from_checkpoint
from qcandle.models.architecture import Architecture
from qcandle.program.graph import Graph
from qcandle.quant.tensor import Tensor


def setting(key, value=None):
    def switch(folder, patch):
        file = from_checkpoint(folder)
        file.metadata[f"{file.metadata['general.architecture']}.{key}"] = value
        return file

    return switch


def changed(pattern, change):
    """Applies `change` to the values of the tensors whose names contain `pattern`."""

    def switch(folder, patch):
        file = from_checkpoint(folder)
        for name in filter(re.compile(pattern).search, file.tensors):
            file.tensors[name] = Tensor.from_floats(change(file.tensors[name].dequantize()))
        return file

    return switch


def without(pattern):
    def switch(folder, patch):
        file = from_checkpoint(folder)
        return replace(file, tensors={name: t for name, t in file.tensors.items() if not re.search(pattern, name)})

    return switch


def op(name, replacement):
    """`replacement` gets the graph's own method, then its arguments."""

    def switch(folder, patch):
        method = getattr(Graph, name)
        patch.setattr(Graph, name, lambda *args, **settings: replacement(method, *args, **settings))
        return from_checkpoint(folder)

    return switch


def untransformed(pattern):
    """Converts the tensors whose names contain `pattern` as they are."""

    def switch(folder, patch):
        tables = Architecture.tables

        def plain(model):
            for prefix, rows in tables(model):
                yield prefix, [replace(row, transform=None) if re.search(pattern, row.name) else row for row in rows]

        patch.setattr(Architecture, "tables", plain)
        return from_checkpoint(folder)

    return switch


@dataclass
class Variant:
    model_type: str
    config: dict
    switches: dict
    unknown_to_llama_cpp: dict = field(default_factory=dict)  # GGUF settings that it ignores, and what it assumes
    save: Callable | None = (
        None  # (folder) -> the oracle's logits for `tiny.TOKENS`, in place of `tiny.tiny_checkpoint`
    )
    in_llama_cpp: bool = True  # it has the architecture

    def assumed(self, file):
        """Our file as llama.cpp understands it."""
        prefix = file.metadata["general.architecture"]
        assumed = {f"{prefix}.{key}": value for key, value in self.unknown_to_llama_cpp.items()}
        return replace(file, metadata=file.metadata | assumed)


def with_settings(**changes):
    """For `op`: the method with these settings."""
    return lambda method, *args, **settings: method(*args, **settings | changes)


def causal(attention, g, q, k, v, cache, **settings):
    """For `op`. Causal layers cannot share a cache."""
    return attention(g, q, k, v, replace(cache), **settings | {"causal": True})


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **settings}}
