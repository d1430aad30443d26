"""Whisper's vocabulary: byte-level BPE, then control tokens in a fixed order, then a token for each timestamp."""

import re

import numpy as np

from qcandle.loaders.model_file import Metadata
from qcandle.text.alphabet import spell
from qcandle.text.keys import GGML, OURS, damaged
from qcandle.text.merges import derive_merges
from qcandle.text.vocabulary import TokenType

LANGUAGES = dict(
    entry.split(" ", 1)
    for entry in re.split(
        r",\s+",
        """en english, zh chinese, de german, es spanish, ru russian, ko korean, fr french, ja japanese, pt portuguese,
        tr turkish, pl polish, ca catalan, nl dutch, ar arabic, sv swedish, it italian, id indonesian, hi hindi,
        fi finnish, vi vietnamese, he hebrew, uk ukrainian, el greek, ms malay, cs czech, ro romanian, da danish,
        hu hungarian, ta tamil, no norwegian, th thai, ur urdu, hr croatian, bg bulgarian, lt lithuanian, la latin,
        mi maori, ml malayalam, cy welsh, sk slovak, te telugu, fa persian, lv latvian, bn bengali, sr serbian,
        az azerbaijani, sl slovenian, kn kannada, et estonian, mk macedonian, br breton, eu basque, is icelandic,
        hy armenian, ne nepali, mn mongolian, bs bosnian, kk kazakh, sq albanian, sw swahili, gl galician, mr marathi,
        pa punjabi, si sinhala, km khmer, sn shona, yo yoruba, so somali, af afrikaans, oc occitan, ka georgian,
        be belarusian, tg tajik, sd sindhi, gu gujarati, am amharic, yi yiddish, lo lao, uz uzbek, fo faroese,
        ht haitian creole, ps pashto, tk turkmen, nn nynorsk, mt maltese, sa sanskrit, lb luxembourgish, my myanmar,
        bo tibetan, tl tagalog, mg malagasy, as assamese, tt tatar, haw hawaiian, ln lingala, ha hausa, ba bashkir,
        jw javanese, su sundanese, yue cantonese""",
    )
)
"""Names by code, in the order of their tokens. The last came with large-v3."""

ENGLISH_END = 50256
"""The end token of the English-only models, which have GPT-2's vocabulary. That of the others is the next id."""

TASKS = ("translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps")
"""The control tokens after the languages."""

_SYMBOLS = r"""
    " # ( ) * + / : ; < = > @ [ \ ] ^ _ ` { | } ~ 「 」 『 』 << >> <<< >>> -- --- -( -[ (' (" (( )) ((( ))) [[ ]] {{ }}
    ♩ ♪ ♫ ♬ ♭ ♮ ♯ ♪♪ ♪♪♪
""".split()  # noqa: SIM905
_NOTE = "♪".encode()[:2]  # the bytes that all the musical signs start with

NON_SPEECH = (*(space + each for space in (b"", b" ") for each in (*map(str.encode, _SYMBOLS), _NOTE)), b" -", b" '")
"""The tokens that start captions such as [Music], and speakers' labels. Whisper's checkpoints suppress them."""


def from_ranks(pieces: list[bytes], size: int, timestamps: int) -> Metadata:
    """The tokenizer of `size` tokens whose text tokens are `pieces`, in order of merging, as in tiktoken."""
    if pieces[-1:] == [b"<|endoftext|>"]:
        pieces = pieces[:-1]
    languages = size - len(pieces) - 2 - len(TASKS) - timestamps
    if not 0 < languages <= len(LANGUAGES):
        raise damaged(f"{len(pieces):,} text tokens do not fit a Whisper vocabulary of {size:,}")
    texts = list(map(spell, pieces))
    names = ["endoftext", "startoftranscript", *list(LANGUAGES)[:languages], *TASKS]
    names += [f"{step / 50:.2f}" for step in range(timestamps)]
    return {
        GGML + "model": "gpt2",
        GGML + "pre": "gpt-2",
        GGML + "tokens": texts + [f"<|{name}|>" for name in names],
        GGML + "token_type": np.repeat([TokenType.NORMAL, TokenType.CONTROL], [len(texts), len(names)]).astype(
            np.int32
        ),
        GGML + "merges": derive_merges({text: -rank for rank, text in enumerate(texts)}),
        GGML + "eos_token_id": np.uint32(len(texts)),
        OURS + "version": np.uint32(1),
    }
