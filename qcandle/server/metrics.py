"""Counters, in Prometheus's text format."""

from collections import Counter

from qcandle.tasks.generation.job import Job

# Prometheus name after "qcandle_": help
_COUNTERS = {
    "prompt_tokens_total": "Prompt tokens of the sequences that started.",
    "cached_tokens_total": "Prompt tokens that were reused and not processed.",
    "generated_tokens_total": "Tokens generated.",
    "prompt_seconds_total": "Time from a sequence's start to its first token.",
    "generation_seconds_total": "Time from a sequence's first token to its last.",
    "cancelled_sequences_total": "Sequences that ended early, as when a client left.",
}


class Metrics:
    """Belongs to the event loop's thread."""

    def __init__(self) -> None:
        self.responses: Counter[int] = Counter()
        self._totals = dict.fromkeys(_COUNTERS, 0.0)

    def record(self, job: Job) -> None:
        result = job.so_far()
        values = (
            result.prompt_tokens if result.prompt_seconds or result.cached_tokens else 0,
            result.cached_tokens,
            result.completion_tokens,
            result.prompt_seconds,
            result.generation_seconds,
            bool(job.error),
        )
        for name, value in zip(_COUNTERS, values, strict=True):
            self._totals[name] += value

    def render(self, running: int, waiting: int) -> str:
        responses = {f'{{status="{status}"}}': count for status, count in sorted(self.responses.items())}
        families: list[tuple[str, str, str, dict]] = [
            ("running_sequences", "gauge", "Sequences that hold a slot.", {"": running}),
            ("waiting_sequences", "gauge", "Sequences in the queue.", {"": waiting}),
            ("responses_total", "counter", "HTTP responses.", responses),
            *((name, "counter", summary, {"": self._totals[name]}) for name, summary in _COUNTERS.items()),
        ]
        lines = []
        for name, kind, summary, samples in families:
            lines += [f"# HELP qcandle_{name} {summary}", f"# TYPE qcandle_{name} {kind}"]
            lines += [f"qcandle_{name}{labels} {value:.12g}" for labels, value in samples.items()]
        return "\n".join(lines) + "\n"
