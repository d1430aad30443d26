"""A scripted model for tool loops. It reasons, says a few words, calls a tool twice, and answers the results."""

from importlib.resources import files

import numpy as np

from tests.support.scripted import CONTROL, scripted_model

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})]
THOUGHT, REMARK, ANSWER = "Hm.", "Let me see.", "It rains."

_CALLS = [
    '\n<tool_call>\n{"name": "weather", "arguments": {"city',
    '": "Os',
    'lo"}}\n</tool_call>',
    '\n<tool_call>\n{"name": "weather", "arguments": ',
    '{"city": "Lima"}}\n</tool_call>',
]


def agent_model(path, calls=_CALLS, context=8000):
    """After a result, the template ends the prompt with the one token that leads to the answer."""
    template = (files("qcandle.text") / "templates" / "chatml.jinja").read_text()
    thinking = "('<think>' + message.reasoning_content + '</think>' if message.reasoning_content else '')"
    template = template.replace("message.role + '\\n' + ", f"message.role + '\\n' + {thinking} + ")
    template = "{{- greeting | default('') -}}" + template
    template += "{{- '@' if add_generation_prompt and messages[-1].role == 'tool' -}}"
    pieces = ["<think>", THOUGHT, "</think>", REMARK, *calls, "<|im_end|>", "@", "It ", "rains."]
    added = [4 if piece.endswith("think>") else 1 for piece in pieces if piece not in ("<|im_end|>", "@")]
    types = np.array([1] * 256 + [3] * len(CONTROL) + added, np.int32)  # 4: the tokenizer finds it whole
    metadata = {"tokenizer.chat_template": template, "tokenizer.ggml.token_type": types}
    return scripted_model(path, pieces, context=context, metadata=metadata)
