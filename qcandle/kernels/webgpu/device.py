"""A GPU through wgpu.

WebGPU has no pointers, so an address here is a buffer's number in the high 32 bits and a byte offset in the low.
"""

import contextlib
import itertools
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import wgpu

from qcandle.base import report, system
from qcandle.base.errors import OutOfMemoryError, QcandleError, UnavailableError
from qcandle.kernels.gpu.device import Buffer, Launch
from qcandle.kernels.webgpu import adapters
from qcandle.kernels.webgpu.shaders import FEATURES, OFFSET_BITS, Shader

_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_UPLOADS_IN_FLIGHT = 256 << 20  # bytes that wgpu holds in host memory until the GPU has taken them


@dataclass(eq=False)
class Dispatch:
    """A kernel with its bind group, which is built once."""

    device: "Device"
    pipeline: Any
    bind_group: Any
    grid: tuple[int, int, int]

    def __call__(self) -> None:
        self.device.record([self])()


class Device:
    def __init__(
        self, index: int = 0, features: Collection[str] = FEATURES, limits: Mapping[str, int] | None = None
    ) -> None:
        """It uses those of `features` that the adapter has, and its highest limits but for any `limits`."""
        found = adapters.list_adapters()
        if index >= len(found):
            raise QcandleError(
                f"There is no WebGPU adapter {index}; this machine has {len(found)}. "
                + ("`qcandle info` lists them." if found else adapters.REMEDY)
            )
        adapter, self.name, self._process = found[index], f"webgpu:{index}", os.getpid()
        self.software = adapter.info["adapter_type"] == "CPU"
        self.features = frozenset(features) & adapter.features
        self.description = ", ".join([adapters.describe(adapter), *sorted(self.features)])
        with self._checked():
            self._device = adapter.request_device_sync(
                required_features=list(self.features), required_limits=dict(limits or {})
            )
        self._limits = self._device.limits
        sizes = self._limits["max-storage-buffer-binding-size"], self._limits["max-buffer-size"], 1 << 31
        self.largest_buffer = min(sizes) // 256 * 256
        self.most_bindings = self._limits["max-storage-buffers-per-shader-stage"] - 1  # one holds the arguments
        self.dispatches = self.submissions = 0  # so far
        self._buffers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numbers, self._uploaded = itertools.count(1), 0
        self._pipelines: dict[Shader, tuple[Any, Any]] = {}
        self._queued: list[Any] = []  # command buffers
        self._while_waiting: Callable[[], None] | None = None
        self._readback: Any = None

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise QcandleError("A model on a GPU cannot be used after fork(). Load it in a spawned process.")
        try:
            yield
        except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
            cause = " ".join(str(error).rpartition("Caused by:")[2].split())
            if "lost" in cause.lower() or "Could not map" in cause:
                raise UnavailableError(
                    f"The GPU ({self.name}) was lost: its driver was reset, or it was removed or ran out of memory. "
                    "Load the model again, with fewer --gpu-layers or with --device cpu."
                ) from error
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "not enough memory" in cause.lower():
                raise OutOfMemoryError(
                    f"The GPU ({self.name}) is out of memory. "
                    "Lower --gpu-layers or --context, or use --cpu-experts, --kv-type q8_0 or a smaller quantization."
                ) from error
            raise QcandleError(f"WebGPU failed on {self.description}: {cause}. Use --device cpu.") from error

    def free_memory(self) -> int:
        """WebGPU does not tell. The host's is right for unified memory; a card refuses an allocation when full."""
        return system.available_memory()

    def allocate(self, size: int) -> Buffer:
        if size > self.largest_buffer:
            raise QcandleError(
                f"The model needs a buffer of {report.size(size)}, but {self.name} binds at most "
                f"{report.size(self.largest_buffer)}. Use --device cpu."
            )
        with self._checked():
            buffer = self._device.create_buffer(size=-(-size // 16) * 16, usage=_STORAGE)
        self._buffers[number := next(self._numbers)] = buffer
        return Buffer(number << OFFSET_BITS, size, buffer)

    def _resolve(self, address: int) -> tuple[Any, int]:
        number, offset = divmod(address, 1 << OFFSET_BITS)
        return self._buffers[number], offset

    def upload(self, address: int, array: np.ndarray) -> None:
        data = array.reshape(-1).view(np.uint8)
        with self._checked():
            if self._uploaded > _UPLOADS_IN_FLIGHT:
                self._finish()
            self._submit()  # a write goes ahead of whatever is not yet submitted
            if data.size:
                whole_words = np.pad(data, (0, -data.size % 4)) if data.size % 4 else data
                self._device.queue.write_buffer(*self._resolve(address), whole_words)
                self._uploaded += data.size

    def download(self, address: int, array: np.ndarray) -> None:
        with self._checked():
            self._finish(address, array)

    def copy(self, target: Buffer, source: Buffer) -> None:
        self.copy_ranges([(target.address, source.address, source.size)])

    def copy_ranges(self, ranges: Sequence[tuple[int, int, int]]) -> None:
        """Each is a target, a source and a size. WebGPU cannot copy within a buffer, so that goes by way of another."""
        with self._checked():
            encoder = self._device.create_command_encoder()
            for target_address, source_address, size in ranges:
                target, source = self._resolve(target_address), self._resolve(source_address)
                if target[0] is source[0]:
                    between = self._device.create_buffer(size=size, usage=_STORAGE), 0
                    encoder.copy_buffer_to_buffer(*source, *between, size)
                    source = between
                encoder.copy_buffer_to_buffer(*source, *target, size)
            self._submit(encoder.finish())

    def dispatch(self, shader: Shader, grid: tuple[int, int, int], packed: bytes, buffers: list[int]) -> Dispatch:
        """Compiles the shader if need be. `packed` is its arguments, and `buffers` are given by their numbers."""
        if len(buffers) > self.most_bindings or max(grid) > self._limits["max-compute-workgroups-per-dimension"]:
            raise QcandleError(f"A step of this size is beyond the limits of {self.name}. Lower --context.")
        with self._checked():
            if shader not in self._pipelines:
                self._pipelines[shader] = self._compile(shader)
            pipeline, layout = self._pipelines[shader]
            arguments = self._device.create_buffer_with_data(data=packed, usage=wgpu.BufferUsage.STORAGE)
            bound = enumerate([arguments, *(self._buffers[number] for number in buffers)])
            entries = [{"binding": index, "resource": {"buffer": buffer}} for index, buffer in bound]
            return Dispatch(self, pipeline, self._device.create_bind_group(layout=layout, entries=entries), grid)

    def _compile(self, shader: Shader) -> tuple[Any, Any]:
        types = [
            "read-only-storage",
            *("storage" if kind.writable else "read-only-storage" for kind in shader.bindings),
        ]
        stage, device = wgpu.ShaderStage.COMPUTE, self._device
        entries = [{"binding": index, "visibility": stage, "buffer": {"type": t}} for index, t in enumerate(types)]
        layout = device.create_bind_group_layout(entries=entries)
        compute = {"module": device.create_shader_module(code=shader.text(self.features)), "entry_point": "main"}
        whole = device.create_pipeline_layout(bind_group_layouts=[layout])
        return device.create_compute_pipeline(layout=whole, compute=compute), layout

    def record(self, launches: Sequence[Any]) -> Launch:
        """A command buffer runs only once, so the next is encoded while the GPU runs this one."""
        encoded: list[Any] = []

        def encode() -> None:
            encoder = self._device.create_command_encoder()
            compute = encoder.begin_compute_pass()
            for each in launches:
                compute.set_pipeline(each.pipeline)
                compute.set_bind_group(0, each.bind_group)
                compute.dispatch_workgroups(*each.grid)
            compute.end()
            encoded[:] = [encoder.finish()]

        def replay() -> None:
            with self._checked():
                if not encoded:
                    encode()
                self._submit()
                self._queued.append(encoded.pop())  # it goes together with the copy of its output
            self._while_waiting = encode
            self.dispatches += len(launches)

        return replay

    def release(self) -> None:
        with contextlib.suppress(QcandleError), self._checked():  # a lost device has nothing to free
            self._while_waiting = None
            self._finish()  # wgpu frees a buffer once it sees that the GPU is done with it

    def _submit(self, *more: Any) -> None:
        commands, self._queued = [*self._queued, *more], []
        if commands:
            # wgpu-native aborts the process if it submits to a lost device, whereas this raises.
            self._device.create_command_encoder().finish()
            self._device.queue.submit(commands)
            self.submissions += 1

    def _finish(self, address: int = 0, array: np.ndarray | None = None) -> None:
        """Waits for all work, and then reads any array."""
        size = 0 if array is None else array.nbytes
        readback, self._readback = self._readback, None  # if this is interrupted, it may stay mapped
        if readback is None or readback.size < size:
            usage = wgpu.BufferUsage.COPY_DST | wgpu.BufferUsage.MAP_READ
            readback = self._device.create_buffer(size=max(size, 16), usage=usage)
        encoder = self._device.create_command_encoder()
        if size:
            encoder.copy_buffer_to_buffer(*self._resolve(address), readback, 0, size)
        else:
            encoder.clear_buffer(readback, 0, 16)
        self._submit(encoder.finish())
        prepare, self._while_waiting, self._uploaded = self._while_waiting, None, 0
        if prepare:
            prepare()
        readback.map_sync("READ_NOSYNC", 0, max(size, 16))  # "READ" would submit an empty command buffer first
        if array is not None and size:
            array.reshape(-1)[:] = np.frombuffer(readback.read_mapped(copy=False), array.dtype, array.size)
        readback.unmap()
        self._readback = readback
