"""Speculative decoding: how many draft tokens a step should verify, from their acceptance rates and the steps' costs.

A draft token is accepted only if it is the one that the sampler picks anyway, so nothing here changes a text.

Costs are in plain steps. A choice is worth the tokens that it should yield, less those that the same time would yield
at the recent speed. Each drafter has a credit of time, which bounds what it can lose.
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from qcandle.runtime.engine import Feed
from qcandle.tasks.generation.drafters import Drafter, DraftToken
from qcandle.tasks.generation.job import Job
from qcandle.tasks.generation.step_costs import LONGEST, StepCosts

ALLOWANCE = 0.01  # of plain decoding's time, which the drafters may lose between them
_RESERVE, _DEBT = 8.0, 1.0  # bound the credit, so that one text or one stall does not decide for long
_CAUTION = 0.4  # with less credit, only a likely draft is verified
_ENOUGH = 0.5  # a draft that is worth this many tokens spares asking the next drafter
_PRIOR, _WINDOW = 20, 64  # outcomes that a stated confidence counts for, and that an acceptance rate remembers


@dataclass(eq=False)
class _Record:
    """A drafter's history, and its part in the current step."""

    drafter: Drafter
    credit: float
    rates: dict[float, tuple[float, int]] = field(default_factory=dict)  # by confidence, with the count of outcomes
    draft: list[DraftToken] = field(default_factory=list)
    seconds: float = 0.0

    def rate(self, confidence: float) -> float:
        return self.rates[confidence][0] if confidence in self.rates else confidence

    def learn(self, produced: list[int]) -> None:
        """The first token that was not verified counts too."""
        expected: set[float] = set()
        for drafted, token in zip(self.draft, produced, strict=False):
            for confidence in expected | {drafted.confidence}:
                rate, count = self.rates.get(confidence, (confidence, _PRIOR))
                self.rates[confidence] = rate + ((drafted.token == token) - rate) / (count + 1), min(count + 1, _WINDOW)
            if drafted.token != token:
                break
            expected = {drafted.outlook}


class Speculator:
    """The drafters are asked in turn, so the cheapest goes first."""

    def __init__(self, drafters: list[Drafter], clock: Callable[[], float] = time.perf_counter) -> None:
        self.drafters, self._clock, self._costs = drafters, clock, StepCosts()
        self._records = [_Record(drafter, drafter.credit) for drafter in drafters]
        self._chosen: _Record | None = None
        self._tokens = self._time = 4.0  # decaying sums, whose ratio is the recent speed
        self._proposed = 0.0

    def prepare(self, job: Job, feed: Feed, alone: bool) -> None:
        for drafter in self.drafters:
            drafter.prepare(job, feed, alone)

    def draft(self, job: Job, most: int) -> list[int]:
        """Tokens to feed after the job's. Call `observe` after the step."""
        most = min(most, job.room - 1, LONGEST) if self._costs.ready(len(job.tokens)) else 0
        speed = max(self._tokens / self._time, 1)
        self._chosen, best, count = None, 1 - speed, 0
        for record in self._records:
            record.draft, record.seconds = [], 0.0
            if most > 0 and record.credit > 0 and best < _ENOUGH:
                worth, length = self._draft(record, job, most, speed)
                if length and worth > best:
                    self._chosen, best, count = record, worth, length
        self._proposed = self._clock()
        return [drafted.token for drafted in self._chosen.draft[:count]] if self._chosen else []

    def observe(self, checked: int, produced: list[int], grew: bool = False) -> None:
        """Learns from a step that was fed `checked` draft tokens.

        One that `grew` the memory for state, as the first with each length of draft does in a recurrent model, also
        faulted that in. That says nothing of later steps, so it uses up credit but causes no pause.
        """
        if not produced:  # it failed, or the text has ended
            return
        plain = self._costs.plain or 1.0
        seconds = self._clock() - self._proposed
        spent = cost = self._costs.ratios[checked] if checked and grew else self._costs.record(checked, seconds)
        for record in self._records:
            if record.draft and not record.rates:
                record.seconds = min(record.seconds, plain / 3)  # its first draft faults its buffers in
            record.learn(produced)
            gain = (len(produced) - cost) * (record is self._chosen) - record.seconds / plain
            gain += len(produced) * ALLOWANCE / len(self._records)
            record.credit, spent = max(-_DEBT, min(record.credit + gain, _RESERVE)), spent + record.seconds / plain
        if grew and (chosen := self._chosen):
            chosen.credit = min(chosen.credit, max(chosen.credit + cost - seconds / plain, _CAUTION))
        self._tokens, self._time = 0.95 * self._tokens + len(produced), 0.95 * self._time + spent

    def _draft(self, record: _Record, job: Job, most: int, speed: float) -> tuple[float, int]:
        """Drafts while a few more tokens may be worth it. Returns the best worth, and how many tokens have it."""
        costs = self._costs.ratios[: min(most, max(self._costs.affordable(record.credit), 1)) + 1]
        best, expected, survival = (1 - speed, 0), 1.0, 1.0
        began = before = self._clock()
        for count, drafted in enumerate(itertools.islice(record.drafter.draft(job), len(costs) - 1), 1):
            record.draft.append(drafted)
            survival *= record.rate(drafted.confidence)
            if count == 1 and record.credit < _CAUTION and survival < 0.5:
                break
            expected += survival
            best = max(best, (expected - speed * costs[count], count))
            each, rate = (self._clock() - before) / self._costs.plain, record.rate(drafted.outlook)
            each = each if count > 1 else min(each, 1 / 8)  # the first also pays for catching up
            gains = itertools.accumulate(survival * rate**more for more in range(1, 5))
            ahead = enumerate(zip(gains, costs[count + 1 :], strict=False), 1)
            if not any(expected + gain - speed * (cost + more * each) > best[0] for more, (gain, cost) in ahead):
                break
            before = self._clock()
        record.seconds = self._clock() - began
        return best
