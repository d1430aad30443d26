"""Tiny models that can generate text: one that follows a script, and a random one. A token is a byte, or a piece."""

import numpy as np

from qcandle.converter.writer import write_gguf
from qcandle.quant.tensor import Tensor
from qcandle.text.alphabet import spell
from tests.support.tiny import tiny_model

CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, START, END = 256, 257, 258
HELLO = [{"role": "user", "content": "Hello"}]


def _tokenizer(extra=()):
    tokens = [*(spell(bytes([byte])) for byte in range(256)), *CONTROL]
    tokens += [token for token in dict.fromkeys(extra) if token not in tokens]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": [],
        "tokenizer.ggml.token_type": np.array([3 if token in CONTROL else 1 for token in tokens], np.int32),
        "tokenizer.ggml.bos_token_id": START,
        "tokenizer.ggml.eos_token_id": END,
        "tokenizer.chat_template": "chatml",
    }


def _write(path, file, *metadata):
    """A key whose value is None is left out."""
    keys = {key: value for part in (file.metadata, *metadata) for key, value in (part or {}).items()}
    write_gguf(path, {key: value for key, value in keys.items() if value is not None}, file.tensors)
    return path


def scripted_model(path, pieces, loop=False, context=512, metadata=None):
    """Writes a model that goes through `pieces` (distinct str or bytes) and then ends its turn, or starts again.

    Its blocks add nothing, so each token alone decides the next. Any token outside the script leads to its start.
    """
    spelled = [spell(piece if isinstance(piece, bytes) else piece.encode()) for piece in pieces]
    tokenizer, size = _tokenizer(spelled), 320  # the rows past the tokens are padding
    script = [tokenizer["tokenizer.ggml.tokens"].index(token) for token in spelled]
    successors = np.full(size, script[0] if script else END)
    successors[script] = [*script[1:], script[0] if loop else END][: len(script)]
    file = tiny_model(vocabulary=size, width=size, hidden=32, heads=2, head_size=16, layers=1, context=context)
    output = np.zeros((size, size))
    output[successors, np.arange(size)] = 2  # a logit of about 36, so any temperature up to 1 keeps to the script
    for name, values in {
        "token_embd.weight": np.eye(size),
        "blk.0.attn_output.weight": np.zeros((size, 32)),
        "blk.0.ffn_down.weight": np.zeros((size, 32)),
        "output_norm.weight": np.ones(size),
        "output.weight": output,
    }.items():
        file.tensors[name] = Tensor.from_floats(values)
    return _write(path, file, tokenizer, metadata)


def random_model(path, architecture="llama", metadata=None, endless=True, **sizes):
    """Writes a model whose every token depends on all before it. An `endless` one never picks an end token."""
    file = tiny_model(architecture, **{"vocabulary": 256 + len(CONTROL)} | sizes)
    if endless:  # these rows are the mean of the others, so they are never among the best
        output = file.tensors["output.weight"].dequantize()
        output[256:] = output[:256].mean(0)
        file.tensors["output.weight"] = Tensor.from_floats(output)
    return _write(path, file, _tokenizer(), metadata)


def record_steps(model):
    """A list that gets, for each step of the model, the number of tokens of each sequence in it."""
    steps, step = [], model._loaded.engine.step

    def recorded(feeds, progress=None):
        if feeds:
            steps.append([len(feed.tokens) for feed in feeds])
        return step(feeds, progress)

    model._loaded.engine.step = recorded
    return steps


def eager(model):
    """Makes drafting and verifying look free, so that every draft token is verified."""
    speculator = model._loaded.scheduler._speculator
    speculator._clock, speculator._costs = lambda: 0.0, _Free()
    return model


class _Free:
    plain, ratios = 1.0, [1.0] * 7

    def ready(self, length):
        return True

    def affordable(self, loss):
        return 6

    def record(self, checked, seconds):
        return 1.0
