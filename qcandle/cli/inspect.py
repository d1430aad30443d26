"""`qcandle inspect`."""

import argparse
import difflib
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from qcandle import loaders, models
from qcandle.api.needs import Needs, without_values
from qcandle.base import system
from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError
from qcandle.base.report import size
from qcandle.cli.listing import printable, table
from qcandle.converter.checkpoint import from_bare_gguf, from_checkpoint
from qcandle.loaders.locate import locate
from qcandle.loaders.model_file import ModelFile, bits_per_weight
from qcandle.loaders.safetensors import read_safetensors, read_shard, read_stored
from qcandle.program.state import KV_TYPES, RECURRENT, StateLayout
from qcandle.quant.formats import running_form
from qcandle.quant.tensor import Tensor

SHOWN = 6  # values of an array, and rows and columns of a tensor

Facts = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a model file, a folder of safetensors, or owner/repo[:QUANT]")
    summary = "say whether the model fits this machine with so many tokens, and estimate its speed"
    parser.add_argument("-c", "--context", type=int, metavar="N", help=summary)
    parser.add_argument("--kv-type", choices=KV_TYPES, default="f16", help="KV cache type, for that estimate")
    parser.add_argument("--tensor", metavar="NAME", help="show this tensor's statistics and first values")
    parser.add_argument("--json", action="store_true", help="print JSON, with arrays and strings in full")


def run(args: argparse.Namespace) -> None:
    checked_number("--context", args.context, int, 1, optional=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        _inspect(args, *locate(args.file, headers=Path(folder) if args.tensor is None else None), Path(folder))


def _inspect(args: argparse.Namespace, path: Path, quant: str | None, headers: Path) -> None:
    if path.is_dir() or path.suffix == ".safetensors":
        file = ModelFile(args.file, {}, read_stored(path) if path.is_dir() else read_shard(path))
    else:
        file = loaders.open_file(path)
    if args.tensor is not None:
        if path.is_dir() and any(tensor.format.name.startswith(("F8", "F64")) for tensor in file.tensors.values()):
            file.tensors |= read_safetensors(path)
        facts = _statistics(file, args.tensor)
    else:
        facts = _overview(file) | {"memory": None, "problem": None}
        facts["file"] = args.file if headers in path.parents else file.name
        try:
            model = from_checkpoint(path) if path.is_dir() else from_bare_gguf(path, file)
            facts["memory"] = _memory(without_values(model) if path.is_relative_to(headers) else model)
            if args.context:
                facts["estimate"] = _estimate(_converted(path, quant) if path.is_dir() else model, args)
        except QcandleError as error:
            facts["problem"] = str(error).replace(str(headers), args.file)
    show = _show_overview if args.tensor is None else _show_statistics
    print(json.dumps(_plain(facts), indent=2) if args.json else show(facts))


def _plain(value: Any) -> Any:
    """In JSON's types, which have no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _entry(name: str, tensor: Tensor) -> Facts:
    known = tensor.format.size > 0
    return {"name": name, "type": tensor.format.name, "shape": tensor.shape, "bytes": tensor.nbytes if known else None}


def _totals(tensors: list[Tensor]) -> Facts:
    return {
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors),
        "bytes": sum(tensor.nbytes for tensor in tensors),
        "bits_per_weight": bits_per_weight(tensors),
    }


def _overview(file: ModelFile) -> Facts:
    by_type: dict[str, list[Tensor]] = {}
    for tensor in file.tensors.values():
        by_type.setdefault(tensor.format.name, []).append(tensor)
    return {
        "file": file.name,
        **_totals(list(file.tensors.values())),
        "types": {name: {"tensors": len(tensors), **_totals(tensors)} for name, tensors in sorted(by_type.items())},
        "metadata": file.metadata,
        "tensors": [_entry(name, tensor) for name, tensor in file.tensors.items()],
    }


def _memory(file: ModelFile) -> Facts:
    program, context = models.build(file, program=models.main_program(file))
    weights, layout = sum(t.nbytes for t in file.tensors.values()), StateLayout(program.states)
    recurrent = {"recurrent_state": layout.block_bytes[RECURRENT]} if RECURRENT in layout.block_bytes else {}
    cache = layout.sequence_bytes(context) - sum(recurrent.values())
    return {"weights": weights, "kv_cache": cache, "context": context} | recurrent


def _converted(folder: Path, quant: str | None) -> ModelFile:
    """The types that a checkpoint would run in."""
    from qcandle.api.conversion import Conversion
    from qcandle.api.resolve import DEFAULT_MIX

    return Conversion.prepare(folder, quant or DEFAULT_MIX).result()


def _estimate(file: ModelFile, args: argparse.Namespace) -> Facts:
    needs, free = Needs(file, args.context, args.kv_type), system.available_memory()
    speed = needs.speed()._asdict()
    facts = {"context": needs.context, "peak_bytes": needs.peak_bytes, "weight_bytes": needs.weight_bytes}
    facts |= {"free_bytes": free, "fits": needs.peak_bytes <= free}
    return facts | {"tokens_per_second": speed if needs.generates else {"prefill": speed["prefill"]}}


def _show_estimate(facts: Facts) -> list[tuple[str, str]]:
    peak, weights, free = facts["peak_bytes"], facts["weight_bytes"], facts["free_bytes"]
    if facts["fits"]:
        verdict = "yes"
    elif weights > free:
        verdict = "no: it would run from mapped pages, at the pace of the disk. Take a smaller quant"
    else:
        verdict = "no, but the weights do: lower -c, or add --kv-type q8_0"
    rates = {name: f"{float(f'{rate:.2g}'):g}" for name, rate in facts["tokens_per_second"].items()}
    speed = "about {prefill} tokens/s for a full prompt"
    speed += "; {decode} for decoding, and {decode_at_end} at the context's end" * ("decode" in rates)
    return [
        ("peak", f"{size(peak)} with {facts['context']:,} tokens, of which the weights take {size(weights)}"),
        ("fits", f"{verdict} ({size(free)} is free)"),
        ("CPU speed", speed.format(**rates)),
    ]


def _brief(value: Any) -> str:
    if isinstance(value, list | np.ndarray):
        items = ", ".join(f"'{item[:20]}'" if isinstance(item, str) else _brief(item) for item in value[:SHOWN])
        return f"[{items}]" if len(value) <= SHOWN else f"[{items}, ...] ({len(value):,} items)"
    if isinstance(value, str) and len(value) > 70:
        return f"{value[:70]}... ({len(value):,} characters)"
    return f"{value:.7g}" if isinstance(value, float | np.floating) else str(value)


def _show_overview(facts: Facts) -> str:
    def totals(of: Facts) -> str:
        stored = f"{size(of['bytes'])}, {of['bits_per_weight']:.2f} bits per weight" if of["bytes"] else "size unknown"
        return f"{of['parameters']:,} parameters" + f", {stored}" * bool(of["parameters"])

    summary = [("file", facts["file"]), ("total", f"{len(facts['tensors'])} tensors, {totals(facts)}")]
    summary += [(name, f"{of['tensors']} tensors, {totals(of)}") for name, of in facts["types"].items()]
    if memory := facts["memory"]:
        parts = [f"{size(memory['weights'])} for the weights"]
        if "recurrent_state" in memory:
            parts.append(f"{size(memory['recurrent_state'])} for a sequence's recurrent state")
        if memory["kv_cache"]:
            parts.append(f"up to {size(memory['kv_cache'])} for a full KV cache of {memory['context']:,} tokens")
        summary.append(("memory", ", and ".join(parts)))
    if "estimate" in facts:
        summary += _show_estimate(facts["estimate"])
    if facts["problem"]:
        summary.append(("cannot run", facts["problem"]))
    metadata = [(key, _brief(value)) for key, value in facts["metadata"].items()]
    tensors = [
        (t["name"], t["type"], list(t["shape"]), size(t["bytes"]) if t["bytes"] else "?") for t in facts["tensors"]
    ]
    return "\n\n".join(table(rows) for rows in (metadata, tensors, summary) if rows)


def _statistics(file: ModelFile, name: str) -> Facts:
    """Of the finite values, a slab at a time."""
    if name not in file.tensors:
        close = ", ".join(map(printable, difflib.get_close_matches(name, file.tensors, cutoff=0.3)))
        hint = f"The closest names are {close}." if close else "Leave out --tensor to list them."
        raise QcandleError(f"{file.name} has no tensor {name!r}. {hint}")
    tensor = file.tensors[name]
    running_form(tensor.format)
    slabs, zeros = [], 0
    for start, stop in tensor.slabs():
        values = tensor.floats(start, stop)
        tensor.release(start, stop)
        if (values := values[np.isfinite(values)].astype(float)).size:
            slabs.append((values.size, values.min(), values.max(), values.mean(), values.var()))
            zeros += values.size - int(np.count_nonzero(values))
    facts = _entry(name, tensor)
    if slabs:
        counts, lows, highs, means, variances = np.transpose(slabs)
        mean = np.average(means, weights=counts)
        deviation = np.average(variances + (means - mean) ** 2, weights=counts) ** 0.5
        facts |= {"min": lows.min(), "max": highs.max(), "mean": mean, "std": deviation}
    non_finite = math.prod(tensor.shape) - sum(slab[0] for slab in slabs)
    return facts | {
        "zeros": zeros,
        "non_finite": non_finite,
        "values": tensor.floats(0, min(SHOWN, tensor.rows))[:, :SHOWN],
    }


def _show_statistics(facts: Facts) -> str:
    rows = [(key, _brief(list(value) if key == "shape" else value)) for key, value in facts.items() if key != "values"]
    return table(rows) + "\n\n" + table([[f"{value: .6g}" for value in row] for row in facts["values"]])
