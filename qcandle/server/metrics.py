"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, disable_created_metrics, generate_latest

from qcandle.tasks.generation.job import Job

MEDIA_TYPE = "text/plain; version=0.0.4"


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self._registry = registry = CollectorRegistry()

        def counter(name: str, summary: str, *labels: str) -> Counter:
            return Counter(f"qcandle_{name}", summary, labels, registry=registry)

        self._running = Gauge("qcandle_running_sequences", "Sequences that hold a slot.", registry=registry)
        self._waiting = Gauge("qcandle_waiting_sequences", "Sequences in the queue.", registry=registry)
        self.responses = counter("responses_total", "HTTP responses.", "status")
        self._prompt = counter("prompt_tokens_total", "Prompt tokens of the sequences that started.")
        self._cached = counter("cached_tokens_total", "Prompt tokens that were reused and not processed.")
        self._generated = counter("generated_tokens_total", "Tokens generated.")
        self._prefill = counter("prompt_seconds_total", "Time from a sequence's start to its first token.")
        self._decode = counter("generation_seconds_total", "Time from a sequence's first token to its last.")
        self._cancelled = counter("cancelled_sequences_total", "Sequences that ended early, as when a client left.")

    def record(self, job: Job) -> None:
        result = job.so_far()
        self._prompt.inc(result.prompt_tokens if result.prompt_seconds or result.cached_tokens else 0)
        self._cached.inc(result.cached_tokens)
        self._generated.inc(result.completion_tokens)
        self._prefill.inc(result.prompt_seconds)
        self._decode.inc(max(0, result.generation_seconds))  # a cancelled job may still be in its step
        self._cancelled.inc(bool(job.error))

    def record_encoded(self, tokens: int) -> None:
        self._prompt.inc(tokens)

    def render(self, running: int, waiting: int) -> bytes:
        self._running.set(running)
        self._waiting.set(waiting)
        return generate_latest(self._registry)
