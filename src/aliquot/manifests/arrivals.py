"""What becomes of a pod as it is created: whether it is a GPU pod, what is wrong with it, and how it is changed."""

import copy
from typing import NamedTuple

from aliquot.manifests import kai_fractions, native, objects, records
from aliquot.manifests.lenient import convert
from aliquot.manifests.lupine_client import Json, put, with_remote_client
from aliquot.manifests.pods import read_pod, slotless_containers
from aliquot.manifests.values import Malformed
from aliquot.model.pods import Pod

# With the value `ignore`, on a pod or its namespace.
OPT_OUT_LABELS = ("aliquot.io/webhook", "hami.io/webhook")
OPT_OUT = "ignore"

# Most CUDA images set it to `all`, which NVIDIA's runtime honours whatever the pod asked for.
_NO_CARDS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}


class Arrival(NamedTuple):
    pod: Json
    is_routed: bool = False
    warnings: tuple[str, ...] = ()


def admit(document: Json, names: frozenset[str], image: str, *, hide_everywhere: bool = False) -> Arrival:
    """`names` are the schedulers whose GPU pods are taken. Doing it twice changes nothing more. Raises Malformed."""
    changed = copy.deepcopy(document)
    _strip_records(changed.get("metadata") or {})
    source, unreadable = convert(changed, objects.Pod)
    meta = source.metadata
    if any(meta.labels.get(label) == OPT_OUT for label in OPT_OUT_LABELS):
        return Arrival(document)
    if (source.spec.scheduler_name or native.DEFAULT_SCHEDULER) not in names:
        return Arrival(document)
    problems = [unreadable] if unreadable else []
    pod = read_pod(source, problems, as_if_installed=True)
    if not (pod.askers or pod.remote_askers or source.spec.resource_claims or kai_fractions.is_asked(meta.annotations)):
        return Arrival(_with_cards_hidden(changed, pod) if hide_everywhere else document)
    if problems:
        raise Malformed("; ".join(problems[:5]))
    changed = _with_cards_hidden(with_remote_client(changed, image), pod)
    changed["spec"]["schedulerName"] = native.SCHEDULER_NAME
    slotless = slotless_containers(source)
    for container in _containers(changed):
        if container["name"] in slotless:
            resources = container["resources"] = container.get("resources") or {}
            for side in ("limits", "requests"):
                resources[side] = (resources.get(side) or {}) | {native.SLOT: "1"}
    return Arrival(changed, is_routed=True, warnings=_warnings(changed))


def _containers(document: Json) -> list[Json]:
    return [*(document["spec"].get("initContainers") or ()), *document["spec"]["containers"]]


def _with_cards_hidden(document: Json, pod: Pod) -> Json:
    for container in _containers(document):
        if container["name"] not in pod.askers and not (container.get("resources") or {}).get("claims"):
            put(container, "env", dict(_NO_CARDS))
    return document


def _strip_records(meta: Json) -> None:
    for field, is_record in (("annotations", records.ALL.__contains__), ("labels", kai_fractions.is_group_label)):
        if meta.get(field):
            meta[field] = {key: value for key, value in meta[field].items() if not is_record(key)}


def _warnings(document: Json) -> tuple[str, ...]:
    privileged = (c["name"] for c in _containers(document) if (c.get("securityContext") or {}).get("privileged"))
    return tuple(f"container {name} is privileged, so it can reach every card of its node" for name in privileged)
