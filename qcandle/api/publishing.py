"""One run of `convert`: a file for each mix, the vision tower, and the report."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from qcandle.adapters import Lora
from qcandle.api.conversion import Conversion, PathName, names_folder, summary
from qcandle.base.checks import checked_threads
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.calibration.recipe import Recipe
from qcandle.converter import mixes, writer
from qcandle.converter.edits import Edits
from qcandle.loaders import gguf

if TYPE_CHECKING:
    from qcandle.api.report import Report
    from qcandle.calibration.run import Calibration


class Publication:
    """Conversions of one source, and where they go. Whatever can be refused is refused before any work."""

    def __init__(
        self,
        conversions: list[Conversion],
        output: PathName | None,
        split_size: int | None = None,
        threads: int | None = None,
        overwrite: bool = False,
    ) -> None:
        self.conversions, self.output, self.split_size = conversions, output, split_size
        self.threads, self.overwrite = checked_threads(threads), overwrite
        self.towers: dict[Path, Conversion] = {}  # with those that are there already
        self.report: Report | None = None
        self._calibration: Calibration | None = None

    @staticmethod
    def prepare(
        source: PathName,
        output: PathName | None,
        quants: Sequence[str],
        *,
        split_size: int | None,
        threads: int | None,
        overwrite: bool,
        mmproj_type: str | None,
        report: bool,
        report_text: PathName | Sequence[PathName] | None,
        **options: Any,
    ) -> "Publication":
        """Each of `quants` may be a list with commas. `options` are for `Conversion.prepare_all`."""
        asked = [mixes.mix_named(name) for names in quants for name in str(names).split(",")]
        report = report or report_text is not None
        if (len(set(asked)) > 1 or report) and not names_folder(output):
            name = os.path.expanduser(output or "")
            if not (name.lower().endswith(".gguf") or os.path.exists(name)):
                output = name + os.sep
            elif len(set(asked)) > 1:
                asked = asked[-1:]
                log.warning("%s is one file, so only %s is written. For a file each, give -o FOLDER.", output, *asked)
        self = Publication(Conversion.prepare_all(source, asked, **options), output, split_size, threads, overwrite)
        for conversion in {mixes.tower_mix(each.mix): each for each in self.conversions}.values():
            if not (tower := conversion.tower(mmproj_type)):
                break
            self.towers[tower.tower_path(output)] = tower
        if report:
            from qcandle.api.report import Report

            self.report = Report(self.conversions, self.lay_out()[0][0].path.parent, report_text)
        return self

    def lay_out(self) -> list[list[writer.Part]]:
        return [conversion.lay_out(self.output, self.split_size) for conversion in self.conversions]

    def new_towers(self) -> list[list[writer.Part]]:
        """One that is there already is kept, since a model's quants share it."""
        kept = [path for path in self.towers if path.exists() and not self.overwrite]
        for path in kept:
            log.info("Keeping %s, which is there already; --force replaces it.", path)
        return [tower.lay_out(path) for path, tower in self.towers.items() if path not in kept]

    def write(self) -> list[Path]:
        """The path of each model, or of its first part."""
        towers = self.new_towers()
        self._check([*self.lay_out(), *towers])
        if self.report:
            self.report.check_output(self.overwrite)
        self.calibrate()
        self._check(models := self.lay_out())  # other types can mean other parts
        for together in (models, *([tower] for tower in towers)):
            writer.write_parts(*together, threads=self.threads)
            for parts in together:
                log.info("Wrote %s", summary(parts))
        if self._calibration:
            self._calibration.finish()
        if self.report:
            self.report.write(models, list(self.towers), self.threads)
        return [parts[0].path for parts in models]

    def _check(self, files: list[list[writer.Part]]) -> None:
        inputs = [path for conversion in self.conversions for path in conversion.inputs()]
        for part in (part for parts in files for part in parts):
            writer.check_output(part.path, inputs, self.overwrite)

    def calibrate(self, dry_run: bool = False) -> None:
        """Does what the recipe asks for, in one calibration for all the mixes. A dry run only chooses the types."""
        chosen = [conversion for conversion in self.conversions if conversion.recipe.calibrates]
        if not chosen or (dry_run and not chosen[0].recipe.budget):
            return
        from qcandle.adapters.channel_scales import ChannelScales
        from qcandle.calibration import balance, run, workers

        first = chosen[0]
        earlier, folder = ChannelScales.read(first.source), None if dry_run else self.lay_out()[0][0].path.parent
        with workers.start(self.threads) as pool:
            calibration = self._calibration = run.Calibration(first.source, first.recipe, pool, folder)
            if first.recipe.budget:
                earlier = earlier.then(balance.neutral(first.source))  # the room that the scales will take
                first.scales = earlier.metadata()
                (parts,) = self.lay_out()
                headers = sum(len(part.header) for part in parts) + gguf.ALIGNMENT * (len(parts) - 1)
                first.plan = calibration.fit_budget(first.plan, first.fixed, headers)
                first.mix = mixes.nearest(first.result().tensors.values())
            if not dry_run:
                results = calibration.quantize_all([conversion.plan for conversion in chosen])
                for conversion, (tensors, scales) in zip(chosen, results, strict=True):
                    conversion.calibrated, conversion.scales = tensors, earlier.then(scales).metadata()


@overload
def convert(source: PathName, output: PathName | None = None, quant: str | None = None, **options: Any) -> Path: ...
@overload
def convert(source: PathName, output: PathName | None, quant: list[str], **options: Any) -> list[Path]: ...
@overload
def convert(source: PathName, *, quant: list[str], **options: Any) -> list[Path]: ...
def convert(  # type: ignore[misc]
    source: PathName,
    output: PathName | None = None,
    quant: str | list[str] | None = None,
    *,
    tensor_types: Mapping[str, str] | None = None,
    split_size: int | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    imatrix: PathName | None = None,
    calibrate: bool = False,
    calibration_text: PathName | None = None,
    calibration_audio: PathName | None = None,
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
    name: str | None = None,
    chat_template: PathName | None = None,
    metadata: Mapping[str, Any] | None = None,
    report: bool = False,
    report_text: PathName | Sequence[PathName] | None = None,
) -> Path | list[Path]:
    """Writes a file, a folder of safetensors or a Hub repository as one GGUF, and returns its path.

    `quant` is a mix such as Q4_K_M, the default. A list of mixes gives a file for each in the folder `output`, and
    returns a list. `tensor_types` maps regular expressions to the types of the matrices whose names contain them.
    `split_size` is in bytes. `context`, `norm_eps` and `rope_base` are for GGML and llama2.c files, which lack them.
    `lora` is merged first. A PEFT adapter as `source` gives a GGUF adapter for `base`.

    `imatrix` is an importance matrix's file. `calibrate` does better, with text that the model generates from `seed`,
    or with the file `calibration_text`; Whisper takes `calibration_audio`. `target_size`, in bytes, and `bits` per
    weight replace `quant`, and calibrate.

    A checkpoint's vision tower is written beside the model, as `mmproj-*.gguf` in `mmproj_type`, unless that is "none".

    `name` is the model's and its files'. `chat_template` is a built-in name or a file. `metadata` sets GGUF keys, or
    removes those that are None. `report` adds a model card that compares the files with the source, on built-in texts
    or on the files `report_text`.
    """
    several = isinstance(quant, list | tuple)
    if several and not quant:
        raise QcandleError("quant is an empty list. Give at least one mix, such as Q4_K_M.")
    if isinstance(quant, str) and "," in quant:
        raise QcandleError(f"Give several mixes as a list: quant={[mix.strip() for mix in quant.split(',')]}.")
    recipe = Recipe(
        imatrix, calibrate, calibration_text, calibration_tokens, seed, target_size, bits, calibration_audio
    )
    paths = Publication.prepare(
        source, output, quant if isinstance(quant, list | tuple) else [] if quant is None else [quant],
        split_size=split_size, threads=threads, overwrite=overwrite, mmproj_type=mmproj_type, report=report,
        report_text=report_text, tensor_types=tensor_types, tokenizer=tokenizer, recipe=recipe, lora=lora, base=base,
        edits=Edits(name, chat_template, metadata), context=context, norm_eps=norm_eps, rope_base=rope_base,
    ).write()  # fmt: skip
    return paths if several else paths[0]
