"""What a request has cost, for its log line and the metrics."""

from collections.abc import Callable
from dataclasses import dataclass

from qcandle.api.conversation import Reply


@dataclass
class Usage:
    model: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    prompt_seconds: float = 0.0  # like the tokens, summed over the request's sequences
    generation_seconds: float = 0.0
    cancelled_sequences: int = 0
    delays_unloading: Callable[[], bool] = lambda: False

    def add(self, reply: Reply) -> None:
        result = reply.job.so_far()
        self.prompt_tokens += result.prompt_tokens if result.prompt_seconds or result.cached_tokens else 0
        self.cached_tokens += result.cached_tokens
        self.generated_tokens += result.completion_tokens
        self.prompt_seconds += result.prompt_seconds
        self.generation_seconds += max(0, result.generation_seconds)  # a cancelled job may still be in its step
        self.cancelled_sequences += bool(reply.job.error)

    def __str__(self) -> str:
        parts = [self.model] if self.model else []
        if self.prompt_tokens:
            speed = _speed(self.prompt_tokens - self.cached_tokens, self.prompt_seconds)
            parts.append(f"{self.prompt_tokens} prompt tokens ({self.cached_tokens} cached){speed}")
        if self.generated_tokens:  # the first comes with the prompt
            parts.append(
                f"{self.generated_tokens} generated{_speed(self.generated_tokens - 1, self.generation_seconds)}"
            )
        return ", ".join(parts)


def _speed(tokens: int, seconds: float) -> str:
    return f" at {tokens / seconds:.1f} tokens/s" if tokens and seconds else ""
