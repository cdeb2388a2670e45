"""Notices a node autoscaler, and names each setting, its own or Aliquot's, that keeps the two from working together."""

import time
from collections.abc import AsyncIterator, Iterator

from aliquot.cluster.live.autoscalers import STATUS_CONFIG_MAP, Autoscaler, detect_autoscalers
from aliquot.doctor import karpenter
from aliquot.doctor.findings import Finding, failed, listed, ok, warning
from aliquot.doctor.survey import Pod, Survey, list_objects
from aliquot.kube import watch
from aliquot.kube.api import Api
from aliquot.manifests.api import corev1
from aliquot.manifests.dialects import native, nvidia
from aliquot.manifests.dialects.native import AGENT_LABEL
from aliquot.manifests.readers import placeholders
from aliquot.manifests.readers.node_pools import POOL_LABEL
from aliquot.model.nodes import INSTANCE_TYPE
from aliquot.model.selectors import WHOLE_NUMBER

_PRIORITY_CLASSES = watch.Collection("/apis/scheduling.k8s.io/v1/priorityclasses")
_KUBECTL = ("kubectl-label", "kubectl-edit", "kubectl-patch")  # as field managers


class _PriorityClass(corev1.Object):
    value: int = 0
    global_default: bool = False


async def autoscalers(api: Api, survey: Survey) -> AsyncIterator[Finding]:
    detected = await detect_autoscalers(api, time.time())
    programs = [pod for pod in survey.pods if pod.status.phase == "Running" and _is_cluster_autoscaler(pod)]
    mode = (survey.scheduler_flag("--demand") or ["auto"])[-1]
    if not (detected or programs or mode == "on"):
        yield ok("no node autoscaler was found")
        return
    findings = [*_detection(detected, programs, mode), *_node_shapes(survey)]
    if mode != "off":
        findings += await _namespace(api, survey)
    if Autoscaler.KARPENTER in detected:
        findings += await karpenter.settings(api, survey)
    if Autoscaler.CLUSTER_AUTOSCALER in detected or programs:
        classes = await list_objects(api, _PRIORITY_CLASSES, _PriorityClass)
        priority = min((each.value for each in classes if each.global_default), default=0)
        findings += [finding for pod in programs for finding in _flags(pod, priority)]
        findings += _node_groups(survey)
    for name, evidence in detected.items():
        is_hidden = name is Autoscaler.CLUSTER_AUTOSCALER and not programs
        unchecked = "; it has no pod here, so its flags are not checked" if is_hidden else ""
        yield ok(f"found {name}, by {evidence}{unchecked}")
    for finding in dict.fromkeys(findings):  # replicas have the same flags
        yield finding
    if not (detected or findings):
        yield ok("placeholders are on, by --demand=on")


def _is_cluster_autoscaler(pod: Pod) -> bool:
    names = (each.image.rpartition("/")[2] for each in pod.spec.containers)
    return any(name.startswith("cluster-autoscaler") and "operator" not in name for name in names)


def _detection(detected: dict[Autoscaler, str], programs: list[Pod], mode: str) -> Iterator[Finding]:
    loss = "no node is added for a slice, or when every card is taken"
    if mode == "off":
        yield warning(f"placeholders are off, so {loss}; set the chart's demand.mode to auto")
    elif mode == "auto" and not detected:
        yield failed(
            f"Cluster Autoscaler runs as {listed(pod.key for pod in programs)}, but keeps no ConfigMap "
            f"{STATUS_CONFIG_MAP} up to date. The scheduler does not notice it, so {loss}; "
            "set the chart's demand.mode to on"
        )


async def _namespace(api: Api, survey: Survey) -> list[Finding]:
    name = (survey.scheduler_flag("--demand-namespace") or [placeholders.NAMESPACE])[-1]
    found = await list_objects(api, watch.Collection("/api/v1/namespaces", f"metadata.name={name}"), corev1.Object)
    if any(not each.metadata.deletion_timestamp for each in found):
        return []
    missing = f"the placeholders' namespace, {name}, does not exist"
    if survey.own("scheduler"):
        return [failed(f"{missing}, so no node is asked for; upgrade the chart")]
    return [warning(f"{missing}; a scheduler that runs without the chart must be allowed to create it")]


def _node_shapes(survey: Survey) -> Iterator[Finding]:
    nodes = [node for node in survey.nodes if node.offers(nvidia.GPU) or node.offers(native.SLOT)]
    if not (nodes or survey.scheduler_flag("--node-shape")):
        yield warning(
            "there is no GPU node to learn from, so the first one is asked for without knowing its cards; "
            "describe the node types in the chart's demand.nodeShapes"
        )
    if untyped := [node.metadata.name for node in nodes if INSTANCE_TYPE not in node.metadata.labels]:
        yield warning(
            f"placeholders tell node types apart by the label {INSTANCE_TYPE}; it is not on {listed(untyped)}"
        )


def _flags(pod: Pod, priority: int) -> Iterator[Finding]:
    """Check Cluster Autoscaler's flags. `priority` is that of a placeholder."""

    def names(flag: str) -> set[str]:
        return {name for value in pod.flag(flag) for name in value.split(",") if name}

    if (allowed := names("--allowed-scheduler-names")) and placeholders.SCHEDULER_NAME not in allowed:
        yield failed(
            f"Cluster Autoscaler's --allowed-scheduler-names hides placeholders; add {placeholders.SCHEDULER_NAME}"
        )
    if bypassed := names("--bypassed-scheduler-names") & {native.SCHEDULER_NAME, placeholders.SCHEDULER_NAME}:
        yield warning(
            "by --bypassed-scheduler-names, Cluster Autoscaler adds nodes for pods that Aliquot has not asked one for; "
            f"remove {listed(bypassed)}"
        )
    given = [int(text) for text in pod.flag("--expendable-pods-priority-cutoff") if WHOLE_NUMBER.fullmatch(text)]
    if priority < (cutoff := given[-1] if given else placeholders.LEAST_PRIORITY):
        yield failed(
            f"Cluster Autoscaler's --expendable-pods-priority-cutoff of {cutoff} hides placeholders, which have the "
            f"cluster's default priority of {priority}, and lets it drain GPU pods of that priority; lower it"
        )
    if pod.flag("--gpu-total"):
        yield warning(
            "Cluster Autoscaler's --gpu-total may count each of the agent's cards many times; limit nodes instead"
        )


def _node_groups(survey: Survey) -> Iterator[Finding]:
    """A node group's template is not in the cluster. But a label that kubectl wrote did not come from it."""
    cloud_nodes = (node for node in survey.agent_nodes.values() if node.spec.provider_id)
    by_hand = [
        node.metadata.name
        for node in cloud_nodes
        if POOL_LABEL not in node.metadata.labels and node.manager_of_label(AGENT_LABEL) in _KUBECTL
    ]
    if by_hand:
        yield warning(
            f"{listed(by_hand)} got the label {AGENT_LABEL} from kubectl, so new nodes of that node group will have "
            f"no agent; put {AGENT_LABEL}=true in the group's template"
        )
