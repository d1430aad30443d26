"""Opens a model by its path or repository name. Safetensors are converted once and cached."""

import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from qcandle import loaders, models
from qcandle.adapters import Lora
from qcandle.api import usage
from qcandle.base import cache, sources
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.base.version import VERSION
from qcandle.converter import source
from qcandle.loaders import safetensors
from qcandle.loaders.gguf import read_gguf
from qcandle.loaders.locate import locate, model_name, repository_name, stable_folder
from qcandle.loaders.model_file import Metadata, ModelFile

if TYPE_CHECKING:
    from qcandle.api.conversion import Conversion

DEFAULT_MIX = "Q8_0"

CONVERTED = re.compile(r".*-(?P<mix>\w+)-[0-9a-f]{16}\.gguf")
TOWER = ".mmproj.gguf"  # how the name of a converted vision tower ends

_SMALL_FILES = ("*.json", "*.model", "*.jinja", "merges.txt", "*vocab*.txt", "additional_chat_templates/*")


def open_model(
    model: str | os.PathLike[str],
    tokenizer: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    *,
    unquantized: bool = False,
    lora: Lora = None,
    **settings: float | None,
) -> ModelFile:
    """A file, a folder or `owner/repo`; the last two take `:QUANT`. `tokenizer` replaces the model's own.

    If `unquantized`, safetensors with no `:QUANT` are read as they are. `settings` are those of `loaders.open_file`.
    """
    if lora not in (None, [], ()):
        from qcandle.api.lora import open_adapters, with_adapters

        adapters = open_adapters(lora)  # first, so that a refusal costs no conversion
        base = open_model(model, tokenizer, threads, unquantized=unquantized, lora=None, **settings)
        adapted = with_adapters(base, adapters, bool(tokenizer), running=True)
        return replace(adapted, path=base.path, repository=base.repository)
    path, quant = locate(model, precheck=source.precheck)
    usage.note(path)
    if path.is_dir() and (quant or not unquantized):
        if not quant:
            log.info(
                "Using %s, which is nearly lossless. Add :Q4_K_M to the name for more speed in less memory.",
                DEFAULT_MIX,
            )
        loaders.ignore_settings(os.fspath(model), settings)
        file = _converted(path, quant or DEFAULT_MIX, tokenizer, threads)
    else:
        file = source.open_source(path, tokenizer, **settings)
    repository = repository_name(model) if "snapshots" in path.parts else None
    return ModelFile(
        os.fspath(model), file.metadata, file.tensors, path.absolute(), repository and repository.split(":")[0]
    )


def tokenizer_metadata(path: str | os.PathLike[str]) -> Metadata:
    """The `tokenizer.*` keys of a model file, a tokenizer's file, a folder or a repository."""
    return source.read_tokenizer(path)


def _state(path: Path) -> str:
    """Changes whenever a file that a conversion reads does. A tokenizer's file is read with those beside it."""
    if path.is_dir():
        files = {file for pattern in (*_SMALL_FILES, "*.safetensors", "[0-9]_*/*") for file in path.glob(pattern)}
    elif path.suffix in (".gguf", ".bin", ""):
        files = {path}
    else:
        files = {path, *(file for pattern in _SMALL_FILES for file in path.parent.glob(pattern))}
    stats = ((file.name, file.stat()) for file in sorted(files) if file.is_file())
    return repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])


def _converter_state() -> str:
    """Changes whenever the code that converts does. Calibration takes no part here, and would bring in the kernels."""
    files = sources.imported_files(
        *(path for each in (source, models) for path in Path(str(each.__file__)).parent.rglob("*.py"))
    )
    return cache.digest(VERSION, *map(sources.digest, [Path(__file__).with_name("conversion.py"), *sorted(files)]))


def conversion_prefix(folder: Path, mix: str, *others: Path) -> str:
    """How the names of all conversions of these inputs start."""
    name, inputs = re.sub(r"[^\w.-]", "_", model_name(folder))[:60], (folder, *others)
    return f"{name}-{mix}-{cache.digest(*(os.fsencode(stable_folder(path.resolve())) for path in inputs))[:8]}"


def conversion_files(path: Path) -> list[Path]:
    """With its vision tower's, if that has been needed."""
    return [path, *path.parent.glob(f"{path.name.removesuffix('.gguf')[:-8]}{'?' * 8}{TOWER}")]


def _converted(folder: Path, quant: str, tokenizer: str | os.PathLike[str] | None, threads: int | None) -> ModelFile:
    from qcandle.converter.mixes import mix_named

    def prepare() -> "Conversion":
        from qcandle.api.conversion import Conversion

        if safetensors.only_adapter(files := [file.name for file in folder.glob("*")]):  # it would convert, to no model
            raise safetensors.no_weights(str(folder), files)
        return Conversion.prepare(folder, mix, tokenizer=tokenizer, read_card=False)

    mix = mix_named(quant)
    return cached(folder, mix, [folder, source.find_tokenizer(tokenizer)] if tokenizer else [folder], prepare, threads)


def cached(
    folder: Path, mix: str, inputs: list[Path], prepare: "Callable[[], Conversion]", threads: int | None,
    ending: str = ".gguf",
) -> ModelFile:  # fmt: skip
    """A checkpoint's conversion, which is made again if any of its `inputs` has changed. `mix` goes into its name."""
    name, prefix = model_name(folder), conversion_prefix(folder, mix, *inputs[1:])
    path = cache.folder() / "models" / f"{prefix}{cache.digest(_converter_state(), *map(_state, inputs))[:8]}{ending}"
    usage.note(path, folder.resolve())
    with contextlib.suppress(QcandleError):  # absent or damaged
        return read_gguf(path)

    from qcandle.api.publishing import Publication
    from qcandle.converter.writer import WriteError

    conversion = prepare()
    name = f"the vision tower of {name}" if ending == TOWER else name
    log.info("Converting %s to %s. This happens once; `qcandle list` shows the result.", name, conversion.mix)
    try:
        Publication([conversion], path, threads=threads, overwrite=True).write()
    except WriteError as error:
        log.warning("%s Converting in memory instead; QCANDLE_CACHE moves the cache.", error)
        return conversion.result()
    for stale in set(path.parent.glob(f"{prefix}{'?' * 8}{ending}")) - {path}:
        with contextlib.suppress(OSError):
            stale.unlink()
            usage.forget(stale)
    return read_gguf(path)
