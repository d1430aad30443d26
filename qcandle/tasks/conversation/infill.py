"""Prompts for filling in the middle, in the order prefix, suffix, middle."""

from qcandle.base.errors import SettingError
from qcandle.loaders.model_file import Metadata
from qcandle.text.tokenizer import Tokenizer

# The metadata's keys for each token, today's and the older one, and its usual names.
_TOKENS = (
    (("fim_pre", "prefix"), ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "▁<PRE>", "<PRE>")),
    (("fim_suf", "suffix"), ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>", "▁<SUF>", "<SUF>")),
    (("fim_mid", "middle"), ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>", "▁<MID>", "<MID>")),
)
_ENDS = ("<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>", "▁<EOT>")


class Infill:
    def __init__(self, tokenizer: Tokenizer, metadata: Metadata) -> None:
        names = {*_ENDS, *(name for _, each in _TOKENS for name in each)}
        ids = {token: id for id, token in enumerate(tokenizer._vocabulary.tokens) if token in names}
        self._tokenizer, self._ids = tokenizer, list[int]()
        for keys, usual in _TOKENS:
            found = [*(metadata.get(f"tokenizer.ggml.{key}_token_id") for key in keys), *map(ids.get, usual)]
            self._ids += [id for id in found if isinstance(id, int) and 0 <= id < len(tokenizer)][:1]
        self.end_ids = [ids[name] for name in _ENDS if name in ids]

    def prompt(self, prefix: str | list[int], suffix: str) -> list[int]:
        """Markers in the texts stay text."""
        if len(self._ids) < len(_TOKENS):
            raise SettingError("suffix", "needs a model with fill-in-the-middle tokens, and this has none.")
        tokenizer, (before, between, after) = self._tokenizer, self._ids
        start = [id for id in tokenizer.encode("") if id == tokenizer.bos_id][:1]
        prefix = tokenizer.encode(prefix, False, False) if isinstance(prefix, str) else prefix
        return [*start, before, *prefix, between, *tokenizer.encode(suffix, False, False), after]
