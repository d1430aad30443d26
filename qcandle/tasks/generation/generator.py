"""Prompts and settings to jobs, and jobs to results. The Python API, the terminal and the server all come here."""

from collections import abc
from typing import TYPE_CHECKING, Any

from qcandle.base import forking
from qcandle.base.checks import checked_number
from qcandle.base.errors import ContextError, QcandleError, naming
from qcandle.runtime.encoder_input import EncoderInput
from qcandle.runtime.engine import Engine
from qcandle.runtime.scheduler import Scheduler
from qcandle.tasks.generation.driver import Driver
from qcandle.tasks.generation.guide import Guide
from qcandle.tasks.generation.job import Job
from qcandle.tasks.generation.marks import Marks
from qcandle.tasks.generation.result import Completion
from qcandle.tasks.generation.settings import SamplingSettings
from qcandle.text.template import ChatTemplate
from qcandle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from qcandle.tasks.generation.grammar import Matcher, Vocabulary

_BACKLOG = 32  # pieces that other callers' steps may add to a stream that nobody is reading


class Generator:
    def __init__(
        self,
        engine: Engine,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        defaults: SamplingSettings,
        start_token: int | None = None,
    ) -> None:
        """With a `start_token`, an encoder reads each prompt, and the decoder begins with that token."""
        if len(tokenizer) > engine.vocabulary:
            raise QcandleError(
                f"The tokenizer has {len(tokenizer)} tokens, but the model only {engine.vocabulary}. "
                "Pass its own with --tokenizer."
            )
        self.engine, self.scheduler, self.tokenizer = engine, scheduler, tokenizer
        self.template, self.defaults, self.start_token = template, defaults, start_token
        self.driver = Driver(scheduler)

    @forking.cached_property
    def vocabulary(self) -> "Vocabulary":
        from qcandle.tasks.generation.grammar import Vocabulary

        return Vocabulary(self.tokenizer)

    def check_continues(self, job: str) -> None:
        """Refuses what only a model that continues its prompt can do."""
        if self.start_token is not None:
            raise QcandleError(
                f"This is an encoder-decoder model, and {job} needs one that continues text. "
                "Give it a plain prompt with `qcandle run`, `Model.generate` or /v1/completions."
            )

    def check_length(self, ids: list[int]) -> None:
        if len(ids) > self.engine.context:
            raise ContextError(len(ids), self.engine.context)

    def encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt)
        elif isinstance(prompt, list | tuple) or getattr(prompt, "ndim", None) == 1:
            ids = [checked_number("A token id", token, int, 0, len(self.tokenizer) - 1) for token in prompt]
        else:
            raise QcandleError(f"A prompt is text, a list of token ids or a list of messages, not {prompt!r:.40}.")
        if ids:
            return ids
        if self.tokenizer.bos_id is None:
            raise QcandleError("The prompt is empty, and this model has no start token to begin from. Give some text.")
        return [self.tokenizer.bos_id]

    @forking.postpones
    def job_from_ids(
        self,
        ids: list[int],
        settings: SamplingSettings,
        reply: bool = False,
        guide: Guide | None = None,
        scored_from: int | None = None,
    ) -> Job:
        """A `reply` starts a text of its own."""
        self.check_length(ids)
        if not ids:
            raise QcandleError("The chat template made an empty prompt. Choose another with --chat-template.")
        if suppressed := self.tokenizer.suppressed_ids:
            settings = settings.updated({"logit_bias": {**dict.fromkeys(suppressed, -100), **settings.logit_bias}})
        guide = guide or Guide(Marks(self.tokenizer), self._matcher(settings))
        source, ids = (None, ids) if self.start_token is None else (EncoderInput(ids), [self.start_token])
        decoder = self.tokenizer.decoder(() if reply or source else ids[-8:])
        job = Job(ids, settings, self.engine.context, decoder, self.tokenizer, guide, scored_from)
        job.source = source
        return job

    def _matcher(self, settings: SamplingSettings) -> "Matcher | None":
        if not settings.constraint:
            return None
        from qcandle.tasks.generation import grammar

        return self.vocabulary.first(grammar.constraint_rules(settings), grammar.subject(settings), "start: {}".format)

    def complete(self, jobs: list[Job], name: str | None = None) -> list[Completion]:
        """With a `name` for the list, an error says which job had it."""
        try:
            for job in jobs:
                self.scheduler.submit(job)
            return [self._wait(job, name and f"{name}[{index}]") for index, job in enumerate(jobs)]
        finally:
            for job in jobs:
                job.cancel()

    def stream(self, job: Job) -> abc.Generator[str, None, None]:
        job.backlog = _BACKLOG
        try:
            self.scheduler.submit(job)
            while not job.done or job.pieces:
                self.scheduler.run_until(lambda: job.pieces or job.done)
                while job.pieces:
                    yield job.pieces.popleft()
            job.result()
        finally:
            job.cancel()

    def _wait(self, job: Job, name: str | None) -> Completion:
        self.scheduler.run_until(lambda: job.done)
        with naming(name):
            return job.result()
