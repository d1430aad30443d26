"""The log-probabilities of given continuations."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from qcandle.base.errors import QcandleError, naming
from qcandle.runtime.encoder_input import EncoderInput
from qcandle.tasks.generation.generator import Generator
from qcandle.tasks.generation.guide import Guide
from qcandle.tasks.generation.job import Job
from qcandle.tasks.generation.marks import Marks, spell
from qcandle.tasks.generation.settings import SamplingSettings

_SETTINGS = SamplingSettings(max_tokens=0)


def score(generator: Generator, prompt: list[int], text: str | None, continuations: Iterable[Any]) -> np.ndarray:
    """float32 [continuations]. `text` is that of `prompt`, if it has one.

    Each is a job with the same first tokens, so the scheduler reads the prompt once and the rest in batches.
    """
    if isinstance(continuations, str) or not isinstance(continuations, Iterable):
        raise QcandleError('score takes a list of continuations, such as [" yes", " no"].')
    tokenizer, context, start = generator.tokenizer, generator.engine.context, generator.start_token
    generator.check_length(prompt)
    source, before = (None, prompt) if start is None else (EncoderInput(prompt), [start])
    jobs = []
    for index, continuation in enumerate(continuations):
        with naming(f"continuations[{index}]"):
            generator.check_length(tokens := before + _tokens(generator, prompt, text, continuation))
        jobs.append(
            Job(tokens, _SETTINGS, context, tokenizer.decoder(), tokenizer, Guide(Marks(tokenizer)), len(before))
        )
        jobs[-1].source = source
    sums = [sum(entry.logprob for entry in result.prompt_logprobs or ()) for result in generator.complete(jobs)]
    return np.array(sums, np.float32)


def _tokens(generator: Generator, prompt: list[int], text: str | None, continuation: str | Sequence[int]) -> list[int]:
    """Those that it has within the whole text, unless one would span the boundary."""
    tokenizer = generator.tokenizer
    if not isinstance(continuation, str):
        return [] if isinstance(continuation, list | tuple) and not continuation else generator.encode(continuation)
    if generator.start_token is not None:
        return tokenizer.encode(continuation, add_special=False)
    whole = tokenizer.encode(text + continuation) if text else []
    return whole[len(prompt) :] if whole[: len(prompt)] == prompt else spell(tokenizer, continuation)
