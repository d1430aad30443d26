"""What each op without state computes, in float32 throughout."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from qcandle.kernels.backend import Batch
from qcandle.program import ops
from qcandle.program.expression import Primitive
from qcandle.program.ops import Activations, Dense, Normalization, Op, Operand, Projection

Values = Mapping[Activations, np.ndarray]

PRIMITIVES: dict[Primitive, Callable] = {
    "constant": np.float32,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "fma": lambda a, b, c: a * b + c,
    "negate": np.negative,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "if_negative": lambda x, a, b: np.where(x < 0, a, b),
}


def dense(x: np.ndarray, layer: Dense) -> np.ndarray:
    y = np.hstack([x @ layer.weight.floats(start, stop).T for start, stop in layer.weight.slabs()])
    y = y if layer.scale is None else y * layer.scale
    return y if layer.bias is None else y + layer.bias


def normalize(x: np.ndarray, norm: Normalization) -> np.ndarray:
    runs = x.reshape(-1, len(norm.weight))
    if norm.center:
        runs = runs - runs.mean(-1, keepdims=True)
    runs = runs / np.sqrt(np.square(runs).mean(-1, keepdims=True) + np.float32(norm.eps)) * norm.weight
    return (runs if norm.bias is None else runs + norm.bias).reshape(x.shape)


def softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _widened(operands: Sequence[Operand], values: Values, width: int) -> list[np.ndarray]:
    arrays = (values[operand] if isinstance(operand, Activations) else operand for operand in operands)
    return [array.astype(np.float32, copy=False).repeat(width // array.shape[-1], -1) for array in arrays]


def project(x: np.ndarray, projection: Projection, values: Values) -> np.ndarray:
    products = [dense(x, layer) for layer in projection.layers]
    others = _widened(projection.operands, values, products[0].shape[1])
    return projection.epilogue.evaluate(PRIMITIVES, products + others)


def route(op: ops.Route, scores: np.ndarray) -> list[np.ndarray]:
    router = op.router
    shares = softmax(scores) if router.function == "softmax" else 1 / (1 + np.exp(-scores))
    ranking = shares if op.bias is None else shares + op.bias
    grouped = ranking.reshape(len(scores), router.groups, scores.shape[1] // router.groups)
    group_ranks = np.argsort(-np.sort(grouped)[..., -router.group_top :].sum(-1), kind="stable").argsort()
    ranking = np.where(group_ranks[..., None] < router.groups_used, grouped, -np.inf).reshape(scores.shape)
    chosen = np.argsort(-ranking, kind="stable")[:, : router.used]
    weights = np.take_along_axis(shares, chosen, 1)
    if router.normalize:
        weights /= weights.sum(-1, keepdims=True) + np.float32(1e-20)
    return [chosen.astype(np.float32), weights if op.scales is None else weights * op.scales[chosen]]


def experts(op: ops.Experts, x: np.ndarray, chosen: np.ndarray, weights: np.ndarray) -> np.ndarray:
    out = np.zeros((len(x), op.outs[0].width), np.float32)
    for expert in np.unique(chosen).astype(int).tolist():
        rows, ranks = np.nonzero(chosen == expert)
        up, down = op.expert(expert)
        out[rows] += weights[rows, ranks, None] * dense(project(x[rows], up, {}), down)
    return out


def run(op: Op, values: Values, batch: Batch) -> list[np.ndarray]:
    """The op's outputs, given the `values` of its inputs."""
    match op:
        case ops.Embed():
            rows = batch.tokens if op.index == "token" else batch.positions
            return [np.vstack([op.table.floats(row, row + 1) for row in rows]) * np.float32(op.scale)]
        case ops.Lookup():
            return [batch.look_up(op)]
        case ops.Norm():
            return [normalize(values[op.x], op.norm)]
        case ops.Elementwise():
            return [op.expression.evaluate(PRIMITIVES, _widened(op.operands, values, op.outs[0].width))]
        case ops.Slice():
            runs = values[op.x].reshape(-1, op.period)[:, op.start : op.start + op.count]
            return [runs.reshape(-1, op.outs[0].width)]
        case ops.Concatenate():
            parts = [values[part].reshape(-1, part.width // op.heads) for part in (op.a, op.b)]
            return [np.hstack(parts).reshape(-1, op.outs[0].width)]
        case ops.HeadLinear():
            heads = np.hsplit(values[op.x], op.weight.shape[0])
            return [np.hstack([dense(x, op.head(index)) for index, x in enumerate(heads)])]
        case ops.Select():
            return [values[op.x][batch.main_rows if op.x.selected else batch.output_rows]]
        case ops.Linear():
            x = normalize(values[op.x], op.norm) if op.norm else values[op.x]
            return [project(x, projection, values) for projection in op.projections]
        case ops.Route():
            return route(op, values[op.scores])
        case ops.Experts():
            return [experts(op, values[op.x], values[op.chosen], values[op.weights])]
    raise TypeError(op)
