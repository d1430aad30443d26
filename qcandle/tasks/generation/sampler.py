"""Chooses the next token without sorting the vocabulary.

It samples with the Gumbel-max trick: adding Gumbel noise to each log-probability and taking the largest gives an exact
sample. Dividing each weight by exponential noise, as here, is the same. The noise is a hash of the seed, the position
and the token, so caching, batching and speculation cannot change a text, and a draft model that gets the same noise
tends to pick the same token.
"""

import hashlib
import random

import numpy as np

from qcandle.tasks.generation.settings import SamplingSettings

_LANES = 1024  # columns of the grid whose maxima bound the k-th largest logit
_STRIDE = 61  # of the sample of weights that estimates a nucleus
_GROUP = 256  # of many candidates, a group of this many tokens is sampled first, and then a token in it
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)  # SplitMix64's


class Sampler:
    def __init__(self, settings: SamplingSettings, prompt_length: int) -> None:
        self._settings, self._prompt_length = settings, prompt_length
        self._seed = random.SystemRandom().getrandbits(64) if settings.seed is None else settings.seed % 2**64
        self._biased = np.array(list(settings.logit_bias), np.intp)
        self._biases = np.array(list(settings.logit_bias.values()), np.float32)

    def sample(self, logits: np.ndarray, history: list[int]) -> int:
        """The token that follows `history`. Overwrites `logits`."""
        self.penalize(logits, history)
        if self._settings.temperature < 1e-6:
            return int(logits.argmax())
        tokens, weights = self.candidates(logits)
        if tokens is None:
            totals = np.add.reduceat(weights, np.arange(0, len(weights), _GROUP))
            start = _GROUP * self._gumbel_max(np.arange(-len(totals), 0), totals, len(history))
            weights = weights[start : start + _GROUP]
            tokens = np.arange(start, start + len(weights))
        return int(tokens[self._gumbel_max(tokens, weights, len(history)) if len(tokens) > 1 else 0])

    def most_read(self, length: int) -> float:
        """How many of the largest logits can affect the token that follows so many. A penalty may move one out."""
        settings, counting = self._settings, (self._settings.presence_penalty, self._settings.frequency_penalty)
        kept = 1 if settings.temperature < 1e-6 else settings.top_k
        if kept <= 0 or settings.logit_bias or settings.repeat_penalty < 1 or min(counting) < 0:
            return np.inf
        recent = min(length, settings.repeat_last_n) if settings.repeat_penalty > 1 else 0
        return kept + recent + any(counting) * (length - self._prompt_length)

    def penalize(self, logits: np.ndarray, history: list[int]) -> None:
        settings = self._settings
        if settings.repeat_penalty != 1 and settings.repeat_last_n:
            recent = np.array(history[-settings.repeat_last_n :])
            values = logits[recent]
            logits[recent] = np.where(values > 0, values / settings.repeat_penalty, values * settings.repeat_penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            seen, counts = np.unique(np.array(history[self._prompt_length :], np.intp), return_counts=True)
            logits[seen] -= settings.presence_penalty + settings.frequency_penalty * counts
        if settings.logit_bias:
            logits[self._biased] += self._biases

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """Tokens and their weights after temperature, top-k, top-p and min-p, in that order as in transformers.

        When many remain, the tokens are None and there is a weight for the whole vocabulary.
        """
        settings, tokens = self._settings, None
        if 0 < settings.top_k < len(logits):
            tokens = top_tokens(logits, settings.top_k)
            logits = logits[tokens]
        weights = logits - logits.max()
        weights /= settings.temperature
        np.exp(weights.clip(-80, 0, out=weights), out=weights)  # subnormal results would be slow
        floor = max(settings.min_p, 1e-30)
        if settings.top_p < 1:
            floor = _nucleus_floor(weights, settings.top_p, floor)
        kept = weights >= floor
        if tokens is None and np.count_nonzero(kept) > 8 * _GROUP:
            return None, np.multiply(weights, kept, out=weights)
        places = kept.nonzero()[0]
        return places if tokens is None else tokens[places], weights[places]

    def _gumbel_max(self, ids: np.ndarray, weights: np.ndarray, position: int) -> int:
        """An index into `weights`. The noise of each depends on its id, which is negative for a group."""
        key = hashlib.blake2b(b"%d %d" % (self._seed, position), digest_size=8).digest()
        bits = ids.astype(np.uint64) * _MIXERS[0] + np.uint64(int.from_bytes(key))
        bits = (bits ^ (bits >> 30)) * _MIXERS[1]
        bits = (bits ^ (bits >> 27)) * _MIXERS[2]
        return int((weights / np.log(((bits >> 12) + 0.5) * 2.0**-52)).argmin())


def top_tokens(logits: np.ndarray, count: int) -> np.ndarray:
    """The `count` best tokens and any that tie with the last of them, in order of id."""
    bounds = logits
    if 4 * count <= _LANES <= len(logits):
        bounds = logits[: len(logits) // _LANES * _LANES].reshape(-1, _LANES).max(0)
    bound = max(np.partition(bounds, -count)[-count], np.finfo(np.float32).min)  # never a forbidden token
    tokens = (logits >= bound).nonzero()[0]
    if len(tokens) <= count:
        return tokens
    values = logits[tokens]
    return tokens[values >= np.partition(values, -count)[-count]]


def _nucleus_floor(weights: np.ndarray, share: float, lowest: float) -> float:
    """The least weight among the fewest tokens that hold `share` of the total, or `lowest` if that is more."""
    total, heavy = weights.sum(), weights
    if len(weights) > _LANES:  # only the heavy ones are sorted; a sample tells about where the light ones end
        sample = np.sort(weights[::_STRIDE])
        light = sample.cumsum().searchsorted(0.7 * (1 - share) * total / _STRIDE)
        floor = max(float(sample[max(light - 1, 0)]), lowest)
        while (heavy := weights.compress(weights >= floor)).sum() < share * total:
            if floor == lowest:
                return lowest
            floor = max(floor / 16, lowest)
    ordered = np.sort(heavy)[::-1]
    last = min(ordered.cumsum(dtype=float).searchsorted(share * total), len(ordered) - 1)
    return max(float(ordered[last]), lowest)


def log_normalizer(logits: np.ndarray) -> float:
    """What to subtract from a logit to get its log-probability."""
    peak = logits.max()
    return float(peak + np.log(np.exp((logits - peak).clip(-80, 0)).sum()))
