"""Experts that stay in the host's memory and run on the CPU, while a GPU runs the rest of their layers."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from qcandle.kernels.backend import Backend, Batch, Span
from qcandle.kernels.cpu import CpuBackend
from qcandle.program.ops import Activations, Experts, OnHost, Op
from qcandle.program.program import Program


def expert_layers(program: Program) -> list[int]:
    return list(dict.fromkeys(op.layer for op in program.ops if isinstance(op, Experts)))


def _moved(program: Program, layers: int) -> list[Experts]:
    return [op for op in program.ops if isinstance(op, Experts) and op.layer < layers]


def without_experts(program: Program, layers: int, run: Callable[..., np.ndarray] = np.empty) -> Program:
    """The experts of the first `layers` become calls of `run(op, x, chosen, weights)`.

    The default serves a program that is only measured.
    """
    calls: dict[Op, Op] = {
        op: OnHost(op.outs, (op.x, op.chosen, op.weights), functools.partial(run, op), layer=op.layer)
        for op in _moved(program, layers)
    }
    return replace(program, ops=tuple(calls.get(op, op) for op in program.ops))


class _HostExperts:
    """They are one program on one pool of threads, whose ops share their inputs and output, and run one at a time."""

    def __init__(self, experts: list[Experts], on_cpu: Callable[[Program], CpuBackend]) -> None:
        first, *_ = experts
        x, chosen, weights, out = (Activations(v.width) for v in (first.x, first.chosen, first.weights, *first.outs))
        assert all((op.x.width, op.used, op.outs[0].width) == (x.width, chosen.width, out.width) for op in experts)
        self._ops = {op: Experts((out,), x, chosen, weights, op.up, op.down) for op in experts}
        self.backend = on_cpu(Program(tuple(self._ops.values()), {"out": out}, {"x": x, "c": chosen, "w": weights}))

    def __call__(self, op: Experts, *inputs: np.ndarray) -> np.ndarray:
        rows, backend = len(inputs[0]), self.backend
        batch = Batch([Span([0] * rows, 0, rows)], dict(zip(backend.program.inputs, inputs, strict=True)))
        return backend.run(batch, self._ops[op])["out"]


class HostExpertsBackend:
    def __init__(
        self, program: Program, layers: int, on_gpu: Callable[[Program], Backend],
        on_cpu: Callable[[Program], CpuBackend],
    ) -> None:  # fmt: skip
        """The CPU's backend must take as many tokens as the GPU's."""
        self.program, self._experts = program, _HostExperts(_moved(program, layers), on_cpu)
        self._gpu = gpu = on_gpu(without_experts(program, layers, self._experts))
        self.layout, self.blocks, self.fillers, self.max_tokens = gpu.layout, gpu.blocks, gpu.fillers, gpu.max_tokens
        self.device = f"cpu+{gpu.device}"

    def run(self, batch: Batch) -> Mapping[str, np.ndarray]:
        return self._gpu.run(batch)

    def close(self) -> None:
        self._experts.backend.close()
        del self.program, self._experts, self.blocks
        self._gpu.close()
