"""A Prometheus histogram that is cheap enough to observe at every token."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class Histogram(Collector):
    """For one thread. prometheus_client's own takes two locks and scans its buckets each time."""

    def __init__(
        self, name: str, summary: str, labels: dict[str, str], buckets: Sequence[float]
    ) -> None:
        self._name, self._summary, self._labels = name, summary, labels
        self._bounds = [*map(float, buckets), float("inf")]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._summary, labels=list(self._labels))
        buckets = zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True)
        family.add_metric(list(self._labels.values()), list(buckets), self._sum)
        yield family
