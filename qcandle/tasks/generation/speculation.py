"""Decides how many guessed tokens a step should check, from what guesses have earned and what steps have cost.

A guess is kept only if it is the token that the sampler picks anyway, so nothing here can change a text.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable

from qcandle.tasks.generation.drafters import Drafter, Guess
from qcandle.tasks.generation.sampler import Sampler

LONGEST = 15
ALLOWANCE = 0.02  # the share of plain decoding's time that guesses may lose
_RESERVE = 8.0  # bounds credit and debt, so that one text or one stall does not decide for long
_MEMORY = 400  # steps after which the measured cost of a size is in doubt


class Speculator:
    def __init__(self, drafters: list[Drafter], clock: Callable[[], float] = time.perf_counter) -> None:
        self._drafters, self._clock = drafters, clock
        self._rates: dict[tuple[Drafter, float], float] = {}  # how often guesses of each confidence were right
        self._timings: dict[int, deque[float]] = {}  # recent seconds for a step of each `_size`
        self._last_timed: dict[int, int] = {}
        self._costs: list[float] = []  # seconds by guesses checked, once a plain step has been timed
        self._steps = 0
        self._credit = 1.0  # plain steps' worth of time that may still be lost
        self._guesses: dict[Drafter, list[Guess]] = {}
        self._began = self._proposed = self._drafting = 0.0

    def propose(self, tokens: list[int], sampler: Sampler, room: int) -> list[int]:
        """At most `room` tokens to feed after `tokens`. Call `observe` after the step."""
        self._guesses, self._drafting, self._began, proposal = {}, 0.0, self._clock(), []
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
        """Learns from a step that was fed `checked` guesses."""
        seconds, self._steps = self._clock() - self._proposed, self._steps + 1
        self._timings.setdefault(_size(checked), deque(maxlen=5)).append(seconds)
        self._last_timed[_size(checked)] = self._steps
        for drafter, guesses in self._guesses.items():
            for guess, token in zip(guesses, produced, strict=False):  # the first unchecked guess teaches too
                rate = self._rate(drafter, guess)
                self._rates[drafter, guess.confidence] = rate + 0.08 * ((guess.token == token) - rate)
                if guess.token != token:
                    break
        if checked or not self._costs or self._steps % 8 == 0:
            self._costs = self._estimated_costs()
        plain = self._costs[0] if self._costs else seconds
        spent = (self._proposed - self._began + (seconds if checked else plain)) / plain
        self._credit = max(-_RESERVE, min(self._credit + len(produced) * (1 + ALLOWANCE) - spent, _RESERVE))

    def close(self) -> None:
        for drafter in self._drafters:
            drafter.close()

    def _draft(self, drafter: Drafter, tokens: list[int], sampler: Sampler, costs: list[float]) -> list[int]:
        """Reads guesses while a few more may raise the tokens per second, and keeps the best number of them."""
        guesses = self._guesses[drafter] = []
        expected, survival = [1.0], 1.0  # tokens that a step yields, by the guesses that it checks
        before = self._clock()
        for guess in itertools.islice(drafter.guesses(tokens, sampler), len(costs) - 1):
            seconds = self._clock() - before
            each = seconds if guesses else min(seconds, costs[0] / 8)  # the first also pays for catching up
            self._drafting += seconds
            guesses.append(guess)
            rate = self._rate(drafter, guess)
            survival *= rate
            expected.append(expected[-1] + survival)
            hopes = itertools.accumulate(survival * rate**more for more in range(1, 5))
            speeds = (
                (expected[-1] + hope) / (cost + self._drafting + more * each)
                for more, (hope, cost) in enumerate(zip(hopes, costs[len(expected) :], strict=False), 1)
            )
            if max(speeds, default=0) <= max(e / (c + self._drafting) for e, c in zip(expected, costs, strict=False)):
                break
            before = self._clock()
        best = max(range(len(expected)), key=lambda count: expected[count] / (costs[count] + self._drafting))
        return [guess.token for guess in guesses[:best]]

    def _rate(self, drafter: Drafter, guess: Guess) -> float:
        return self._rates.get((drafter, guess.confidence), guess.confidence)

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
