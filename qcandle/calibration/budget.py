"""The types that fit a size and do the least harm."""

import heapq
from collections.abc import Collection, Mapping

from qcandle.converter.plan import Plan, quantizable, trained_in_mxfp4
from qcandle.loaders.gguf import ALIGNMENT
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.formats import MXFP4, WRITABLE, Format, QuantizedFormat
from qcandle.quant.tensor import Tensor


def size(tensor: Tensor, format: Format) -> int:
    """In a file, with its padding."""
    return -(-tensor.rows * format.row_bytes(tensor.columns) // ALIGNMENT) * ALIGNMENT


def choices(file: ModelFile, fixed: Collection[str]) -> dict[str, list[QuantizedFormat]]:
    """The types, smallest first, of each matrix whose type is open. MXFP4 is worse than others of its size."""
    formats = [format for format in WRITABLE.values() if isinstance(format, QuantizedFormat) and format is not MXFP4]
    formats.sort(key=lambda format: format.bits_per_weight)
    fitting = {
        name: [format for format in formats if tensor.columns % format.block == 0]
        for name, tensor in quantizable(file).items()
        if name not in fixed and not trained_in_mxfp4(file, tensor)
    }
    return {name: formats for name, formats in fitting.items() if formats}


def allocate(file: ModelFile, costs: Mapping[str, Mapping[QuantizedFormat, float]], room: int) -> Plan:
    """From the smallest types, takes the change that gains most per byte until none fits in `room` bytes in all."""
    sizes = {name: {format: size(file.tensors[name], format) for format in costs[name]} for name in costs}
    plan = {name: min(costs[name], key=lambda format: (sizes[name][format], costs[name][format])) for name in costs}
    room -= sum(sizes[name][format] for name, format in plan.items())
    changes: list[tuple[float, str, int, int, QuantizedFormat, QuantizedFormat]] = []

    def offer(name: str) -> None:
        old = plan[name]
        for new in costs[name]:
            gain, growth = costs[name][old] - costs[name][new], sizes[name][new] - sizes[name][old]
            if gain > 0 and growth >= 0:
                heapq.heappush(changes, (-gain / max(growth, 1), name, old.id, new.id, old, new))

    for name in costs:
        offer(name)
    while changes:
        _, name, _, _, old, new = heapq.heappop(changes)
        if plan[name] is old and (growth := sizes[name][new] - sizes[name][old]) <= room:
            plan[name], room = new, room - growth
            offer(name)
    return dict(plan)
