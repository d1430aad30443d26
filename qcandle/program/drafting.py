"""Rewrites of a program that ends in a norm and an output matrix, for speculative decoding on the CPU."""

from dataclasses import replace

from qcandle.program.ops import MAIN_ROWS, Activations, Linear, Norm, Op
from qcandle.program.passes import on_fewer_rows
from qcandle.program.program import Program
from qcandle.quant.tensor import FirstRows


def with_hidden(program: Program) -> Program:
    """Also outputs the last norm's result as `hidden`, which a step may want for more tokens than it wants logits."""
    last = max(index for index, op in enumerate(program.ops) if getattr(op, "norm", None))
    op, before, after = program.ops[last], program.ops[:last], program.ops[last:]
    if isinstance(op, Linear) and op.norm:  # the product keeps its fused norm, so that no bit of a logit can change
        op = Norm((Activations(op.x.width, op.x.selected),), op.x, op.norm, layer=op.layer)
    else:
        after = after[1:]
    later, moved = on_fewer_rows(after, MAIN_ROWS)
    return replace(program, ops=(*before, op, *later), outputs={"logits": moved[program.result], "hidden": op.outs[0]})


def with_frequent_logits(program: Program, rows: int) -> Program:
    """`with_hidden`, and `frequent`: the first `rows` logits alone, if they are one product's.

    Tokenizers number their tokens roughly by frequency, so these are nearly all that a draft needs (Zhao et al.,
    "FR-Spec", 2025).
    """
    product, program = output_product(program), with_hidden(program)
    if product is None or rows >= program.result.width:
        return program
    (projection,), frequent = product.projections, Activations(rows, selected=True)
    layer = replace(projection.layers[0], weight=FirstRows.of(projection.layers[0].weight, rows))
    op: Op = Linear(
        (frequent,), program.outputs["hidden"], (replace(projection, layers=(layer,)),), layer=product.layer
    )
    return replace(program, ops=(*program.ops, op), outputs={**program.outputs, "frequent": frequent})


def output_product(program: Program) -> Linear | None:
    """The op that gives the logits, if each is a function of the normalized state times one row of a matrix."""
    op = next(op for op in program.ops if program.result in op.outs)
    if isinstance(op, Linear) and op.norm and len(op.matrices) == 1 and not op.projections[0].operands:
        layer = op.projections[0].layers[0]
        return op if layer.bias is None and layer.scale is None else None
    return None
