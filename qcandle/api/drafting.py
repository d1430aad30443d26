"""Loads the network that drafts for a model."""

from qcandle import models
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.loaders.model_file import ModelFile
from qcandle.program.drafting import with_frequent_logits
from qcandle.runtime.devices import create_companion, create_engine
from qcandle.runtime.engine import Engine
from qcandle.tasks.generation.draft_logits import frequent_rows
from qcandle.tasks.generation.draft_models import DraftModel, MtpHead
from qcandle.tasks.generation.drafters import Drafter


def load_network(
    file: ModelFile, model: Engine, small: ModelFile | None, device: str, threads: int | None
) -> list[Drafter]:
    """The `small` model, or else the file's head, unless that is damaged or does not fit."""
    vocabulary = len(file.metadata.get("tokenizer.ggml.tokens", ())) or model.vocabulary
    if small:
        program, context = models.build(small)
        cut_down, context = with_frequent_logits(program, frequent_rows(vocabulary)), min(context, model.context)
        engine = create_engine(program, context, device=device, threads=threads, cpu_program=cut_down)
        return [DraftModel(engine, vocabulary)]
    try:
        program, _ = models.build(file, model.context, "draft")
        engine = create_companion(with_frequent_logits(program, frequent_rows(vocabulary)), model)
    except QcandleError as error:
        log.warning("Running without the head for multi-token prediction. %s", error)
        return []
    return [MtpHead(engine, vocabulary, model)]
