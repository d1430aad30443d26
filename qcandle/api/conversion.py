"""One conversion in its three steps: plan a type per tensor, encode each tensor, write."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from qcandle import models
from qcandle.adapters import Lora
from qcandle.base import report
from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.calibration.recipe import Recipe
from qcandle.converter import card, mixes, writer
from qcandle.converter.edits import Edits
from qcandle.converter.encode import encode
from qcandle.converter.plan import Plan, parse_overrides, plan_types
from qcandle.converter.source import open_source, precheck
from qcandle.loaders import gguf
from qcandle.loaders.locate import canonical, locate, model_name, repository_name
from qcandle.loaders.model_file import Metadata, ModelFile, bits_per_weight
from qcandle.loaders.safetensors import ADAPTER_CONFIG
from qcandle.quant.formats import Format
from qcandle.quant.tensor import Tensor

DEFAULT_MIX = "Q4_K_M"

_MERGING = "use `qcandle convert MODEL --lora ADAPTER`"

PathName = str | os.PathLike[str]


@dataclass
class Conversion:
    """Its fields can be changed until it is written. A tensor of `source` that has its planned type is copied."""

    path: Path
    source: ModelFile
    mix: str
    plan: Plan
    importance: dict[str, np.ndarray] = field(default_factory=dict)
    recipe: Recipe = field(default_factory=Recipe)
    fixed: set[str] = field(default_factory=set)  # the tensors whose types the user chose
    calibrated: dict[str, Tensor] = field(default_factory=dict)
    scales: Metadata = field(default_factory=dict)  # of the channels that calibration has rescaled
    adapter_files: list[Path] = field(default_factory=list)
    stem: str | None = None  # how the file's name starts, if not with the source's
    labels: Metadata = field(default_factory=dict)  # keys to set in the result alone, or to remove if None
    encoded: dict[tuple[str, Format], Tensor] | None = None  # shared with the source's other conversions

    @staticmethod
    def prepare(source: PathName, quant: str | None = None, *arguments: Any, **options: Any) -> "Conversion":
        return Conversion.prepare_all(source, [] if quant is None else [quant], *arguments, **options)[0]

    @staticmethod
    def prepare_all(
        source: PathName,
        quants: Sequence[str],
        tensor_types: Mapping[str, str] | None = None,
        tokenizer: PathName | None = None,
        *,
        recipe: Recipe | None = None,
        pure: bool = False,
        lora: Lora = None,
        base: PathName | None = None,
        edits: Edits | None = None,
        read_card: bool = True,
        **settings: float | None,
    ) -> "list[Conversion]":
        """One for each mix, or for the default. Reads headers only. `settings` are those of `loaders.open_file`."""
        wanted, overrides = list(dict.fromkeys(map(mixes.mix_named, quants))), parse_overrides(tensor_types)
        adapters, recipe, edits = [], recipe or Recipe(), edits or Edits()
        if lora not in (None, [], ()):
            from qcandle.api.lora import open_adapters, with_adapters

            adapters = list(open_adapters(lora))
        path, named = locate(source, converting=True, precheck=precheck)
        if path.name == ADAPTER_CONFIG:
            if adapters or overrides or recipe.calibrates or recipe.imatrix is not None or edits.chat_template:
                raise QcandleError(f"{source} is an adapter, which takes only -q and --base. To merge it, {_MERGING}.")
            plain = [Conversion._of_adapter(os.fspath(source), path, mix, base) for mix in wanted or ["F32"]]
            return [replace(each, stem=edits.stem, labels=_edit(each.source, {}, edits)) for each in plain]
        if base:
            raise QcandleError(f"--base is for converting an adapter, and {source} is not one. To merge, {_MERGING}.")
        if recipe.budget and (asked := ", ".join(wanted) or named):
            raise QcandleError(f"A size budget chooses the types itself. Leave out {asked}, or the budget.")
        if wanted and named and canonical(named) not in map(canonical, wanted):
            log.warning("Converting to %s, not to the %s in the source's name.", ", ".join(wanted), named)
        wanted = wanted or [mixes.mix_named(named or ("Q8_0" if recipe.budget else DEFAULT_MIX))]
        file = open_source(path, tokenizer, **settings)
        if recipe.calibrates:
            models.identify(file)  # calibration runs the model, so an unknown architecture is refused
        if adapters:
            file = with_adapters(file, adapters, bool(tokenizer), running=False)
        described = card.read(path, download=bool(repository_name(source))) if read_card and path.is_dir() else {}
        labels = _edit(file, described, edits)

        before = {name: getattr(tensor, "base", tensor) for name, tensor in file.tensors.items()}  # merging gives F32
        typed, guided = ModelFile(file.name, file.metadata, before), recipe.calibrates or recipe.imatrix is not None
        plans = {mix: plan_types(typed, mix, overrides, guided, pure) for mix in wanted}
        changes = {
            mix: {(before[name].format, new) for name, new in plan.items() if file.tensors[name].format != new}
            for mix, plan in plans.items()
        }
        _warn(file, changes, merged=bool(adapters))
        quantizing = [mix for mix in wanted if recipe.budget or any(new.block > 1 for _, new in changes[mix])]
        if recipe.calibrates and not quantizing:
            raise QcandleError(
                f"{', '.join(wanted)} quantizes nothing in {file.name}, so there is nothing to calibrate. Change -q."
            )
        common = Conversion(path, file, "", {}, stem=edits.stem, labels=labels, encoded={} if len(plans) > 1 else None)
        common.fixed = {name for name in file.tensors if any(pattern.search(name) for pattern in overrides)}
        common.adapter_files = [each for adapter, _ in adapters for each in adapter.files]
        if recipe.imatrix is not None:
            from qcandle.calibration import imatrix

            quantized = {name for plan in plans.values() for name, format in plan.items() if format.block > 1}
            common.importance = imatrix.read(recipe.imatrix, file, quantized)
        return [
            replace(
                common, mix=mix, plan=plan, recipe=Recipe() if recipe.calibrates and mix not in quantizing else recipe
            )
            for mix, plan in plans.items()
        ]

    @staticmethod
    def _of_adapter(name: str, config: Path, mix: str, base: PathName | None) -> "Conversion":
        from qcandle.api import lora

        if mix == mixes.COPY or (format := mixes.base_format(mix)).block > 1:
            raise QcandleError(f"An adapter is written as F32, F16 or BF16, not {mix}. To merge it, {_MERGING}.")
        adapter = lora.open_adapter(name, config)
        file = lora.as_gguf(adapter, base)
        return Conversion(config, file, mix, dict.fromkeys(file.tensors, format), adapter_files=adapter.files)

    @staticmethod
    def of_tower(folder: Path, mix: str) -> "Conversion | None":
        """Of a checkpoint's vision tower, if it has one."""
        from qcandle.converter import mmproj

        file = mmproj.from_checkpoint(folder)
        return Conversion(folder, file, mix, plan_types(file, mix, pure=True)) if file else None

    def tower(self, quant: str | None) -> "Conversion | None":
        """For the mmproj file to write beside the model, if any. `quant` is its type, or "none".

        Unless `quant` asks for the tower, nothing that is wrong with it stops the text model's conversion.
        """
        if isinstance(quant, str) and quant.lower() == "none":
            return None
        mix = mixes.tower_mix(self.mix) if quant is None else mixes.mix_named(quant)
        try:
            if not (tower := Conversion.of_tower(self.path, mix) if self.path.is_dir() else None):
                if quant is None:
                    return None
                raise QcandleError(f"{self.source.name} has no vision tower to convert. Leave out --mmproj-type.")
        except QcandleError as error:
            if quant is not None:
                raise
            log.warning("The vision tower is left out, so the model will not read images. %s", error)
            return None
        return replace(tower, stem=self.stem, labels=self.labels)

    def tower_path(self, output: PathName | None) -> Path:
        """For the conversion of a tower, given the model's output."""
        path = self.lay_out(output)[0].path
        return path.with_name(f"mmproj-{path.name}")

    def result(self) -> ModelFile:
        """The converted model. Its rows are quantized whenever they are read."""
        metadata = self.source.metadata | self.labels | self.scales | {"general.quantization_version": 2}
        metadata = {key: value for key, value in metadata.items() if key not in self.labels or value is not None}
        if self.mix != mixes.COPY:
            metadata["general.file_type"] = mixes.FILE_TYPES[self.mix]
        tensors = {name: self.calibrated.get(name) or self._encode(name) for name in self.source.tensors}
        return ModelFile(self.source.name, metadata, tensors)

    def _encode(self, name: str) -> Tensor:
        tensor = encode(name, self.source.tensors[name], self.plan[name], self.importance.get(name))
        return tensor if self.encoded is None else self.encoded.setdefault((name, tensor.format), tensor)

    def lay_out(self, output: PathName | None, split_size: int | None = None) -> list[writer.Part]:
        """With no `output`, or a folder, the file is named for the model and the mix."""
        split_size = checked_number("split_size", split_size, int, 1, optional=True)
        target = Path(os.path.expanduser(output or "."))
        if names_folder(output):
            target /= f"{self.stem or model_name(self.path)}-{self.recipe.budget or self.mix}.gguf"
        result = self.result()
        return writer.lay_out(target, result.metadata, result.tensors, split_size)

    def inputs(self) -> list[Path]:
        """The files that no output may replace."""
        folder, recipe = self.path.is_dir(), self.recipe
        inputs = [file for file in self.path.iterdir() if file.suffix != ".gguf"] if folder else gguf.parts(self.path)
        inputs += [Path(path) for path in (recipe.imatrix, recipe.calibration_text, recipe.calibration_audio) if path]
        return [self.path, *inputs, *self.adapter_files]


def _edit(file: ModelFile, described: Metadata, edits: Edits) -> Metadata:
    """Changes what the model computes in place, and returns the labels, on which no cached calibration depends."""
    own = file.metadata
    edited = edits.applied(ModelFile(file.name, own | described, file.tensors))
    labels = {key: edited.get(key) for key in own | edited if key.startswith("general.")}
    origins = {key: own if key in labels else edited for key in own | edited}
    file.metadata = {key: origin[key] for key, origin in origins.items() if key in origin}
    return {key: value for key, value in labels.items() if value is not own.get(key)}


def _warn(file: ModelFile, changes: dict[str, set[tuple[Format, Format]]], merged: bool) -> None:
    """`changes` has, for each mix, the types that tensors go from and to."""
    architecture = str(file.metadata.get("general.architecture"))
    tower = architecture == "clip"
    quantizes = any(mix != mixes.COPY and mixes.base_format(mix).block > 1 for mix in changes)
    if quantizes and not tower and architecture not in models.ARCHITECTURES:
        log.warning(
            "qcandle cannot run the architecture %.80r, so the types follow from tensor names and shapes alone, "
            "as in llama-quantize.",
            architecture,
        )
    if twice := {old.name for pairs in changes.values() for old, new in pairs if min(old.block, new.block) > 1}:
        log.warning(
            "%s is already quantized (%s): requantizing compounds the loss. Convert the original weights if you can%s.",
            file.name,
            ", ".join(sorted(twice)),
            "" if merged else ", or keep these with -q COPY",
        )
    if "tokenizer.ggml.tokens" not in file.metadata and not tower:
        log.warning("%s has no tokenizer, so the result has none. Add one with --tokenizer.", file.name)


def names_folder(output: PathName | None) -> bool:
    name = os.path.expanduser(output or ".")
    return os.path.isdir(name) or name.endswith(("/", os.sep))


def summary(parts: list[writer.Part]) -> str:
    bits = bits_per_weight([tensor for part in parts for tensor in part.tensors])
    split = f" in {len(parts)} parts" if len(parts) > 1 else ""
    return f"{parts[0].path}: {report.size(writer.total_size(parts))}{split}, {bits:.2f} bits per weight"
