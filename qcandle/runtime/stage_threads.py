"""Stages in this process, each on a thread of its own, as for several GPUs."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from qcandle.base.errors import StateLostError
from qcandle.kernels.backend import Backend
from qcandle.runtime.stages import Description, Handover, Stage, Work


class StageThreads:
    def __init__(self, loaders: list[Callable[[], Backend]], connect: Callable[[list[Backend]], None]) -> None:
        """`connect` may have the backends pass values to each other in some better way than as arrays."""
        self._loaders, self._connect, self._backends = loaders, connect, list[Backend]()
        self._stages: list[tuple[Stage, ThreadPoolExecutor]] = []

    def start(self) -> list[Description]:
        self._release()
        try:
            for load in self._loaders:
                self._backends.append(load())
                self._stages.append((Stage(self._backends[-1]), ThreadPoolExecutor(1, "qcandle-stage")))
            self._connect(self._backends)
        except BaseException:
            self._release()
            raise
        return [stage.describe() for stage, _ in self._stages]

    def send(self, works: list[Work], given: Handover) -> Callable[[], Handover]:
        def run(stage: Stage, work: Work, before: Future[Handover]) -> Handover:
            return stage.run(work, before.result())

        def wait() -> Handover:
            if error := result.exception():
                raise StateLostError(f"A stage has stopped. {error}") from error
            return result.result()

        result = Future[Handover]()
        result.set_result(given)
        for (stage, thread), work in zip(self._stages, works, strict=True):
            result = thread.submit(run, stage, work, result)
        return wait

    def stop(self) -> None:
        self._release()
        self._loaders = []  # they keep the model's file open

    def _release(self) -> None:
        stages, backends, self._stages, self._backends = self._stages, self._backends, [], []
        for _, thread in stages:
            thread.shutdown()
        for backend in backends:
            backend.close()
