"""Rewrites that make a recorded program faster, and leave its results as they are."""

from collections import Counter
from dataclasses import replace

from qcandle.program.ops import (
    MAX_EPILOGUE_OPERANDS,
    Activations,
    Elementwise,
    Linear,
    Norm,
    Op,
    Projection,
    Select,
    width_of,
)
from qcandle.program.program import Program


def optimize(program: Program) -> Program:
    return _select_outputs(_fuse(_drop_unused(program)))


def _drop_unused(program: Program) -> Program:
    needed, kept = set(program.outputs.values()), []
    for op in reversed(program.ops):
        if op.states or not needed.isdisjoint(op.outs):
            needed.update(op.inputs)
            kept.append(op)
    return replace(program, ops=tuple(reversed(kept)))


def _fuse(program: Program) -> Program:
    """Folds a norm into the linear op that reads it, and an elementwise op into the linear op that feeds it."""
    uses = Counter([*program.outputs.values(), *(value for op in program.ops for value in op.inputs)])
    fused: dict[int, Op] = {}
    makers: dict[Activations, int] = {}  # places in `fused`
    for place, op in enumerate(program.ops):
        latest = max((makers.get(value, -1) for value in op.inputs), default=-1)
        maker = fused.get(latest)
        private = maker is not None and all(uses[value] == 1 for value in op.inputs if value in maker.outs)
        if private and isinstance(maker, Norm) and isinstance(op, Linear) and len(maker.norm.weight) == op.x.width:
            del fused[latest]
            op = replace(op, x=maker.x, norm=maker.norm)
        elif (
            private and isinstance(maker, Linear) and isinstance(op, Elementwise) and (both := _as_epilogue(maker, op))
        ):
            place, op = latest, both
        fused[place] = op
        makers |= dict.fromkeys(op.outs, place)
    return replace(program, ops=tuple(fused.values()))


def _as_epilogue(linear: Linear, op: Elementwise) -> Linear | None:
    """One op for both, if the kernels can apply the expression to the products as they finish."""
    projections = dict(zip(linear.outs, linear.projections, strict=True))
    products = [value for value in linear.outs if value in op.inputs]
    order = [next(i for i, operand in enumerate(op.operands) if operand is value) for value in products]
    others = [i for i in range(len(op.operands)) if i not in order]
    widths = set(map(width_of, op.operands))
    if len(products) > 2 or len(others) > MAX_EPILOGUE_OPERANDS or len(widths) > 1:
        return None
    if any(projections[value].epilogue.instructions for value in products):
        return None
    layers = tuple(projections[value].layers[0] for value in products)
    merged = Projection(layers, op.expression.reordered(order + others), tuple(op.operands[i] for i in others))
    results = dict(
        (op.outs[0], merged) if value is products[0] else (value, projection)
        for value, projection in projections.items()
        if value not in products[1:]
    )
    return replace(linear, outs=tuple(results), projections=tuple(results.values()))


def _select_outputs(program: Program) -> Program:
    """After the last op that needs every row, only the tokens that want an output are computed."""
    cut = max((index + 1 for index, op in enumerate(program.ops) if op.needs_every_row), default=len(program.ops))
    later, selected = on_fewer_rows(program.ops[cut:], True)
    outputs = {name: selected.get(value, value) for name, value in program.outputs.items()}
    return Program((*program.ops[:cut], *later), outputs, program.inputs)


def on_fewer_rows(ops: tuple[Op, ...], rows: int) -> tuple[list[Op], dict[Activations, Activations]]:
    """The ops with values that are `selected` as `rows` says, and what became of each value."""
    result, selected = list[Op](), dict[Activations, Activations]()
    for op in ops:
        for value in op.inputs:
            if value not in selected:
                selected[value] = Activations(value.width, rows)
                result.append(Select((selected[value],), value, layer=op.layer))
        selected.update({value: Activations(value.width, rows) for value in op.outs})
        result.append(op.substituted(lambda value: selected[value] if isinstance(value, Activations) else value))
    return result, selected
