"""GET /metrics, for Prometheus."""

import time
from collections.abc import Callable, Iterator, Sequence

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response

from magnitude.server.models.served import ServedModel
from magnitude.server.monitoring.access_log import AccessRecord

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_ENGINE_GAUGES = {
    "running": ("running_sequences", "Sequences that hold pages"),
    "waiting": ("waiting_sequences", "Sequences in the engine's queue"),
    "state_bytes": ("state_bytes", "Pages held by requests and by the prefix cache"),
    "state_budget": ("state_budget_bytes", "The model's share of the memory for pages"),
    "disk_bytes": ("disk_cache_bytes", "Prefixes on disk"),
}
_ENGINE_COUNTERS = {
    "preemptions": "Sequences that lost their pages",
    "experts_needed": "Offloaded experts that steps needed",
    "experts_fetched": "Those of them that had to be fetched",
}


class Metrics:
    def __init__(
        self, loaded: Callable[[], Sequence[ServedModel]], open_requests: Callable[[], int]
    ) -> None:
        self._loaded = loaded
        self._open_requests = open_requests
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)
        self._requests = prometheus.Counter(
            "magnitude_requests", "Requests that ended", ["route", "status"], registry=registry
        )
        self._tokens = prometheus.Counter(
            "magnitude_tokens", "Tokens of ended requests", ["model", "kind"], registry=registry
        )
        self._first_token, self._duration = (
            prometheus.Histogram(name, text, ["model"], buckets=_SECONDS, registry=registry)
            for name, text in [
                ("magnitude_first_token_seconds", "From a request's arrival to its first token"),
                ("magnitude_request_seconds", "From a request's arrival to its end"),
            ]
        )

    def observe(self, record: AccessRecord) -> None:
        self._requests.labels(record.route, record.outcome).inc()
        if (stats := record.stats) and stats.first_token_time is not None:
            for kind in ("cached", "new", "generated", "drafted", "accepted"):
                self._tokens.labels(stats.model, kind).inc(getattr(stats, kind))
            self._first_token.labels(stats.model).observe(stats.first_token_time - record.started)
            self._duration.labels(stats.model).observe(time.monotonic() - record.started)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("magnitude_open_requests", "Open requests", self._open_requests())
        stats = {served.model.name: served.core.stats() for served in self._loaded()}
        for field, (name, text) in _ENGINE_GAUGES.items():
            gauge = GaugeMetricFamily(f"magnitude_{name}", text, labels=["model"])
            for model, figures in stats.items():
                gauge.add_metric([model], getattr(figures, field))
            yield gauge
        for field, text in _ENGINE_COUNTERS.items():
            counter = CounterMetricFamily(f"magnitude_{field}", text, labels=["model"])
            for model, figures in stats.items():
                counter.add_metric([model], getattr(figures, field))
            yield counter

    async def respond(self, request: Request) -> Response:
        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type="text/plain; version=0.0.4")
