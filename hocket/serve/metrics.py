"""Each replica's `Stats` as Prometheus's metrics. Summed, counters would fall as replicas leave."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import choose_encoder

from hocket.api.errors import STATUSES
from hocket.outputs import Stats
from hocket.serve.replies import CLIENT_LEFT
from hocket.serve.request_log import Counts

_COUNTERS = {
    "steps": "Steps planned",
    "split_steps": "Steps that ran as two micro-batches",
    "preemptions": "Sequences that gave up their place to another",
    "draft_tokens": "Tokens that were drafted",
    "accepted_tokens": "Drafts that stood",
    "handoffs": "Sequences whose KV moved from a prefill to a decode replica",
    "migrations": "Times that a sequence outlived its replica",
    "replica_restarts": "Times that an engine replaced a replica's actors",
    "encodings": "Sources, tiles and images that went through an encoder",
    "prompt_tokens": "Prompt tokens",
    "cached_tokens": "Prompt tokens that hit the prefix cache",
    "completion_tokens": "Generated tokens",
}
_GAUGES = {
    "running": "Sequences running",
    "capacity": "Sequences that can run at once",
    "waiting": "Sequences queued",
    "kv_tokens_held": "KV tokens in use",
    "kv_tokens_capacity": "KV tokens in the pool",
    "sleeping": "The level of the engine's sleep, or 0",
    "weights_version": "The version of the weights that serves",
    "weights_pause_seconds": "For how long the last weight update held requests back",
}
_HISTOGRAMS = {
    "first_token_seconds": "Time to first token",
    "between_tokens_seconds": "Time between tokens",
    "queue_seconds": "Time until a sequence first ran",
    "request_seconds": "Time until a sequence finished",
    "prompt_length_tokens": "Prompts of the sequences that finished",
    "completion_length_tokens": "Replies of the sequences that finished",
}
# These are there from the start, since `rate` misses the first count of a series that is new.
_REASONS = dict.fromkeys(["stop", "length", "abort", "error"], 0)
_STATUSES = dict.fromkeys(map(str, sorted({200, CLIENT_LEFT, 500, *STATUSES})), 0)
_LABELS = ["model", "replica"]


@dataclass
class Readings:
    """By model and replica. A gateway's replica has requests, and no engine."""

    up: dict[str, bool] = field(default_factory=dict)
    engines: dict[tuple[str, str], Stats] = field(default_factory=dict)
    requests: dict[tuple[str, str], dict[str, int]] = field(default_factory=dict)

    def add_engine(self, model: str, replica: str, stats: Stats) -> None:
        self.engines[model, replica] = stats
        self.requests[model, replica] = stats.requests

    def add_requests(self, replica: str, counts: Counts) -> None:
        for model, by_status in counts.items():
            self.requests[model, replica] = by_status

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("hocket_up", "Whether the model can take requests", labels=["model"])
        for model, is_up in self.up.items():
            up.add_metric([model], is_up)
        yield up
        yield _counted("requests", "HTTP requests", "status", _STATUSES, self.requests)
        finished = {labels: stats.finished for labels, stats in self.engines.items()}
        yield _counted("finished", "Sequences that have ended", "reason", _REASONS, finished)
        for kind, names in (CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES):
            for name, about in names.items():
                family = kind(f"hocket_{name}", about, labels=_LABELS)
                for labels, stats in self.engines.items():
                    # Prometheus keeps the ending "_total" for counters.
                    family.add_metric(labels, stats[name.replace("_capacity", "_total")])
                yield family
        yield from itertools.starmap(self._histogram, _HISTOGRAMS.items())

    def _histogram(self, name: str, about: str) -> Metric:
        family = HistogramMetricFamily(f"hocket_{name}", about, labels=_LABELS)
        for labels, stats in self.engines.items():
            histogram = stats[name.rpartition("_")[0]]
            bounds = [*(str(float(bound)) for bound in histogram.BOUNDS), "+Inf"]
            buckets = zip(bounds, itertools.accumulate(histogram.counts), strict=True)
            family.add_metric(labels, list(buckets), histogram.total)
        return family


def _counted(
    name: str,
    about: str,
    label: str,
    zeros: dict[str, int],
    counts: dict[tuple[str, str], dict[str, int]],
) -> Metric:
    family = CounterMetricFamily(f"hocket_{name}", about, labels=[*_LABELS, label])
    for labels, by_value in counts.items():
        for value, count in (zeros | by_value).items():
            family.add_metric([*labels, value], count)
    return family


def exposition(readings: Readings, accept: str) -> tuple[bytes, str]:
    """In the format that the scraper asks for, and its media type."""
    encode, media_type = choose_encoder(accept)
    return encode(readings), media_type
