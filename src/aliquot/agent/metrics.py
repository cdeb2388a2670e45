"""The agent's Prometheus series. docs/metrics.md describes them."""

from collections.abc import Iterator, Mapping, Sequence

from aliquot.agent.grant_check import Cause
from aliquot.agent.hardware import Readings
from aliquot.agent.pods import NodePod
from aliquot.agent.status.enforcement import Violation
from aliquot.agent.usage.meter import CardReading, ShareReading
from aliquot.manifests.metrics import hami as hami_series
from aliquot.manifests.metrics import hami_monitor
from aliquot.manifests.metrics.exposition import Exposition
from aliquot.model.cards import ALL_CORES, CardMode

Stops = Mapping[tuple[str, ...], int]  # by NAMESPACE/POD, container and card

_MEANINGS = {
    "container_gpu_memory_used_bytes": "Memory that the container's processes hold on the card.",
    "container_gpu_memory_limit_bytes": "Memory that the container was granted on the card.",
    "container_gpu_memory_ceiling_bytes": "Memory that an elastic container may hold with what it borrows.",
    "container_gpu_memory_borrowed_bytes": "Memory that an elastic container holds past its grant.",
    "container_gpu_memory_waits_total": "Allocations inside the grant that waited for lent memory.",
    "container_gpu_memory_wait_seconds_total": "Time that allocations inside the grant waited for lent memory.",
    "container_gpu_memory_failed_waits_total": "Allocations inside the grant for which lent memory came too late.",
    "container_gpu_borrower_stops_total": "Times that the container was stopped to take back what it had borrowed.",
    "container_gpu_memory_untracked_bytes": "What the driver shows for the container, less what the shim counts.",
    "container_gpu_memory_refusals_total": "Allocations that the shim refused.",
    "container_gpu_memory_driver_refusals_total": "Allocations inside the grant for which the card had no memory.",
    "container_gpu_memory_overruns_total": "Allocations past the grant that were let through, under report-only.",
    "container_gpu_utilization_ratio": "Compute used, summed over the container's processes.",
    "container_gpu_idle_seconds": "Time since the container's last kernel on the card if it is idle there, else 0.",
    "container_gpu_compute_limit_ratio": "Compute that the container was granted, where it has a limit.",
    "container_gpu_compute_limit_enforced": "1 if the container is held to its compute limit.",
    "gpu_memory_size_bytes": "The card's memory, less the driver's reserve.",
    "gpu_memory_used_bytes": "Memory in use on the card, less the driver's reserve.",
    "gpu_memory_outside_bytes": "Memory held by processes outside Kubernetes, or in pods that asked for no GPU.",
    "gpu_utilization_ratio": "Part of the time in which the card runs a kernel.",
    "gpu_healthy": "1 while the card takes new containers.",
    "gpu_limit_not_enforced": "1 while a container uses the card beyond its grant, or with no limit.",
    "gpu_mig_instance_info": "1 for each MIG instance, with its parent card and its profile.",
    "gpu_xid_errors_total": "Xids that the driver reported.",
    "gpu_granted_seconds_total": "Card-seconds granted.",
    "gpu_used_seconds_total": "Card-seconds of compute used.",
    "agent_refused_starts_total": "Times that the agent did not let a container start.",
}


def make_page(
    node: str,
    readings: Readings,
    refusals: Mapping[Cause, int],
    violations: Sequence[tuple[NodePod, Violation]],
    stops: Stops,
    *,
    hami: bool,
) -> Exposition:
    page = Exposition()
    not_enforced = (("gpu_limit_not_enforced", _violation_labels(*each), 1) for each in violations)
    for name, labels, value in (*_figures(node, readings, refusals), *_stops(readings, stops), *not_enforced):
        page.add(f"aliquot_{name}", _MEANINGS[name], labels, value)
    if hami:
        hami_series.add_build_info(page)
        for card, used_bytes, _, load in readings.cards:
            if not card.parent:
                hami_monitor.add_card(
                    page, node, card, used_bytes=used_bytes, busy=load.busy, memory_busy=load.memory_busy
                )
        for share in readings.shares:
            _add_hami_share(page, share)
    return page


def _figures(
    node: str, readings: Readings, refusals: Mapping[Cause, int]
) -> Iterator[tuple[str, dict[str, str], float | None]]:
    for card in readings.cards:
        labels = {"node": node, "uuid": card.card.uuid or "", "model": card.card.model}
        yield from ((f"gpu_{name}", labels, value) for name, value in _card_figures(card))
        if parent := card.card.parent:
            yield "gpu_mig_instance_info", labels | {"parent": parent, "profile": card.card.profile}, 1
    for share in readings.shares:
        container, uuid = share.container, share.use.uuid or ""
        labels = {"namespace": container.namespace, "pod": container.pod, "container": container.name, "uuid": uuid}
        yield from ((f"container_gpu_{name}", labels, value) for name, value in _container_figures(share))
    for (uuid, code), times in readings.xids.items():
        yield "gpu_xid_errors_total", {"node": node, "uuid": uuid, "xid": str(code)}, times
    for name, totals in (("granted", readings.granted_seconds), ("used", readings.used_seconds)):
        for account, seconds in totals.items():
            yield f"gpu_{name}_seconds_total", account._asdict(), round(seconds, 3)
    for cause, times in refusals.items():
        yield "agent_refused_starts_total", {"reason": cause.value}, times


def _stops(readings: Readings, stops: Stops) -> Iterator[tuple[str, dict[str, str], int]]:
    """A count begins at 0, so that the first stop is a rise, and stays while the container is down."""
    containers = [share.container for share in readings.shares]
    running: Stops = {
        (f"{each.namespace}/{each.pod}", each.name, uuid): 0 for each in containers for uuid in each.ceilings
    }
    for (key, container, uuid), times in {**running, **stops}.items():
        namespace, _, pod = key.partition("/")
        labels = {"namespace": namespace, "pod": pod, "container": container, "uuid": uuid}
        yield "container_gpu_borrower_stops_total", labels, times


def _violation_labels(pod: NodePod, violation: Violation) -> dict[str, str]:
    reason, _, container, uuid = violation
    return {"namespace": pod.namespace, "pod": pod.name, "container": container, "uuid": uuid, "reason": reason.value}


def _card_figures(reading: CardReading) -> Iterator[tuple[str, float | None]]:
    yield "healthy", reading.card.healthy
    if reading.card.mode is CardMode.DIVIDED:  # its instances have the rest, which a sum must not count twice
        return
    yield "memory_size_bytes", reading.card.memory_mib << 20 or None
    yield "memory_used_bytes", reading.used_bytes
    yield "memory_outside_bytes", reading.outside_bytes
    yield "utilization_ratio", reading.load.busy


def _container_figures(reading: ShareReading) -> Iterator[tuple[str, float | None]]:
    container, share, usage = reading.container, reading.use.share, reading.usage
    yield "memory_used_bytes", reading.used_bytes
    yield "memory_limit_bytes", share.memory_mib << 20 or None
    yield "memory_untracked_bytes", reading.untracked_bytes
    yield "utilization_ratio", None if reading.busy is None else round(reading.busy, 4)
    yield "idle_seconds", None if reading.idle_seconds is None else int(reading.idle_seconds)
    if ceiling_mib := container.ceilings.get(reading.use.uuid or ""):
        yield "memory_ceiling_bytes", ceiling_mib << 20
        if reading.used_bytes is not None:
            yield "memory_borrowed_bytes", max(reading.used_bytes - (share.memory_mib << 20), 0)
    if (waits := reading.waits) and (ceiling_mib or waits.count):
        yield "memory_waits_total", waits.count
        yield "memory_wait_seconds_total", round(waits.seconds, 3)
        yield "memory_failed_waits_total", waits.failed
    if usage:
        yield "memory_refusals_total", usage.refusals
        yield "memory_driver_refusals_total", usage.driver_refusals
        yield "memory_overruns_total", usage.overruns
    if 0 < share.cores < ALL_CORES:
        yield "compute_limit_ratio", share.cores / ALL_CORES
        if container.files:
            # Work with no launch counted means that the container does not run under the shim.
            paced = usage is not None and reading.busy is not None and bool(usage.launches or not reading.busy)
            yield "compute_limit_enforced", paced and not container.report_only


def _add_hami_share(page: Exposition, reading: ShareReading) -> None:
    container, usage, parts = reading.container, reading.usage, None
    if usage and reading.untracked_bytes is not None:
        buffers = usage.used_bytes - usage.context_bytes
        parts = hami_monitor.Parts(usage.context_bytes, max(reading.untracked_bytes, 0), buffers)
    instance = reading.card if reading.card and reading.card.parent else None
    uuid = hami_series.device_uuid(instance) if instance else reading.use.uuid or ""
    hami_monitor.add_container(
        page,
        (container.namespace, container.pod, container.name, reading.position, uuid),
        instance=instance,
        limit_bytes=reading.use.share.memory_mib << 20,
        used_bytes=reading.used_bytes,
        parts=parts,
        busy=reading.busy,
        idle_seconds=reading.since_kernel_seconds,
    )
