"""Stages on threads of this process. What crosses between them is pickled, as it is between machines."""

import pickle
from concurrent.futures import ThreadPoolExecutor

from qcandle.base.errors import StateLostError


class ThreadWorkers:
    """`orders` each have `load(device, threads)`. `before_step(index, work)` may raise, to stop a stage."""

    def __init__(self, orders):
        self.orders, self.threads, self.starts = orders, [], 0
        self.before_step = lambda index, work: None
        self.events = []  # +1 for each step that is sent, and -1 for each that is waited for

    def start(self):
        self.stop()
        self.stages, self.starts = [order.load("cpu", 1) for order in self.orders], self.starts + 1
        self.threads = [ThreadPoolExecutor(1) for _ in self.stages]
        return [stage.describe() for stage in self.stages]

    def send(self, works, given):
        def run(index, stage, work, previous):
            handover = pickle.loads(pickle.dumps(previous.result() if index else previous))
            self.before_step(index, work)
            return stage.run(work, handover)

        def wait():
            self.events.append(-1)
            if result.exception():
                raise StateLostError(f"A stage has stopped: {result.exception()!r}.")
            return result.result()

        result = given
        for index, work in enumerate(pickle.loads(pickle.dumps(works))):
            result = self.threads[index].submit(run, index, self.stages[index], work, result)
        self.events.append(1)
        return wait

    def stop(self):
        for thread in self.threads:
            thread.shutdown()
