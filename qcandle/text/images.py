"""The image parts of messages, and their places in a rendered prompt.

A string is never a path here, and no URL is fetched, so messages from a client can reach nothing but their own data.
"""

import base64
import contextlib
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from qcandle.base.errors import QcandleError

MOST_BYTES = 256 << 20  # of an image's file

Piece = str | list[int]
"""Text that is yet to be tokenized, or tokens."""


class ImagePart(NamedTuple):
    image: Any  # the bytes of a file, or a Pillow image
    small: bool  # few tokens are wanted
    name: str  # for messages


class ImageReader(Protocol):
    placeholder: str  # what a chat template writes for an image

    def pieces(self, parts: list[ImagePart]) -> list[list[Piece]]:
        """What each image becomes. It starts and ends with text."""


def no_reader() -> ImageReader:
    raise QcandleError("This model cannot read images.")


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url", "input_image")


def _parts(message: Any) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def has_images(messages: Any) -> bool:
    return isinstance(messages, list | tuple) and any(is_image(part) for each in messages for part in _parts(each))


def replaced(messages: Sequence[Any], change: Callable[[Mapping[str, Any]], Any]) -> list[Any]:
    """Copies of `messages`, with `change(part)` in place of each image part."""
    return [
        {**message, "content": [change(part) if is_image(part) else part for part in parts]}
        if (parts := _parts(message))
        else message
        for message in messages
    ]


def source_of(part: Mapping[str, Any]) -> tuple[Any, Any]:
    """An image part's image and detail, in OpenAI's spelling or transformers'."""
    source = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        return source.get("url"), source.get("detail", part.get("detail"))
    return source, part.get("detail")


def image_parts(messages: Sequence[Any]) -> Iterator[ImagePart]:
    for number, message in enumerate(messages, 1):
        for index, part in enumerate(filter(is_image, _parts(message)), 1):
            source: Any
            (source, detail), name = source_of(part), f"Image {index} of message {number}"
            if isinstance(source, os.PathLike):
                source, name = read_file(source), os.fspath(source)
            elif isinstance(source, str) or source is None:
                source = _from_url(source or "", name)
            yield ImagePart(bytes(source) if isinstance(source, bytearray) else source, detail == "low", name)


def with_paths(messages: Any) -> Any:
    """For Python's callers alone: in a part of type `image`, a string that is no URL becomes a path."""

    def change(part: Mapping[str, Any]) -> Mapping[str, Any]:
        source, detail = source_of(part)
        if part["type"] != "image" or not isinstance(source, str) or re.match(r"data:|\w+://", source, re.IGNORECASE):
            return part
        return {"type": "image", "image": Path(source), "detail": detail}

    return replaced(messages, change) if has_images(messages) else messages


def as_data_url(data: bytes, name: str | Path) -> dict[str, Any]:
    """A part that JSON can hold, of the file `name`."""
    import mimetypes

    kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{base64.b64encode(data).decode()}"}}


def read_file(path: os.PathLike[str]) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise QcandleError(f"Cannot read the image {path}: {getattr(error, 'strerror', error)}.") from None
    if len(data) > MOST_BYTES:
        raise QcandleError(f"{path} is larger than the {MOST_BYTES >> 20} MiB that an image may take. Scale it down.")
    return data


def _from_url(url: str, name: str) -> bytes:
    if not (header := re.match(r"data:[^,]{0,200};base64,", url, re.IGNORECASE)):
        raise QcandleError(
            f"{name} is not a base64 data: URL, and no other URL or path is opened. "
            "Send the image itself, as data:image/jpeg;base64,..."
        )
    try:
        return base64.b64decode(url[header.end() :] + "==", altchars=b"-_")  # clients may leave out the padding
    except ValueError:
        raise QcandleError(f"{name} is not valid base64. Encode the image's file again.") from None


def encode(
    messages: Sequence[Any], reader: ImageReader, render: Callable[[Any], str], tokenize: Callable[[str], list[int]]
) -> list[int]:
    """The prompt of a chat that has images. For a template that does not write them, a number marks their places."""
    parts, texts = list(image_parts(messages)), list[str]()
    with contextlib.suppress(QcandleError):
        texts = render(messages).split(reader.placeholder)
    if len(texts) != len(parts) + 1:
        mark = f"9{secrets.randbits(60):020o}"
        texts = render(replaced(messages, lambda part: {"type": "text", "text": mark})).split(mark)
    if len(texts) != len(parts) + 1:
        raise QcandleError("The chat template leaves out a message that has an image. Put images in user messages.")
    return _spliced(texts, reader.pieces(parts), tokenize)


def _spliced(texts: list[str], images: list[list[Piece]], tokenize: Callable[[str], list[int]]) -> list[int]:
    """The tokens of `texts` with an image between each two. Neighbouring texts are joined before they are tokenized."""
    ids, text = list[int](), texts[0]
    for pieces, following in zip(images, texts[1:], strict=True):
        for piece in (*pieces, following):
            if isinstance(piece, str):
                text += piece
            else:
                ids += tokenize(text) + piece
                text = ""
    return ids + tokenize(text)
