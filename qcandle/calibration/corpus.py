"""Calibration text that the model generates itself."""

import hashlib
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from qcandle.base import report
from qcandle.base.errors import QcandleError
from qcandle.calibration import proxy, seeds
from qcandle.converter.writer import lay_out
from qcandle.loaders.model_file import ModelFile
from qcandle.program.state import StateLayout
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence
from qcandle.text.template import ChatTemplate
from qcandle.text.tokenizer import Tokenizer

SHORTEST, LONGEST = 128, 256  # tokens in a passage
TOGETHER = 64  # passages that are decoded in one step
CACHE_BYTES = 1 << 30  # fewer are, if their keys and values would take more than this


def _prompts(file: ModelFile, tokenizer: Tokenizer) -> list[list[int]]:
    """Each kind is spread evenly through the list, so any stretch of it is a fair mix."""
    kinds = [[tokenizer.encode(opening) for opening in kind] for kind in seeds.OPENINGS]
    try:
        template = ChatTemplate(tokenizer, file.metadata)
        kinds.append([template.encode([{"role": "user", "content": text}]) for text in seeds.QUESTIONS])
    except QcandleError:  # it has no template, or a broken one
        kinds.append([tokenizer.encode(f"Question: {text}\nAnswer:") for text in seeds.QUESTIONS])
    placed = [((index + 0.5) / len(kind), prompt) for kind in kinds for index, prompt in enumerate(kind)]
    return [prompt[:-1] if prompt[-1] == tokenizer.eos_id else prompt for _, prompt in sorted(placed)]


def sample(logits: np.ndarray, ends: list[int], random: np.random.Generator) -> int:
    """From the whole distribution but `ends`, since any truncation would make the text tamer than real text."""
    logits[ends] = -np.inf
    totals = np.exp(logits - logits.max()).cumsum()
    return int(totals.searchsorted(totals[-1] * np.float32(random.random())))


def generate(file: ModelFile, count: int, seed: int, threads: int | None) -> list[int]:
    """`count` tokens: passages of one length, each followed by an end token. Long texts use the openings again."""
    with proxy.engine(file, threads) as engine:
        return _passages(file, engine, count, seed)


def _passages(file: ModelFile, engine: Engine, count: int, seed: int) -> list[int]:
    tokenizer = Tokenizer(file.metadata)
    prompts, random, tokens = _prompts(file, tokenizer), np.random.default_rng(seed), list[int]()
    length = min(max(-(-count // len(prompts)), SHORTEST), LONGEST, engine.context)
    passages = [prompt[: length - 1] for prompt in islice(cycle(prompts), -(-count // length))]
    together = max(8, CACHE_BYTES // StateLayout(engine.program.states).sequence_bytes(length))
    ends = [id for id in tokenizer.end_ids if id < len(tokenizer)]
    with report.progress("Generating calibration text", sum(length - len(prompt) for prompt in passages)) as advance:
        rounds = -(-len(passages) // min(together, TOGETHER))
        for batch in (passages[index::rounds] for index in range(rounds)):
            going = [(passage, Feed(Sequence(), passage.copy())) for passage in batch]
            while going:
                for (passage, feed), logits in zip(going, engine.step([feed for _, feed in going]), strict=True):
                    feed.tokens = [sample(logits[0, : len(tokenizer)], ends, random)]
                    passage += feed.tokens
                advance(len(going))
                going = [(passage, feed) for passage, feed in going if len(passage) < length]
    for passage in passages:
        tokens += passage if tokenizer.eos_id is None else [*passage[:-1], tokenizer.eos_id]
    return tokens[:count]


def fingerprint(file: ModelFile) -> str:
    """Covers all that decides what a model generates here, but for the seed and the number of tokens."""
    state = hashlib.sha256(b"".join(Path(source).read_bytes() for source in (__file__, seeds.__file__)))
    state.update(lay_out(Path(), file.metadata, file.tensors)[0].header)
    for tensor in file.tensors.values():
        for slab in tensor.slabs():
            state.update(np.ascontiguousarray(tensor.read(*slab)).data)
            tensor.release(*slab)
    return state.hexdigest()
