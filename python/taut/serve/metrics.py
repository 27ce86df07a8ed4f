"""What /metrics reports."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from taut import Model, Timings

BUCKET_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60)


class EngineCollector(Collector):
    def __init__(self, model: Model) -> None:
        self._model = model

    def collect(self) -> Iterator[Metric]:
        stats = self._model.get_stats()
        for name, description, value in (
            ("taut_cache_capacity_tokens", "Size of the KV cache", self._model.cache_tokens),
            ("taut_cache_used_tokens", "Tokens of the running requests", stats.used_cache_tokens),
            ("taut_cache_prefix_tokens", "Tokens that later requests can reuse", stats.cached_prefix_tokens),
            ("taut_engine_waiting_requests", "Requests that wait for space in the KV cache", stats.waiting_requests),
        ):
            yield GaugeMetricFamily(name, description, value)
        yield CounterMetricFamily("taut_preemptions", "Requests paused by a full KV cache", stats.preemption_count)


class Metrics:
    def __init__(self, model: Model, get_in_flight_count: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(EngineCollector(model))

        def create_histogram(name: str, description: str) -> Histogram:
            return Histogram(f"taut_{name}_seconds", description, buckets=BUCKET_SECONDS, registry=registry)

        Gauge("taut_requests_in_flight", "Requests that run or wait", registry=registry).set_function(
            get_in_flight_count
        )
        self.answers = Counter("taut_answers", "Started choices, by their end", ["outcome"], registry=registry)
        self.running = Gauge("taut_requests_running", "Choices that the engine runs", registry=registry)
        self.queue_seconds = create_histogram("queue", "Wait for the model")
        self._prefill_seconds = create_histogram("prefill", "From the end of the wait to the first token")
        self._first_token_seconds = create_histogram("first_token", "From a request's arrival to its first token")
        self._per_token_seconds = create_histogram("per_token", "Mean time between the tokens of an answer")
        self._responses = Counter("taut_responses", "HTTP responses", ["status"], registry=registry)
        self._decode_seconds = Counter("taut_decode_seconds", "From the first token to the last", registry=registry)
        self._tokens = Counter("taut_tokens", "Cached tokens are among the prompt's", ["kind"], registry=registry)

    def record_status(self, status: int) -> None:
        self._responses.labels(status).inc()

    def record_timings(self, timings: Timings, start_delay: float) -> None:
        """`start_delay` is the time from the request's arrival until the engine received it."""
        self._tokens.labels("prompt").inc(timings.prompt_tokens)
        self._tokens.labels("cached").inc(timings.cached_tokens)
        self._tokens.labels("completion").inc(timings.new_tokens)
        self._decode_seconds.inc(timings.decode_seconds)
        if timings.new_tokens:
            self._prefill_seconds.observe(timings.prefill_seconds)
            self._first_token_seconds.observe(start_delay + timings.prefill_seconds)
        if timings.new_tokens > 1:
            self._per_token_seconds.observe(timings.decode_seconds / (timings.new_tokens - 1))
