"""The changes that one could make to objects so that a pod might run. Whether one helps is for the engine to say.

An edit's size ranks it among others: asking for a tenth less is 0.1, and giving up a constraint about a half.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from aliquot.manifests import claim_objects, groups, hami_asks, kai_fractions, kinds, mig, native, objects, team_objects
from aliquot.manifests.kinds import Ref
from aliquot.manifests.nvidia import GPU
from aliquot.manifests.offline.inputs import Inputs
from aliquot.manifests.queues import write_bound
from aliquot.manifests.values import Malformed, amount, decimal
from aliquot.model.filters import Taint
from aliquot.model.nodes import CPU, MEMORY
from aliquot.model.queues import Resource

_WISHES = (
    *(f"nvidia.com/{key}" for key in ("use-gputype", "nouse-gputype", "use-gpuuuid", "nouse-gpuuuid", "numa-bind")),
    *(hami_asks.MODE, "hami.io/gpu-scheduler-policy", "hami.io/remote-server"),
)
_IN_MIB = (hami_asks.MEMORY, hami_asks.REMOTE_MEMORY)
_NOT_AMOUNTS = (native.SLOT, "nvidia.com/priority")
_CONSTRAINT = 0.45


class Edit(NamedTuple):
    action: str
    text: str
    size: float
    refs: Sequence[Ref]
    apply: Callable[[Any], object]  # changes a copy of each object in place


class Dial(NamedTuple):
    """A number that may be turned down from `now`, as far as 1."""

    now: int
    at: Callable[[int], Edit]


def _dial(
    now: int, what: str, refs: Sequence[Ref], show: Callable[[int], str], put: Callable[[Any, str], object]
) -> Dial:
    def at(value: int) -> Edit:
        text = f"lower {what} from {show(now)} to {show(value)}"
        return Edit("lower", text, 1 - value / now, refs, lambda item: put(item, show(value)))

    return Dial(now, at)


def pod_dials(pod: objects.Pod, refs: Sequence[Ref], largest_card_mib: int) -> Iterator[Dial]:
    containers = [*pod.spec.init_containers, *pod.spec.containers]
    for container in containers:
        resources = container.resources
        written, where = resources.limits | resources.requests, f" in {container.name}" * (len(containers) > 1)
        for resource, value in written.items():
            try:
                now = amount(resource, value)
            except Malformed:
                continue
            show: Callable[[int], str] = str
            if resource == CPU:
                show = _millicores
            elif resource in (MEMORY, "ephemeral-storage"):
                now, show = now >> 20, "{}Mi".format
            elif resource in _IN_MIB:
                now = hami_asks.as_mib(now)
            if resource not in _NOT_AMOUNTS:
                yield _dial(now, resource + where, refs, show, partial(_ask, container.name, resource))
        if GPU in written and not written.keys() & {hami_asks.MEMORY, hami_asks.PERCENTAGE}:
            yield Dial(largest_card_mib, partial(_slice, container.name, where, refs, largest_card_mib))
    for key, unit in ((kai_fractions.FRACTION, 100), (kai_fractions.MEMORY, 1), (kai_fractions.DEVICES, 1)):
        if number := decimal(pod.metadata.annotations.get(key, "")):
            yield _dial(int(number * unit), key, refs, str if unit == 1 else _hundredths, partial(_annotate, key))


def pod_switches(pod: objects.Pod, refs: Sequence[Ref], profiles: Sequence[str]) -> Iterator[Edit]:
    """`profiles` are those of the cluster's MIG instances, largest first."""
    spec = pod.spec

    def drop(what: str, apply: Callable[[Any], object]) -> Edit:
        return Edit("drop", f"remove {what}", _CONSTRAINT, refs, apply)

    if spec.scheduling_gates:
        gates = ", ".join(gate.name for gate in spec.scheduling_gates)
        yield drop(f"its scheduling gates: {gates}", lambda pod: pod.spec.scheduling_gates.clear())._replace(size=0)
    for key, value in spec.node_selector.items():
        yield drop(f"{key}={value} from its node selector", partial(_unselect, key))
    for field in ("node_affinity", "pod_affinity", "pod_anti_affinity"):
        if getattr(spec.affinity, field, None):
            yield drop(f"its {field.replace('_', ' ').replace('anti ', 'anti-')}", partial(_without_affinity, field))
    if spec.topology_spread_constraints:
        yield drop("its topology spread constraints", lambda pod: pod.spec.topology_spread_constraints.clear())
    for key in (key for key in _WISHES if key in pod.metadata.annotations):
        yield drop(f"its annotation {key}", partial(_annotate, key, text=None))
    for container in (*spec.init_containers, *spec.containers):
        written = container.resources.limits | container.resources.requests
        for name in (name for name in written if "/" in name and not name.startswith(("nvidia.com/", "aliquot.io/"))):
            yield drop(f"its request for {name}", partial(_ask, container.name, name, text="0"))
        for old in (name for name in written if name.startswith(mig.PREFIX)):
            for rank, new in enumerate(name for name in (mig.PREFIX + each for each in profiles) if name != old):
                text = f"ask for {new} in place of {old}"
                yield Edit("profile", text, _CONSTRAINT + rank / 100, refs, partial(_swap, container.name, old, new))


def add_slots(refs: Sequence[Ref], containers: Sequence[str]) -> Edit:
    text = f"add `{native.SLOT}: 1` to the limits of {', '.join(containers)}, as the webhook would"

    def apply(pod: objects.Pod) -> None:
        for name in containers:
            _ask(name, native.SLOT, pod, "1")

    return Edit("add-slot", text, 0, refs, apply)


def tolerate(refs: Sequence[Ref], taints: Sequence[Taint]) -> Edit:
    added = [objects.Toleration(taint.key, "Equal", taint.value, taint.effect) for taint in taints]
    text = f"tolerate {' and '.join(map(str, taints))}"
    return Edit("tolerate", text, _CONSTRAINT, refs, lambda pod: pod.spec.tolerations.extend(added))


def make_preemptible(refs: Sequence[Ref]) -> Edit:
    label = {"kai.scheduler/preemptibility": "preemptible"}
    text = "let it be preempted, with the label kai.scheduler/preemptibility=preemptible"
    return Edit("preemptible", text, _CONSTRAINT, refs, lambda pod: pod.metadata.labels.update(label))


def raise_priority(inputs: Inputs, refs: Sequence[Ref], least: int) -> Edit:
    classes = (found.object for _, found in inputs.of(kinds.PRIORITY_CLASS))
    higher = [
        (each.value, each.metadata.name)
        for each in classes
        if isinstance(each, objects.PriorityClass) and each.value >= least
        if not each.metadata.name.startswith("system-")
    ]
    value, name = min(higher, default=(least, ""))

    def apply(pod: objects.Pod) -> None:
        pod.spec.priority, pod.spec.priority_class_name = value, name

    text = f"give it the PriorityClass {name} ({value})" if name else f"give it a new PriorityClass, of value {value}"
    return Edit("priority", text, 0.8, refs, apply)


def uncordon(node: str) -> Edit:
    refs = [Ref(kinds.NODE, "", node)]
    return Edit("uncordon", f"uncordon {node}", 0.35, refs, lambda node: setattr(node.spec, "unschedulable", False))


def release(ref: Ref) -> Edit:
    text = f"delete the claim {ref.namespace}/{ref.name}, which has devices and no running pod"
    return Edit("release", text, 0.4, [ref], lambda claim: setattr(claim, "status", claim_objects.ClaimStatus()))


def claim_changes(inputs: Inputs, refs: Sequence[Ref]) -> Iterator[Edit | Dial]:
    """For claims that are alike and not allocated."""
    claim = found.object if (found := inputs.get(refs[0])) else None
    if not isinstance(claim, claim_objects.ResourceClaim) or claim.status.allocation:
        return
    if claim.spec.devices.constraints:
        text = f"remove the constraints of the claim {refs[0].name}"
        yield Edit("drop", text, _CONSTRAINT, refs, lambda claim: claim.spec.devices.constraints.clear())
    for at, request in enumerate(claim.spec.devices.requests):
        name = f"{request.name} in the claim {refs[0].name}"
        if request.exactly:
            yield _dial(request.exactly.count, f"the count of {name}", refs, str, partial(_set_count, at))
        if request.exactly and request.exactly.selectors:
            yield Edit("drop", f"remove the selectors of {name}", _CONSTRAINT, refs, partial(_any_device, at))


def gang_dials(inputs: Inputs, pod: objects.Pod) -> Iterator[Dial]:
    if named := groups.named_group(pod.metadata.labels, pod.metadata.annotations):
        ref = Ref(named[0], pod.metadata.namespace, named[1])
        if (found := inputs.get(ref)) and isinstance(found.object, team_objects.PodGroup):
            yield _dial(found.object.spec.min_member or 0, f"minMember of {ref.name}", [ref], str, _set_minimum)


def raise_queue(inputs: Inputs, name: str, term: str, what: Resource | str, to: int, words: str, size: float) -> Edit:
    """`term` is `quota` or `limit`, and `what` a resource or a model."""
    ref = next(filter(inputs.get, (Ref(kind, "", name) for kind in (kinds.QUEUE, kinds.KAI_QUEUE))))
    return Edit("raise", words, size, [ref], lambda queue: write_bound(queue, term, what, to))


def raise_namespace(inputs: Inputs, namespace: str, resource: str, to: int, size: float) -> Edit:
    key = f"limits.{resource}"

    def apply(quota: team_objects.ResourceQuota) -> None:
        if key in quota.spec.hard:
            quota.spec.hard[key] = to

    refs = [ref for ref, _ in inputs.of(kinds.RESOURCE_QUOTA) if ref.namespace == namespace]
    return Edit("raise", f"raise {key} in the ResourceQuota of {namespace} to {to}", size, refs, apply)


def _slice(container: str, where: str, refs: Sequence[Ref], whole_mib: int, mib: int) -> Edit:
    text = f"ask for part of a card{where}, with {hami_asks.MEMORY}: {mib}"
    ask = partial(_ask, container, hami_asks.MEMORY, text=str(mib))
    return Edit("lower", text, 1 - 0.7 * mib / whole_mib, refs, ask)


def _resources_of(pod: objects.Pod, container: str) -> Iterator[objects.Resources]:
    return (each.resources for each in (*pod.spec.init_containers, *pod.spec.containers) if each.name == container)


def _ask(container: str, resource: str, pod: objects.Pod, text: str) -> None:
    for resources in _resources_of(pod, container):
        resources.limits[resource] = resources.requests[resource] = text


def _swap(container: str, old: str, new: str, pod: objects.Pod) -> None:
    for resources in _resources_of(pod, container):
        for amounts in (amounts for amounts in (resources.limits, resources.requests) if old in amounts):
            amounts[new] = amounts.pop(old)


def _annotate(key: str, pod: objects.Pod, text: str | None) -> None:
    pod.metadata.annotations.pop(key, None)
    if text is not None:
        pod.metadata.annotations[key] = text


def _unselect(key: str, pod: objects.Pod) -> None:
    pod.spec.node_selector.pop(key, None)


def _without_affinity(field: str, pod: objects.Pod) -> None:
    if pod.spec.affinity:
        setattr(pod.spec.affinity, field, None)


def _set_count(at: int, claim: claim_objects.ResourceClaim, text: str) -> None:
    if wish := claim.spec.devices.requests[at].exactly:
        wish.count = int(text)


def _any_device(at: int, claim: claim_objects.ResourceClaim) -> None:
    if wish := claim.spec.devices.requests[at].exactly:
        wish.selectors = []


def _set_minimum(group: team_objects.PodGroup, text: str) -> None:
    group.spec.min_member = int(text)


def _millicores(millicores: int) -> str:
    return f"{millicores}m" if millicores % 1000 else str(millicores // 1000)


def _hundredths(value: int) -> str:
    return f"{value / 100:g}"
