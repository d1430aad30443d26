"""Where Whisper's control tokens are, and the prompts that are made of them."""

import numpy as np

from qcandle.base.errors import QcandleError, SettingError
from qcandle.text.tokenizer import Tokenizer
from qcandle.text.whisper_vocab import ENGLISH_END, LANGUAGES, NON_SPEECH, TASKS

_ALIASES = {"jv": "jw", "nb": "no", "iw": "he", "fil": "tl", "burmese": "my", "mandarin": "zh"}
_CODES = {code: code for code in LANGUAGES} | {name: code for code, name in LANGUAGES.items()} | _ALIASES


def language_code(language: object) -> str | None:
    """From a code, a tag such as pt-BR, or an English name. None, "" and "auto" all ask for detection."""
    name = "" if language is None else str(language).strip().lower().replace("_", "-").partition("-")[0]
    if name not in (*_CODES, "", "auto"):
        raise SettingError(
            "language", f"is {language!r:.40}, which Whisper does not know. Use {', '.join(sorted(LANGUAGES))}."
        )
    return _CODES.get(name)


class WhisperTokens:
    """Ids below `end` are text, and those from `first_timestamp` to `size` are the encoder's positions."""

    def __init__(self, name: str, tokenizer: Tokenizer, vocabulary: int, positions: int) -> None:
        self.tokenizer, self._name = tokenizer, name
        ids = {tokenizer.token_bytes(id, special=True).decode(errors="replace"): id for id in tokenizer.control_ids}
        self.end, self.start, last = (
            ids.get(f"<|{each}|>", -1) for each in ("endoftext", "startoftranscript", TASKS[-1])
        )
        self.first_timestamp, self.size = last + 1, last + 2 + positions
        self.languages = {code: ids[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in ids}
        if not (0 < self.end < self.start < last and self.size <= vocabulary):
            raise QcandleError(f"The tokenizer of {name} is not that of this Whisper. Pass --tokenizer with its own.")
        if self.end == ENGLISH_END:  # it has the languages' tokens, but was not trained on them
            self.languages = {}
        tasks = range(self.first_timestamp - len(TASKS), self.first_timestamp)
        self._translate, self._transcribe, _, self._previous, self.no_speech, _ = tasks
        suppressed = tokenizer.suppressed_ids or (
            id for id in range(self.end) if tokenizer.token_bytes(id) in NON_SPEECH
        )
        self.suppressed = np.array([id for id in suppressed if id < self.end], int)

    def checked_language(self, language: object) -> str | None:
        code = language_code(language)
        if code and code not in (self.languages or ["en"]):
            knows = (
                "does not know it. Use large-v3 or later"
                if self.languages
                else "knows only English. Use a model without .en in its name"
            )
            raise SettingError("language", f"is {LANGUAGES[code].title()}, but {self._name} {knows}.")
        return code if self.languages else "en"

    def context(self, text: str, most: int) -> list[int]:
        """Text that the recording is taken to continue: its last `most` tokens, which are never control tokens."""
        text = text.strip()[-32 * most :]
        ids = self.tokenizer.encode(" " + text, add_special=False, parse_special=False) if text and most else []
        ids = [id for id in ids if id < self.end]
        return [self._previous, *ids[-most:]] if ids else []

    def task(self, language: str, translate: bool) -> list[int]:
        if not self.languages:
            return [self.start]
        return [self.start, self.languages[language], self._translate if translate else self._transcribe]
