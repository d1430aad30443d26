"""`qcandle.perplexity`: how well models predict a text, and how far they are from a reference."""

import functools
import os
from collections.abc import Sequence
from typing import Any, overload

from qcandle.adapters import Lora
from qcandle.api import resolve
from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError
from qcandle.base.text_files import PathName
from qcandle.measure import comparison, texts
from qcandle.measure.perplexity import Tally
from qcandle.program.state import KVType
from qcandle.runtime.devices import check_device
from qcandle.text.tokenizer import Tokenizer

Result = dict[str, Any]


@overload
def perplexity(model: PathName, text: PathName | Sequence[PathName] | None = None, **options: Any) -> Result: ...
@overload
def perplexity(model: list, text: PathName | Sequence[PathName] | None = None, **options: Any) -> list[Result]: ...
def perplexity(  # type: ignore[misc]
    model: PathName | list,
    text: PathName | Sequence[PathName] | None = None,
    *,
    reference: PathName | None = None,
    chunks: int | None = None,
    context: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    gpu_layers: int | None = None,
    cpu_experts: int | None = None,
    kv_type: KVType = "f16",
    mmap: bool | None = None,
    tokenizer: PathName | None = None,
    lora: Lora = None,
    norm_eps: float | None = None,
    rope_base: float | None = None,
) -> Result | list[Result]:
    """What `qcandle perplexity --json` prints: a dict for a model, or a list for a list of models.

    `text` is a file or several, and by default the built-in held-out texts. Each is cut into at most `chunks` pieces
    of `context` tokens. `reference` is the original, which runs once, unquantized if it is in safetensors.
    """
    names = list(model) if isinstance(model, list | tuple) else [model]
    if not names:
        raise QcandleError("The list of models is empty. Give at least one.")
    checked_number("chunks", chunks, int, 1, (1 << 31) - 1, optional=True)
    checked_number("context", context, int, 3, (1 << 31) - 1, optional=True)
    check_device(device, gpu_layers)
    paths = texts.paths(text)
    settings: dict[str, Any] = {"norm_eps": norm_eps, "rope_base": rope_base}
    files = [resolve.open_model(name, tokenizer, threads, lora=lora, **settings) for name in names]
    original = None if reference is None else resolve.open_model(reference, threads=threads, unquantized=True)
    everything = [*files, original] if original else files
    for other in everything[1:]:
        if other.metadata.get("tokenizer.ggml.tokens") and not files[0].shares_tokens(other):
            raise QcandleError(f"{other.name} and {files[0].name} have different tokens. Compare forms of one model.")

    length = texts.chunk_length(everything, context)
    read = functools.partial(texts.read, tokenizer=Tokenizer(files[0].metadata), length=length, most=chunks)
    count = sum(1 for path in paths if os.path.isfile(os.path.expanduser(path)) for _ in read(path))  # not of a pipe
    placement: dict[str, Any] = {"device": device, "threads": threads, "gpu_layers": gpu_layers, "mmap": mmap}
    placement["cpu_experts"] = cpu_experts
    tallies = comparison.compare(files, original, [read(path) for path in paths], count, length, kv_type, **placement)
    results = [
        {"model": file.name, "file_bytes": file.file_bytes, "context": length} | sum(own, Tally()).result()
        for file, own in zip(files, tallies, strict=True)
    ]
    return results if isinstance(model, list | tuple) else results[0]
