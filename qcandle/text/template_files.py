"""Where chat templates come from: a checkpoint, the model file, the built-in ones, or a file of the user's."""

import os
import re
from pathlib import Path

from qcandle.base.errors import QcandleError
from qcandle.base.text_files import read_text
from qcandle.loaders.json_file import read_json
from qcandle.loaders.model_file import Metadata
from qcandle.text.chat_formats import FORMATS

KEY = "tokenizer.chat_template"
_FILES = ("llama2", "llama3", "chatml", "mistral", "gemma", "gemma4")
BUILT_IN = (*_FILES, *FORMATS)
FLAG = f"--chat-template with a name such as {', '.join(_FILES)}, or a Jinja file"

Templates = dict[str, str]  # sources by name; "default" and "tool_use" are chosen automatically


def built_in(name: str) -> str:
    if name in FORMATS:
        return FORMATS[name].jinja()
    return read_text(Path(__file__).with_name("templates") / f"{name}.jinja")


def _resolved(source: str) -> str:
    """llama.cpp's converter may write a name in place of the source."""
    name = source.strip().lower()
    return built_in(name) if name in BUILT_IN else source


def checkpoint_templates(folder: Path) -> Metadata:
    """The keys for a checkpoint's templates. As in transformers, Jinja files win over tokenizer_config.json."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    files["default"] = folder / "chat_template.jinja"
    templates = {name: read_text(path) for name, path in files.items() if path.is_file()}
    for name in ("tokenizer_config.json", "chat_template.json"):  # the second is a multimodal checkpoint's
        templates = templates or _of_config(folder / name)
    return as_metadata(templates)


def as_metadata(templates: Templates) -> Metadata:
    named = {re.sub("[^A-Za-z0-9]", "_", name): source for name, source in templates.items() if name != "default"}
    metadata: Metadata = {f"{KEY}.{name}": source for name, source in named.items()}
    if named:
        metadata[KEY + "s"] = list(named)
    if "default" in templates:
        metadata[KEY] = templates["default"]
    return metadata


def _of_config(path: Path) -> Templates:
    found = (read_json(path) if path.is_file() else {}).get("chat_template") or {}
    if isinstance(found, list):
        found = {str(entry.get("name")): entry.get("template") for entry in found if isinstance(entry, dict)} or found
    templates: dict = found if isinstance(found, dict) else {"default": found}
    if not all(isinstance(source, str) for source in templates.values()):
        raise QcandleError(f"The chat_template in {path} is neither a string nor a list of named templates. Fix it.")
    return templates


def choose(metadata: Metadata, choice: str | os.PathLike[str] | None) -> Templates:
    """The templates that `--chat-template` selects; without it, those of the model file."""
    own = {
        key.removeprefix(KEY + ".") if key != KEY else "default": _resolved(source)
        for key, source in metadata.items()
        if (key == KEY or key.startswith(KEY + ".")) and isinstance(source, str) and source.strip()
    }
    if choice is None:  # Gemma 4's files may have none
        return own or ({"default": built_in("gemma4")} if metadata.get("general.architecture") == "gemma4" else {})
    if isinstance(choice, str) and choice in own:
        return {"default": own[choice]}
    path, name = Path(os.path.expanduser(choice)), choice.lower() if isinstance(choice, str) else ""
    if name in _FILES or (name in FORMATS and not os.path.isfile(path)):
        return {"default": built_in(name)}
    if not os.path.exists(path):
        others = f" This model also has: {', '.join(own)}." if own.keys() - {"default"} else ""
        raise QcandleError(f"The chat template '{choice}' is neither built in nor a file. Pass {FLAG}.{others}")
    templates = _of_config(path) if path.suffix.lower() == ".json" else {"default": read_text(path)}
    templates = {name: _resolved(source) for name, source in templates.items()}
    if "messages" not in templates.get("default", ""):
        raise QcandleError(f"{path} holds no chat template that uses `messages`. Pass {FLAG}.")
    return templates
