"""What huggingface_hub has downloaded, which other programs share.

A repository's folder has `snapshots/COMMIT/FILE`. That is a link to `blobs/HASH`, which may be a link to a store that
all repositories share. On a file system without links it is the file itself.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import are_symlinks_supported


@dataclass(frozen=True)
class Repository:
    name: str
    folder: Path

    def snapshots(self) -> Iterator[tuple[Path, list[str]]]:
        """Each commit's folder and files: the main branch's first, then from the newest."""
        main = ""
        with contextlib.suppress(OSError, ValueError):
            main = (self.folder / "refs" / "main").read_text().strip()
        commits = sorted(self.folder.glob("snapshots/*/"), key=lambda each: (each.name != main, -each.stat().st_mtime))
        for folder in commits:
            yield folder, [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def owned(self, chosen: Callable[[str], bool]) -> list[Path]:
        """The chosen files in every commit, and the blobs that nothing else uses. Never what a user has put there."""
        paths = [(folder / file, chosen(file)) for folder, files in self.snapshots() for file in files]
        links = [(path, wanted) for path, wanted in paths if path.is_symlink()]
        if not (links or are_symlinks_supported(self.folder.parent)):
            return [path for path, wanted in paths if wanted]
        ours, others = ({_target(path) for path, wanted in links if wanted == side} for side in (True, False))
        blobs = {blob for blob in ours - others if blob.parent == self.folder / "blobs"}
        root = self.folder.parent
        stored = {_target(blob) for blob in blobs if blob.is_symlink() and root in _target(blob).parents}
        if stored:
            stored -= {_target(link) for link in root.glob("*/blobs/*") if link.is_symlink() and link not in blobs}
        return [*(path for path, wanted in links if wanted), *blobs, *stored]

    def remove_if_empty(self) -> None:
        """Without this, `hf cache` would go on listing it."""
        if not any(path.is_file() for kind in ("snapshots", "blobs") for path in (self.folder / kind).rglob("*")):
            shutil.rmtree(self.folder, ignore_errors=True)


def _target(link: Path) -> Path:
    return Path(os.path.normpath(link.parent / link.readlink()))


def repository(name: str) -> Repository:
    return Repository(name, Path(constants.HF_HUB_CACHE).resolve() / f"models--{name.replace('/', '--')}")


def repositories() -> list[Repository]:
    folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*/"))
    return [repository(folder.name.removeprefix("models--").replace("--", "/", 1)) for folder in folders]
