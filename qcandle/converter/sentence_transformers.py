"""How a sentence-transformers folder turns hidden states into one vector, as GGUF keys."""

from pathlib import Path

from qcandle.base.errors import QcandleError
from qcandle.base.text_files import json_value, read_text
from qcandle.loaders.json_file import read_json
from qcandle.loaders.model_file import Metadata
from qcandle.models.architecture import Architecture
from qcandle.models.config_reader import ConfigReader
from qcandle.models.pooling import MAX_LENGTH, NORMALIZE, POOLINGS

_MODES = {"mean": "mean_tokens", "cls": "cls_token", "last": "lasttoken"}  # as the flags' names end
_FOLLOWED = ("Transformer", "Pooling", "Normalize")


def _reader(path: Path) -> ConfigReader:
    return ConfigReader(str(path), read_json(path) if path.exists() else {})


def _pooling(config: ConfigReader) -> str | None:
    """None for any other, and for several at once."""
    if "pooling_mode" in config:
        return {"mean": "mean", "cls": "cls", "lasttoken": "last"}.get(str(config.values["pooling_mode"]))
    modes = [key for key, value in config.values.items() if key.startswith("pooling_mode_") and value]
    return next((name for name, flag in _MODES.items() if modes == [f"pooling_mode_{flag}"]), None)


def metadata(folder: Path, family: type[Architecture]) -> Metadata:
    """A module that we cannot follow is an error, unless the model is also a language model."""
    path, embeds_only = folder / "modules.json", "decoder" not in family.programs
    if not path.exists():
        return {NORMALIZE: False} if embeds_only else {}
    listed = json_value(read_text(path), str(path), "Download it again.")
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise QcandleError(f"{path} should hold a list of modules. Download it again.")
    modules = [ConfigReader(str(path), module) for module in listed]
    kinds = {module.text("type").rpartition(".")[2]: Path(module.text("path", "")).name for module in modules}
    pooling = _pooling(_reader(folder / kinds.get("Pooling", "1_Pooling") / "config.json"))
    others = [f"a {kind[:40]} module" for kind in kinds if kind not in _FOLLOWED]
    if pooling is None or others:
        if embeds_only:
            problem = others[0] if others else "a pooling other than mean, cls or last token"
            raise QcandleError(f"{path} asks for {problem}, which is not supported. Use another embedding model.")
        return {}
    keys: Metadata = {f"{family.name}.pooling_type": POOLINGS.index(pooling), NORMALIZE: "Normalize" in kinds}
    limits = _reader(folder / "sentence_bert_config.json")
    return keys | ({MAX_LENGTH: limits.integer("max_seq_length")} if "max_seq_length" in limits else {})
