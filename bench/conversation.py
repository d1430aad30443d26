"""What the conversation layer costs an agent, apart from the model: the prompt, the tools' grammar, and each mask.

    python bench/conversation.py VOCABULARY.gguf TEMPLATE.jinja

llama.cpp's models/ggml-vocab-qwen2.gguf and models/templates/Qwen3-Coder.jinja will do. No weights are read.
"""

import argparse
import inspect
import json
import time
from types import SimpleNamespace

import numpy as np

import qcandle
from qcandle.api.conversation import ChatRequest, Conversation, SamplingSettings
from qcandle.tasks.generation.generator import Generator
from qcandle.text.template import ChatTemplate

TEXT = inspect.getsource(argparse)
ARGUMENTS = {"path": "src/main.py", "text": TEXT[3000:5000], "line": 12}


def tools(count: int) -> list[dict]:
    properties = {key: {"type": "integer" if key == "line" else "string"} for key in ARGUMENTS}
    schema = {"type": "object", "properties": properties, "required": ["path"]}
    return [{"name": f"tool_{n}", "description": TEXT[300 * n :][:300], "parameters": schema} for n in range(count)]


def messages(turns: int) -> list[dict]:
    chat = [{"role": "system", "content": TEXT[10000:26000]}, {"role": "user", "content": "Fix the bug."}]
    for turn in range(turns):
        call = {"id": f"call{turn:05}", "function": {"name": "tool_1", "arguments": json.dumps({"path": f"{turn}.py"})}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": TEXT[30000 + 700 * turn :][:700]}
        chat += [{"role": "assistant", "content": None, "tool_calls": [call]}, result]
    return chat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("vocabulary")
    parser.add_argument("template")
    args = parser.parse_args()
    tokenizer = qcandle.load_tokenizer(args.vocabulary)
    engine = SimpleNamespace(vocabulary=len(tokenizer), context=1 << 15)
    template, settings = ChatTemplate(tokenizer, {}, args.template), SamplingSettings(temperature=0)
    layer = Conversation(Generator(engine, None, tokenizer, template, settings), {})

    for turns in (0, 18, 19, 20):
        request, start = ChatRequest(messages(turns), settings, tools(20), reasoning=False), time.process_time()
        (reply,) = layer.replies(request)
        print(f"turn {turns}: {len(reply.prompt)} tokens, ready in {1000 * (time.process_time() - start):.1f} ms")

    syntax = layer._chat._syntax(True)
    tokens = syntax.marks.tokens(syntax.forms[0].write([("tool_1", ARGUMENTS)]))
    logits, start = np.zeros((1, len(tokenizer)), np.float32), time.process_time()
    for token in tokens:
        logits[:] = 0
        logits[0, token] = 1
        reply.job.advance(logits, [])
    each = 1000 * (time.process_time() - start) / len(tokens)
    assert reply.job.so_far().tool_calls[0].arguments == ARGUMENTS
    print(f"a call of {len(tokens)} tokens: {each:.2f} ms a token to mask, sample and parse")


if __name__ == "__main__":
    main()
