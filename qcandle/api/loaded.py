"""The parts of a loaded model. `Model`, the command line and the server are views of these."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from qcandle import models
from qcandle.api import resolve
from qcandle.base import forking
from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError
from qcandle.kernels.backend import KVType
from qcandle.loaders.model_file import ModelFile
from qcandle.runtime.devices import create_engine
from qcandle.runtime.engine import Engine
from qcandle.tasks.generation.drafters import Drafter, DraftModel, Lookup
from qcandle.tasks.generation.generator import Generator
from qcandle.tasks.generation.scheduler import Scheduler
from qcandle.tasks.generation.settings import SamplingSettings
from qcandle.tasks.generation.speculation import Speculator
from qcandle.text.template import ChatTemplate
from qcandle.text.tokenizer import Tokenizer

Location = str | os.PathLike[str]


class LoadedModel:
    def __init__(self, file: ModelFile, engine: Engine, scheduler: Scheduler, template: tuple[Any, Any]) -> None:
        self.name, self.metadata = Path(file.name).name.removesuffix(".gguf"), file.metadata
        self.engine, self.scheduler, self._template = engine, scheduler, template

    @forking.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.metadata)  # on first use: logits need none

    @forking.cached_property
    def generator(self) -> Generator:
        template = ChatTemplate(self.tokenizer, self.metadata, *self._template)
        defaults = SamplingSettings.recommended(self.metadata)
        return Generator(self.engine, self.scheduler, self.tokenizer, template, defaults)

    def close(self) -> None:
        self.scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load_model(
    model: Location,
    device: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    *,
    gpu_layers: int | None = None,
    kv_type: KVType = "f16",
    tokenizer: Location | None = None,
    chat_template: Location | None = None,
    template_args: Mapping[str, Any] | None = None,
    lookup: bool = False,
    draft: Location | None = None,
    parallel: int = 8,
    norm_eps: float | None = None,
    rope_base: float | None = None,
) -> LoadedModel:
    """The arguments are those of `qcandle.load`."""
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
    return LoadedModel(file, engine, scheduler, (chat_template, template_args))
