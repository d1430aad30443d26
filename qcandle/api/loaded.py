"""The parts of a loaded model. `Model`, the command line and the server are views of these."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from qcandle import models
from qcandle.adapters import Lora
from qcandle.api import resolve
from qcandle.api.description import Description
from qcandle.api.images import LazyImages
from qcandle.api.preset import Preset
from qcandle.base import forking
from qcandle.base.checks import checked_number, checked_threads
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.loaders.model_file import ModelFile
from qcandle.models.pooling import SCORES, EmbeddingSettings, HeadLayer
from qcandle.program.drafting import with_hidden
from qcandle.program.state import KVType
from qcandle.runtime.devices import create_engine, first_device
from qcandle.runtime.engine import Engine
from qcandle.runtime.scheduler import Scheduler
from qcandle.tasks.conversation.conversation import Conversation
from qcandle.tasks.embedding import Embedder
from qcandle.tasks.generation.drafters import Drafter, Lookup
from qcandle.tasks.generation.generator import Generator
from qcandle.tasks.generation.settings import SamplingSettings
from qcandle.tasks.generation.speculation import Speculator
from qcandle.tasks.reranking import Reranker
from qcandle.text.template import ChatTemplate
from qcandle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from qcandle.api.staging import Staging
    from qcandle.models.whisper import Whisper
    from qcandle.tasks.transcription.transcriber import Transcriber

Location = str | os.PathLike[str]


class LoadedModel:
    """`engine` runs the program that the file is meant for. Another is loaded when it is first needed."""

    def __init__(
        self, file: ModelFile, start: Callable[[str], Engine], parallel: int,
        template: tuple[Any, Any], preset: Preset, images: LazyImages,
    ) -> None:  # fmt: skip
        self.name, self.metadata = Path(file.name).name.removesuffix(".gguf"), file.metadata
        self.file_bytes = file.file_bytes
        self._start: Callable[[str], Engine] | None = start  # it holds the file open
        self._file: ModelFile | None = file
        self.images = images
        self._parallel, self._template, self._preset = parallel, (*template, preset.system_prompt), preset
        self.drafters, self._engines = list[Drafter](), dict[str, Engine]()
        self.engine = self.engine_for(main := models.main_program(file))
        self._family = models.identify(file)
        self.task = "chat" if template[0] and models.task(file) == "complete" else models.task(file)
        self.transcribes, self.reranks = self.task == "transcribe", SCORES in file.tensors
        self.generates, self._head = main == "decoder" and not self.transcribes, models.head(file)

    def engine_for(self, program: str) -> Engine:
        """It may compile kernels, which no cached property may do."""
        if program not in self._engines:
            if not self._start:
                raise QcandleError("The model is closed. Load it again.")
            engine = self._start(program)
            engine.encoder = self.engine_for("encoder") if engine.encoded_width else None
            self._engines.setdefault(program, engine)
        return self._engines[program]

    @property
    def description(self) -> Description:
        assert self._file, "The model is closed."
        encodes = not (self.generates or self.transcribes)
        context = (self.reranker if self.reranks else self.embedder).max_length if encodes else self.engine.context
        return Description.of(self._file, self.task, context, self.images.available, self._preset)

    @property
    def state_bytes(self) -> int:
        """What use has added to its memory: the state of its sequences, cached ones too, and its vision tower."""
        return sum(engine.store.held for engine in list(self._engines.values())) + self.images.weight_bytes

    def limit_state(self, size: int) -> None:
        """`state_bytes` then grows no further than this."""
        store = self.engine.store
        store.limit = max(0, size - (self.state_bytes - store.held))

    @forking.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.metadata)  # on first use: logits need none

    @property
    def generator(self) -> Generator:
        self._refuse_speech_model()
        self.engine_for("decoder")
        return self._generator

    @property
    def conversation(self) -> Conversation:
        self._refuse_speech_model()
        self.engine_for("decoder")
        return self._conversation

    @property
    def scheduler(self) -> Scheduler:
        return self.generator.scheduler

    @property
    def embedder(self) -> Embedder:
        self._refuse_speech_model()
        if self.reranks:
            raise QcandleError(f"{self.name} {models.RERANKS}")
        self.engine_for("encoder")
        return self._embedder

    @property
    def reranker(self) -> Reranker:
        self._refuse_speech_model()
        if not self.reranks:
            raise QcandleError(f"{self.name} is not a reranker. Use it with {self._use}, or load a cross-encoder.")
        return self._reranker

    @forking.cached_property
    def transcriber(self) -> "Transcriber":
        if not self.transcribes:
            raise QcandleError(f"{self.name} is not a speech model. Use it with {self._use}, or load a Whisper model.")
        from qcandle.tasks.transcription.transcriber import Transcriber

        return Transcriber(self.name, cast("Whisper", self._family), self.engine, self.tokenizer, self._parallel)

    @property
    def _use(self) -> str:
        if self.generates:
            return "`qcandle chat`"
        return "`Model.rerank` or /v1/rerank" if self.reranks else "`qcandle embed` or /v1/embeddings"

    def _refuse_speech_model(self) -> None:
        if self.transcribes:
            raise QcandleError(f"{self.name} {models.TRANSCRIBES}")

    @forking.cached_property
    def _generator(self) -> Generator:
        if not self.generates:
            log.warning("%s is not meant to write text, so expect nonsense. Use it with %s.", self.name, self._use)
        engine, template = self._engines["decoder"], ChatTemplate(self.tokenizer, self.metadata, *self._template)
        template.image_reader = functools.partial(self.images.encoder, engine, self.tokenizer)
        kind: Callable[..., Scheduler] = Scheduler
        if engine.stages > 1:
            from qcandle.runtime.pipelining import PipelinedScheduler as kind
        scheduler = kind(engine, self._parallel, Speculator(self.drafters) if self.drafters else None)
        start = self._family.start_token
        greedy = {} if start is None else {"general.sampling.temp": 0}  # T5's tasks have one answer
        defaults = self._preset.applied_to(SamplingSettings.recommended(greedy | self.metadata))
        return Generator(engine, scheduler, self.tokenizer, template, defaults, start)

    @forking.cached_property
    def _conversation(self) -> Conversation:
        return Conversation(self._generator, self.metadata)

    @forking.cached_property
    def _embedder(self) -> Embedder:
        return Embedder(*self._encoder_parts())

    @forking.cached_property
    def _reranker(self) -> Reranker:
        return Reranker(*self._encoder_parts())

    def _encoder_parts(self) -> tuple[Engine, Tokenizer, EmbeddingSettings, list[HeadLayer]]:
        engine = self._engines["encoder"]
        return engine, self.tokenizer, EmbeddingSettings.read(self.name, self.metadata, engine.causal), self._head

    def close(self) -> None:
        """Generations that have not finished fail at their next step."""
        self._start = self._file = None
        self.images.close()
        for engine in self._engines.values():
            engine.close()
        for drafter in self.drafters:
            drafter.close()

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
    lora: Lora = None,
    mmap: bool | None = None,
    speculation: bool = True,
    mmproj: Location | None = None,
    cpu_experts: int | None = None,
    called: str | None = None,
    lender: LoadedModel | None = None,
    staging: "Staging | None" = None,
) -> LoadedModel:
    """The arguments are those of `qcandle.load`.

    Messages use the name that it is `called`. On the CPU, the weights that it shares with a `lender` are held once.
    With `staging`, the layers run elsewhere.
    """
    parallel = checked_number("parallel", parallel, int, 1)
    threads = checked_threads(threads)  # a conversion uses them too
    preset = Preset.of(model)
    context, lora = preset.context if context is None else context, preset.adapters if lora is None else lora
    file = resolve.open_model(model, tokenizer, threads, lora=lora, norm_eps=norm_eps, rope_base=rope_base)
    file, lenders = replace(file, name=called or file.name), dict(lender._engines) if lender else {}
    main = models.main_program(file)
    program, length = models.build(file, context, main)

    mtp = speculation and draft is None and main == "decoder" and models.has_mtp_head(file)
    small = None if draft is None else resolve.open_model(draft, threads=threads)
    if small:
        _check_draft(small, file)

    placement: dict[str, Any] = {"kv_type": kv_type, "gpu_layers": gpu_layers, "cpu_experts": cpu_experts, "mmap": mmap}

    def start(name: str) -> Engine:
        built = (program, length) if name == main else models.build(file, length, name)
        if staging:
            opening = {"lora": lora, "tokenizer": tokenizer, "norm_eps": norm_eps, "rope_base": rope_base}
            return staging.engine(model, opening, placement, file, name, *built)
        return create_engine(
            built[0], built[1], device=device, threads=threads, **placement, lender=lenders.get(name),
            cpu_program=with_hidden(program) if mtp and name == main else None,
        )  # fmt: skip

    beside = first_device(device)
    images = LazyImages(file, mmproj, device="cpu" if gpu_layers == 0 else beside, threads=threads, mmap=mmap)
    loaded = LoadedModel(file, start, parallel, (chat_template, template_args), preset, images)
    lenders.clear()  # it may be closed first
    if lookup or (speculation and loaded.engine.backend.device == "cpu"):  # elsewhere it could change a text
        loaded.drafters.append(Lookup())
    if small or (mtp and "hidden" in loaded.engine.outputs):
        from qcandle.api.drafting import load_network

        loaded.drafters += load_network(file, loaded.engine, small, beside, threads)
    return loaded


def _check_draft(small: ModelFile, file: ModelFile) -> None:
    for each in (file, small):
        models.refuse_encoder_decoder(each, "--draft", "Leave it out.")
    if not file.shares_tokens(small):
        raise QcandleError(
            f"{small.name} cannot draft for {file.name}: their tokens differ. Use a smaller model of the same family."
        )
