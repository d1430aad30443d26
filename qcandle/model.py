"""A loaded model: the Python API."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from qcandle import models, resolve
from qcandle.devices import create_engine
from qcandle.engine import Engine
from qcandle.errors import QcandleError
from qcandle.generation.drafters import Drafter, DraftModel, Lookup
from qcandle.generation.generator import Generator, Prompt
from qcandle.generation.result import Completion
from qcandle.generation.scheduler import Scheduler
from qcandle.generation.settings import Settings, checked_number
from qcandle.generation.speculation import Speculator
from qcandle.kernels.backend import CacheType
from qcandle.loaders.model_file import ModelFile
from qcandle.text.messages import Message
from qcandle.text.template import ChatTemplate
from qcandle.text.tokenizer import Tokenizer

Location = str | os.PathLike[str]


class Model:
    """Made by `load`. Threads may share one: their generations are then decoded together.

    The settings that the generating methods take are `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`,
    `repeat_penalty`, `repeat_last_n`, `presence_penalty`, `frequency_penalty`, `logit_bias`, `seed`, `stop`,
    `logprobs` and `json_schema`.
    """

    def __init__(self, file: ModelFile, engine: Engine, scheduler: Scheduler, template: tuple[Any, Any]) -> None:
        self._name, self._metadata = Path(file.name).name.removesuffix(".gguf"), file.metadata
        self._engine, self._scheduler, self._template = engine, scheduler, template

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its continuation can have together."""
        return self._engine.context

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._metadata)  # on first use: `logits` needs none

    @functools.cached_property
    def _generator(self) -> Generator:
        template = ChatTemplate(self.tokenizer, self._metadata, *self._template)
        return Generator(self._engine, self._scheduler, self.tokenizer, template, Settings.recommended(self._metadata))

    def generate(self, prompt: Prompt, **settings: Any) -> Completion:
        """Continues raw text or token ids."""
        return self.generate_batch([prompt], **settings)[0]

    def chat(self, messages: Sequence[Message], **settings: Any) -> Completion:
        """Answers a list of OpenAI-style messages. If they do not fit the context, the oldest turns are left out."""
        generator = self._generator
        return generator.complete([generator.chat_job(messages, generator.defaults.updated(settings))])[0]

    def stream(self, prompt: Prompt, **settings: Any) -> Iterator[str]:
        """The text of `generate`, or for messages that of `chat`, in pieces as it is written."""
        generator = self._generator
        return generator.stream(generator.job(prompt, generator.defaults.updated(settings)))

    def generate_batch(self, prompts: Iterable[Prompt], **settings: Any) -> list[Completion]:
        """Decodes many texts or chats together. On the CPU each result is the one that it would get alone."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise QcandleError("generate_batch takes a list of prompts. For one prompt, use generate.")
        generator = self._generator
        checked = generator.defaults.updated(settings)
        return generator.complete([generator.job(prompt, checked) for prompt in prompts])

    def logits(self, ids: Iterable[int]) -> np.ndarray:
        """float32 [len(ids), vocabulary], from position 0."""
        return self._engine.logits(ids)

    def close(self) -> None:
        """Frees the weights, the caches and the threads."""
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(
    model: Location,
    device: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    *,
    gpu_layers: int | None = None,
    kv_type: CacheType = "f16",
    tokenizer: Location | None = None,
    chat_template: Location | None = None,
    template_args: Mapping[str, Any] | None = None,
    lookup: bool = False,
    draft: Location | None = None,
    parallel: int = 8,
    norm_eps: float | None = None,
    rope_base: float | None = None,
) -> Model:
    """Loads a GGUF or GGML file, a folder of safetensors, or `owner/repo[:QUANT]` from the Hugging Face Hub.

    `lookup` and `draft` turn on speculative decoding. `parallel` sequences at most are decoded together. `norm_eps`
    and `rope_base` are for the older files that do not store them.
    """
    parallel = checked_number("parallel", parallel, int, 1)
    threads = None if threads is None else checked_number("threads", threads, int, 1)  # a conversion uses them too
    file = resolve.open_model(model, tokenizer, threads, norm_eps=norm_eps, rope_base=rope_base)
    program, context = models.build(file, context)
    drafters: list[Drafter] = [Lookup()] if lookup else []
    if draft is not None:
        small = resolve.open_model(draft, threads=threads)
        if not file.shares_tokens(small):
            raise QcandleError(
                f"{small.name} cannot draft for {file.name}: their tokens differ. "
                "Use a smaller model of the same family."
            )
        small_program, small_context = models.build(small)
        engine = create_engine(small_program, min(context, small_context), device=device, threads=threads)
        drafters.append(DraftModel(engine, len(file.metadata["tokenizer.ggml.tokens"])))
    engine = create_engine(program, context, device=device, threads=threads, kv_type=kv_type, gpu_layers=gpu_layers)
    scheduler = Scheduler(engine, parallel, Speculator(drafters) if drafters else None)
    return Model(file, engine, scheduler, (chat_template, template_args))


def load_tokenizer(path: Location) -> Tokenizer:
    """The tokenizer of a model file, a folder or a repository, or a tokenizer.json, .model or .bin file."""
    return Tokenizer(resolve.tokenizer_metadata(path))
