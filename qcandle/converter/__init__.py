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
    imatrix: str | os.PathLike[str] | None = None,
    calibrate: bool = False,
    calibration_text: str | os.PathLike[str] | None = None,
    calibration_tokens: int | None = None,
    seed: int | None = None,
    target_size: int | None = None,
    bits: float | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    context: int | None = None,
    norm_eps: float | None = None,
    rope_base: float | None = None,
) -> Path:
    """Writes a file, a folder of safetensors or a Hub repository as one GGUF, and returns its path.

    `quant` is a mix such as Q4_K_M, the default. `tensor_types` maps regular expressions to the types of the matrices
    whose names contain them. `split_size` is in bytes. The last three are for GGML and llama2.c files, which lack them.

    `imatrix` is an importance matrix's file. `calibrate` does better, with text that the model writes from `seed`, or
    with the file `calibration_text`. `target_size`, in bytes, and `bits` per weight replace `quant`, and calibrate.
    """
    from qcandle.converter.calibration.recipe import Recipe
    from qcandle.converter.conversion import Conversion

    recipe = Recipe(imatrix, calibrate, calibration_text, calibration_tokens, seed, target_size, bits)
    conversion = Conversion.prepare(
        source, quant, tensor_types, tokenizer, recipe=recipe, context=context, norm_eps=norm_eps, rope_base=rope_base
    )
    conversion.calibrate(output, split_size, threads, overwrite)
    return conversion.write(conversion.lay_out(output, split_size), threads, overwrite)
