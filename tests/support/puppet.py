"""A model that wants to write a given text, under any chat template. Unlike a scripted one, it may repeat tokens."""

import re

import numpy as np

import qcandle
from qcandle.text.alphabet import spell
from tests.support.oracles import llama_cpp_folder
from tests.support.scripted import random_model

_CONTROL = re.compile(r"<\|[^<>\s]+\|>|<｜[^<>｜\s]+｜>|｜DSML｜|\[/?[A-Z][A-Z_]+\]|<\|\w+>|<\w+\|>|<SPECIAL_\d+>")
_ENDS = ("<|END_OF_TURN_TOKEN|>", "<seed:eos>", "<end_of_sentence>", "[e~[", "<|end_of_msg|>", "<SPECIAL_12>", "<sep>")
_ENDS += ("<|content_model_end_sampling|>", "<|role_end|>", "</assistant>", "<｜hy_eos:opensource｜>", "<end_of_turn>")


def published_source(name):
    return (llama_cpp_folder() / f"models/templates/{name}.jinja").read_text(encoding="utf-8")


def markers(text):
    """What look like the control tokens of a template, and the one that ends a turn unless it is a well-known one."""
    return {"control": _CONTROL.findall(text), "end": next((end for end in _ENDS if end in text), "</s>")}


class Puppet:
    """`control` and `added` are tokens beside the bytes, and `pieces` are ordinary ones. `end` ends a turn."""

    def __init__(self, folder, template, control=(), added=(), pieces=(), end="<|im_end|>", **options):
        control = list(dict.fromkeys([end, "<s>", *control]))
        pieces = [piece for piece in dict.fromkeys(pieces) if len(piece.encode()) > 1]
        self._pieces = {piece: 256 + len(control) + len(added) + index for index, piece in enumerate(pieces)}
        tokens = [*(spell(bytes([byte])) for byte in range(256)), *control, *added]
        metadata = {
            "tokenizer.ggml.tokens": tokens + [spell(piece.encode()) for piece in pieces],
            "tokenizer.ggml.token_type": np.repeat([1, 3, 4, 1], [256, len(control), len(added), len(pieces)]),
            "tokenizer.ggml.eos_token_id": 256,
            "tokenizer.ggml.bos_token_id": 257,
            "tokenizer.chat_template": template,
        }
        path = random_model(folder / "puppet.gguf", metadata=metadata, vocabulary=384, layers=1, context=16384)
        self.model = qcandle.load(path, "cpu", threads=1, speculation=False, **options)
        self.model._loaded.engine.step = self._step
        self._script, self._random = [], np.random.default_rng(0)

    def writing(self, *texts):
        """The model, about to write these and then end its turn. Where a token is forbidden it stays in place."""
        encode = self.model.tokenizer.encode
        ids = ([self._pieces[text]] if text in self._pieces else encode(text, add_special=False) for text in texts)
        self._script = [*(id for each in ids for id in each), 256]
        return self.model

    def babbling(self):
        """The model, about to write at random. It is fond of the tokens that close things."""
        self._script = None
        return self.model

    def _step(self, feeds, progress=None):
        """No weights are needed, but the sequences grow as in a real step, so that prefixes are reused."""
        results = []
        for feed in feeds:
            feed.sequence.tokens += feed.tokens
            logits = np.zeros((feed.outputs, 384), np.float32)
            if self._script is None:
                logits += self._random.gumbel(size=384) + 3 * (np.arange(384) >= 256) - 3 * (np.arange(384) // 128 == 1)
                logits[:, list(b"\"'}]>),")] += 3
            else:
                job = next(job for job in self.model._loaded.scheduler.running if job.sequence is feed.sequence)
                done = 0
                for token in job.tokens[job.prompt_length :]:
                    done += token == self._script[done]
                logits[:, list(b'"}]>')] = 20  # what it falls back on
                logits[:, self._script[done]] = 40
            results.append(logits)
        return results
