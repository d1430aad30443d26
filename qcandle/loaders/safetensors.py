"""Safetensors checkpoints, single or sharded. FP8 comes out as F32 with its scales applied, and MXFP4 as GGUF's."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.loaders import binary
from qcandle.loaders.interleaved import mxfp4_blocks
from qcandle.loaders.json_file import parse_json, read_json
from qcandle.quant.formats import BF16, F16, F32, MXFP4, Format
from qcandle.quant.tensor import Tensor

INDEX = "model.safetensors.index.json"
CARD = "README.md"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_HEADER = 100_000_000
SUPPORTED = "Supported are safetensors in F32, F16, BF16, FP8 or MXFP4, and GGUF and GGML files"
PICKLES = ("pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt")

_FP8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_SIZES = {1: ("BOOL", "U8", "I8", *_FP8), 2: ("U16", "I16"), 4: ("U32", "I32"), 8: ("U64", "I64", "F64")}
_FORMATS: dict[str, Format] = {name: Format(name, -1, 1, size) for size, names in _SIZES.items() for name in names}
_FORMATS |= {format.name: format for format in (F32, F16, BF16)}

_WEIGHT_SCALES = ("_scale", "_scale_inv")  # after a weight's name; despite the name, both multiply
_ACTIVATION_SCALES = (
    *(f".{name}_scale" for name in ["input", "output", "activation", "k", "v", "kv"]),
    ".input_scale_ub",
)

# What torch.compile, FSDP and activation checkpointing add anywhere in a name; what DDP, Lightning and PEFT put first.
_INNER_WRAPPERS = re.compile(r"\b_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
_OUTER_WRAPPERS = re.compile(r"^(module\.|_forward_module\.|base_model\.model\.)+")
_LORA = re.compile(r"\.(lora_(embedding_)?[AB]|base_layer)\b")
_MISTRAL_FILE = re.compile(r"consolidated.*\.safetensors")


def _integers(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int and item >= 0 for item in value)


def read_shard(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The tensors of one file, in their stored types."""
    file = binary.Reader(path)
    header = parse_json(file.sized("Q", MAX_HEADER, "the header"), f"The header of {path}")
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        match entry:
            case {"dtype": str(kind), "shape": shape, "data_offsets": [start, stop]} if (
                _integers(shape) and len(shape) <= 2 * binary.MAX_DIMENSIONS and _integers([start, stop])
            ):
                if kind not in _FORMATS:
                    raise QcandleError(f"{path}: tensor {name!r} has the type {kind!r}. {SUPPORTED}.")
                if 0 not in shape:
                    tensor = tensors[name] = file.tensor(name, _FORMATS[kind], shape or [1], file.position + start)
                    if tensor.nbytes != stop - start:
                        raise file.damaged(f"tensor {name!r} has {stop - start:,} bytes, not {tensor.nbytes:,}")
            case _:
                raise file.damaged(f"tensor {name!r} lacks a valid type, shape or position")
    return tensors


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise QcandleError(f"{index} has no weight_map. Download it again.")
    for name in weight_map.values():
        if not isinstance(name, str) or not name.isprintable() or Path(name).name != name:
            raise QcandleError(f"{index} lists {name!r}, which is not a file of its folder. Download it again.")
    return sorted(set(weight_map.values()))


def _mistral_format(name: object) -> QcandleError:
    return QcandleError(
        f"{name} holds weights in Mistral's own format (consolidated.safetensors and params.json), which is not "
        "supported. Use the model's transformers files (config.json and model*.safetensors), or a GGUF."
    )


def no_weights(name: str, files: list[str]) -> QcandleError:
    """Says what a folder or repository with these `files` holds, when it is not a checkpoint that we read."""
    if ADAPTER_CONFIG in files:
        return QcandleError(f"{name} is a LoRA adapter, not a whole model. Give its base model, and this with --lora.")
    if any(Path(file).match(pattern) for file in files for pattern in PICKLES):
        return QcandleError(
            f"{name} holds pickled PyTorch weights, which can run code and are never opened. {SUPPORTED}. "
            "Save it as safetensors with transformers' save_pretrained."
        )
    return QcandleError(f"{name} holds no model weights. {SUPPORTED}.")


def weight_files(files: list[str]) -> list[str]:
    """Which of a folder's files are the model's weights, when it has no index."""
    found = [name for name in files if name.endswith(".safetensors") and not name.startswith((".", "adapter_"))]
    usual = [name for name in found if not _MISTRAL_FILE.fullmatch(name)]  # Mistral publishes the weights twice
    return ["model.safetensors"] if "model.safetensors" in found else sorted(usual or found)


def refuse_mistral_format(name: str, files: list[str]) -> None:
    """From the listing alone, so that it costs no download."""
    if "params.json" in files and any(map(_MISTRAL_FILE.fullmatch, weight_files(files))):
        raise _mistral_format(name)


def quantization(config: dict[str, Any], name: str) -> dict[str, Any]:
    """A checkpoint's FP8 or MXFP4 settings. Any other quantization is refused."""
    settings = config.get("quantization_config") or config.get("quantization") or {}
    if not isinstance(settings, dict):
        raise QcandleError(f"The quantization_config of {name} is not an object. Correct its config.json.")
    method = str(settings.get("quant_method", "bitsandbytes" if "load_in_8bit" in settings else "MLX")).lower()
    if method == "compressed-tensors" and settings.get("format") not in ("float-quantized", "naive-quantized", "dense"):
        method += f" ({settings.get('format')})"
    if settings and method not in ("fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors"):
        raise QcandleError(f"{name} is already quantized with {method.upper()}. {SUPPORTED}: use the original model.")
    return settings


def _shards(folder: Path) -> list[Path]:
    try:
        files = os.listdir(folder)
    except OSError as error:
        raise QcandleError(f"Cannot read {folder}: {error.strerror}. Give a checkpoint's folder.") from None
    names = shard_names(folder / INDEX) if INDEX in files and "model.safetensors" not in files else weight_files(files)
    if not names:
        raise no_weights(str(folder), files)
    if missing := [name for name in names if not (folder / name).exists()]:
        refuse_mistral_format(str(folder), files)  # with the small files of the other format
        raise QcandleError(f"{folder} lacks {', '.join(missing)}. Download the rest of the checkpoint.")
    return [folder / name for name in names]


def read_stored(folder: Path) -> dict[str, Tensor]:
    """The tensors of all shards, in their stored types."""
    stored: dict[str, Tensor] = {}
    for path in _shards(folder):
        shard = read_shard(path)
        if repeated := stored.keys() & shard.keys():
            raise QcandleError(f"{path} repeats the tensor {min(repeated)!r}. Keep one checkpoint in each folder.")
        stored |= shard
    return stored


def _decoded(tensor: Tensor) -> Tensor:
    """FP8 and F64 as F32. Any other tensor is returned as it is."""
    if tensor.format.name in _FP8:
        import ml_dtypes

        values = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, _FP8[tensor.format.name])).astype(np.float32)
        return Tensor(F32, tensor.shape, lambda *rows: values[tensor.read(*rows)].view(np.uint8), tensor.release)
    if tensor.format.name == "F64":
        return Tensor(
            F32, tensor.shape, lambda *rows: tensor.read(*rows).view("<f8").astype("<f4").view(np.uint8), tensor.release
        )
    return tensor


def _scaled(name: str, weight: Tensor, scale: Tensor, block: Any) -> Tensor:
    """One scale for the whole matrix, for each row, or for each block of `block` (rows, columns)."""
    grid = (scale.rows, scale.columns) if len(scale.shape) > 1 else (scale.columns, 1)
    sizes = (weight.rows, weight.columns)
    if grid in ((1, 1), (weight.rows, 1)) or not (_integers(block) and len(block) == 2 and min(block) > 0):
        block = [max(size // count, 1) for size, count in zip(sizes, grid, strict=True)]
    if grid != tuple(-(-size // step) for size, step in zip(sizes, block, strict=True)):
        raise QcandleError(
            f"The scales of {name} have the shape {list(scale.shape)}, which does not fit {list(weight.shape)} in "
            f"blocks of {block}. Check weight_block_size in config.json."
        )
    height, width = map(min, block, sizes)

    def read(start: int, stop: int) -> np.ndarray:
        scales = scale.dequantize().reshape(grid)[np.arange(start, stop) // height]
        with np.errstate(all="ignore"):  # whoever uses the values refuses those that are not finite
            return (weight.floats(start, stop) * scales.repeat(width, 1)[:, : weight.columns]).view(np.uint8)

    return Tensor(F32, weight.shape, read, weight.release)


def _mxfp4(name: str, codes: Tensor, scales: Tensor | None) -> Tensor:
    """`codes` is [..., blocks, 16] and `scales` is [..., blocks]."""
    if scales is None or scales.format.size != 1 or codes.shape != (*scales.shape, 16):
        raise QcandleError(f"The MXFP4 tensor {name} has no scales that fit {list(codes.shape)}. Download it again.")
    count = scales.columns

    def read(start: int, stop: int) -> np.ndarray:
        blocks = mxfp4_blocks(scales.read(start, stop).ravel(), codes.read(start * count, stop * count))
        return blocks.reshape(stop - start, count * MXFP4.size)

    def release(start: int, stop: int) -> None:
        scales.release(start, stop)
        codes.release(start * count, stop * count)

    return Tensor(MXFP4, (*scales.shape[:-1], count * MXFP4.block), read, release)


def _unwrapped_name(name: str) -> str:
    return _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", name))


def only_adapter(files: list[str]) -> bool:
    return ADAPTER_CONFIG in files and not weight_files(files)


def check_adapter(name: object, files: list[str]) -> None:
    """From the listing alone, so that it costs no download."""
    if ADAPTER_WEIGHTS not in files and "adapter_model.bin" in files:
        raise QcandleError(
            f"{name} holds pickled weights (adapter_model.bin), which can run code and are never opened. "
            "Save the adapter as safetensors with PEFT's save_pretrained."
        )


def read_adapter(folder: Path) -> dict[str, Tensor]:
    """The tensors of a PEFT folder, under the names of the base model's modules."""
    check_adapter(folder, [path.name for path in folder.glob("adapter_model.*")])
    return {_unwrapped_name(name): _decoded(tensor) for name, tensor in read_shard(folder / ADAPTER_WEIGHTS).items()}


def _unwrapped(folder: Path, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the names that transformers gives them, without what a training framework added."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        if _LORA.search(name):
            raise QcandleError(
                f"{folder} holds a LoRA adapter's tensors, such as {name}. Merge it into its base model first (PEFT's "
                f"merge_and_unload). {SUPPORTED}."
            )
        plain = _unwrapped_name(name)
        if plain in tensors:
            raise QcandleError(f"{folder} holds the tensor {plain!r} twice. Keep one checkpoint in each folder.")
        tensors[plain] = tensor
    if "layers.0.attention.wq.weight" in tensors:
        raise _mistral_format(folder)
    return tensors


def read_safetensors(folder: str | os.PathLike[str]) -> dict[str, Tensor]:
    """All tensors of a checkpoint. Integer and boolean ones can be listed but not read."""
    folder = Path(folder)
    config = folder / "config.json"
    settings = quantization(read_json(config), str(folder)) if config.exists() else {}
    stored = _unwrapped(folder, read_stored(folder))
    tensors = {name: _decoded(tensor) for name, tensor in stored.items() if not name.endswith(_ACTIVATION_SCALES)}
    for name, tensor in stored.items():
        if name.endswith((".qweight", ".weight_packed")) or (
            name.endswith(".weight") and tensor.format.name[0] in "IU"
        ):
            raise QcandleError(f"{folder} holds integer weights ({name}), as GPTQ and AWQ write them. {SUPPORTED}.")
        if name.endswith("_blocks") and tensor.format.name == "U8":
            stem = name.removesuffix("_blocks")
            tensors.pop(f"{stem}_scales", None)
            tensors[stem] = _mxfp4(name, tensors.pop(name), stored.get(f"{stem}_scales"))
        if tensor.format.name in _FP8 and name in tensors and not name.endswith(_WEIGHT_SCALES):
            scales = [tensors.pop(name + suffix) for suffix in _WEIGHT_SCALES if name + suffix in tensors]
            if scales:
                tensors[name] = _scaled(name, tensors[name], scales[0], settings.get("weight_block_size"))
            elif settings:
                raise QcandleError(f"{folder} lacks the scales of its FP8 tensor {name}. Download it again.")
    return tensors
