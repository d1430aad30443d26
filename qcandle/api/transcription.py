"""What the command line and the server need of transcription, beside `LoadedModel.transcriber`."""

from qcandle.tasks.transcription.result import WRITERS, Segment, Transcript
from qcandle.tasks.transcription.tokens import language_code
from qcandle.tasks.transcription.transcriber import Transcriber, Transcription
from qcandle.text.whisper_vocab import LANGUAGES

__all__ = ["LANGUAGES", "WRITERS", "Segment", "Transcriber", "Transcript", "Transcription", "language_code"]
