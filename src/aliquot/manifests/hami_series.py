"""HAMi's Prometheus series, under their current and legacy names, so that its dashboards keep working.

All are gauges. A name that ends in `_ratio` runs from 0 to 100, as in HAMi.
"""

import platform
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

_ZONE = {"zone": "vGPU"}
_LEGACY_LABELS = {
    "node": "nodeid",
    "device_index": "deviceidx",
    "device_uuid": "deviceuuid",
    "device_type": "devicetype",
    "namespace": "podnamespace",
    "pod": "podname",
    "container": "ctrname",
    "vdevice_index": "vdeviceid",
}

Labels = Mapping[str, str]


class Series(NamedTuple):
    name: str
    legacy_name: str | None
    meaning: str


class HamiSeries:
    """The samples of one scrape."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, series: Series, labels: Labels, value: float | None, legacy_labels: Labels | None = None) -> None:
        """A value of None adds nothing. The legacy labels default to `as_legacy(labels)`."""
        if value is not None:
            self._add(series.name, series.meaning, labels, value)
            if series.legacy_name:
                self._add(series.legacy_name, series.meaning, legacy_labels or as_legacy(labels), value)

    def families(self) -> Iterator[Metric]:
        yield from self._families.values()
        yield _build_info()

    def _add(self, name: str, meaning: str, labels: Labels, value: float) -> None:
        if name not in self._families:
            self._families[name] = GaugeMetricFamily(name, meaning)
        self._families[name].add_sample(name, {**labels, **_ZONE}, value)


def as_legacy(labels: Labels) -> dict[str, str]:
    return {_LEGACY_LABELS.get(key, key): value for key, value in labels.items()}


def card_labels(node: str, index: int, uuid: str, device_type: str) -> dict[str, str]:
    return {"node": node, "device_index": str(index), "device_uuid": uuid, "device_type": device_type}


@cache
def _build_info() -> Metric:
    family = GaugeMetricFamily("hami_build_info", "Always 1. The version is Aliquot's.")
    labels = {
        "version": f"aliquot-{version('aliquot')}",
        "revision": "",
        "build_date": "",
        "go_version": "",
        "compiler": platform.python_implementation(),
        "platform": f"{platform.system().lower()}/{platform.machine()}",
    }
    family.add_sample(family.name, labels, 1)
    return family
