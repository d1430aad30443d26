"""Lowers quantized products, experts and attention to the kernels for tensor cores, where those are switched on."""

from typing import Any

from qcandle.kernels.cuda.lowering import CudaLowering
from qcandle.kernels.cuda.sources import Source
from qcandle.kernels.gpu.device import Buffer
from qcandle.kernels.gpu.lowering import FUSED_TOKENS
from qcandle.kernels.gpu.workspace import padded
from qcandle.program import ops
from qcandle.program.expression import Expression
from qcandle.program.ops import Projection
from qcandle.quant.formats import BlockFormat, running_form

BATCH_TOKENS = 64  # up to this many are a batch, and more are a prompt
_FEW_TOKENS = 4  # the kernel for decoding reads the weights once for these too, and needs no staging
_FEW_ROWS = 512  # a float matrix such as a router is not worth leaving a batch's graph for
_RESIDENT_WARPS = 16  # per multiprocessor
_QUERIES = 64  # in a block of flash.cu
_LARGEST_HEAD = 256  # whose queries and sums fit in registers


def matmul_source(format: BlockFormat, epilogues: tuple[Expression, ...], gated: bool, tile: int) -> Source:
    distinct = epilogues[:1] if len(set(epilogues)) == 1 else (*epilogues, epilogues[0])[:3]
    return Source("matmul.cu", (format,), (("GATED", gated), ("TOKENS", tile)), distinct)


def group_source(experts: int) -> Source:
    return Source("group.cu", (), (("EXPERTS", experts),))


def flash_source(key_size: int, value_size: int, share: int, q8: bool) -> Source:
    sizes = (("KEY_SIZE", key_size), ("SIZE", value_size), ("SHARE", share))
    return Source("flash.cu", (), (*sizes, ("Q8", q8), ("LATENT", False)))


def _packed_format(projection: Projection) -> BlockFormat | None:
    """The one quantized format of its matrices, if they have one."""
    format, *others = {running_form(layer.weight.format) for layer in projection.layers}
    return format if isinstance(format, BlockFormat) and not others else None


class TensorCoreLowering(CudaLowering):
    def _linear(self, op: ops.Linear) -> None:
        space, tokens = self._space, self._count(op.x)
        if tokens <= _FEW_TOKENS or ("batches" if tokens <= BATCH_TOKENS else "prompts") not in space.paths:
            super()._linear(op)
            return
        outs = dict(zip(op.projections, map(space.buffer, op.outs), strict=True))
        packed = {projection: out for projection, out in outs.items() if _packed_format(projection)}
        if not packed and tokens <= FUSED_TOKENS:
            super()._linear(op)
            return
        x = self._normalize(op.x, op.norm, space.rows("normalized", op.x.width)) if op.norm else space.buffer(op.x)
        if packed:
            self._dense(packed, self._stage(x, op.x.width, tokens), tokens)
        others = {projection: out for projection, out in outs.items() if projection not in packed}
        for projection in list(others):
            if tokens <= (BATCH_TOKENS if projection.layers[0].weight.rows <= _FEW_ROWS else FUSED_TOKENS):
                self._matvec({projection: others.pop(projection)}, x, tokens)
        if others:
            self._matmul(others, x, op.x.width, tokens)

    def _stage(self, x: Buffer, width: int, tokens: int, copies: int = 1) -> dict[str, Buffer]:
        """Scaled float16 rows, as `matmul`'s arguments."""
        space, threads = self._space, min(padded(width), 1024)
        staged = space.memory("halves", 2 * space.max_tokens * copies * padded(width))
        scales = space.memory("scales", 4 * space.max_tokens * copies)
        self._launch(
            self._rows, "stage", (tokens * copies,), threads, x=x, out=staged, scales=scales, width=width, half=True
        )
        return {"x": staged, "scales": scales}

    def _dense(self, outs: dict[Projection, Buffer], staged: dict[str, Buffer], tokens: int) -> None:
        """Up to three single products of one format share a launch."""
        launches: dict[object, list[Projection]] = {}
        for projection in outs:
            key = projection if len(projection.layers) > 1 else _packed_format(projection)
            launches.setdefault(key, []).append(projection)
        for together in (each[first : first + 3] for each in launches.values() for first in range(0, len(each), 3)):
            strips = sum(self._space.matrices[layer.weight].strips for each in together for layer in each.layers)
            tile = self._tile(tokens, strips)
            self._packed_product(
                {projection: outs[projection] for projection in together}, tile, -(-tokens // tile), **staged,
                tokens=tokens, tiles=None, slots=None, copies=1,
            )  # fmt: skip

    def _tile(self, tokens: int, strips: int) -> int:
        """The most tokens for a warp that still leave about two blocks for each multiprocessor."""
        for tile in (128, 64):
            if tokens > tile // 2 and strips / 4 * -(-tokens // tile) >= 1.5 * self._space.device.processors:
                return tile
        return 8 if tokens <= 8 else 32

    def _packed_product(self, outs: dict[Projection, Buffer], tile: int, count: int, /, **arguments: Any) -> None:
        """For `count` tiles of tokens."""
        first = next(iter(outs))
        format, pair = _packed_format(first), len(first.layers)
        assert format
        matrices = [self._space.matrices[projection.layers[0].weight] for projection in outs]
        slabs, strips = matrices[0].slabs, 4 // pair if tile > 32 else 1  # of a block's output
        blocks = sum(-(-matrix.strips // strips) for matrix in matrices)
        room = _RESIDENT_WARPS * self._space.device.processors // (blocks * count * pair)
        splits = -(-slabs // -(-slabs // min(max(room, 4 // pair), 8 // pair)))  # each with as many slabs
        self._launch(
            matmul_source(format, tuple(projection.epilogue for projection in outs), pair > 1, tile), "matmul",
            (count, blocks), 128 if tile > 32 else 32 * pair * splits, parts=self._parts(outs), slabs=slabs,
            **arguments,
        )  # fmt: skip

    def _experts(self, op: ops.Experts) -> None:
        """Once an expert has a token on average, each is read once for all of its tokens."""
        space, tokens, out, down = self._space, self._count(op.x), op.outs[0], Projection((op.down,))
        slots, hidden_size = tokens * op.used, op.down.weight.columns
        worthwhile = tokens > 1 and slots >= op.experts
        if not ("experts" in space.paths and worthwhile and _packed_format(op.up) and _packed_format(down)):
            super()._experts(op)
            return
        tile = 8 if slots <= 5 * op.experts else 32 if slots <= 48 * op.experts else 64
        room, most = (slots - op.experts) // tile + op.experts, space.max_tokens * op.used
        lists = {"tiles": space.memory("tiles", 12 * most), "slots": space.memory("slots", 4 * most)}
        hidden, results = space.rows("hidden", hidden_size, op.used), space.rows("results", out.width, op.used)
        self._launch(
            group_source(op.experts), "group", (1,), min(padded(slots), 1024), chosen=op.chosen, **lists, used=op.used,
            count=slots, tile_size=tile, room=room,
        )  # fmt: skip
        staged = self._stage(space.buffer(op.x), op.x.width, tokens)
        self._packed_product({op.up: hidden}, tile, room, **staged, **lists, copies=op.used, tokens=slots)
        staged = self._stage(hidden, hidden_size, tokens, op.used)
        self._packed_product({down: results}, tile, room, **staged, **lists, copies=1, tokens=slots)
        self._launch(
            self._rows, "mix_experts", (tokens,), x=results, weights=op.weights, out=out, width=out.width, used=op.used
        )

    def _attend(self, op: ops.Attention, arguments: dict[str, Any]) -> None:
        space, tokens, cache, group = self._space, self._count(op.q), op.cache, op.heads // op.cache.heads
        suits = op.outs and not (cache.latent or op.q.selected) and max(cache.stored_sizes) <= _LARGEST_HEAD
        if "attention" not in space.paths or tokens <= FUSED_TOKENS or not suits:
            super()._attend(op, arguments)
            return
        share = max(heads for heads in range(1, _QUERIES // 4 + 1) if group % heads == 0)
        source = flash_source(cache.key_size, cache.value_size, share, space.layout.kv_type == "q8_0")
        arguments |= {"partials": None, "arrivals": None}
        if op.k:
            self._launch(source, "append", (tokens, cache.heads), 64, **arguments)
        self._launch(source, "flash", (op.heads // share, tokens), 2 * _QUERIES, **arguments)
