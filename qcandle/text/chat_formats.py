"""The chat formats that llama.cpp knows by name, as Jinja templates."""

import json
from typing import NamedTuple

_TEMPLATE = """\
{{- chat.start -}}
{%- for message in messages -%}
    {{- chat.after_answer if loop.previtem and loop.previtem.role == 'assistant' -}}
    {%- set around = chat[message.role] if message.role in ('system', 'assistant') else chat.user -%}
    {{- around[0] + (message.content | trim if message.role in chat.trimmed else message.content) + around[1] -}}
{%- endfor -%}
{{- chat.prompt if add_generation_prompt -}}
"""
_ROLES = ("system", "user", "assistant")


class ChatFormat(NamedTuple):
    """Each role has a turn with `{}` for the content. Other roles take the user's."""

    system: str
    user: str
    assistant: str
    prompt: str = ""  # what asks for an answer
    start: str = ""
    after_answer: str = ""  # between an assistant's turn and the next
    trimmed: tuple[str, ...] = ()  # the roles whose content is stripped of outer whitespace

    def jinja(self) -> str:
        fields = self._asdict() | {role: getattr(self, role).split("{}") for role in _ROLES}
        return f"{{%- set chat = {json.dumps(fields, ensure_ascii=False)} -%}}\n{_TEMPLATE}"


def _by_role(header: str, end: str) -> ChatFormat:
    """Turns that differ only in the name of the role, which `header` has `{}` for."""
    system, user, assistant = (header.format(role) + "{}" + end for role in _ROLES)
    return ChatFormat(system, user, assistant, prompt=header.format("assistant"))


def _inst(opening: str, system: str, user: str, assistant: str) -> ChatFormat:
    """Llama 2's and early Mistral's, whose system prompt is part of the user's turn."""
    return ChatFormat(system, user + "[/INST]", assistant + "</s>", start=opening, after_answer=opening)


_LLAMA_2 = _inst("[INST] ", "<<SYS>>\n{}\n<</SYS>>\n\n", "{} ", "{}")
_VICUNA = ChatFormat("{}\n\n", "USER: {}\n", "ASSISTANT: {}</s>\n", "ASSISTANT:")
_GRANITE = _by_role("<|start_of_role|>{}<|end_of_role|>", "<|end_of_text|>\n")
_HARMONY = _by_role("<|start|>{}<|message|>", "<|end|>")
_DEEPSEEK_END = "<｜end▁of▁sentence｜>"

FORMATS = {
    "llama2-sys": _LLAMA_2,
    "llama2-sys-bos": _LLAMA_2._replace(after_answer="<s>[INST] "),
    "llama2-sys-strip": _LLAMA_2._replace(trimmed=_ROLES),
    "llama4": _by_role("<|header_start|>{}<|header_end|>\n\n", "<|eot|>")._replace(trimmed=_ROLES),
    "mistral-v1": _inst(" [INST] ", "{}\n\n", "{} ", " {}"),
    "mistral-v3": _inst("[INST] ", "{}\n\n", "{}", " {}")._replace(trimmed=("assistant",)),
    "mistral-v3-tekken": _inst("[INST]", "{}\n\n", "{}", "{}"),
    "mistral-v7": ChatFormat("[SYSTEM_PROMPT] {}[/SYSTEM_PROMPT]", "[INST] {}[/INST]", " {}</s>"),
    "mistral-v7-tekken": ChatFormat("[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", "[INST]{}[/INST]", "{}</s>"),
    "phi3": _by_role("<|{}|>\n", "<|end|>\n"),
    "phi4": _by_role("<|im_start|>{}<|im_sep|>", "<|im_end|>"),
    "falcon3": _by_role("<|{}|>\n", "\n"),
    "zephyr": _by_role("<|{}|>\n", "<|endoftext|>\n"),
    "chatglm4": _by_role("<|{}|>\n", "")._replace(start="[gMASK]<sop>"),
    "glmedge": _by_role("<|{}|>\n", "")._replace(prompt="<|assistant|>"),
    "megrez": _by_role("<|role_start|>{}<|role_end|>", "<|turn_end|>"),
    **dict.fromkeys(("granite", "granite-4.0", "granite-4.1"), _GRANITE),
    "gpt-oss": _HARMONY._replace(assistant="<|start|>assistant<|message|>{}<|return|>", prompt="<|start|>assistant"),
    "vicuna": _VICUNA,
    "vicuna-orca": _VICUNA._replace(system="SYSTEM: {}\n"),
    "openchat": ChatFormat(
        "{}<|end_of_turn|>",
        "GPT4 Correct User: {}<|end_of_turn|>",
        "GPT4 Correct Assistant: {}<|end_of_turn|>",
        "GPT4 Correct Assistant:",
    ),
    "deepseek": ChatFormat("{}", "### Instruction:\n{}\n", "### Response:\n{}\n<|EOT|>\n", "### Response:\n"),
    "deepseek2": ChatFormat("{}\n\n", "User: {}\n\n", "Assistant: {}" + _DEEPSEEK_END, "Assistant:"),
    "deepseek3": ChatFormat("{}\n\n", "<｜User｜>{}", "<｜Assistant｜>{}" + _DEEPSEEK_END, "<｜Assistant｜>"),
    "minicpm": ChatFormat("{}", "<用户>{}<AI>", "{}", trimmed=_ROLES),
    "rwkv-world": ChatFormat("System: {}\n\n", "User: {}\n\n", "Assistant: {}\n\n", "Assistant:", trimmed=_ROLES),
    "smolvlm": ChatFormat(
        "{}\n\n", "User: {}<end_of_utterance>\n", "Assistant: {}<end_of_utterance>\n", "Assistant:", "<|im_start|>"
    ),
}
