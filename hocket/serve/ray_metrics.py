"""Copies a replica's metrics into Ray's own, which puts `ray_` before their names."""

from prometheus_client.samples import Sample
from ray.util.metrics import Counter, Gauge

from hocket.serve.metrics import Readings


class RayMetrics:
    """A histogram's series are gauges there. Ray's own would cost a call for every token."""

    def __init__(self) -> None:
        self._metrics: dict[str, Counter | Gauge] = {}
        self._counted: dict[tuple[str, ...], float] = {}

    def export(self, readings: Readings) -> None:
        for family in readings.collect():
            kind = Counter if family.type == "counter" else Gauge
            for sample in family.samples:
                if sample.name not in self._metrics:
                    tags = tuple(sample.labels)
                    self._metrics[sample.name] = kind(sample.name, family.documentation, tags)
                self._record(self._metrics[sample.name], sample)

    def _record(self, metric: Counter | Gauge, sample: Sample) -> None:
        if isinstance(metric, Gauge):
            metric.set(float(sample.value), sample.labels)
            return
        series = sample.name, *sample.labels.values()
        before = self._counted.get(series, 0)
        self._counted[series] = sample.value
        # A count falls only when a new engine has begun at zero.
        if growth := sample.value - before if sample.value >= before else sample.value:
            metric.inc(growth, sample.labels)
