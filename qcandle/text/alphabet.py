"""How vocabularies spell text."""

import re

SPACE = "▁"  # SentencePiece's
NOT_UTF8 = re.compile("[\ud800-\udfff]")  # how Python keeps bytes that it could not decode

# Byte-level BPE spells each byte with one printable character: itself where it is one, else the next from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LETTER = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE)}
_TO_BYTE = {letter: byte for byte, letter in _TO_LETTER.items()}


def spell(data: bytes) -> str:
    return data.decode("latin-1").translate(_TO_LETTER)


def unspell(token: str) -> bytes:
    try:
        return token.translate(_TO_BYTE).encode("latin-1")
    except UnicodeEncodeError:  # an added token that its file does not mark as one
        return token.encode(errors="surrogateescape")
