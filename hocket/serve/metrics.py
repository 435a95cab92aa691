"""Each replica's `Stats` in Prometheus's format. Summed, counters would fall as replicas leave."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from hocket.outputs import Histogram, Stats

_COUNTERS = {
    "steps": "Steps planned",
    "split_steps": "Steps that ran as two micro-batches",
    "preemptions": "Sequences that gave up their KV to an older one",
    "draft_tokens": "Tokens that were drafted",
    "accepted_tokens": "Drafts that stood",
    "handoffs": "Sequences whose KV moved from a prefill to a decode replica",
    "migrations": "Times that a sequence outlived its replica",
    "encodings": "Sources, tiles and images that went through an encoder",
    "prompt_tokens": "Prompt tokens",
    "cached_tokens": "Prompt tokens that hit the prefix cache",
    "completion_tokens": "Generated tokens",
}
_GAUGES = {
    "running": "Sequences running",
    "waiting": "Sequences queued",
    "kv_tokens_held": "KV tokens in use",
    "kv_tokens_capacity": "KV tokens in the pool",
    "weights_version": "The version of the weights that serves",
    "weights_pause_seconds": "For how long the last weight update held requests back",
}
_HISTOGRAMS = {"first_token": "Time to first token", "between_tokens": "Time between tokens"}


@dataclass(frozen=True)
class _Collector:
    replicas: dict[str, Stats]

    def collect(self) -> Iterator[Metric]:
        for kind, names in (CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES):
            for name, about in names.items():
                family = kind(f"hocket_{name}", about, labels=["replica"])
                for replica, stats in self.replicas.items():
                    # Prometheus keeps the ending "_total" for counters.
                    family.add_metric([replica], stats[name.replace("_capacity", "_total")])
                yield family
        for name, about in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"hocket_{name}_seconds", about, labels=["replica"])
            for replica, stats in self.replicas.items():
                bounds = [*map(str, Histogram.BOUNDS), "+Inf"]
                buckets = zip(bounds, itertools.accumulate(stats[name].counts), strict=True)
                histogram.add_metric([replica], list(buckets), stats[name].total)
            yield histogram


def exposition(replicas: dict[str, Stats]) -> bytes:
    return generate_latest(_Collector(replicas))
