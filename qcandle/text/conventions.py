"""What model files leave unsaid, and the names of their tokens tell."""

import re
from collections.abc import Collection, Sequence

# These end a turn wherever they occur, and many files do not say so. llama.cpp knows them by name too.
END_NAMES = frozenset(
    ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>",
     "<end_of_turn>", "<EOT>", "<｜end▁of▁sentence｜>", "<end_of_utterance>", "<turn|>", "<|tool_response>",
     "<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<|ifm|im_end|>")
)  # fmt: skip
_ENDS_IF_CONTROL = ("</s>", "<eos>", "_<EOT>", "[EOT]", "[EOS]", "[e~[")  # plain text in some vocabularies
TURN_MARKERS = END_NAMES | {"<start_of_turn>", "<|im_start|>", "<|turn>"}
_BARRED = re.compile(r"<[|｜].+[|｜]>")
_PHI_3_MARKERS = re.compile(r"</s>|<\|(system|user|assistant|end|placeholder\d)\|>")

# A vocabulary that has this token at this id was trained with this pre-tokenizer.
_PRE_TOKENIZERS = (
    ("<|begin_of_text|>", 128000, "llama-bpe"),
    ("<|endoftext|>", 151643, "qwen2"),
    ("<|endoftext|>", 248044, "qwen35"),
    ("<|endoftext|>", 199999, "gpt-4o"),
    ("<|endoftext|>", 151329, "glm4"),
    ("<|endoftext|>", 100257, "dbrx"),  # Phi-4, OLMo 2
    ("<|end_of_text|>", 100257, "dbrx"),  # Granite 4
    ("<|endoftext|>", 50256, "gpt-2"),
    ("<|padding|>", 1, "mpt"),  # GPT-NeoX
    ("<repo_name>", 3, "smollm"),
    ("<SPECIAL_999>", 999, "tekken"),
    ("<｜begin▁of▁sentence｜>", 100000, "deepseek-llm"),
    ("<｜User｜>", 128803, "deepseek-v3"),
)


def is_control(token: str) -> bool:
    """Whether an added token is a control token whatever its file says: some mark their turn markers as text."""
    return token in TURN_MARKERS or _BARRED.fullmatch(token) is not None


def end_names(control: Collection[str]) -> set[str]:
    """The control tokens that end generation."""
    names = {name for name in (*END_NAMES, *_ENDS_IF_CONTROL) if name in control}
    if names >= {"<|return|>", "<|call|>"} or names >= {"<|flush|>", "<|calls|>"}:
        names.discard("<|end|>")  # in gpt-oss's Harmony format it ends the reasoning, and the answer follows
    return names


def phi_3_markers(added: Collection[str]) -> list[str]:
    """The tokens that strip the whitespace after them, if this SentencePiece vocabulary is Phi-3's."""
    if all(name in added for name in ("<|endoftext|>", "<|user|>", "<|assistant|>", "<|end|>")):
        return list(filter(_PHI_3_MARKERS.fullmatch, added))
    return []


def usual_pre_tokenizer(tokens: Sequence[str]) -> str | None:
    """For files that name none, or `default`, as early ones and many of Ollama's do."""
    return next((name for token, id, name in _PRE_TOKENIZERS if id < len(tokens) and tokens[id] == token), None)
