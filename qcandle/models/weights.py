"""Checks a file's tensors against an architecture's table, and arranges them for its programs."""

import itertools
import re
import weakref
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.models.architecture import Architecture, Weight, Weights, tensor_rows
from qcandle.models.config_reader import ConfigReader
from qcandle.program.ops import Dense
from qcandle.quant.formats import running_form
from qcandle.quant.tensor import Tensor

_EXTRAS = re.compile(r"(v|a|mm|mtp|model\.vision_tower)\..*|blk\.\d+\.attn_rot_embd.*")
"""Vision and audio towers, layers for multi-token prediction, and stored RoPE frequencies."""
_UNSCALED = re.compile(r"(embd|attn_[kv]_b)\.weight")  # lookups and per-head products apply no scale, so refuse one

FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
"""Matrices that llama.cpp's converter may store as one, with the rows of each in turn."""


def check_shape(settings: ConfigReader, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape:
        raise settings.error(f"the tensor {name} has shape {list(tensor.shape)}, but the settings imply {list(shape)}")
    return tensor


def take(settings: ConfigReader, tensors: dict[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor:
    """Removes a tensor from `tensors`. A `*` in its name stands for each expert, and these are stacked."""
    if "*" in name:
        experts = [take(settings, tensors, name.replace("*", str(index)), shape[1:]) for index in range(shape[0])]
        if len({expert.format for expert in experts}) > 1:
            raise settings.error(f"the experts {name} are not all of one type")
        return Tensor.stack(experts)
    if name not in tensors:
        raise settings.error(f"the tensor {name} is missing")
    return check_shape(settings, name, tensors.pop(name), shape)


def refuse_unused(source: str, names: Collection[str]) -> None:
    if names:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise QcandleError(
            f"{source}: the model's settings leave no place for the tensor {min(names)}{others}. It is damaged, or "
            "a variant that is not supported: use an unmodified text-generation model."
        )


def load(model: Architecture, tensors: Mapping[str, Tensor], draft: bool = False) -> Weights:
    """A tensor that is missing, misshapen, unused or of an unknown type is an error. A `draft` has one more block."""
    left, arranged = dict(tensors), []
    model.upgrade(left)
    for prefix, table in itertools.chain(model.tables(), [model.draft_table()] if draft else []):
        rows = {row.name: row for row in tensor_rows(prefix, table)}
        transform_legacy(model.settings, prefix, rows, left)
        split_fused(model.settings, prefix, rows, left)
        found = _checked(model.settings, rows, left)
        arranged.append(_arrange(prefix, table, found, _scales(model.settings, rows, found, left)))
    drafting = tuple(f"blk.{layer}." for layer in range(model.layers, model.stored_layers))
    refuse_unused(model.settings.source, [n for n in left if not (_EXTRAS.fullmatch(n) or n.startswith(drafting))])
    w, *blocks = arranged
    w.blocks, outer = blocks, weakref.proxy(w)  # a cycle would keep the file mapped until a collection
    for layer, block in enumerate(blocks):
        block.layer, block.model = layer, outer
    return w


def transform_legacy(settings: ConfigReader, prefix: str, rows: Mapping[str, Weight], left: dict[str, Tensor]) -> None:
    names = {name: f"{prefix}{row.legacy}.weight" for name, row in rows.items() if row.legacy and name not in left}
    stored = {old: left.pop(old) for old in set(names.values()) if old in left}
    for name, old in names.items():
        if old in stored and (transform := (row := rows[name]).transform):
            left[name] = transform(check_shape(settings, old, stored[old], row.source_shape or row.shape))


def split_fused(settings: ConfigReader, prefix: str, rows: Mapping[str, Weight], tensors: dict[str, Tensor]) -> None:
    for (fused, parts), suffix in itertools.product(FUSED.items(), ("weight", "bias")):
        name = f"{prefix}{fused}.{suffix}"
        if name not in tensors or name in rows:
            continue
        names = [f"{prefix}{part}.{suffix}" for part in parts]
        if not all(part in rows and part not in tensors for part in names):
            continue
        axis = -1 if suffix == "bias" else -2
        sizes, shape = [rows[part].shape[axis] for part in names], list(rows[names[0]].shape)
        shape[axis] = sum(sizes)
        whole = take(settings, tensors, name, tuple(shape))
        for kind in ("scale", "input_scale"):
            if scale := tensors.pop(f"{prefix}{fused}.{kind}", None):
                tensors |= {f"{prefix}{part}.{kind}": scale for part in parts}
        for part, size, stop in zip(names, sizes, itertools.accumulate(sizes), strict=True):
            if suffix == "bias":
                tensors[part] = Tensor.from_floats(whole.dequantize()[..., stop - size : stop])
            else:
                slices = [whole.slice(at + stop - size, at + stop) for at in range(0, whole.rows, sum(sizes))]
                tensors[part] = slices[0] if len(shape) == 2 else whole.stack(slices)


def _checked(settings: ConfigReader, rows: Mapping[str, Weight], left: dict[str, Tensor]) -> dict[str, Tensor]:
    """Moves the tensors that `rows` name out of `left`."""
    found = {}
    for name, row in rows.items():
        if name not in left and (old := name.replace("_exps.", ".0.")) in left:
            name = old.replace(".0.weight", ".*.weight")  # early files have a tensor for each expert
        if name in left and row.shape == (1, *left[name].shape):  # llama-quantize stores a single row as a vector
            left[name] = replace(left[name], shape=row.shape)
        if name in left or not row.optional:
            found[row.name] = take(settings, left, name, row.shape)
            try:
                running_form(found[row.name].format)
            except QcandleError as error:
                raise QcandleError(f"{settings.source}, tensor {name}: {error}") from None
    return found


def _scales(
    settings: ConfigReader, rows: Mapping[str, Weight], found: Mapping[str, Tensor], left: dict[str, Tensor]
) -> dict[str, np.ndarray]:
    """For each row of the matrices that have a `.scale`, as NVFP4 ones do: one number, or one for each expert.

    An `.input_scale` serves only to quantize activations to four bits, so it is dropped.
    """
    scales = {}
    for name, matrix in found.items():
        if rows[name].is_array or _UNSCALED.search(name):
            continue
        stem = name.removesuffix(".weight")
        left.pop(f"{stem}.input_scale", None)
        if f"{stem}.scale" in left:
            values = take(settings, left, f"{stem}.scale", matrix.shape[:-2] or (1,)).dequantize()
            scales[name] = values.repeat(matrix.shape[-2]).reshape(matrix.shape[:-1])
    return scales


def _arrange(
    prefix: str, table: list[Weight], tensors: Mapping[str, Tensor], scales: Mapping[str, np.ndarray]
) -> Weights:
    weights: dict[str, object] = {}
    for row in table:
        name, attribute = prefix + row.name, row.name.replace(".", "_")
        weight, stored_bias = tensors.get(name if row.exact else f"{name}.weight"), tensors.get(f"{name}.bias")
        bias = stored_bias.dequantize() if stored_bias else None
        scale = scales.get(f"{name}.weight")
        if weight is None:
            weights[attribute] = None
        elif row.is_array:
            weights |= {attribute: weight.dequantize(), f"{attribute}_bias": bias}
        elif row.parts:
            stop = 0
            for part, rows in row.parts.items():
                start, stop = stop, stop + rows
                weights[part] = Dense(weight, bias, scale).slice(start, stop)
        else:
            weights[attribute] = Dense(weight, bias, scale)
    return Weights(**weights)
