"""A checkpoint's vision tower as an mmproj file, which is how llama.cpp keeps it: apart from the text model."""

import re
from pathlib import Path
from typing import Any

from qcandle.converter.checkpoint import converted, read_config
from qcandle.loaders.json_file import read_json
from qcandle.loaders.locate import model_name
from qcandle.loaders.model_file import ModelFile
from qcandle.loaders.safetensors import read_safetensors
from qcandle.models.architecture import tensor_rows
from qcandle.models.config_reader import ConfigReader
from qcandle.models.vision import TOWERS
from qcandle.models.vision.tower import PREFIX, Tower
from qcandle.models.weights import refuse_unused

_COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _config(path: Path) -> ConfigReader:
    return ConfigReader(str(path), read_json(path) if path.exists() else {})


def _processor(folder: Path) -> ConfigReader:
    """transformers 5 saves the image processor's settings inside the processor's."""
    inner = _config(folder / "processor_config.json").section("image_processor")
    return inner if inner.values else _config(folder / "preprocessor_config.json")


def tower_family(folder: Path) -> type[Tower] | None:
    config = _config(folder / "config.json")
    family = next((tower for tower in TOWERS.values() if config.text("model_type", "") in tower.model_types), None)
    return family if "vision_config" in config else None


def from_checkpoint(folder: Path) -> ModelFile | None:
    """Validated, or None if the checkpoint has no tower. An audio tower is left out."""
    if not (family := tower_family(folder)):
        return None
    config = _config(folder / "config.json")
    kind = config.text("model_type", "")
    matches = (
        (re.fullmatch(rf"(?:model\.)?{family.sources}", name), t) for name, t in read_safetensors(folder).items()
    )
    if not (stored := {family.plain_name(match[1]): tensor for match, tensor in matches if match}):
        return None

    processor, vision = _processor(folder), config.section("vision_config").with_defaults(family.model_types[kind])
    values: dict[str, Any] = {"projection_dim": read_config(folder)[1].integer("hidden_size")}
    values |= {key: processor.with_defaults(_COLOURS).numbers(key, 3, low=-1) for key in _COLOURS}
    values |= family.from_configs(config, vision, processor)
    tower = family(ConfigReader(str(folder), values, PREFIX))
    tower.arranged(stored)
    tensors = {
        row.name if row.name.startswith("mm.") else f"v.{row.name}": converted(tower.settings, row, stored, row.source)
        for table in tower.tables()
        for row in tensor_rows(*table)
        if row.source in stored or not row.optional
    }
    refuse_unused(str(folder), stored)
    tower.build(tensors)
    general = {"general.architecture": "clip", "general.type": "mmproj", "general.name": model_name(folder)}
    flags = {"clip.has_vision_encoder": True, "clip.use_gelu": True, "clip.projector_type": family.name}
    return ModelFile(str(folder), general | flags | {PREFIX + key: value for key, value in values.items()}, tensors)
