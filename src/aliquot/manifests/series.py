"""One scrape's worth of Prometheus samples, made afresh so that a series ends when its subject does."""

from collections.abc import Iterable, Mapping

from prometheus_client.core import Metric
from prometheus_client.registry import Collector


class Page(Collector):
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, name: str, meaning: str, labels: Mapping[str, str], value: float | None) -> None:
        """A value of None adds nothing. A name that ends in `_total` is a counter, and any other a gauge."""
        if value is None:
            return
        if name not in self._families:
            kind = "counter" if name.endswith("_total") else "gauge"
            self._families[name] = Metric(name.removesuffix("_total"), meaning, kind)
        self._families[name].add_sample(name, dict(labels), value)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()
