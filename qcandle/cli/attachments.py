"""Files as parts of a message. A part holds the file's content, so a saved conversation needs no other file."""

import mimetypes
import re
from pathlib import Path
from typing import Any

from qcandle.base.errors import QcandleError
from qcandle.base.text_files import read_text
from qcandle.text import images

LARGEST_TEXT = 4 << 20


def image_part(name: str | Path) -> dict[str, Any]:
    from qcandle.tasks.images.decoding import Picture

    data = images.read_file(Path(name))
    Picture(data, str(name)).rgb()  # so that an error names the file
    return images.as_data_url(data, name)


def file_part(path: Path) -> dict[str, Any]:
    """An image, or else text under the file's name."""
    kind = mimetypes.guess_type(path.name)[0] or "image/webp" * (path.suffix.lower() == ".webp")
    if kind.startswith("image/") and "svg" not in kind:
        return image_part(path)
    if kind == "application/pdf" or ".openxmlformats" in kind:
        raise QcandleError(f"{path} is neither plain text nor an image. Save it as text first.")
    if not path.is_file() or path.stat().st_size > LARGEST_TEXT:
        raise QcandleError(
            f"{path} is not a file of at most {LARGEST_TEXT >> 20} MiB. Check the name, or attach a part."
        )
    text = read_text(path).strip("\n")
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return {"type": "text", "text": f"{path.name}:\n{fence}\n{text}\n{fence}\n"}
