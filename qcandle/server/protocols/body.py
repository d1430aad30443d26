"""The base of the declared requests: from bytes to checked fields, or to an error that names the field."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.exceptions import HTTPException

from qcandle.base.errors import SettingError
from qcandle.base.report import log
from qcandle.server.errors import ErrorForm, openai_error
from qcandle.server.models import Models, ServedModel
from qcandle.server.protocols.work import Json, Output, Work

T = TypeVar("T")

BODY_LIMIT = 4 << 20
IMAGES_LIMIT = 28 << 20

List = Annotated[list[T], Field(fail_fast=True)]
"""Without `fail_fast`, a million wrong items would make a million errors."""

_IMAGE = re.compile(rb'"data(?::image|"\s*:\s*")[^"]*')  # a data: URL, or Anthropic's base64 source
_MOST_IGNORED = 200
_ignored: set[str] = set()


@dataclass(frozen=True)
class Payload:
    content: bytes
    content_type: str = ""


def note_ignored(kind: str, names: Iterable[str]) -> None:
    """Each is logged once."""
    for name in names:
        if len(_ignored) >= _MOST_IGNORED:
            return
        if (line := f"Ignoring the {kind} {name[:60]!r}.") not in _ignored:
            _ignored.add(line)
            log.info("%s", line)


class Part(BaseModel):
    """An object in a request. A field that is null counts as left out."""

    model_config = ConfigDict(strict=True, defer_build=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @classmethod
    def checked(cls, fields: Any, name: str = "") -> Self:
        """`name` is that of the field that holds it."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _explained(error, fields, name) from None


def checked_as(kind: type[Part]) -> AfterValidator:
    """For an object that a chat template must see as it was sent, with all of its keys in their order."""
    return AfterValidator(lambda fields: kind.model_validate(fields) and fields)


class Body(Part):
    """A route's request."""

    method: ClassVar[str] = "POST"  # the fields of a GET are those of its query
    limit: ClassVar[int] = BODY_LIMIT
    images_limit: ClassVar[int] = 0  # further bytes that images may take
    image_pattern: ClassVar[re.Pattern[bytes]] = _IMAGE
    error_form: ClassVar[ErrorForm] = openai_error
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # fields, each with the values that ask for nothing

    model: Any = None

    @abstractmethod
    def prepare(self, model: ServedModel) -> Work:
        """It runs in a thread, and does not run the model."""

    @classmethod
    async def without_model(cls, payload: Payload, models: Models) -> Output | None:
        """The answer to a small request that needs no loaded model, and no place in the queue."""
        return None

    @classmethod
    def check_size(cls, size: int) -> None:
        if size > cls.limit + cls.images_limit:
            raise cls._too_large()

    @classmethod
    def _too_large(cls) -> HTTPException:
        images = f", and {cls.images_limit} more for images" if cls.images_limit else ""
        return HTTPException(413, f"The request is larger than the limit of {cls.limit} bytes{images}. Send less.")

    @classmethod
    def fields(cls, payload: Payload) -> Json:
        excess = len(payload.content) - cls.limit
        if excess > 0 and excess > sum(
            image.end() - image.start() for image in cls.image_pattern.finditer(payload.content)
        ):
            raise cls._too_large()
        try:
            fields = json.loads(payload.content)
            json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()  # finds NaN and halves of surrogate pairs
        except (ValueError, RecursionError) as error:
            raise SettingError("body", f"is not valid JSON: {str(error)[:200]}.") from None
        if not isinstance(fields, dict):
            raise SettingError("body", "must be a JSON object.")
        return fields

    @classmethod
    def model_name(cls, payload: Payload) -> str | None:
        """Read apart, so that a request that waits for its model holds only its bytes."""
        return name if isinstance(name := cls.fields(payload).get("model"), str) else None

    @classmethod
    def parse(cls, payload: Payload) -> Self:
        fields = cls.fields(payload)
        for name, harmless in cls.refused.items():
            if fields.get(name) not in (None, *harmless):
                raise SettingError(name, "is not supported by this server. Leave it out.")
        body = cls.checked(fields)
        unknown = fields.keys() - cls.model_fields.keys() - cls.refused.keys()
        note_ignored("field", (name for name in unknown if fields[name] is not None))
        return body


def _explained(error: ValidationError, fields: Any, name: str) -> SettingError:
    """A union gives an error for each of its members. The deepest is the one that the client came closest to."""
    located = [(_path(each, fields), each) for each in error.errors(include_url=False)]
    path, first = max(located, key=lambda pair: len(pair[0]))
    name = (name + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)).lstrip(".")
    if first["type"] == "missing":
        return SettingError(name, "is required.")
    if first["type"] == "value_error":
        return SettingError(name, str(first["ctx"]["error"]))
    if first["type"] in ("union_tag_invalid", "union_tag_not_found"):
        tags = first["ctx"].get("expected_tags")
        kinds = f"The type {first['ctx']['tag']!r:.40} is not supported: use one of {tags}." if tags else ""
        return SettingError(name, f"needs a type that this server knows. {kinds}".strip())
    wanted = dict.fromkeys(_wanted(each) for other, each in located if other == path)
    return SettingError(name, f"must {', or '.join(wanted)}, not {first['input']!r:.40}.")


def _wanted(error: Any) -> str:
    if error["type"] in ("model_type", "dict_type", "model_attributes_type"):
        return "be an object"
    wanted = error["msg"].split(" should ", 1)[-1].partition(" after validation")[0]  # "Input should be a valid list"
    return wanted.replace("a valid integer", "an integer").replace("a valid ", "a ")


def _path(error: Any, value: Any) -> list[str | int]:
    """pydantic's location, without the names that it gives to the members of a union."""
    path, location = list[str | int](), error["loc"]
    for depth, step in enumerate(location, 1):
        is_tag = isinstance(value, dict) and value.get("type") == step and location[depth : depth + 1] == (step,)
        if (isinstance(value, list) and isinstance(step, int)) or (
            isinstance(value, dict) and step in value and not is_tag
        ):
            path, value = [*path, step], value[step]
        elif error["type"] == "missing" and depth == len(location):
            path.append(step)
    return path
