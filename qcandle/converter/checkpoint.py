"""A Hugging Face checkpoint under GGUF's names. Its tensors stay on disk until their rows are read."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.converter import rerankers, sentence_transformers
from qcandle.loaders import whisper_cpp
from qcandle.loaders.json_file import read_json
from qcandle.loaders.model_file import Metadata, ModelFile
from qcandle.loaders.safetensors import read_safetensors
from qcandle.models import ARCHITECTURES, as_metadata, build, head, rope, transforms
from qcandle.models.architecture import Architecture, Weight, tensor_rows
from qcandle.models.config_reader import MOST, ConfigReader
from qcandle.models.mtp import SHARED, MtpDecoder
from qcandle.models.weights import refuse_unused, take
from qcandle.quant.tensor import Tensor

_WRAPPERS = re.compile(r"^(model\.|transformer\.|language_model\.|text_model\.)+")
_EXTRAS = re.compile(
    r"(vision_tower|vision_model|multi_modal_projector|connector)\..*|.*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)"
)
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(\.weight)?")


def from_checkpoint(folder: str | os.PathLike[str]) -> ModelFile:
    """A validated model with no tokenizer. Matrices keep their stored type, and vectors are F32."""
    folder = Path(folder)
    checkpoint = read_safetensors(folder)
    return _from_tensors(folder, checkpoint, *(_recognized(folder / "config.json", checkpoint) or read_config(folder)))


def from_bare_gguf(path: Path, file: ModelFile) -> ModelFile:
    """candle's quantized files hold a checkpoint's tensors and no settings. Any other file is returned as it is."""
    config = companion(path, "config")
    if "general.architecture" in file.metadata or not (found := _recognized(config, file.tensors)):
        return file
    return _from_tensors(path, file.tensors, *found)


def from_whisper_cpp(path: Path, file: ModelFile) -> ModelFile:
    from qcandle.text.whisper_vocab import from_ranks

    values = {key.removeprefix(whisper_cpp.CONFIG): value for key, value in file.metadata.items()}
    config = ConfigReader(str(path), values)
    model = _from_tensors(path, file.tensors, ARCHITECTURES["whisper"], config)
    pieces = [token.encode("latin-1") for token in file.metadata[whisper_cpp.TOKENS]]
    model.metadata |= from_ranks(pieces, config.integer("vocab_size"), config.integer("max_source_positions") + 1)
    return model


def companion(path: Path, kind: str) -> Path:
    """`KIND.json` beside a file of candle's. In a folder of several, `model-NAME[-q80].gguf` has `KIND-NAME.json`."""
    name = path.stem.removeprefix("model")
    own = (path.with_name(f"{kind}{each}.json") for each in (name, re.sub(r"-q\d\w*$", "", name)))
    return next(filter(os.path.exists, own), path.with_name(f"{kind}.json"))


def _recognized(path: Path, tensors: dict[str, Tensor]) -> tuple[type[Architecture], ConfigReader] | None:
    if not (family := next((each for each in ARCHITECTURES.values() if each.recognizes(tensors)), None)):
        return None
    defaults = next(iter(family.model_types.values()))
    config = ConfigReader(str(path), read_json(path)) if path.exists() else ConfigReader(str(path.parent), {})
    return family, config.with_defaults(defaults)


def _from_tensors(
    folder: Path, checkpoint: dict[str, Tensor], family: type[Architecture], config: ConfigReader
) -> ModelFile:
    """`folder` may also be the one file that holds them."""
    pooled = rerankers.take_head(folder, family, checkpoint) or sentence_transformers.read(folder, family)
    stored, values = dict(plain_names(checkpoint, family, keep="mtp.")), family.from_config(config)
    values |= family.arrange(replace(config, source=str(folder)), stored)
    tensors = {name: Tensor.from_floats(values.pop(name)) for name in rope.TENSORS if name in values}
    model = family(ConfigReader(str(folder), values, f"{family.name}."))

    tied = config.flag("tie_word_embeddings", True) or bool(pooled.metadata)  # an embedding model needs no output
    left, rows = dict(stored), [row for table in model.tables() for row in tensor_rows(*table)]
    rows = [replace(row, optional=tied) if row.name == "output.weight" and row.optional else row for row in rows]
    tensors |= _converted_rows(model.settings, rows, left)
    extra = range(model.layers, model.layers + config.integer("num_nextn_predict_layers", 0, low=0, high=MOST))
    drafting = tuple(f"{family.layer_source.format(layer)}." for layer in extra)  # for multi-token prediction
    refuse_unused(str(folder), [n for n in left if not (n.startswith(drafting) or re.fullmatch(family.ignored, n))])
    if "output.weight" in tensors and equal_values(tensors["output.weight"], tensors["token_embd.weight"]):
        del tensors["output.weight"]

    file = ModelFile(str(folder), as_metadata(family, values) | pooled.metadata, tensors | pooled.tensors)
    build(file, program=family.programs[0])  # what would not load is not worth converting
    head(file)
    if isinstance(model, MtpDecoder) and model.mtp_sources.projection.format(model.layers) + ".weight" in left:
        try:
            return _with_mtp_head(file, type(model), values, left)
        except QcandleError as error:
            log.warning("Leaving out the head for multi-token prediction. %s", error)
    return file


def _converted_rows(settings: ConfigReader, rows: Iterable[Weight], left: dict[str, Tensor]) -> dict[str, Tensor]:
    """Takes their sources out of `left`."""
    stored, tensors = dict(left), {}
    for row in rows:
        sources = row.source.split("|")
        source = next((name for name in sources if name.replace("*", "0") in stored), None)
        if source in stored:
            left[source] = stored[source]  # several rows may each take a part of one
        if source or not row.optional:
            tensors[row.name] = converted(settings, row, left, source or sources[0])
    return tensors


def _with_mtp_head(file: ModelFile, family: type[MtpDecoder], values: Metadata, left: dict[str, Tensor]) -> ModelFile:
    """Published heads come with copies of the embedding and the output matrix, which are dropped."""
    values = family.with_head(values)
    model = family(ConfigReader(file.name, values, f"{family.name}."))
    prefix, table = model.draft_table()
    tensors = _converted_rows(model.settings, tensor_rows(prefix, table), left)
    for own, shared in SHARED.items():
        original = file.tensors.get(shared, file.tensors["token_embd.weight"])
        if prefix + own in tensors and equal_values(tensors[prefix + own], original):
            del tensors[prefix + own]
    file = ModelFile(file.name, file.metadata | as_metadata(family, values), file.tensors | tensors)
    build(file, program="draft")
    return file


def read_config(folder: Path) -> tuple[type[Architecture], ConfigReader]:
    """The architecture and the text model's config. It needs no weights, so it can refuse before a download."""
    path = folder / "config.json"
    if not path.exists():
        raise QcandleError(f"{folder} has no config.json. Give the folder of a Hugging Face model, or a GGUF file.")
    config = ConfigReader(str(path), read_json(path))
    kind = config.text("model_type")
    for architecture in ARCHITECTURES.values():
        if kind in architecture.model_types:
            if "text_config" in config:
                config = config.section("text_config")
            config = config.with_defaults({"model_type": kind, **architecture.model_types[kind]})
            return architecture.for_config(config), config
    supported = ", ".join(dict.fromkeys(name for family in ARCHITECTURES.values() for name in family.model_types))
    raise QcandleError(
        f"{path} has the model type {kind[:80]!r}, which is not supported. Use a model of one of these: {supported}."
    )


def plain_names(
    stored: dict[str, Tensor], family: type[Architecture], keep: str | tuple[()] = ()
) -> Iterator[tuple[str, Tensor]]:
    """The text model's tensors without their wrappers' prefixes, and with a matrix for each expert.

    Those that start with `keep` are among them even if the family ignores them.
    """
    for full_name, tensor in stored.items():
        name = family.plain_name(_WRAPPERS.sub("", full_name))
        if _EXTRAS.fullmatch(name) or (re.fullmatch(family.ignored, name) and not name.startswith(keep)):
            continue
        if name not in (unpacked := family.plain_tensors(name, tensor)):
            yield from unpacked.items()
        elif (fused := _FUSED_EXPERTS.fullmatch(name)) and len(tensor.shape) == 3 and tensor.rows:
            parts = fused[2].split("_")
            rows = tensor.shape[1] // len(parts)
            for expert, start in enumerate(range(0, tensor.rows, tensor.shape[1])):
                for index, part in enumerate(parts):
                    first = start + index * rows
                    yield f"{fused[1]}.{expert}.{part}_proj.weight", tensor.slice(first, first + rows)
        else:
            yield name, tensor


def converted(settings: ConfigReader, row: Weight, stored: dict[str, Tensor], source: str) -> Tensor:
    tensor = take(settings, stored, source, row.source_shape or row.shape)
    if row.is_array:
        tensor = transforms.as_float32(tensor)
    tensor = row.transform(tensor) if row.transform else tensor
    if row.is_array and tensor.columns != row.shape[-1]:
        return Tensor.from_floats(tensor.dequantize().reshape(row.shape))
    return replace(tensor, shape=row.shape)  # less any axes of length one


def equal_values(a: Tensor, b: Tensor) -> bool:
    """Some checkpoints store a tied matrix twice, and some claim a tie that their values contradict."""
    for start, stop in a.slabs():
        same = np.array_equal(a.floats(start, stop), b.floats(start, stop))
        a.release(start, stop)
        b.release(start, stop)
        if not same:
            return False
    return True
