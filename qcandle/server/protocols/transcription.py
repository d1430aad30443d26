"""`/v1/audio/transcriptions` and `/v1/audio/translations`, whose requests are forms."""

import dataclasses
import math
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from qcandle.base.errors import SettingError
from qcandle.server.models import ServedModel
from qcandle.server.protocols.body import Body, Payload
from qcandle.server.protocols.work import Json, Output, Steps, Work

UPLOAD_LIMIT = 64 << 20  # an hour of MP3 at 128 kbit/s
MOST_FIELDS, LONGEST_FIELD = 64, 1 << 16

_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class TranscriptionBody(Body):
    """The upload stays bytes in memory: neither it nor its file name is ever taken for a path."""

    limit = UPLOAD_LIMIT
    refused: ClassVar = {"stream": ("false", "False", "0"), "include": ()}
    translates: ClassVar[bool] = False

    file: bytes
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, Field(strict=False)] = 0.0
    timestamp_granularities: Literal["segment"] = "segment"

    @classmethod
    def fields(cls, payload: Payload) -> Json:
        """Of a repeated field, such as `timestamp_granularities[]`, the distinct values are joined by commas."""
        values: dict[str, list[bytes]] = {}
        for name, value in _parts(payload):
            if name != "file" and len(value) > LONGEST_FIELD:
                raise SettingError(name[:60], f"is longer than {LONGEST_FIELD} bytes. Send less.")
            values.setdefault(name.removesuffix("[]"), []).append(value)
        if len(files := values.pop("file", [])) > 1:
            raise SettingError("file", "is given more than once. Send a request for each recording.")
        texts = {name: b",".join(dict.fromkeys(each)).decode(errors="replace") for name, each in values.items()}
        return {name: text for name, text in texts.items() if text} | {"file": next(iter(files), None)}

    def prepare(self, model: ServedModel) -> Work:
        from qcandle.api.transcription import LANGUAGES, WRITERS, Segment

        transcriber = model.loaded.transcriber

        def steps() -> Steps:
            segments = list[Segment]()
            with transcriber.start(
                self.file, self.language, self.translates, self.prompt, self.temperature, "The file"
            ) as job:
                for window in job:
                    segments += window
                    yield 0
                result = job.result(segments)
            if writer := WRITERS.get(self.response_format):
                yield Output("".join(writer(segments)).encode(), _MEDIA_TYPES[self.response_format])
                return
            answer: Json = {"text": result.text, "usage": {"type": "duration", "seconds": math.ceil(result.duration)}}
            if self.response_format == "verbose_json":
                answer |= {
                    "task": "translate" if self.translates else "transcribe",
                    "language": "english" if self.translates else LANGUAGES.get(result.language or "", ""),
                    "duration": result.duration,
                    "segments": [{"id": id} | dataclasses.asdict(each) for id, each in enumerate(segments)],
                }
            yield Output.of(answer, depth=2)

        return steps()


class TranslationBody(TranscriptionBody):
    translates = True


def _parts(payload: Payload) -> list[tuple[str, bytes]]:
    import python_multipart

    if not payload.content_type.lower().startswith("multipart/form-data"):
        raise SettingError("body", "must be multipart/form-data, with the recording as file: curl -F file=@talk.mp3")
    parts: list[tuple[str, bytes]] = []

    def add(part: Any) -> None:
        if len(parts) == MOST_FIELDS:
            raise SettingError("body", f"has more than {MOST_FIELDS} fields. Send fewer.")
        value = part.file_object.getvalue() if hasattr(part, "file_object") else part.value or b""
        parts.append(((part.field_name or b"").decode(errors="replace"), value))

    try:
        headers: Any = {"Content-Type": payload.content_type}
        parser = python_multipart.create_form_parser(headers, add, add, {"MAX_MEMORY_FILE_SIZE": math.inf})
        parser.write(payload.content)
        parser.finalize()
    except ValueError as error:
        raise SettingError("body", f"is not a valid form: {str(error)[:200]}.") from None
    return parts
