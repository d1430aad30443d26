"""What a generation returns."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Logprob:
    """Natural logarithms of the model's own probabilities, before penalties, temperature and constraints."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]  # generated, without the end token
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int  # of the prompt, which did not have to be processed again
    prompt_seconds: float  # until the first token was chosen
    generation_seconds: float  # from then on
    logprobs: list[Logprob] | None  # one for each of `tokens`, if asked for

    @property
    def completion_tokens(self) -> int:
        return len(self.tokens)
