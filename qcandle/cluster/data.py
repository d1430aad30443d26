"""A batch on Ray Data: blocks of lines go to a pool of actors that each hold the model.

Ray Data restarts an actor that dies and runs its block again. The rows come back in order to the one process that
writes them, so the workers need neither the input nor the output.
"""

import logging
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow
import ray.data
from ray.exceptions import RayError

from qcandle.base.errors import QcandleError, UnavailableError
from qcandle.batch.answering import Answerer
from qcandle.batch.rows import Line
from qcandle.cluster.job import Job
from qcandle.cluster.loading import load_replica
from qcandle.cluster.stage_actors import cause_of

ROUND_LINES, ROUND_CHARACTERS = 50_000, 64 << 20
"""The most input that is held at a time. Each round is a dataset, whose actors load the model anew."""

_BLOCK = 4  # lines for each slot. Slots go idle at the end of a block, and a kill loses the unfinished blocks


class BatchWorker:
    def __init__(self, job: Job, changes: Mapping[str, Any]) -> None:
        self._job, self._changes = job, changes
        self._answerer: Answerer | None = None

    def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
        """An error that ends the batch is returned in place of the rows, since Ray Data would print a traceback."""
        try:
            slots = self._job.options["parallel"]
            self._answerer = self._answerer or Answerer(load_replica(self._job), self._changes, slots)
            result: object = list(self._answerer.answer(_value(block)))
        except (QcandleError, OSError) as error:
            result = QcandleError(f"On {ray.util.get_node_ip_address()}: {error}")
        return _block(result)


def answer(job: Job, changes: Mapping[str, Any], lines: Iterator[Line]) -> Iterator[bytes]:
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    while taken := _next_round(lines):
        size = min(_BLOCK * job.options["parallel"], -(-len(taken) // job.replicas))
        blocks = [_block(taken[start : start + size]) for start in range(0, len(taken), size)]
        pool = ray.data.ActorPoolStrategy(size=min(job.replicas, len(blocks)), max_tasks_in_flight_per_actor=2)
        dataset = ray.data.from_blocks(blocks).map_batches(
            BatchWorker, fn_constructor_args=(job, changes), compute=pool, batch_size=None, batch_format="pyarrow",
            **job.replica_resources(),
        )  # fmt: skip
        del taken, blocks
        try:
            for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for result in map(pickle.loads, block["pickled"].to_pylist()):
                    if isinstance(result, QcandleError):
                        raise result
                    yield from result
        except RayError as error:
            raise UnavailableError(f"Ray failed. {cause_of(error)} Run the same command again to resume.") from None


def _next_round(lines: Iterator[Line]) -> list[Line]:
    taken, characters = list[Line](), 0
    while len(taken) < ROUND_LINES and characters < ROUND_CHARACTERS and (line := next(lines, None)):
        taken.append(line)
        characters += len(line.text)
    return taken


def _block(value: object) -> pyarrow.Table:
    """One row, so that Ray Data cannot cut it up."""
    return pyarrow.table({"pickled": pyarrow.array([pickle.dumps(value)], pyarrow.large_binary())})


def _value(block: pyarrow.Table) -> list[Line]:
    return [line for each in block["pickled"].to_pylist() for line in pickle.loads(each)]
