"""Checks of the control plane: versions, the scheduler, and admission."""

import time
from collections.abc import AsyncIterator
from datetime import datetime
from importlib.metadata import version

import msgspec

from aliquot.cluster.live.dry_run import hides_gpus, try_gpu_pod
from aliquot.cluster.live.listing import context_collections
from aliquot.doctor.findings import Finding, failed, listed, ok, warning
from aliquot.doctor.survey import Survey, release
from aliquot.kube import watch
from aliquot.kube.api import Api, ApiError
from aliquot.kube.lease import SCHEDULER_LEASE
from aliquot.manifests.api import corev1, kinds
from aliquot.manifests.dialects import native
from aliquot.model.times import seconds

_LEAST_SERVER = (1, 30)  # admission policies
_NEWEST_SERVER = (1, 38)  # the last whose fields and placement rules have been read into Aliquot
_LEAST_KUBELET = (1, 29)  # CDI devices from a device plugin
_CLOCK_SLACK_SECONDS = 60
_LEASES = watch.Collection("/apis/coordination.k8s.io/v1/leases", f"metadata.name={SCHEDULER_LEASE}")
_POLICIES = watch.Collection("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings")
_POLICY_NAMES = {
    f"aliquot-{name}"
    for name in (
        "pod-records",
        "idle-mark",
        "node-records",
        "observer-record",
        "own-writes",
        "claim-writes",
        "group-status",
        "suspend",
        "agent-events",
        "placeholders",
        "node-name",
    )
}


class _LeaseSpec(corev1.ApiStruct):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    renew_time: datetime | None = None


class _Lease(corev1.ApiStruct):
    spec: _LeaseSpec = msgspec.field(default_factory=_LeaseSpec)


async def versions(api: Api, survey: Survey) -> AsyncIterator[Finding]:
    server = msgspec.json.decode(await api.get("/version"))["gitVersion"]
    kubelets = {name: release(node.status.node_info.kubelet_version) for name, node in survey.agent_nodes.items()}
    pods = (pod for component in ("scheduler", "webhook", "agent") for pod in survey.own(component))
    images = {pod.spec.containers[0].image for pod in pods}
    minor = (release(server) or _LEAST_SERVER)[:2]
    if minor > _NEWEST_SERVER:
        known = ".".join(map(str, _NEWEST_SERVER))
        risk = "a placement rule that was added since is not applied; upgrade Aliquot"
        yield warning(f"Kubernetes {server} is newer than {known}, the newest that this Aliquot knows, so {risk}")
    if minor < _LEAST_SERVER:
        yield failed(f"Kubernetes {server} is too old; Aliquot needs 1.30 or later")
    elif old := [name for name, found in kubelets.items() if found and found < _LEAST_KUBELET]:
        yield failed(f"the kubelet of {listed(old)} is too old; the agent needs 1.29 or later")
    elif len(images) > 1:
        yield warning(f"Aliquot's pods run different images, as they do during an upgrade: {listed(images)}")
    elif minor <= _NEWEST_SERVER:
        yield ok(
            "; ".join([f"Kubernetes {server}", *(f"image {i}" for i in images), f"this command {version('aliquot')}"])
        )


async def scheduler(api: Api, survey: Survey) -> AsyncIterator[Finding]:
    if unready := [pod.key for pod in survey.own("scheduler") if not pod.is_ready]:
        yield warning(f"not ready: {listed(unready)}")
    leases = [msgspec.json.decode(item, type=_Lease).spec for item in await watch.items(api, _LEASES)]
    leaders = [lease.holder_identity for lease in leases if _is_held(lease)]
    if len(leaders) == 1:
        yield ok(f"{leaders[0].rpartition('_')[0]} leads")
    elif leaders:
        yield failed(f"{len(leaders)} schedulers lead, by Leases in different namespaces; they will overfill cards")
    else:
        yield failed(f"no scheduler has renewed the Lease {SCHEDULER_LEASE} within the last minute")
    if kinds.QUEUE not in await context_collections(api):
        yield warning("the Queue resource is not installed; apply the chart's crds folder")


async def webhook(api: Api, survey: Survey, namespace: str) -> AsyncIterator[Finding]:
    if unready := [pod.key for pod in survey.own("webhook") if not pod.is_ready]:
        yield warning(f"not ready: {listed(unready)}")
    try:
        name = await try_gpu_pod(api, namespace)
    except ApiError as error:
        if "gpu-pods.aliquot.io" not in str(error):
            raise
        yield failed(f"no GPU pod can be created: {error}")
    else:
        if name == native.SCHEDULER_NAME:
            yield ok(f"a GPU pod in the namespace {namespace} is sent to Aliquot")
        else:
            cause = "the webhook is not registered, or leaves that namespace alone; try another with --namespace"
            yield failed(f"a GPU pod in the namespace {namespace} is sent to {name}: {cause}")


async def hiding(api: Api, namespace: str) -> AsyncIterator[Finding]:
    subject = f"a pod in the namespace {namespace} that asks for no GPU"
    if await hides_gpus(api, namespace):
        yield ok(f"{subject} sees none")
    else:
        cause = "webhook.hideGpusEverywhere is off, or the webhook is down or leaves that namespace alone"
        yield warning(f"{subject} can use every card under NVIDIA's runtime, with no limit: {cause}")


async def policies(api: Api) -> AsyncIterator[Finding]:
    bindings = [msgspec.json.decode(item)["spec"] for item in await watch.items(api, _POLICIES)]
    denying = {binding["policyName"] for binding in bindings if "Deny" in binding["validationActions"]}
    if missing := _POLICY_NAMES - denying:
        risk = "a pod's owner can write its grant, or Aliquot more than it needs to"
        yield warning(f"not in force: {listed(missing)}; without them, {risk}")
    else:
        yield ok("only Aliquot may write grants")


def _is_held(lease: _LeaseSpec) -> bool:
    age = time.time() - seconds(lease.renew_time) if lease.renew_time else None
    return bool(lease.holder_identity) and age is not None and age < lease.lease_duration_seconds + _CLOCK_SLACK_SECONDS
