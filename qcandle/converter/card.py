"""A checkpoint's model card: the YAML at the top of its README.md, under GGUF's standard keys."""

import io
import os
import re
from pathlib import Path
from typing import Any

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.base.text_files import read_stream, read_text
from qcandle.loaders.locate import repository_of
from qcandle.loaders.model_file import Metadata
from qcandle.loaders.safetensors import CARD

SOURCE = "general.source.repo_url"

_HUB = "https://huggingface.co/"
_REPOSITORY = re.compile(rf"(?:{re.escape(_HUB)}(?:datasets/)?)?(\w[\w.-]*)/([\w.-]+)/?", re.ASCII)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)(^---[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
_LEFT_OUT = "Its licence, base model and tags are left out; --metadata sets them."

# GGUF's key after `general.`, and the card's fields that fill it.
_STRINGS = {"license": "license", "license.name": "license_name", "license.link": "license_link"}
_LISTS = {"tags": "tags pipeline_tag", "languages": "language languages"}
_PARENTS = {"base_model": "base_model base_models", "dataset": "datasets dataset"}


def read(folder: Path, download: bool) -> Metadata:
    """With `download`, one in the Hub's cache gets its card first. A card that cannot be read costs only a warning."""
    repository = repository_of(folder)
    if download and repository:
        from qcandle.loaders import hub

        try:
            hub.fetch_beside(repository, folder / CARD, lambda files: [CARD] if CARD in files else [])
        except QcandleError:
            log.warning("The model card of %s could not be downloaded. %s", repository, _LEFT_OUT)
    fields, keys = _front_matter(folder / CARD), dict[str, Any]()
    keys |= {key: ",".join(_strings(fields, names)) for key, names in _STRINGS.items()}
    keys |= {key: _strings(fields, names) for key, names in _LISTS.items()}
    for kind, names in _PARENTS.items():
        parents = [name for name in _strings(fields, names) if not name.startswith(("/", "./", "../", "~"))]
        keys[f"{kind}.count"] = len(parents)
        for index, parent in enumerate(parents):
            keys |= {f"{kind}.{index}.{key}": value for key, value in _parent(parent, kind).items()}
    if repository and re.fullmatch(r"\w[\w./-]*", keys["license.link"]):  # a file that stays behind, such as LICENSE
        keys["license.link"] = f"{address(repository)}/blob/main/{keys['license.link']}"
    source = {SOURCE: address(repository)} if repository else {}
    return {f"general.{key}": value for key, value in keys.items() if value} | source


def address(repository: str) -> str:
    return _HUB + repository


def repository_at(url: object) -> str | None:
    """`owner/repo`, if this is its address on the Hub."""
    match = _REPOSITORY.fullmatch(url) if isinstance(url, str) and url.startswith(_HUB) else None
    return f"{match[1]}/{match[2]}" if match else None


def _front_matter(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    import yaml

    try:
        match = _FRONT_MATTER.match(_top(path))
        if match and not match[2]:
            raise QcandleError(f"The fields at the top of {path} have no closing ---.")
        # BaseLoader keeps every value a string, so that the language `no` is not false. Published cards have tabs.
        fields = yaml.load("\n" + match[1].expandtabs(2), yaml.BaseLoader) if match else None
        if isinstance(fields, dict | None):
            return fields or {}
        problem = f"The top of {path} has no fields such as `license: mit`."
    except QcandleError as error:
        problem = str(error)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = f"The top of {path} is not valid YAML{f' at line {mark.line + 1}' if mark else ''}."
    log.warning("%s %s", problem, _LEFT_OUT)
    return {}


def _top(path: Path) -> str:
    """The prose below the fields may be in any code page."""
    try:
        return read_text(path)
    except QcandleError:
        if not os.access(path, os.R_OK) or not (end := re.search(rb"\S\s*\n---", data := path.read_bytes())):
            raise
        return read_stream(io.BytesIO(data[: end.end()]), path)


def _strings(fields: dict[str, Any], names: str) -> list[str]:
    """Each field may hold one string or a list."""
    values = (fields.get(name) for name in names.split())
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    texts = (item.strip() for item in items if isinstance(item, str))
    return list(dict.fromkeys(text for text in texts if text not in ("", "null", "~")))


def _parent(name: str, kind: str) -> dict[str, str]:
    if not (match := _REPOSITORY.fullmatch(name)):
        return {"repo_url" if "://" in name else "name": name}
    url = address(f"{'datasets/' * (kind == 'dataset')}{match[1]}/{match[2]}")
    return {"name": match[2], "organization": match[1], "repo_url": url}
