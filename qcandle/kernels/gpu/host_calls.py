"""Work that the host does in the middle of a step."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qcandle.kernels.gpu.device import Buffer, Gpu, Launch
from qcandle.kernels.gpu.workspace import padded


def upload_rows(device: Gpu, address: int, given: np.ndarray) -> None:
    rows = np.zeros((len(given), padded(given.shape[1])), np.float32)
    rows[:, : given.shape[1]] = given
    device.upload(address, rows)


def download_rows(device: Gpu, buffer: Buffer, count: int, width: int) -> np.ndarray:
    rows = np.empty((count, padded(width)), np.float32)
    device.download(buffer.address, rows)
    return np.ascontiguousarray(rows[:, :width])


@dataclass(frozen=True)
class HostCall:
    device: Gpu
    function: Callable[..., np.ndarray]
    rows: int
    inputs: list[tuple[Buffer, int]]  # with their widths
    out: Buffer

    def __call__(self) -> None:
        inputs = (download_rows(self.device, buffer, self.rows, width) for buffer, width in self.inputs)
        upload_rows(self.device, self.out.address, self.function(*inputs))


def recorded(device: Gpu, launches: list[Launch]) -> list[Launch]:
    """Each run of launches between two host calls as one submission."""
    runs = itertools.groupby(launches, lambda launch: isinstance(launch, HostCall))
    return [launch for on_host, run in runs for launch in (run if on_host else [device.record(list(run))])]
