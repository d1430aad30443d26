"""Text to token ids and back, as a model file's metadata describes."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from qcandle.base import forking
from qcandle.base.errors import QcandleError
from qcandle.loaders.model_file import Metadata
from qcandle.text.added import AddedTokens
from qcandle.text.alphabet import NOT_UTF8, SPACE
from qcandle.text.bpe import Bpe
from qcandle.text.charsmap import Charsmap
from qcandle.text.decoder import Decoder, token_bytes
from qcandle.text.library import EmbeddedTokenizer
from qcandle.text.recent import RecentTexts
from qcandle.text.rwkv import LongestMatch
from qcandle.text.unigram import Unigram
from qcandle.text.vocabulary import Algorithm, SpacePrefix, Vocabulary
from qcandle.text.wordpiece import WordPiece


class _Encoder(Protocol):
    def encode(self, texts: list[str], first: bool) -> list[list[int]]:
        """The ids of each text between added tokens. `first` says that `texts[0]` is the very start of the input."""


def _encoder(vocabulary: Vocabulary) -> _Encoder:
    if vocabulary.embedded:
        return EmbeddedTokenizer(vocabulary)
    if vocabulary.algorithm == Algorithm.UNIGRAM:
        return Unigram(vocabulary)
    if vocabulary.algorithm == Algorithm.RWKV:
        return LongestMatch(vocabulary)
    return WordPiece(vocabulary) if vocabulary.algorithm == Algorithm.WORDPIECE else Bpe(vocabulary)


class Tokenizer:
    """Byte-level BPE, SentencePiece BPE, Unigram, WordPiece or RWKV World. Threads may share one."""

    def __init__(self, metadata: Metadata) -> None:
        self._vocabulary = vocabulary = Vocabulary(metadata)
        self.bos_id: int | None = vocabulary.bos_id
        self.eos_id: int | None = vocabulary.eos_id
        self.end_ids: frozenset[int] = vocabulary.end_ids  # each of them ends generation
        self.suppressed_ids: frozenset[int] = vocabulary.suppressed_ids  # the model is not to generate these
        self.control_ids: frozenset[int] = frozenset(vocabulary.control.values())

        found_by_encoder = vocabulary.embedded or vocabulary.algorithm == Algorithm.WORDPIECE
        user_defined = {} if found_by_encoder else vocabulary.user_defined
        # SentencePiece finds them after it has replaced spaces, and a tokenizer.json (which has merges) before.
        self._unescape_spaces = vocabulary.sentencepiece and not (vocabulary.merges or vocabulary.embedded)
        if self._unescape_spaces:
            user_defined = {token.replace(SPACE, " "): id for token, id in user_defined.items()}
        self._control = AddedTokens(vocabulary.control, vocabulary.lstrip_ids, vocabulary.rstrip_ids)
        self._user_defined = AddedTokens(user_defined, vocabulary.lstrip_ids, vocabulary.rstrip_ids)
        self._charsmap = Charsmap(vocabulary.charsmap) if vocabulary.charsmap else None
        self._encoder = _encoder(vocabulary)
        self._recent = RecentTexts(self._encoder.encode)

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    def encode(self, text: str, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """`add_special` adds BOS and EOS ([CLS] and [SEP]) where used; `parse_special` finds control tokens."""
        if not isinstance(text, str):
            raise QcandleError(f"Only a str can be tokenized, not {type(text).__name__}.")
        ids = self._encode(text, parse_special)
        if add_special and self._vocabulary.add_bos and self.bos_id is not None:
            ids.insert(0, self.bos_id)
        if add_special and self._vocabulary.add_eos and self.eos_id is not None:
            ids.append(self.eos_id)
        return ids

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The text of `ids`, with control tokens only if `special`. Bytes that are not UTF-8 become U+FFFD."""
        decoder = self.decoder(special=special)
        return "".join(map(decoder.feed, ids)) + decoder.flush()

    def decoder(self, after: Iterable[int] = (), special: bool = False) -> Decoder:
        """An incremental `decode`. Give it the prompt as `after` if its text is to be appended to the prompt's."""
        decoder = Decoder(self._vocabulary, special)
        for id in after:
            decoder.feed(id)
        return decoder

    def token_bytes(self, id: int, special: bool = False) -> bytes:
        """What one token adds to a text: nothing for padding, nor for a control token unless `special`."""
        return token_bytes(self._vocabulary, id, special)

    @forking.postpones
    def _encode(
        self,
        text: str,
        parse_special: bool,
        unmask: Callable[[str], str] = str,
        unmask_added: Callable[[str], str] = str,
        remember: bool = False,
    ) -> list[int]:
        """Each `unmask` rewrites text too late for it to become a control token, or any added token."""
        text = NOT_UTF8.sub("\ufffd", text)
        pieces: list[str | int] = []
        for run in self._control.split(text) if parse_special else filter(None, [text]):
            pieces += self._pieces(unmask(run), first=not pieces) if isinstance(run, str) else [run]
        texts = [unmask_added(piece) for piece in pieces if isinstance(piece, str)]
        encoder = self._recent if remember else self._encoder
        encoded = iter(encoder.encode(texts, first=isinstance(pieces[0], str)) if texts else ())
        return [id for piece in pieces for id in (next(encoded) if isinstance(piece, str) else [piece])]

    def _pieces(self, run: str, first: bool) -> Iterator[str | int]:
        """Cuts the text between two control tokens into user-defined tokens and the texts for the encoder."""
        vocabulary = self._vocabulary
        prefix = SpacePrefix.NEVER if vocabulary.embedded else vocabulary.prefix
        if self._charsmap:
            run = self._charsmap.normalize(run)
        if vocabulary.remove_extra_whitespaces:
            run = re.sub(" +", " ", run).lstrip(" ").rstrip(" " + SPACE)
        if self._unescape_spaces:
            run = run.replace(SPACE, " ")
        if prefix == SpacePrefix.CONTROL and run:
            run = " " + run
        for index, piece in enumerate(self._user_defined.split(run)):
            wanted = prefix == SpacePrefix.MISSING or (prefix == SpacePrefix.FIRST and first and index == 0)
            if isinstance(piece, str) and (prefix == SpacePrefix.ALWAYS or (wanted and piece[0] not in (" ", SPACE))):
                piece = " " + piece
            yield piece
