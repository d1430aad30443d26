"""Turns a program's ops into native steps over planned buffers."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from qcandle.base import system
from qcandle.jit.compiler import Compiled
from qcandle.jit.isa import Isa
from qcandle.kernels.backend import KVType
from qcandle.kernels.cpu import attention, kv_cache, linear, product, rows
from qcandle.kernels.cpu.matrix import Matrix
from qcandle.kernels.cpu.panels import Encoding, encoding_for
from qcandle.kernels.cpu.pool import Step
from qcandle.kernels.cpu.tables import AttentionTables
from qcandle.kernels.layout import SLAB, STRIP
from qcandle.program import ops
from qcandle.program.ops import Activations, Dense, Normalization, Program, Rope
from qcandle.quant.tensor import Tensor

Count = Callable[[int, int], int]
"""A step's number of tasks, from the batch's numbers of tokens and outputs."""


class Lowering:
    def __init__(
        self, program: Program, matrices: dict[Tensor, Matrix], isa: Isa, max_tokens: int, kv_type: KVType
    ) -> None:
        self._matrices, self._isa, self._max_tokens, self._kv_type = matrices, isa, max_tokens, kv_type
        self._plan, self._held = program.plan_buffers(), list[Any]()
        self._shared: dict[Hashable, np.ndarray] = {}
        self._inputs: dict[Encoding, tuple[np.ndarray, int]] = {}
        self.steps: list[Step] = []
        self.owners: list[ops.Op] = []  # of each step
        self.counts: dict[Hashable, Count | AttentionTables] = {}
        self.scratch = linear.scratch_size(max_tokens)
        # What the backend fills in for each batch. `extents` is the one group of a dense layer, for all the tokens
        # and for the selected ones.
        self.indices = {name: np.zeros(max_tokens, np.int64) for name in ("token", "position", "output")}
        self.extents = np.zeros((2, 3), np.int64)
        self.angles: dict[Rope, np.ndarray] = {}
        self.tables = {window: AttentionTables(window, max_tokens) for window in program.windows}
        self.page_bytes = dict.fromkeys(program.windows, 0)
        for op in program.ops:
            getattr(self, f"_{type(op).__name__.lower()}")(op)
            self.owners += [op] * (len(self.steps) - len(self.owners))

    def buffer(self, value: Activations) -> np.ndarray:
        """float32 [max tokens, padded width]"""
        return self._rows(self._plan[value], self._max_tokens, value.width)

    def _memory(self, name: Hashable, size: int) -> np.ndarray:
        if (name, size) not in self._shared:
            self._shared[name, size] = system.allocate(size)
        return self._shared[name, size]

    def _rows(self, name: Hashable, count: int, width: int) -> np.ndarray:
        self.scratch = max(self.scratch, 2 * rows.row_stride(width))
        return self._memory(name, (count + 1) * rows.row_stride(width)).view(np.float32).reshape(count + 1, -1)

    def _vector(self, values: np.ndarray | None, length: int) -> np.ndarray:
        if values is None:
            return self._memory("zeros", rows.row_stride(length))
        padded = np.zeros(length + STRIP, np.float32)
        padded[:length] = values
        return padded

    def _count(self, key: Hashable, count: Count | AttentionTables) -> int:
        self.counts.setdefault(key, count)
        return list(self.counts).index(key)

    def _per_row(self, value: Activations, times: int = 1, at_most: int = 1 << 30) -> int:
        """Counts `times` tasks for each row of `value`."""
        selected = value.selected
        return self._count((selected, times, at_most), lambda *sizes: min(sizes[selected] * times, at_most))

    def _step(
        self, label: str, kernel: Compiled, count: int, factor: int = 1, waits: bool = True, /, **arguments: Any
    ) -> None:
        arguments = {name: self.buffer(a) if isinstance(a, Activations) else a for name, a in arguments.items()}
        self._held.append(arguments)
        self.steps.append(Step(label, kernel, kernel.table(**arguments), count, factor, waits))

    def _norm_arguments(self, norm: Normalization | None) -> dict[str, Any]:
        if norm is None:
            return {"weight": None, "bias": None, "eps": 0.0}
        size = len(norm.weight)
        return {
            "weight": self._vector(norm.weight, size),
            "bias": self._vector(norm.bias, size),
            "eps": float(norm.eps),
        }

    def _embed(self, op: ops.Embed) -> None:
        table = self._matrices[op.table]
        kernel = rows.embed(self._isa, table.format, op.table.columns)
        self._step(
            "embed",
            kernel,
            self._per_row(op.outs[0]),
            table=table.data,
            panel_bytes=table.panel_bytes,
            rows=self.indices[op.index],
            out=op.outs[0],
            scale=float(op.scale),
        )

    def _norm(self, op: ops.Norm) -> None:
        kernel = rows.normalize(self._isa, op.x.width, len(op.norm.weight), op.norm.center)
        self._step("norm", kernel, self._per_row(op.x), x=op.x, out=op.outs[0], **self._norm_arguments(op.norm))

    def _add(self, op: ops.Add) -> None:
        self._step("add", rows.add(self._isa, op.x.width), self._per_row(op.x), x=op.x, y=op.y, out=op.outs[0])

    def _select(self, op: ops.Select) -> None:
        kernel = rows.select(self._isa, op.x.width)
        self._step("select", kernel, self._per_row(op.outs[0]), x=op.x, rows=self.indices["output"], out=op.outs[0])

    def _encode(
        self, x: np.ndarray, tensors: tuple[Tensor, ...], count: int, order: np.ndarray | None = None,
        copies: int = 1, norm: Normalization | None = None,
    ) -> None:  # fmt: skip
        """Encodes `copies` inputs per token, once for each encoding that the tensors want."""
        width, capacity = tensors[0].columns, self._max_tokens * copies + product.TOKEN_PADDING + 1
        encodings = dict.fromkeys(encoding_for(self._matrices[tensor].format, self._isa) for tensor in tensors)
        if order is None:
            order = self._shared.setdefault(("in order", capacity), np.arange(capacity, dtype=np.int64))
        for index, encoding in enumerate(encodings):
            slab_bytes = capacity * encoding.record
            out = self._memory(encoding, -(-width // SLAB) * slab_bytes)
            self._inputs[encoding] = out, slab_bytes
            kernel = rows.encode(self._isa, encoding, width, norm and norm.center)
            self._step(
                "norm and quantize",
                kernel,
                count,
                1,
                index == 0,
                x=x,
                rows=order,
                out=out,
                slab_bytes=slab_bytes,
                **self._norm_arguments(norm),
            )

    def _multiply(
        self, layers: tuple[Dense, ...], finish: linear.Finish, out: np.ndarray, groups: np.ndarray, count: int,
        waits: bool = True, residual: Activations | None = None, cap: float = 0.0,
    ) -> None:  # fmt: skip
        factors = []
        for layer in layers:
            matrix = self._matrices[layer.weight]
            encoding, bias = encoding_for(matrix.format, self._isa), self._vector(layer.bias, matrix.rows)
            inputs, slab_bytes = self._inputs[encoding]
            self._held.append(bias)
            factors += [matrix.data.ctypes.data, matrix.panel_bytes, matrix.blocks, matrix.strip_bytes]
            factors += [inputs.ctypes.data, encoding.record, slab_bytes, bias.ctypes.data]
            factors += [
                product.strip_product(self._isa, matrix.format, regime).address for regime in ("one", "few", "many")
            ]
        self._step(
            f"matmul {matrix.format.name}", linear.linear(self._isa, finish), count, matrix.strips, waits,
            factors=np.array(factors, np.int64), strips=matrix.strips, groups=groups, out=out, stride=out.strides[0],
            residual=residual, cap=float(cap),
        )  # fmt: skip

    def _linear(self, op: ops.Linear) -> None:
        self._encode(self.buffer(op.x), op.matrices, self._per_row(op.x), norm=op.norm)
        finish = linear.Finish(op.activation, op.gated, bool(op.cap), op.residual is not None)
        extent, count = self.extents[int(op.x.selected)], self._per_row(op.x, at_most=1)
        for index, out in enumerate(op.outs):
            layers = op.layers if op.gated else op.layers[index : index + 1]
            self._multiply(layers, finish, self.buffer(out), extent, count, index == 0, op.residual, op.cap)

    def _experts(self, op: ops.Experts) -> None:
        experts, slots, isa = op.scores.width, self._max_tokens * op.used, self._isa
        chosen, weights, tokens, order = (
            self._memory(name, 8 * slots) for name in ("chosen", "weights", "tokens", "order")
        )
        groups = self._memory("groups", 24 * experts)
        hidden, results = self._rows("hidden", slots, op.down.columns), self._rows("results", slots, op.x.width)
        per_token, per_slot, per_group = (
            self._per_row(op.x),
            self._per_row(op.x, op.used),
            self._per_row(op.x, op.used, experts),
        )
        self._step(
            "route",
            linear.route(isa, experts, op.used, op.normalize),
            per_token,
            scores=op.scores,
            chosen=chosen,
            weights=weights,
        )
        self._step(
            "route", linear.group_by_expert(isa, experts, op.used), self._per_row(op.x, at_most=1),
            batch=self.extents[int(op.x.selected)], chosen=chosen, groups=groups, tokens=tokens, rows=order,
        )  # fmt: skip
        self._encode(self.buffer(op.x), (op.gate, op.up), per_slot, tokens, op.used)
        self._multiply(
            (Dense(op.gate), Dense(op.up)), linear.Finish(op.activation, gated=True), hidden, groups, per_group
        )
        self._encode(hidden, (op.down,), per_slot, copies=op.used)
        self._multiply((Dense(op.down),), linear.Finish(), results, groups, per_group)
        self._step(
            "route",
            linear.mix_experts(isa, op.x.width, op.used),
            per_token,
            x=results,
            rows=order,
            weights=weights,
            out=op.outs[0],
        )

    def _attention(self, op: ops.Attention) -> None:
        heads = kv_cache.Heads(op.head_size, op.k.width // op.head_size, op.q.width // op.k.width, self._kv_type)
        tables, pairs, angles = self.tables[op.window], len(op.rope.frequencies) if op.rope else 0, None
        if op.rope:
            angles = self.angles.setdefault(op.rope, np.zeros((self._max_tokens, 2, pairs), np.float32))
        queries = self._memory("queries", 4 * self._max_tokens * op.q.width)
        partials = self._memory("partials", tables.partials * heads.kv * heads.group * attention.partial_size(heads))
        common = {"queries": queries, "capacity": self._max_tokens, "layer": self.page_bytes[op.window]}
        self.page_bytes[op.window] += heads.kv * heads.bytes
        self.scratch = max(self.scratch, attention.scratch_size(heads))
        self._step(
            "rope and cache", kv_cache.append(self._isa, heads, pairs, bool(op.rope and op.rope.interleaved)),
            self._count("runs", lambda tokens, outputs: -(-tokens // kv_cache.TOKEN_RUN)), heads.kv,
            q=op.q, keys=op.k, values=op.v, angles=angles, batch=self.extents[0], places=tables.places,
            scale=float(op.scale), **common,
        )  # fmt: skip
        self._step(
            "attention", attention.attend(self._isa, heads, bool(op.cap)), self._count(tables, tables), heads.kv,
            items=tables.items, item_count=tables.item_count, partials=partials, window=tables.reach,
            cap=float(op.cap), **common,
        )  # fmt: skip
        self._step(
            "attention",
            attention.finish(self._isa, heads),
            self._per_row(op.q),
            partials=partials,
            merges=tables.merges,
            out=op.outs[0],
        )
