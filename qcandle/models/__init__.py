"""The architectures, and how a file of one becomes a program."""

from collections.abc import Sized
from itertools import chain
from numbers import Integral

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.loaders.model_file import Metadata, ModelFile
from qcandle.models import falcon, gemma, gpt2, llama, phi3, qwen, rope, smollm3, weights
from qcandle.models.architecture import Architecture, Weight
from qcandle.models.config_reader import LARGEST, ConfigReader
from qcandle.models.hyperparameters import Hyperparameters
from qcandle.program.graph import Graph
from qcandle.program.ops import Program

ARCHITECTURES = {
    value.name: value
    for family in (llama, qwen, gemma, phi3, smollm3, falcon, gpt2)
    for value in vars(family).values()
    if isinstance(value, Architecture)
}


def build(file: ModelFile, context: int | None = None) -> tuple[Program, int]:
    """The validated program, and the context in force."""
    if not file.tensors:
        raise QcandleError(f"{file.name} has no weights. If it holds a vocabulary, pass it to --tokenizer.")
    architecture, settings = _identify(file)
    hp = Hyperparameters.read(settings)
    divisors = [Weight(name, "", (hp.rotated // 2,), optional=True) for name in rope.TENSORS if architecture.rope]
    tensors = weights.checked(settings, chain(architecture.tensors(hp), divisors), file.tensors)
    if isinstance(tokens := file.metadata.get("tokenizer.ggml.tokens"), Sized) and len(tokens) > hp.vocabulary:
        raise settings.error(f"the tokenizer has {len(tokens)} tokens, but the embedding has only {hp.vocabulary} rows")
    context = rope.default_context(settings, hp, tensors) if context is None else _checked(context, architecture, hp)

    table = architecture.weights(hp)
    w = weights.arrange(table, tensors)
    w.blocks = [weights.arrange(table, tensors, layer) for layer in range(hp.layers)]
    ropes = architecture.rope and rope.for_layers(settings, hp, tensors, context, architecture.rope == "interleaved")
    for layer, (block, window) in enumerate(zip(w.blocks, hp.windows, strict=True)):
        block.rope = ropes[layer] if ropes else None
        block.window = window if window and window < context else None
    graph = Graph()
    return graph.finish(architecture.forward(graph, hp, w)), context


def tensor_shapes(metadata: Metadata, tied: bool = False) -> dict[str, tuple[int, ...]]:
    """The tensors of a model with this GGUF metadata, which must include `<architecture>.vocab_size`."""
    architecture, settings = _identify(ModelFile("The metadata", metadata, {}))
    rows = architecture.tensors(Hyperparameters.read(settings))
    return {row.name: row.shape for row in rows if not row.optional or (row.name == "output.weight" and not tied)}


def _identify(file: ModelFile) -> tuple[Architecture, ConfigReader]:
    general = ConfigReader(file.name, file.metadata)
    if general.text("general.type", "model") == "adapter":
        raise QcandleError(f"{file.name} is a LoRA adapter, not a model. Merge it into its base model first.")
    if "general.architecture" not in general:
        raise QcandleError(f"{file.name} is not a model: it has no general.architecture. `qcandle inspect` lists it.")
    name = general.text("general.architecture")
    if name not in ARCHITECTURES:
        raise QcandleError(
            f"{file.name} has the architecture {name[:80]!r}, which is not supported. "
            f"Use a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    prefix = f"{name}."
    values = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    values["fused_qkv"] = "blk.0.attn_qkv.weight" in file.tensors
    if "vocab_size" not in values and "token_embd.weight" in file.tensors:
        values["vocab_size"] = file.tensors["token_embd.weight"].rows
    return ARCHITECTURES[name], ConfigReader(file.name, values, prefix).with_defaults(ARCHITECTURES[name].defaults)


def _checked(context: int, architecture: Architecture, hp: Hyperparameters) -> int:
    if not isinstance(context, Integral) or isinstance(context, bool) or not 0 < context <= LARGEST:
        raise QcandleError(f"The context must be a whole number of tokens from 1 to {LARGEST}, not {context!r}.")
    if context > hp.context and not architecture.rope:
        log.warning("This model has only %d positions, so the context is %d, not %d.", hp.context, hp.context, context)
        return hp.context
    if context > hp.context:
        log.warning("The context of %d exceeds the model's %d tokens; text beyond may be poor.", context, hp.context)
    return int(context)
