"""Lets the agent stop without failing a pod: the kubelet rejects one that it admits while no agent is registered."""

import asyncio
import logging

from aliquot.agent.admission import PodAdmission
from aliquot.agent.kubelet.checkpoint import Checkpoint, is_served
from aliquot.agent.status.status_writer import StatusWriter
from aliquot.kube.writes import BIND_SECONDS

log = logging.getLogger(__name__)

_MOST_SECONDS = 25  # a pod's grace period is 30 unless it is set
_LAST_BINDING_SECONDS = BIND_SECONDS + 2  # for the scheduler to see the node, and a Binding on its way to land
_CHECK_SECONDS = 0.1


async def wait_for_bound_pods(status_writer: StatusWriter, admission: PodAdmission, checkpoint: Checkpoint) -> None:
    """Wait until the scheduler has stopped binding pods here, and the kubelet has admitted those that it did bind.

    Call it once the agent has said that it accepts no pod.
    """
    try:
        async with asyncio.timeout(_MOST_SECONDS):
            while status_writer.node_accepts_pods:  # noqa: ASYNC110
                await asyncio.sleep(_CHECK_SECONDS)
            await asyncio.sleep(_LAST_BINDING_SECONDS)
            while _not_admitted(admission, checkpoint):  # noqa: ASYNC110
                await asyncio.sleep(_CHECK_SECONDS)
    except TimeoutError:
        log.warning("stopping, though pods may still arrive", extra={"pods": _not_admitted(admission, checkpoint)})


def _not_admitted(admission: PodAdmission, checkpoint: Checkpoint) -> list[str]:
    """The pods that have a container to which the kubelet has not yet given our devices."""
    given = {(entry.pod_uid, entry.container, entry.resource) for entry in checkpoint.latest()}
    return [
        pod.key
        for pod in admission.pods.values()
        if not pod.ids
        and any(
            count and is_served(resource) and (pod.uid, container.name, resource) not in given
            for container in pod.containers
            for resource, count in container.limits.items()
        )
    ]
