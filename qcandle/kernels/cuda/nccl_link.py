"""Copies from one GPU of this process to another, through NCCL. It has never run on hardware."""

import threading
import time

import cupy
from cupy.cuda import nccl, runtime

from qcandle.base.errors import QcandleError
from qcandle.kernels.gpu.device import Buffer

_PATIENCE = 20  # seconds. Where a board wrongly offers peer access, a transfer never ends
_ONE_AT_A_TIME = threading.Lock()  # communicators that share a GPU can deadlock


class NcclLink:
    def __init__(self, source: int, target: int, target_stream: cupy.cuda.Stream) -> None:
        """The source sends on a stream of its own, since its usual one may have gone on to the next step."""
        self._target, self._ends = target, nccl.NcclCommunicator.initAll([source, target])
        runtime.setDevice(source)
        self._streams = cupy.cuda.Stream(non_blocking=True), target_stream

    def __call__(self, address: int, buffer: Buffer) -> None:
        (sender, receiver), (sending, receiving) = self._ends, self._streams
        with _ONE_AT_A_TIME:
            nccl.groupStart()
            try:
                sender.send(buffer.address, buffer.size, nccl.NCCL_UINT8, 1, sending.ptr)
                receiver.recv(address, buffer.size, nccl.NCCL_UINT8, 0, receiving.ptr)
            finally:
                nccl.groupEnd()
            runtime.setDevice(self._target)
            deadline = time.monotonic() + _PATIENCE
            while not (sending.done and receiving.done):
                if time.monotonic() > deadline:
                    for end in self._ends:
                        end.abort()
                    raise QcandleError(f"a transfer has not ended after {_PATIENCE} seconds")
                time.sleep(0)
