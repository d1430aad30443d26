"""Speculative decoding: how many draft tokens a step should verify, from their acceptance rates and the steps' costs.

A draft token is accepted only if it is the one that the sampler picks anyway, so nothing here changes a text.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable

from qcandle.tasks.generation.drafters import Drafter, DraftToken
from qcandle.tasks.generation.job import Job
from qcandle.tasks.generation.sampler import Sampler

LONGEST = 15
ALLOWANCE = 0.02  # the share of plain decoding's time that drafting may lose
_RESERVE = 8.0  # bounds credit and debt, so that one text or one stall does not decide for long
_MEMORY = 400  # steps after which the measured cost of a size is in doubt


class Speculator:
    def __init__(self, drafters: list[Drafter], clock: Callable[[], float] = time.perf_counter) -> None:
        self._drafters, self._clock = drafters, clock
        self._rates: dict[tuple[Drafter, float], float] = {}  # the acceptance rate for each confidence
        self._timings: dict[int, deque[float]] = {}  # recent seconds for a step of each `_size`
        self._last_timed: dict[int, int] = {}
        self._costs: list[float] = []  # seconds by draft tokens verified, once a plain step has been timed
        self._steps = 0
        self._credit = 1.0  # plain steps' worth of time that may still be lost
        self._drafts: dict[Drafter, list[DraftToken]] = {}
        self._began = self._proposed = self._drafting = 0.0

    def draft(self, job: Job) -> list[int]:
        return self.propose(job.tokens, job.sampler, job.room - 1)

    def propose(self, tokens: list[int], sampler: Sampler, room: int) -> list[int]:
        """At most `room` tokens to feed after `tokens`. Call `observe` after the step."""
        self._drafts, self._drafting, self._began, proposal = {}, 0.0, self._clock(), []
        if self._costs and self._credit > 0 and room > 0:
            for drafter in self._drafters:
                if proposal := self._draft(drafter, tokens, sampler, self._costs[: room + 1]):
                    break
        self._proposed = self._clock()
        return proposal

    def prefill(self, tokens: list[int], stop: int) -> None:
        """Lets the drafters read a prompt as far as the model has."""
        for drafter in self._drafters:
            drafter.read(tokens, stop)

    def observe(self, checked: int, produced: list[int]) -> None:
        """Learns from a step that was fed `checked` draft tokens."""
        seconds, self._steps = self._clock() - self._proposed, self._steps + 1
        self._timings.setdefault(_size(checked), deque(maxlen=5)).append(seconds)
        self._last_timed[_size(checked)] = self._steps
        for drafter, draft in self._drafts.items():
            for drafted, token in zip(draft, produced, strict=False):  # the first unverified one counts too
                rate = self._rate(drafter, drafted)
                self._rates[drafter, drafted.confidence] = rate + 0.08 * ((drafted.token == token) - rate)
                if drafted.token != token:
                    break
        if checked or not self._costs or self._steps % 8 == 0:
            self._costs = self._estimated_costs()
        plain = self._costs[0] if self._costs else seconds
        spent = (self._proposed - self._began + (seconds if checked else plain)) / plain
        self._credit = max(-_RESERVE, min(self._credit + len(produced) * (1 + ALLOWANCE) - spent, _RESERVE))

    def _draft(self, drafter: Drafter, tokens: list[int], sampler: Sampler, costs: list[float]) -> list[int]:
        """Drafts while a few more may raise the tokens per second, and keeps the best number of them."""
        draft = self._drafts[drafter] = []
        expected, survival = [1.0], 1.0  # tokens that a step yields, by the draft tokens that it verifies
        before = self._clock()
        for drafted in itertools.islice(drafter.draft(tokens, sampler), len(costs) - 1):
            seconds = self._clock() - before
            each = seconds if draft else min(seconds, costs[0] / 8)  # the first also pays for catching up
            self._drafting += seconds
            draft.append(drafted)
            rate = self._rate(drafter, drafted)
            survival *= rate
            expected.append(expected[-1] + survival)
            gains = itertools.accumulate(survival * rate**more for more in range(1, 5))
            speeds = (
                (expected[-1] + gain) / (cost + self._drafting + more * each)
                for more, (gain, cost) in enumerate(zip(gains, costs[len(expected) :], strict=False), 1)
            )
            if max(speeds, default=0) <= max(e / (c + self._drafting) for e, c in zip(expected, costs, strict=False)):
                break
            before = self._clock()
        best = max(range(len(expected)), key=lambda count: expected[count] / (costs[count] + self._drafting))
        return [drafted.token for drafted in draft[:best]]

    def _rate(self, drafter: Drafter, drafted: DraftToken) -> float:
        return self._rates.get((drafter, drafted.confidence), drafted.confidence)

    def _cost(self, size: int) -> float | None:
        """A low recent timing, since other programs only ever add to one."""
        timings = self._timings.get(size, ())
        if len(timings) < 2 or (size and self._steps - self._last_timed[size] >= _MEMORY):
            return None
        return sorted(timings)[len(timings) // 3]

    def _estimated_costs(self) -> list[float]:
        """An unmeasured size is assumed cheap, so that it gets tried."""
        if not (plain := self._cost(0)):
            return []
        costs = [plain]
        for size in range(1, _size(LONGEST) + 1):
            costs.append(self._cost(size) or 1.3 * costs[-1])
        return [min(costs[_size(checked) :]) for checked in range(LONGEST + 1)]


def _size(checked: int) -> int:
    """Steps of one size cost about the same: kernels have tiles for one, two and four tokens."""
    return min(checked, 2 + checked // 4)
