"""Checkpoints and model files to GGUF."""

import os
from collections.abc import Mapping
from pathlib import Path


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    quant: str | None = None,
    *,
    tensor_types: Mapping[str, str] | None = None,
    split_size: int | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    context: int | None = None,
    norm_eps: float | None = None,
    rope_base: float | None = None,
) -> Path:
    """Writes a file, a folder of safetensors or a Hub repository as one GGUF, and returns its path.

    `quant` is a mix such as Q4_K_M, the default. `tensor_types` maps regular expressions to the types of the matrices
    whose names contain them. `split_size` is in bytes. The last three are for GGML and llama2.c files, which lack them.
    """
    from qcandle.converter.conversion import Conversion

    conversion = Conversion.prepare(
        source, quant, tensor_types, tokenizer, context=context, norm_eps=norm_eps, rope_base=rope_base
    )
    return conversion.write(conversion.lay_out(output, split_size), threads, overwrite)
