"""HAMi's Prometheus series, under their current and legacy names, so that its dashboards keep working.

All are gauges. A name that ends in `_ratio` runs from 0 to 100, as in HAMi.
"""

import platform
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import NamedTuple, TypeVar

from aliquot.manifests.metrics.exposition import Columns, Exposition, Values
from aliquot.model.cards import Card

_ZONE = {"zone": "vGPU"}
_LEGACY_LABELS = {
    "node": "nodeid",
    "device_index": "deviceidx",
    "device_uuid": "deviceuuid",
    "device_type": "devicetype",
    "device_cores": "devicecores",
    "device_memory_limit": "devicememorylimit",
    "namespace": "podnamespace",
    "pod": "podname",
    "container": "ctrname",
    "container_index": "containeridx",
    "vdevice_index": "vdeviceid",
}

Labels = Mapping[str, str]
T = TypeVar("T")


class Series(NamedTuple):
    name: str | None
    legacy_name: str | None
    meaning: str

    def add(self, page: Exposition, labels: Labels, value: float | None, legacy_labels: Labels | None = None) -> None:
        """Add a sample under both names. The legacy labels default to `as_legacy(labels)`."""
        if self.name:
            page.add(self.name, self.meaning, {**labels, **_ZONE}, value)
        if self.legacy_name:
            page.add(self.legacy_name, self.meaning, {**(legacy_labels or as_legacy(labels)), **_ZONE}, value)

    def add_all(self, page: Exposition, labels: Columns, samples: Values, legacy_labels: Columns | None = None) -> None:
        """`add`, for each row of the columns."""
        if self.name:
            page.add_all(self.name, self.meaning, {**labels, **_ZONE}, samples)
        if self.legacy_name:
            page.add_all(self.legacy_name, self.meaning, {**(legacy_labels or as_legacy(labels)), **_ZONE}, samples)


def as_legacy(labels: Mapping[str, T]) -> dict[str, T]:
    return {_LEGACY_LABELS.get(key, key): value for key, value in labels.items()}


def without(labels: Mapping[str, T], key: str) -> dict[str, T]:
    return {other: value for other, value in labels.items() if other != key}


def card_labels(node: str, card: Card, device_type: str) -> dict[str, str]:
    return {"node": node, "device_index": str(card.index), "device_uuid": device_uuid(card), "device_type": device_type}


def device_uuid(card: Card) -> str:
    """The UUID by which HAMi shows a card. For a MIG instance it is the parent's."""
    return card.parent or card.uuid or ""


def instance_labels(instance: Card) -> dict[str, str]:
    site = instance.site
    return {
        "mig_uuid": instance.uuid or "",
        "profile": instance.profile,
        "gpu_instance_id": str(site.gpu_instance) if site else "",
        "compute_instance_id": str(site.compute_instance) if site else "",
    }


def add_build_info(page: Exposition) -> None:
    page.add("hami_build_info", "Always 1. The version is Aliquot's.", _build(), 1)


@cache
def _build() -> Labels:
    return {
        "version": f"aliquot-{version('aliquot')}",
        "revision": "",
        "build_date": "",
        "go_version": "",
        "compiler": platform.python_implementation(),
        "platform": f"{platform.system().lower()}/{platform.machine()}",
    }
