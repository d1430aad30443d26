"""The pre-tokenizers that GGUF files name, as steps of a tokenizer.json, and their recognition by structure."""

from typing import Any, NamedTuple

from qcandle.base.report import log

Step = dict[str, Any]


class PreTokenizer(NamedTuple):
    steps: tuple[Step, ...]
    ignore_merges: bool = False  # a word that is a token is taken whole
    nfc: bool = False  # this and `add_bos` are defaults, for files without the key
    add_bos: bool = False


def split(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _byte_level(use_regex: bool) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def _patterns(*patterns: str | Step) -> tuple[Step, ...]:
    return (*(split(p) if isinstance(p, str) else p for p in patterns), _byte_level(use_regex=False))


def _digits(individual: bool) -> Step:
    return {"type": "Digits", "individual_digits": individual}


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # groups of three, counted from the right
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_BLOOM = " ?[^(\\s|[.,!?…。，、।۔،])]+"
_CASED = (  # the letters that DeepSeek LLM lists
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _words(number: str, word: str = r"\p{L}+", symbols: str = _SYMBOLS + r"[\r\n]*") -> tuple[Step, ...]:
    """The pattern of GPT-4, and its variations."""
    return _patterns("|".join((_SUFFIX, _LEAD + word, number, symbols, _SPACES)))


def _cased_words(number: str, suffix: str = _SUFFIX + "?") -> tuple[Step, ...]:
    """The pattern of GPT-4o, which also splits where the case changes."""
    words = (f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}")
    return _patterns("|".join((*words, number, _SYMBOLS + r"[\r\n/]*", _SPACES)))


_GPT2 = _byte_level(use_regex=True)
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_PUNCTUATION = {"type": "Punctuation", "behavior": "Contiguous"}
_TRIPLES = "[0-9][0-9][0-9]"
_DEEPSEEK_LLM = (r"[\r\n]", rf"\s?[{_CASED}]+", "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+", r"\s+$", _CJK)
_DEEPSEEK_V3 = _patterns(
    _THREE,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_BAILING = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"

# A converted file gets the first name whose steps and `ignore_merges` are those of its tokenizer.json.
_TABLE = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 jais trillion granite-docling roberta-bpe": PreTokenizer((_GPT2,)),
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code modern-bert": PreTokenizer((_GPT2,)),
    "mpt olmo": PreTokenizer((_GPT2,), nfc=True),
    "smollm starcoder refact codeshell minerva-7b mellum2 exaone": PreTokenizer((_digits(individual=True), _GPT2)),
    "command-r": PreTokenizer((_digits(individual=True), _GPT2), nfc=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        _words(_THREE), ignore_merges=True, add_bos=True
    ),
    "glm4 glm5": PreTokenizer(_words(_THREE), ignore_merges=True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_words(_THREE)),
    "qwen2 deepseek-r1-qwen megrez": PreTokenizer(_words(_ONE), nfc=True),
    "stablelm2 hunyuan grok-2 solar-open kormo f2llmv2 domyn-edge": PreTokenizer(_words(_ONE)),
    "qwen35": PreTokenizer(_words(_ONE, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "k2-horizon": PreTokenizer(_words(_THREE, "(?:\\p{L}|\\p{M}|\u200c|\u200d)+")),
    "minicpm5": PreTokenizer((split(_THREE), *_words(r"\p{N}+")), ignore_merges=True),
    "laguna": PreTokenizer((split(r"[^\n]+|[\n]+"), *_words(_ONE))),
    "ufakzeka": PreTokenizer(_patterns("|".join((_LEAD + r"\p{L}+", _ONE, _SYMBOLS + r"[\r\n]*", _SPACES)))),
    "seed-coder": PreTokenizer(_words(r"\p{N}{1}", symbols=r" ?[^\s\p{L}\p{N}\r\n]+")),
    "gpt-4o llama4 kanana2 minimax-m2 talkie": PreTokenizer(_cased_words(_THREE)),
    "tekken pixtral nemotron-3.5-embed": PreTokenizer(_cased_words(_ONE, ""), ignore_merges=True, add_bos=True),
    "tekken-num3": PreTokenizer(_cased_words(_THOUSANDS, ""), ignore_merges=True, add_bos=True),
    "falcon": PreTokenizer(_patterns(_PUNCTUATION, GPT2_PATTERN, _TRIPLES)),
    "deepseek-llm": PreTokenizer(_patterns(*_DEEPSEEK_LLM, r"\p{N}+")),
    "deepseek-coder": PreTokenizer(_patterns(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _digits(individual=True))),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer(_DEEPSEEK_V3),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer(_patterns(_BAILING)),
    "bloom poro-chat gpt3-finnish": PreTokenizer(_patterns(_BLOOM)),
    "viking": PreTokenizer(_patterns(_BLOOM, _digits(individual=True))),
    "default": PreTokenizer(_patterns(r"[\p{P}$+<=>^~|]+", GPT2_PATTERN, r"\p{N}+", _TRIPLES)),
}
_WRITTEN = {name: pre for names, pre in _TABLE.items() for name in names.split()}
# gpt-oss has the structure of these, but is `gpt-4o` to every version of llama.cpp.
_ONLY_READ = dict.fromkeys(("inkling2", "granite-embed-multi-97m"), _WRITTEN["gpt-4o"]._replace(ignore_merges=True))
NAMED = _WRITTEN | _ONLY_READ
NONE = PreTokenizer(())

# A `gpt2` vocabulary with one of these names is not byte-level: it is SentencePiece BPE with a list of merges.
GEMMA = ("gemma4", "granite-embed-multi-311m")
OVER_CHARACTERS = (*GEMMA, "sarvam-moe", "domyn-small")

# These sources cut in a few more places than their names do. A vocabulary trained that way has no merge across
# those places, so the ids are the same. `tokenizers` 1.0 cannot even run Falcon's, with steps after ByteLevel.
_SOURCES = (
    ("falcon", (_PUNCTUATION, _GPT2, _digits(individual=False), split(_TRIPLES))),
    ("falcon", (_PUNCTUATION, _GPT2, split(_TRIPLES))),
    ("deepseek-llm", _patterns(*_DEEPSEEK_LLM, _digits(individual=True))),
)


# These take time quadratic in the length of a run of spaces or digits. Beside each is a linear one that cuts alike.
_QUADRATIC = {
    r"\s+$": r"(?<!\s)\s+$",
    _THOUSANDS: r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{3}",
}


def in_linear_time(step: Step) -> Step:
    if pattern := step.get("pattern", {}).get("Regex"):
        for slow, quick in _QUADRATIC.items():
            pattern = f"|{pattern}|".replace(f"|{slow}|", f"|{quick}|")[1:-1]
        return step | {"pattern": {"Regex": pattern}}
    return step


def by_name(name: str) -> PreTokenizer:
    if name not in NAMED:
        log.warning(
            "%s, so text is split by llama.cpp's 'default' rule and answers may be worse. Convert the model again, "
            "or pass --tokenizer with its tokenizer.json.",
            f"The pre-tokenizer '{name}' is unknown"
            if name
            else "The file names no pre-tokenizer (tokenizer.ggml.pre)",
        )
    return NAMED.get(name, NAMED["default"])


def flatten(component: Step | None) -> list[Step]:
    """The steps of a normalizer, pre-tokenizer or post-processor, with nested sequences undone."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    (steps,) = (value for value in component.values() if isinstance(value, list))
    return [leaf for step in steps for leaf in flatten(step)]


def names_of(steps: list[Step]) -> list[str]:
    """The names under which llama.cpp splits text as `steps` do."""
    plain = tuple(map(_canonical, steps))
    folded = (*plain[:-2], _GPT2) if plain[-2:] == _patterns(GPT2_PATTERN) else plain
    known = (*((name, pre.steps) for name, pre in _WRITTEN.items()), *_SOURCES)
    return [name for name, other in known if other in (plain, folded)]


def _canonical(step: Step) -> Step:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space", True):
        return _byte_level(step.get("use_regex", True))
    if step["type"] == "Split" and "Regex" in step["pattern"]:
        pattern = step["pattern"]["Regex"].replace("\r", r"\r").replace("\n", r"\n")
        mode = (step["behavior"], step.get("invert", False))
        # Keeping only the matches is the same as isolating them if the pattern matches all text.
        if mode[0] == "Isolated" or (mode == ("Removed", True) and pattern.startswith((_SUFFIX, _LEAD))):
            return split(pattern)
    return step
