"""Where chat templates come from: a checkpoint, the model file, the built-in ones, or a file of the user's."""

import os
import re
from pathlib import Path

from qcandle.base.errors import QcandleError
from qcandle.base.text_files import read_text
from qcandle.loaders.json_file import read_json
from qcandle.loaders.model_file import Metadata

KEY = "tokenizer.chat_template"
BUILT_IN = ("llama2", "llama3", "chatml", "mistral", "gemma")
FLAG = f"--chat-template with one of {', '.join(BUILT_IN)} or a Jinja file"

Templates = dict[str, str]  # sources by name; "default" and "tool_use" are chosen automatically


def checkpoint_templates(folder: Path) -> Metadata:
    """The keys for a checkpoint's templates. As in transformers, Jinja files win over tokenizer_config.json."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    files["default"] = folder / "chat_template.jinja"
    templates = {name: read_text(path) for name, path in files.items() if path.is_file()}
    for name in ("tokenizer_config.json", "chat_template.json"):  # the second is a multimodal checkpoint's
        templates = templates or _of_config(folder / name)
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
        key.removeprefix(KEY + ".") if key != KEY else "default": source
        for key, source in metadata.items()
        if (key == KEY or key.startswith(KEY + ".")) and isinstance(source, str) and source.strip()
    }
    if choice is None:
        if own.get("default") in BUILT_IN:  # llama.cpp accepts a name in place of the source
            return choose({}, own["default"])
        return own
    if isinstance(choice, str) and choice in own:
        return {"default": own[choice]}
    if isinstance(choice, str) and choice.lower() in BUILT_IN:
        return {"default": read_text(Path(__file__).with_name("templates") / f"{choice.lower()}.jinja")}
    path = Path(os.path.expanduser(choice))
    if not os.path.exists(path):
        others = f" This model also has: {', '.join(own)}." if own.keys() - {"default"} else ""
        raise QcandleError(f"The chat template '{choice}' is neither built in nor a file. Pass {FLAG}.{others}")
    templates = _of_config(path) if path.suffix.lower() == ".json" else {"default": read_text(path)}
    if "messages" not in templates.get("default", ""):
        raise QcandleError(f"{path} holds no chat template that uses `messages`. Pass {FLAG}.")
    return templates
