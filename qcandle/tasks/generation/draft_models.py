"""Drafters that run a network: a small model, or the model's own head for multi-token prediction."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.program.program import Program, share_read
from qcandle.runtime.engine import Engine, Feed, Outputs
from qcandle.runtime.sequence import DraftState, Sequence
from qcandle.tasks.generation.draft_logits import DraftLogits
from qcandle.tasks.generation.drafters import Drafter, DraftToken
from qcandle.tasks.generation.job import Job

PROMPT_ALLOWANCE = 0.01  # of a prompt's multiplications, which a head may add. In time that is about 1.5%
_BACKLOG = 32  # hidden states that a head always gets of a prompt, and that wait for it while it is not drafting


class _Network(Drafter):
    def __init__(self, engine: Engine, vocabulary: int) -> None:
        self.engine, self._logits = engine, DraftLogits(engine, vocabulary)

    def close(self) -> None:
        self._logits.close()
        self.engine.close()

    def _run(self, feed: Feed) -> Outputs | None:
        if feed.outputs and self._logits.cut_down:
            feed = replace(feed, outputs=0, extra=1)
        try:
            return self.engine.run([feed])[0]
        except QcandleError:  # past its context, out of memory, or a padding id that it lacks: the model goes on alone
            return None


class DraftModel(_Network):
    """A small model that has the same tokens."""

    credit = 4.0  # it was asked for

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        super().__init__(engine, vocabulary)
        self._sequence, self._tokens = Sequence(), list[int]()
        self._agreed = 0  # the sequence is known to hold this many of `_tokens`

    def prepare(self, job: Job, feed: Feed, alone: bool) -> None:
        """Reads a prompt as far as the model does, unless others share the step."""
        if job.unread > 1 and job.room > 1 and alone:
            self._rewind(job.tokens)
            stop = min(len(feed.sequence.tokens) + len(feed.tokens), len(job.tokens) - 1)
            self._run(Feed(self._sequence, list(map(int, job.tokens[len(self._sequence.tokens) : stop])), 0))
            self._logits.read(job.tokens, job.prompt_length)

    def draft(self, job: Job) -> Iterator[DraftToken]:
        self._rewind(job.tokens)
        self._logits.read(job.tokens, job.prompt_length)
        history = job.tokens.copy()
        while True:
            unread = list(map(int, history[len(self._sequence.tokens) :]))
            outputs = self._run(Feed(self._sequence, unread, 1, len(history) - len(job.tokens)))
            if not (drafted := outputs and self._logits.choose(outputs, job.sampler, history)):
                return
            history.append(drafted.token)
            yield drafted

    def _rewind(self, tokens: list[int]) -> None:
        """Forgets rejected draft tokens and other texts."""
        held = self._sequence.tokens
        kept = min(self._agreed, len(held)) if tokens is self._tokens else 0
        while kept < min(len(held), len(tokens) - 1) and held[kept] == int(tokens[kept]):
            kept += 1
        self._sequence.truncate(kept)
        self._agreed, self._tokens = len(held), tokens


class MtpHead(_Network):
    """Its state is part of the model's sequence, so it is cached, shared and evicted with that.

    To give it a prompt's hidden states, the model must finish its last layer for tokens that want no logits. The head
    therefore reads only as much of a prompt's end as `PROMPT_ALLOWANCE` pays for.
    """

    def __init__(self, engine: Engine, vocabulary: int, model: Engine) -> None:
        super().__init__(engine, vocabulary)
        extra = _products(model.program, selected=1) + _products(engine.program, selected=0)
        self.share = PROMPT_ALLOWANCE * _products(model.program, selected=0) / extra
        model.store.dependents.append(engine.trim)

    def prepare(self, job: Job, feed: Feed, alone: bool) -> None:
        sequence = feed.sequence
        state = sequence.draft = sequence.draft or DraftState()
        if len(sequence.tokens) <= job.prompt_length and job.room > 1:
            self._read(job, state, 0, len(sequence.tokens) - 1)
            self._logits.read(job.tokens, job.prompt_length)
            first = job.prompt_length - max(_BACKLOG, int(self.share * (job.prompt_length - job.cached)))
            wanted = min(len(feed.tokens), len(sequence.tokens) + len(feed.tokens) - first)
            feed.extra = max(0, wanted - feed.outputs)
        elif len(state.unread) > _BACKLOG:
            state.unread = dict(list(state.unread.items())[-_BACKLOG:])

    def draft(self, job: Job) -> Iterator[DraftToken]:
        if not (state := job.sequence.draft) or len(job.tokens) - 2 not in state.unread:
            return
        self._logits.read(job.tokens, job.prompt_length)
        outputs, history = self._read(job, state, 1, len(job.tokens) - 1), job.tokens.copy()
        while outputs and (drafted := self._logits.choose(outputs, job.sampler, history)):
            history.append(drafted.token)
            yield drafted
            outputs = self._run(Feed(state.sequence, [drafted.token], inputs={"hidden": outputs["hidden"]}))

    def _read(self, job: Job, state: DraftState, outputs: int, stop: int) -> Outputs | None:
        """Feeds it the waiting hidden states before position `stop`, each with the token that followed."""
        if not (positions := [position for position in state.unread if position < stop]):
            return None
        hidden = np.stack([state.unread.pop(position) for position in positions])
        tokens = [int(job.tokens[position + 1]) for position in positions]
        try:
            return self._run(Feed(state.sequence, tokens, outputs, inputs={"hidden": hidden}))
        finally:
            state.positions = (state.positions + positions)[: len(state.sequence.tokens)]


def _products(program: Program, selected: int) -> float:
    """Multiplications for each token, in the ops that run on such rows."""
    ops = (op for op in program.ops if op.outs and op.outs[0].selected == selected)
    return sum(share_read(op) * matrix.rows * matrix.columns for op in ops for matrix in op.matrices)
