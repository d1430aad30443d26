"""Checks a file's tensors against an architecture's table, and arranges them for `forward`."""

import re
from collections.abc import Collection, Iterable, Mapping

from qcandle.base.errors import QcandleError
from qcandle.models.architecture import Weight, Weights
from qcandle.models.config_reader import ConfigReader
from qcandle.program.ops import Dense
from qcandle.quant.formats import running_form
from qcandle.quant.tensor import Tensor

_EXTRAS = re.compile(r"(v|mm)\..*|blk\.\d+\.attn_rot_embd.*")  # a vision tower, and stored RoPE frequencies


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


def checked(settings: ConfigReader, rows: Iterable[Weight], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that `rows` name. One that is missing, misshapen, unused or of an unknown type is an error."""
    left, found = dict(tensors), {}
    for row in rows:
        name = row.name
        if name not in left and (old := name.replace("_exps.", ".0.")) in left:
            name = old.replace(".0.weight", ".*.weight")  # early files have a tensor for each expert
        if name in left or not row.optional:
            found[row.name] = take(settings, left, name, row.shape)
            try:
                running_form(found[row.name].format)
            except QcandleError as error:
                raise QcandleError(f"{settings.source}, tensor {name}: {error}") from None
    refuse_unused(settings.source, [name for name in left if not _EXTRAS.fullmatch(name)])
    return found


def arrange(table: list[Weight], tensors: Mapping[str, Tensor], layer: int | None = None) -> Weights:
    """The weights of one layer, or with no `layer`, those outside the layers."""
    weights: dict[str, object] = {}
    for row in (row for row in table if ("{}" in row.name) == (layer is not None)):
        name, attribute = row.name.format(layer), row.name.rpartition(".")[2]
        weight, stored_bias = tensors.get(f"{name}.weight"), tensors.get(f"{name}.bias")
        bias = stored_bias.dequantize() if stored_bias else None
        if weight is None:
            weights[attribute] = None
        elif len(row.shape) == 1:
            weights |= {attribute: weight.dequantize(), f"{attribute}_bias": bias}
        elif row.parts:
            stop = 0
            for part, rows in row.parts.items():
                start, stop = stop, stop + rows
                weights[part] = Dense(weight.slice(start, stop), None if bias is None else bias[start:stop])
        else:
            weights[attribute] = Dense(weight, bias)
    return Weights(**weights)
