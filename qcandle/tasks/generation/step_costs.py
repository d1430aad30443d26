"""What steps that verify draft tokens cost on this machine, in plain decode steps, learned from their timings."""

from collections import deque
from collections.abc import Collection

LONGEST = 15
"""Draft tokens in a step."""

_GUESS = 0.12  # the cost of one more token, where none was measured
_MEMORY = 128  # steps after which a measured cost is in doubt
_REFRESH = 64  # steps after which a plain one is timed again
_DRIFT = 256  # tokens by which the length of the text may change before that is needed at once


class StepCosts:
    def __init__(self) -> None:
        self.plain = 0.0  # seconds; 0 while a plain step has to be timed
        self.ratios = self._guessed({})  # by the number of draft tokens
        self._worst = [1.0 + checked for checked in range(LONGEST + 1)]  # a token costs no more than a plain step
        self._seconds = deque[float](maxlen=3)
        self._samples: dict[int, deque[float]] = {}  # for each `_size`
        self._last_timed: dict[int, int] = {}
        self._steps = self._length = 0

    def ready(self, length: int) -> bool:
        """Whether a step after `length` tokens may be anything but plain."""
        if abs(length - self._length) > _DRIFT:
            self._seconds.clear()
            self.plain, self._length = 0.0, length
        return self.plain > 0 and self._steps - self._last_timed[0] < _REFRESH

    def affordable(self, loss: float) -> int:
        """The most draft tokens whose rejection should waste no more than `loss`."""
        return max(checked for checked, cost in enumerate(self._worst) if not checked or cost <= 1 + loss)

    def record(self, checked: int, seconds: float) -> float:
        """Returns this step's cost. Anything above that of as many plain steps was another program's doing."""
        self._steps += 1
        self._last_timed[_size(checked)] = self._steps
        cost = min(max(seconds / self.plain, 1), 1 + checked) if checked else 1.0
        if checked:
            self._samples.setdefault(_size(checked), deque(maxlen=5)).append(cost)
        else:
            self._seconds.append(seconds)
        if seconds < 0.9 * self.plain:  # the machine was busy when that was timed, so what followed looked too cheap
            self._samples = {size: each for size, each in self._samples.items() if min(each) > 1}
            self._last_timed[0] = -_REFRESH if checked else self._steps
        if not checked:
            self.plain = min(self._seconds) if len(self._seconds) > 1 else 0.0
        if checked or self._steps % _REFRESH == 0:
            recent = [size for size in self._samples if self._steps - self._last_timed[size] < _MEMORY]
            self._samples = {size: self._samples[size] for size in recent}
            self.ratios = self._guessed(self._samples)
            for count in range(1, LONGEST + 1):
                measured = self._samples.get(_size(count))
                self._worst[count] = _median(measured) if measured else self._worst[count - 1] + 1
        return cost

    @staticmethod
    def _guessed(samples: dict[int, deque[float]]) -> list[float]:
        """A single timing counts for half."""
        costs = [1.0]
        for size in range(1, _size(LONGEST) + 1):
            guess, measured = costs[-1] + _GUESS * (1 if size < 8 else 4), samples.get(size, ())
            costs.append(_median(measured) if len(measured) > 1 else (guess + sum(measured)) / (1 + len(measured)))
        return [min(costs[_size(checked) :]) for checked in range(LONGEST + 1)]


def _median(samples: Collection[float]) -> float:
    """The lower one. Importing `statistics` would slow every start."""
    return sorted(samples)[(len(samples) - 1) // 2]


def _size(checked: int) -> int:
    """Long steps are timed in fours."""
    return 6 + checked // 4 if checked >= 8 else checked
