"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, disable_created_metrics, generate_latest

from qcandle.server.usage import Usage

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

    def record(self, usage: Usage) -> None:
        self._prompt.inc(usage.prompt_tokens)
        self._cached.inc(usage.cached_tokens)
        self._generated.inc(usage.generated_tokens)
        self._prefill.inc(usage.prompt_seconds)
        self._decode.inc(usage.generation_seconds)
        self._cancelled.inc(usage.cancelled_sequences)

    def render(self, running: int, waiting: int) -> bytes:
        self._running.set(running)
        self._waiting.set(waiting)
        return generate_latest(self._registry)
