"""The messages for pods that find no remote server."""

from aliquot.cluster.messages.reasons.table import messages_of
from aliquot.cluster.messages.units import plural
from aliquot.manifests.dialects.lupine import SERVER_LABEL
from aliquot.model import unschedulable as records
from aliquot.model.pods import Pod
from aliquot.model.remote import RemoteGpuRequest, Server
from aliquot.model.unschedulable import Reason


def describe_server(pod: Pod, server: Server, *, is_held: bool) -> tuple[Reason, str] | None:
    """Say why the pod cannot have this server, or return None if it can."""
    remote = pod.shape.server
    assert remote is not None
    if not remote.considers(server):
        return Reason.SERVER_MISSING, f"this server {server.problem or 'lacks the label that it asks for'}"
    for container, request in zip(pod.remote_containers, remote.gpu_requests, strict=True):
        if (found := remote.cards_for(request, server)) < request.count:
            needs = f"{container} needs {_remote_cards(request)}"
            return Reason.SERVER_SIZE, f"{needs}; this server has {found} that would do"
    return (Reason.SERVER_BUSY, "this server would do, and is held") if is_held else None


def _remote_cards(request: RemoteGpuRequest) -> str:
    return plural(request.count, "card") + (f" of {request.memory_mib} MiB" if request.memory_mib else "")


def _server_missing(pod: Pod, why: records.ServerProblem) -> str:
    assert pod.shape.server is not None
    if not why.nodes:
        return f"needs a remote server; 0 nodes have the label {SERVER_LABEL}"
    label = "".join(f" with {each.key}={each.values[0]}" for each in pod.shape.server.labels)
    text = f"needs a remote server{label} that is in service; 0 of {plural(why.nodes, 'server')} are such"
    return f"{text}: {why.node} {why.problem}" if why.node else text


def _server_size(pod: Pod, why: records.ServerShortfall) -> str:
    remote = pod.shape.server
    assert remote is not None
    text = f"{pod.remote_containers[why.request]} needs {_remote_cards(remote.gpu_requests[why.request])}"
    if remote.cards.names_cards or remote.cards.models.use or remote.cards.models.avoid:
        text += " that its annotations allow"
    return f"{text}; the best {'free server' if why.is_free else 'server'}, {why.node}, has {why.found}"


def _server_busy(pod: Pod, why: records.ServerShortfall) -> str:
    held = "the 1 server that would do is held" if why.nodes == 1 else f"all {why.nodes} servers that would do are held"
    return f"{_server_size(pod, why)} ({held})" if why.is_free else f"needs a remote server to itself; {held}"


# fmt: off
MESSAGES = messages_of(records.ServerProblem, {Reason.SERVER_MISSING: _server_missing})
MESSAGES |= messages_of(records.ServerShortfall, {Reason.SERVER_SIZE: _server_size, Reason.SERVER_BUSY: _server_busy})
# fmt: on
