"""How a sentence-transformers folder turns hidden states into one vector, as GGUF keys and tensors."""

from pathlib import Path

from qcandle.base.errors import QcandleError
from qcandle.base.text_files import json_value, read_text
from qcandle.loaders.json_file import read_json
from qcandle.loaders.model_file import Metadata, ModelFile
from qcandle.loaders.safetensors import read_safetensors
from qcandle.models.architecture import Architecture
from qcandle.models.config_reader import ConfigReader
from qcandle.models.pooling import DENSE, MAX_LENGTH, NORMALIZE, OURS, POOLINGS, PROMPT
from qcandle.models.weights import refuse_unused

_MODES = {"mean": "mean_tokens", "cls": "cls_token", "last": "lasttoken"}  # as the flags' names end
_FOLLOWED = ("Transformer", "Pooling", "Dense", "Normalize")  # in this order


def _reader(path: Path) -> ConfigReader:
    return ConfigReader(str(path), read_json(path) if path.exists() else {})


def modules(folder: Path) -> list[tuple[str, Path]]:
    """The kind and the folder of each."""
    path = folder / "modules.json"
    listed = json_value(read_text(path), str(path), "Download it again.") if path.exists() else []
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise QcandleError(f"{path} should hold a list of modules. Download it again.")
    entries = [ConfigReader(str(path), module) for module in listed]
    return [(entry.text("type").rpartition(".")[2], folder / Path(entry.text("path", "")).name) for entry in entries]


def read(folder: Path, family: type[Architecture]) -> ModelFile:
    """A module that we cannot follow is an error, unless the model is also a language model."""
    listed, embeds_only, extra = modules(folder), "decoder" not in family.programs, ModelFile(str(folder), {}, {})
    if not listed:
        return ModelFile(str(folder), {NORMALIZE: False} if embeds_only else {}, {})
    config = _reader(dict(listed).get("Pooling", folder / "1_Pooling") / "config.json")
    kinds, pooling = [kind for kind, _ in listed], _pooling(config)
    if problem := _unsupported(kinds, pooling):
        if not embeds_only:
            return extra
        path = folder / "modules.json"
        raise QcandleError(f"{path} asks for {problem}, which is not supported. Use another embedding model.")
    extra.metadata |= {f"{family.name}.pooling_type": POOLINGS.index(pooling), NORMALIZE: "Normalize" in kinds}
    extra.metadata |= limits(folder) | _prompts(folder, config)
    for name, path in zip(DENSE, (path for kind, path in listed if kind == "Dense"), strict=False):
        _add_dense(extra, family.name, name, path)
    return extra


def limits(folder: Path) -> Metadata:
    """Newer folders keep the length in the tokenizer's config alone."""
    config = _reader(folder / "sentence_bert_config.json")
    keys: Metadata = {OURS + "lowercase": True} if config.flag("do_lower_case", False) else {}
    if "max_seq_length" in config:
        return keys | {MAX_LENGTH: config.integer("max_seq_length")}
    length = _reader(folder / "tokenizer_config.json").values.get("model_max_length")
    return keys | ({MAX_LENGTH: length} if isinstance(length, int) and 1 < length < 2**31 else {})  # 1e30 is none


def _pooling(config: ConfigReader) -> str | None:
    """None for any other, and for several at once."""
    if "pooling_mode" in config:
        return {"mean": "mean", "cls": "cls", "lasttoken": "last"}.get(str(config.values["pooling_mode"]))
    modes = [key for key, value in config.values.items() if key.startswith("pooling_mode_") and value]
    return next((name for name, flag in _MODES.items() if modes == [f"pooling_mode_{flag}"]), None)


def _unsupported(kinds: list[str], pooling: str | None) -> str | None:
    if others := [kind for kind in kinds if kind not in _FOLLOWED]:
        return f"a {others[0][:40]} module"
    if kinds != sorted(kinds, key=_FOLLOWED.index) or kinds.count("Dense") > len(DENSE):
        return f"the modules {', '.join(kinds[:10])}"
    return None if pooling else "a pooling other than mean, cls or last token"


def _prompts(folder: Path, pooling: ConfigReader) -> Metadata:
    config = _reader(folder / "config_sentence_transformers.json")
    prompts = config.section("prompts")
    keys: Metadata = {PROMPT + name: prompts.text(name, "") for name in prompts.values}
    if "default_prompt_name" in config:
        keys[OURS + "default_prompt"] = config.choice("default_prompt_name", prompts.values or [""])
    return keys | ({} if pooling.flag("include_prompt", True) else {OURS + "include_prompt": False})


def _add_dense(extra: ModelFile, architecture: str, name: str, folder: Path) -> None:
    if not (folder / "model.safetensors").exists():
        raise QcandleError(f"{folder} has no model.safetensors. Save the model again with sentence-transformers.")
    config, stored = _reader(folder / "config.json"), read_safetensors(folder)
    activations = ["torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"]
    extra.metadata[f"{OURS}{name}.tanh"] = config.choice("activation_function", activations) == activations[0]
    extra.metadata |= {
        f"{architecture}.{name}_feat_{side}": config.integer(f"{side}_features") for side in ("in", "out")
    }
    for part in ("weight", "bias") if config.flag("bias", True) else ("weight",):
        if f"linear.{part}" not in stored:
            raise config.error(f"the tensor linear.{part} is missing")
        extra.tensors[f"{name}.{part}"] = stored.pop(f"linear.{part}")
    refuse_unused(str(folder), stored)
