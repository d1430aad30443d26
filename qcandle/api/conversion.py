"""One conversion in its three steps: plan a type per tensor, encode each tensor, write."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from qcandle import models
from qcandle.adapters import Lora
from qcandle.base import report
from qcandle.base.checks import checked_number, checked_threads
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.calibration.recipe import Recipe
from qcandle.converter import mixes, writer
from qcandle.converter.encode import encode
from qcandle.converter.plan import Plan, parse_overrides, plan_types
from qcandle.converter.source import open_source, precheck
from qcandle.loaders import gguf
from qcandle.loaders.locate import canonical, locate, model_name
from qcandle.loaders.model_file import Metadata, ModelFile, bits_per_weight
from qcandle.loaders.safetensors import ADAPTER_CONFIG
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

    @staticmethod
    def prepare(
        source: PathName,
        quant: str | None = None,
        tensor_types: Mapping[str, str] | None = None,
        tokenizer: PathName | None = None,
        *,
        recipe: Recipe | None = None,
        pure: bool = False,
        lora: Lora = None,
        base: PathName | None = None,
        **settings: float | None,
    ) -> "Conversion":
        """Reads headers only. `settings` are those of `loaders.open_file`."""
        mix, overrides = None if quant is None else mixes.mix_named(quant), parse_overrides(tensor_types)
        adapters, recipe = [], recipe or Recipe()
        if lora not in (None, [], ()):
            from qcandle.api.lora import open_adapters, with_adapters

            adapters = list(open_adapters(lora))
        path, named = locate(source, converting=True, precheck=precheck)
        if path.name == ADAPTER_CONFIG:
            if adapters or overrides or recipe.calibrates or recipe.imatrix is not None:
                raise QcandleError(f"{source} is an adapter, which takes only -q and --base. To merge it, {_MERGING}.")
            return Conversion._of_adapter(os.fspath(source), path, mix or "F32", base)
        if base:
            raise QcandleError(f"--base is for converting an adapter, and {source} is not one. To merge, {_MERGING}.")
        if recipe.budget and (mix or named):
            raise QcandleError(f"A size budget chooses the types itself. Leave out {mix or named}, or the budget.")
        if mix and named and canonical(named) != canonical(mix):
            log.warning("Converting to %s, not to the %s in the source's name.", mix, named)
        mix = mix or mixes.mix_named(named or ("Q8_0" if recipe.budget else DEFAULT_MIX))
        file = open_source(path, tokenizer, **settings)
        architecture = str(file.metadata.get("general.architecture"))
        if recipe.calibrates:  # it runs the model, so this also refuses an unknown architecture
            models.refuse_encoder_decoder(file, "calibration", "Quantize it with -q alone.")
        tower = architecture == "clip"
        runs = tower or architecture in models.ARCHITECTURES
        if not runs and mix != mixes.COPY and mixes.base_format(mix).block > 1:
            log.warning(
                "qcandle cannot run the architecture %.80r, so the types follow from tensor names and shapes alone, "
                "as in llama-quantize.",
                architecture,
            )
        if adapters:
            file = with_adapters(file, adapters, bool(tokenizer), running=False)
        before = {name: getattr(tensor, "base", tensor) for name, tensor in file.tensors.items()}  # merging gives F32
        typed = ModelFile(file.name, file.metadata, before)
        plan = plan_types(typed, mix, overrides, recipe.calibrates or recipe.imatrix is not None, pure)
        changes = {
            (before[name].format, plan[name]) for name, tensor in file.tensors.items() if tensor.format != plan[name]
        }
        if twice := {old.name for old, new in changes if min(old.block, new.block) > 1}:
            log.warning(
                "%s is already quantized (%s): requantizing compounds the loss. Convert the original weights if you "
                "can%s.",
                file.name,
                ", ".join(sorted(twice)),
                "" if adapters else ", or keep these with -q COPY",
            )
        if "tokenizer.ggml.tokens" not in file.metadata and not tower:
            log.warning("%s has no tokenizer, so the result has none. Add one with --tokenizer.", file.name)
        if recipe.calibrates and not any(new.block > 1 for _, new in changes) and not recipe.budget:
            raise QcandleError(f"{mix} quantizes nothing in {file.name}, so there is nothing to calibrate. Change -q.")
        fixed = {name for name in plan if any(pattern.search(name) for pattern in overrides)}
        conversion = Conversion(path, file, mix, plan, recipe=recipe, fixed=fixed)
        conversion.adapter_files = [each for adapter, _ in adapters for each in adapter.files]
        if recipe.imatrix is not None:
            from qcandle.calibration import imatrix

            quantized = {name for name, format in plan.items() if format.block > 1}
            conversion.importance = imatrix.read(recipe.imatrix, file, quantized)
        return conversion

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

    def tower(
        self, output: PathName | None, quant: str | None, overwrite: bool
    ) -> "tuple[Conversion, list[writer.Part]] | None":
        """The mmproj file to write beside the model, if any. `quant` is its type, or "none".

        One that is there already is kept, since a model's quants share it. Unless `quant` asks for the tower, nothing
        that is wrong with it stops the text model's conversion.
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
        if (path := tower.tower_path(output)).exists() and not overwrite:
            log.info("Keeping %s, which is there already; --force replaces it.", path)
            return None
        return tower, tower.lay_out(path)

    def tower_path(self, output: PathName | None) -> Path:
        """For the conversion of a tower, given the model's output."""
        path = self.lay_out(output)[0].path
        return path.with_name(f"mmproj-{path.name}")

    def result(self) -> ModelFile:
        """The converted model. Its rows are quantized whenever they are read."""
        metadata = self.source.metadata | self.scales | {"general.quantization_version": 2}
        if self.mix != mixes.COPY:
            metadata["general.file_type"] = mixes.FILE_TYPES[self.mix]
        tensors = {
            name: self.calibrated.get(name) or encode(name, tensor, self.plan[name], self.importance.get(name))
            for name, tensor in self.source.tensors.items()
        }
        return ModelFile(self.source.name, metadata, tensors)

    def lay_out(self, output: PathName | None, split_size: int | None = None) -> list[writer.Part]:
        """With no `output`, or a folder, the file is named for the model and the mix."""
        split_size = checked_number("split_size", split_size, int, 1, optional=True)
        target = Path(os.path.expanduser(output or "."))
        if names_folder(output):
            target /= f"{model_name(self.path)}-{self.recipe.budget or self.mix}.gguf"
        result = self.result()
        return writer.lay_out(target, result.metadata, result.tensors, split_size)

    def calibrate(
        self,
        output: PathName | None,
        split_size: int | None,
        threads: int | None,
        overwrite: bool,
        dry_run: bool = False,
    ) -> None:
        """Does what the recipe asks for, once the output is known to be free. A dry run only chooses the types."""
        if not self.recipe.calibrates or (dry_run and not self.recipe.budget):
            return
        from qcandle.adapters.channel_scales import ChannelScales
        from qcandle.calibration import balance, run, workers

        earlier = ChannelScales.read(self.source)
        parts = self.lay_out(output, split_size)
        if not dry_run:
            self.check_output(parts, overwrite)
        with workers.start(threads) as pool:
            calibration = run.Calibration(self.source, self.recipe, pool, None if dry_run else parts[0].path.parent)
            if self.recipe.budget:
                earlier = earlier.then(balance.neutral(self.source))  # the room that the scales will take
                self.scales = earlier.metadata()
                parts = self.lay_out(output, split_size)
                headers = sum(len(part.header) for part in parts) + gguf.ALIGNMENT * (len(parts) - 1)
                self.plan = calibration.fit_budget(self.plan, self.fixed, headers)
                self.mix = mixes.nearest(self.result().tensors.values())
            if not dry_run:
                self.calibrated, scales = calibration.quantize(self.plan)
                self.scales = earlier.then(scales).metadata()

    def check_output(self, parts: list[writer.Part], overwrite: bool) -> None:
        folder = self.path.is_dir()
        inputs = [file for file in self.path.iterdir() if file.suffix != ".gguf"] if folder else gguf.parts(self.path)
        inputs += [Path(path) for path in (self.recipe.imatrix, self.recipe.calibration_text) if path]
        for part in parts:
            writer.check_output(part.path, [self.path, *inputs, *self.adapter_files], overwrite)

    def write(self, parts: list[writer.Part], threads: int | None = None, overwrite: bool = False) -> Path:
        """The path of the file, or of its first part."""
        threads = checked_threads(threads)
        self.check_output(parts, overwrite)
        writer.write_parts(parts, threads)
        log.info("Wrote %s", summary(parts))
        return parts[0].path


def names_folder(output: PathName | None) -> bool:
    name = os.path.expanduser(output or ".")
    return os.path.isdir(name) or name.endswith(("/", os.sep))


def summary(parts: list[writer.Part]) -> str:
    bits = bits_per_weight([tensor for part in parts for tensor in part.tensors])
    split = f" in {len(parts)} parts" if len(parts) > 1 else ""
    return f"{parts[0].path}: {report.size(writer.total_size(parts))}{split}, {bits:.2f} bits per weight"


def convert(
    source: PathName,
    output: PathName | None = None,
    quant: str | None = None,
    *,
    tensor_types: Mapping[str, str] | None = None,
    split_size: int | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    imatrix: PathName | None = None,
    calibrate: bool = False,
    calibration_text: PathName | None = None,
    calibration_tokens: int | None = None,
    seed: int | None = None,
    target_size: int | None = None,
    bits: float | None = None,
    tokenizer: PathName | None = None,
    context: int | None = None,
    norm_eps: float | None = None,
    rope_base: float | None = None,
    lora: Lora = None,
    base: PathName | None = None,
    mmproj_type: str | None = None,
) -> Path:
    """Writes a file, a folder of safetensors or a Hub repository as one GGUF, and returns its path.

    `quant` is a mix such as Q4_K_M, the default. `tensor_types` maps regular expressions to the types of the matrices
    whose names contain them. `split_size` is in bytes. `context`, `norm_eps` and `rope_base` are for GGML and llama2.c
    files, which lack them. `lora` is merged first. A PEFT adapter as `source` gives a GGUF adapter for `base`.

    `imatrix` is an importance matrix's file. `calibrate` does better, with text that the model generates from `seed`,
    or with the file `calibration_text`. `target_size`, in bytes, and `bits` per weight replace `quant`, and calibrate.

    A checkpoint's vision tower is written beside the model, as `mmproj-*.gguf` in `mmproj_type`, unless that is "none".
    """
    recipe = Recipe(imatrix, calibrate, calibration_text, calibration_tokens, seed, target_size, bits)
    conversion = Conversion.prepare(
        source, quant, tensor_types, tokenizer, recipe=recipe, context=context, norm_eps=norm_eps, rope_base=rope_base,
        lora=lora, base=base,
    )  # fmt: skip
    tower = conversion.tower(output, mmproj_type, overwrite)
    conversion.calibrate(output, split_size, threads, overwrite)
    path = conversion.write(conversion.lay_out(output, split_size), threads, overwrite)
    if tower:
        tower[0].write(tower[1], threads, overwrite)
    return path
