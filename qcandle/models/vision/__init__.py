"""The vision towers, by their projector type in llama.cpp's mmproj files."""

from qcandle.base.errors import QcandleError
from qcandle.loaders.model_file import ModelFile
from qcandle.models.config_reader import ConfigReader
from qcandle.models.vision.gemma4 import Gemma4Tower, Gemma4Unified
from qcandle.models.vision.qwen import QwenTower
from qcandle.models.vision.siglip import Gemma3Tower, SmolVlmTower
from qcandle.models.vision.tower import PREFIX, Tower

TOWERS = {tower.name: tower for tower in (SmolVlmTower, Gemma3Tower, Gemma4Tower, Gemma4Unified, QwenTower)}


def identify(file: ModelFile) -> Tower:
    """The tower of an mmproj file, with its settings. A file that also has an audio tower names each one's type."""
    keys = ConfigReader(file.name, file.metadata)
    if keys.text("general.architecture", "") != "clip":
        raise QcandleError(f"{file.name} is not a vision tower. Give the model's mmproj file.")
    key = f"{PREFIX}projector_type" if f"{PREFIX}projector_type" in keys else "clip.projector_type"
    keys.text(key)
    values = {name.removeprefix(PREFIX): value for name, value in file.metadata.items() if name.startswith(PREFIX)}
    tower = TOWERS[keys.choice(key, TOWERS)]
    return tower(ConfigReader(file.name, values, PREFIX).with_defaults(tower.defaults))
