"""The models that Ollama has on this machine. They are read in place and never changed.

A manifest, `manifests/HOST/NAMESPACE/NAME/TAG`, lists a model's layers. Each is the file `blobs/sha256-DIGEST`.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qcandle.base.errors import QcandleError
from qcandle.base.text_files import read_text
from qcandle.loaders.json_file import read_json

PREFIX = "ollama:"
"""A name with a slash needs it, since `owner/repo:QUANT` means the Hugging Face Hub."""

_SERVICE_FOLDER = "/usr/share/ollama/.ollama/models"  # of its Linux installer


@dataclass(frozen=True)
class OllamaModel:
    name: str
    manifest: Path

    def layers(self, kind: str) -> list[Path]:
        """`kind` is model, projector, adapter, params or system."""
        layers, found = read_json(self.manifest).get("layers"), []
        for layer in layers if isinstance(layers, list) else ():
            if isinstance(layer, dict) and layer.get("mediaType") == f"application/vnd.ollama.image.{kind}":
                if not (digest := re.fullmatch(r"sha256[:-]([0-9a-f]{64})", str(layer.get("digest")))):
                    raise QcandleError(f"{self.manifest} is damaged. Run `ollama pull` for it again.")
                found.append(self.manifest.parents[4] / "blobs" / f"sha256-{digest[1]}")
        return found

    @property
    def weights(self) -> Path:
        if not (found := self.layers("model")):
            raise QcandleError(f"Ollama has no GGUF for {self.name}: it is a cloud model, or in another format.")
        return found[0]

    @property
    def parameters(self) -> dict[str, Any]:
        """Under Ollama's names, such as `num_ctx`."""
        return {key: value for path in self.layers("params") for key, value in read_json(path).items()}

    @property
    def system_prompt(self) -> str | None:
        return next(map(read_text, self.layers("system")), None)


def models() -> list[OllamaModel]:
    chosen = os.environ.get("OLLAMA_MODELS")
    found: dict[str, OllamaModel] = {}
    for folder in [chosen] if chosen else ["~/.ollama/models", _SERVICE_FOLDER]:
        root = Path(os.path.expanduser(folder), "manifests")
        for manifest in sorted(root.glob("*/*/*/[!.]*")) if os.access(root, os.R_OK) else ():
            *path, tag = manifest.relative_to(root).parts
            name = "/".join(path).removeprefix("registry.ollama.ai/").removeprefix("library/")
            name = f"{PREFIX * ('/' in name)}{name}:{tag}"
            found.setdefault(name, OllamaModel(name, manifest))
    return list(found.values())


def find(name: object) -> OllamaModel | None:
    """As in Ollama, case does not matter and the tag is `latest` by default. A local path takes precedence."""
    if not isinstance(name, str) or ("/" in name and not name.startswith(PREFIX)):
        return None
    if os.path.exists(name) or os.path.exists(name.rpartition(":")[0]):
        return None
    wanted = name.removeprefix(PREFIX).lower()
    matches = (each for each in models() if each.name.removeprefix(PREFIX).lower() in (wanted, f"{wanted}:latest"))
    return next(matches, None)
