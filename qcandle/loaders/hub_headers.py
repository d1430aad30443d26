"""Stand-ins for a repository's files: a GGUF or safetensors file has its real header and size, and zeros after that.

The zeros are a hole in the file, and take no disk. Any loader can then list the tensors.
"""

import contextlib
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from qcandle.base.errors import QcandleError
from qcandle.loaders import gguf

_FIRST, _MOST = 1 << 20, 1 << 28  # bytes of a header to ask for


def fetch(name: str, commit: str | None, file: str, folder: Path) -> Path:
    """Puts the file in `folder`, and returns that."""
    path, url = folder / file, huggingface_hub.hf_hub_url(name, file, revision=commit)
    if folder.resolve() not in path.resolve().parents:
        raise QcandleError(f"{name} lists {file!r}, which is not a file of its own.")
    if path.exists():
        return folder
    path.parent.mkdir(parents=True, exist_ok=True)
    size = huggingface_hub.get_hf_file_metadata(url).size or 0
    length = _FIRST if path.suffix in (".gguf", ".safetensors") else size
    while True:
        with path.open("wb") as out:
            out.write(_first_bytes(url, min(length, size)))
            out.truncate(size)
        if length >= min(size, _MOST) or _has_header(path, length):
            return folder
        length *= 4


def _first_bytes(url: str, count: int) -> bytearray:
    """A server that ignores the range is cut off."""
    data, headers = bytearray(), build_hf_headers() | {"Range": f"bytes=0-{max(count - 1, 0)}"}
    with huggingface_hub.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as reply:
        hf_raise_for_status(reply)
        for piece in reply.iter_bytes():
            data += piece
            if len(data) >= count:
                break
    return data[:count]


def _has_header(path: Path, length: int) -> bool:
    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            return 8 + int.from_bytes(file.read(8), "little") <= length
    with contextlib.suppress(QcandleError):
        return gguf.header_size(path) <= length
    return False
