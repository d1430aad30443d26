"""Chooses WebGPU's kernels for products and attention. The other ops are lowered as on any GPU."""

import itertools
from collections.abc import Iterator
from typing import Any

from qcandle.base.errors import QcandleError
from qcandle.kernels.gpu.device import Buffer
from qcandle.kernels.gpu.lowering import FUSED_TOKENS, Lowering, filled
from qcandle.kernels.layout import STRIP
from qcandle.kernels.webgpu.shaders import Source
from qcandle.program import ops
from qcandle.program.ops import Activations, Normalization, Projection

HEAD_PADDING = {"f16": 8, "q8_0": 64}  # WGSL stores whole words, so a position has its scales in pairs
_LARGEST_HEAD = 1016  # a thread for every eight values, which need not start at a multiple of eight
_TILE = 64  # the tokens, and the rows, of a workgroup of `matmul`
_SHARE = 4  # query heads of a workgroup of `attend`
_ATTENTION_WORKGROUPS = 512  # with this many, splitting a context further gains nothing


class WebGpuLowering(Lowering):
    def _products(
        self, file: str, outs: dict[Projection, Buffer], **constants: int
    ) -> Iterator[tuple[Source, dict[str, Any]]]:
        """The arguments of product.wgsl: one set for each range of strips within which no matrix changes piece."""
        space, layers = self._space, [layer for projection in outs for layer in projection.layers]
        matrices, shared = [space.matrices[layer.weight] for layer in layers], dict[str, Any](operands=[])
        for index, (layer, matrix) in enumerate(zip(layers, matrices, strict=True)):
            shared |= {f"bias{index}": space.vector(layer.bias), f"scale{index}": space.vector(layer.scale)}
            shared[f"strips{index}"] = matrix.strips
        for index, (projection, out) in enumerate(outs.items()):
            operands = self._operands(projection.operands, matrices[index].rows)
            shared["operands"] += filled(operands, ops.MAX_EPILOGUE_OPERANDS)
            shared[f"out{index}"] = out
        formats, epilogues = tuple(each.format for each in matrices), tuple(each.epilogue for each in outs)
        source = Source(file, formats, (("GATED", len(outs) < len(layers)), *constants.items()), epilogues)
        cuts = sorted({strips.start for matrix in matrices for strips in matrix.piece_ranges()})
        for first, stop in itertools.pairwise([*cuts, 1 << 30]):
            weights = {f"weights{index}": matrix.strip(first) for index, matrix in enumerate(matrices)}
            yield source, shared | weights | {"first": first, "stop": stop, "columns": matrices[0].columns}

    def _matvec(
        self, outs: dict[Projection, Buffer], x: Buffer, tokens: int, norm: Normalization | None = None,
        experts: Activations | None = None, copies: int = 1, heads: int = 1,
    ) -> None:  # fmt: skip
        space, tile = self._space, 1 if tokens == 1 or experts else 4
        matrices = [space.matrices[projection.layers[0].weight] for projection in outs]
        if experts and tokens > FUSED_TOKENS * experts.width:
            self._grouped_matmul(outs, x, experts, copies)
            return
        if len(outs) > 1 and any(len(matrix.pieces) > 1 for matrix in matrices):
            for projection, out in outs.items():
                self._matvec({projection: out}, x, tokens, norm)
            return
        grid = (sum(matrix.strips for matrix in matrices), -(-tokens // tile), heads)
        for source, arguments in self._products("matvec.wgsl", outs, TOKENS=tile):
            self._launch(
                source, "matvec", grid, x=x, tokens=tokens, experts=experts, used=experts.width if experts else 1,
                copies=copies, norm=norm and space.vector(norm.weight), eps=float(norm.eps if norm else 0), **arguments,
            )  # fmt: skip

    def _matmul(
        self, outs: dict[Projection, Buffer], x: Buffer, width: int, tokens: int, slots: Buffer | None = None,
        copies: int = 1,
    ) -> None:  # fmt: skip
        for projection, out in outs.items():
            matrix = self._space.matrices[projection.layers[0].weight]
            grid = (-(-matrix.strips * len(projection.layers) * STRIP // _TILE), -(-tokens // _TILE), matrix.experts)
            for source, arguments in self._products("matmul.wgsl", {projection: out}):
                self._launch(source, "matmul", grid, x=x, tokens=tokens, slots=slots, copies=copies, **arguments)

    def _grouped_matmul(self, outs: dict[Projection, Buffer], x: Buffer, chosen: Activations, copies: int) -> None:
        """Each expert multiplies all of its tokens together. They are listed once, before the first product."""
        matrix, tokens = self._space.matrices[next(iter(outs)).layers[0].weight], self._count(chosen)
        slots = self._space.rows("slots", 2 * matrix.experts)
        if copies == chosen.width:
            arguments = {"chosen": chosen, "slots": slots, "used": chosen.width, "tokens": tokens}
            self._launch(self._rows, "group_slots", (matrix.experts,), **arguments)
        self._matmul(outs, x, matrix.columns, tokens, slots, copies)

    def _attend(self, op: ops.Attention, arguments: dict[str, Any]) -> None:
        tokens, cache, kv_type = self._count(op.q), op.cache, self._space.layout.kv_type
        if max(cache.key_size, cache.value_size) > _LARGEST_HEAD:
            raise QcandleError(f"WebGPU takes attention heads of up to {_LARGEST_HEAD} values. Use --device cpu.")
        largest = -(-cache.key_size // 128) * 128
        source = Source("attention.wgsl", (), (("LARGEST_KEY", largest), ("Q8", kv_type == "q8_0")))
        held = [-(-size // HEAD_PADDING[kv_type]) * HEAD_PADDING[kv_type] for size in cache.stored_sizes]
        arguments |= {
            "key_size": cache.key_size, "size": cache.value_size, "key_chunks": held[0] // 8, "chunks": sum(held) // 8,
            "first_value": cache.key_size - cache.value_size if cache.latent else held[0],
            "pairs": arguments["pairs"] or 0, "interleaved": bool(arguments["interleaved"]),
        }  # fmt: skip
        if op.k and not (self._shape.one_each and op.outs):
            self._launch(source, "append", (tokens, cache.heads), 128, **arguments)
        if not op.outs:
            return
        workgroups = cache.heads * -(-op.heads // cache.heads // _SHARE)
        splits = max(min(self._shape.splits, _ATTENTION_WORKGROUPS // (workgroups * tokens)), 1)
        size = 4 * _ATTENTION_WORKGROUPS * _SHARE * (cache.value_size + 2)
        arguments |= {"splits": splits, "partials": self._space.memory("partials", size) if splits > 1 else None}
        self._launch(source, "attend", (workgroups, tokens, splits), 128, **arguments)
        if splits > 1:
            self._launch(source, "merge", (op.heads, tokens), 128, **arguments)
