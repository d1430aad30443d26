"""The architectures, and how a file of one becomes a program."""

from collections.abc import Sized

from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.loaders.model_file import Metadata, ModelFile
from qcandle.models import pooling, weights
from qcandle.models.architecture import Architecture, tensor_rows
from qcandle.models.config_reader import LARGEST, ConfigReader
from qcandle.models.families import ARCHITECTURES
from qcandle.models.low_rank import AdaptedGraph
from qcandle.program.program import Program

TASKS = ("chat", "complete", "embed", "rerank", "transcribe")

RERANKS = "is a reranker, and only scores documents. Use `Model.rerank`, or /v1/rerank of `qcandle serve`."
TRANSCRIBES = "is a speech model. Use `qcandle transcribe`, or /v1/audio/transcriptions of `qcandle serve`."
_EMBEDS = "is an embedding model, and cannot predict text. Use `qcandle embed`, or /v1/embeddings of `qcandle serve`."

_SHARED_KEYS = ("tokenizer.ggml.token_type_count",)  # settings that lack the architecture's prefix


def main_program(file: ModelFile) -> str:
    """The name of the program that the file is meant for."""
    model = identify(file)
    pools = pooling.SCORES in file.tensors or str(model.settings.values.get("pooling_type")) in ("1", "2", "3")
    return "encoder" if pools else model.programs[0]


def has_mtp_head(file: ModelFile) -> bool:
    """Whether the file claims to have what the `draft` program needs."""
    model = identify(file)
    return _drafts(model) and f"blk.{model.layers}.nextn.eh_proj.weight" in file.tensors


def _drafts(model: Architecture) -> bool:
    return "draft" in model.programs and model.stored_layers > model.layers


def task(file: ModelFile) -> str:
    """What the file is meant for: one of `TASKS`."""
    model = identify(file)
    if pooling.SCORES in file.tensors:
        return "rerank"
    if main_program(file) == "encoder":
        return "embed"
    if model.encoder_decoder:
        return "transcribe" if model.start_token is None else "complete"
    return "chat" if "tokenizer.chat_template" in file.metadata else "complete"


def head(file: ModelFile) -> list[pooling.HeadLayer]:
    if pooling.SCORES in file.tensors and "cls.weight" not in file.tensors and identify(file).name == "bert":
        log.warning(
            "%s lacks BERT's pooler, which llama.cpp's converter drops, so its scores will be poor. "
            "Load the original safetensors instead.", file.name,
        )  # fmt: skip
    return pooling.read_head(ConfigReader(file.name, file.metadata), file.tensors, identify(file).width)


def build(file: ModelFile, context: int | None = None, program: str = "decoder") -> tuple[Program, int]:
    """One of the model's programs, validated, and the context in force."""
    model = identify(file)
    if program not in model.programs:
        raise QcandleError(f"{file.name} {RERANKS if pooling.SCORES in file.tensors else _EMBEDS}")
    after_pooling = pooling.head_names(file.tensors)
    tensors = {name: tensor for name, tensor in file.tensors.items() if name not in after_pooling}
    w = weights.load(model, tensors, draft=program == "draft")
    w.reranks = pooling.SCORES in after_pooling
    if isinstance(tokens := file.metadata.get("tokenizer.ggml.tokens"), Sized) and len(tokens) > model.vocabulary:
        problem = f"the tokenizer has {len(tokens)} tokens, but the embedding has only {model.vocabulary} rows"
        raise model.settings.error(problem)
    w.context = model.default_context(w) if context is None else _checked(context, model)
    if program == "encoder" and model.encoder_context:
        w.context = model.encoder_context
    graph = AdaptedGraph()
    return graph.finish(**getattr(model, program)(graph, w)), w.context


def refuse_encoder_decoder(file: ModelFile, job: str, remedy: str) -> None:
    """For the jobs that run a model over plain text."""
    if task(file) == "transcribe":
        raise QcandleError(f"{file.name} {TRANSCRIBES}")
    if identify(file).encoder_decoder:
        raise QcandleError(
            f"{file.name} is an encoder-decoder model, and {job} needs one that continues text. {remedy}"
        )


def tensor_shapes(metadata: Metadata, tied: bool = False) -> dict[str, tuple[int, ...]]:
    """The tensors of a model with this GGUF metadata, which must include `<architecture>.vocab_size`."""
    model = _with_settings(ModelFile("The metadata", metadata, {}))
    tables = [*model.tables(), *([model.draft_table()] if _drafts(model) else [])]
    rows = (row for table in tables for row in tensor_rows(*table))
    return {row.name: row.shape for row in rows if not row.optional or (row.name == "output.weight" and not tied)}


def identify(file: ModelFile) -> Architecture:
    """The file's family, with its settings."""
    if not file.tensors:
        raise QcandleError(f"{file.name} has no weights. If it holds a vocabulary, pass it to --tokenizer.")
    return _with_settings(file)


def as_metadata(family: type[Architecture], settings: Metadata) -> Metadata:
    keys = {key if key in _SHARED_KEYS else f"{family.name}.{key}": value for key, value in settings.items()}
    return {"general.architecture": family.name, **keys}


def _family(file: ModelFile) -> type[Architecture]:
    general = ConfigReader(file.name, file.metadata)
    if general.text("general.type", "model") == "adapter":
        raise QcandleError(f"{file.name} is a LoRA adapter, not a model. Give its base model, and this with --lora.")
    if "general.architecture" not in general:
        raise QcandleError(f"{file.name} is not a model: it has no general.architecture. `qcandle inspect` lists it.")
    if "prism.hadamard.version" in general:
        raise QcandleError(f"{file.name} has a Hadamard rotation folded into its weights, which is not supported.")
    if (name := general.text("general.architecture")) == "clip":
        raise QcandleError(f"{file.name} is a vision tower, not a model. Give its text model, and this with --mmproj.")
    if name not in ARCHITECTURES:
        raise QcandleError(
            f"{file.name} has the architecture {name[:80]!r}, which is not supported. "
            f"Use a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name]


def _with_settings(file: ModelFile) -> Architecture:
    family = _family(file)
    prefix = f"{family.name}."
    values = {k.removeprefix(prefix): v for k, v in file.metadata.items() if k.startswith((prefix, *_SHARED_KEYS))}
    if "vocab_size" not in values and "token_embd.weight" in file.tensors:
        values["vocab_size"] = file.tensors["token_embd.weight"].rows
    return family(ConfigReader(file.name, values, prefix).with_defaults(family.defaults))


def _checked(context: int, model: Architecture) -> int:
    context, own = checked_number("context", context, int, 1, LARGEST), model.context
    if context > own and model.learned_positions:
        log.warning("This model has only %d positions, so the context is %d, not %d.", own, own, context)
        return own
    if context > own:
        log.warning("The context of %d exceeds the model's %d tokens; text beyond may be poor.", context, own)
    return context
