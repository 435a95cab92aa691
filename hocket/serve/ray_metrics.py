"""Copies a replica's metrics into Ray's own, which puts `ray_` before their names."""

from ray.util.metrics import Gauge

from hocket.serve.metrics import Readings


class RayMetrics:
    """Every series is a gauge there.

    Ray's counter cannot begin at zero, so a `rate` would miss a first restart. Its histogram would
    cost a call for every token.
    """

    def __init__(self) -> None:
        self._gauges: dict[str, Gauge] = {}

    def export(self, readings: Readings) -> None:
        for family in readings.collect():
            for sample in family.samples:
                if sample.name not in self._gauges:
                    tags = tuple(sample.labels)
                    self._gauges[sample.name] = Gauge(sample.name, family.documentation, tags)
                self._gauges[sample.name].set(float(sample.value), sample.labels)
