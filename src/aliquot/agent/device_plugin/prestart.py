"""Works out which container the kubelet is about to start, from the device IDs alone, and prepares it."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from aliquot.agent.admission import PodAdmission
from aliquot.agent.grant_check import Cause, NotStarted
from aliquot.agent.kubelet.checkpoint import Checkpoint, Entry
from aliquot.agent.kubelet.plugin_api import CallFailed
from aliquot.agent.memory.grant_holds import GrantHolds
from aliquot.agent.status.status_writer import StatusWriter
from aliquot.model.errors import AliquotError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 20  # the kubelet waits 30
_LEAST_SECONDS_TO_TAKE_BACK = 5


class PreStart:
    def __init__(
        self, checkpoint: Checkpoint, admission: PodAdmission, status_writer: StatusWriter, holds: GrantHolds
    ) -> None:
        self._checkpoint = checkpoint
        self._admission = admission
        self._status = status_writer
        self._holds = holds

    def restore(self) -> None:
        """Write every container's files again. A reboot empties the CDI folder, and the kubelet may not ask."""
        admission, entries = self._admission, self._checkpoint.latest()
        admission.adopt_started(entries)
        containers = {(entry.pod_uid, entry.container) for entry in entries if entry.pod_uid in admission.pods}
        for uid, container in sorted(containers, key=lambda pair: (admission.pods[pair[0]].created, pair)):
            self._prepare(uid, container, entries, starting=False)

    async def start(self, resource: str, ids: frozenset[str], refresh: Callable[[], None]) -> None:
        """Prepare the container that holds `ids`. Raises CallFailed, and the kubelet tries again later.

        `refresh` makes the kubelet write its checkpoint again.
        """
        deadline, pause = time.monotonic() + TIMEOUT_SECONDS, 0.05
        while True:
            try:
                entries = self._checkpoint.read()
                problem = f"no pod of this node holds {', '.join(sorted(ids))} in {self._checkpoint.path}"
            except AliquotError as error:
                entries, problem = (), str(error)
            # IDs are recycled, so the entry of a pod that has ended may match too.
            pods = self._admission.pods
            matches = [e for e in entries if (e.resource, e.ids) == (resource, ids) and e.pod_uid in pods]
            if not matches or any(self._lacks_entries(match, entries) for match in matches):
                refresh()
            if matches:
                for match in self._prepare_all(matches, entries):
                    await self._take_back(match, max(deadline - time.monotonic(), _LEAST_SECONDS_TO_TAKE_BACK))
                return
            if time.monotonic() > deadline:
                log.warning("container not identified", extra={"error": problem})
                raise CallFailed(problem)
            await asyncio.sleep(pause)
            pause = min(2 * pause, 1)

    def _lacks_entries(self, match: Entry, entries: Sequence[Entry]) -> bool:
        """Whether the checkpoint omits a container of the pod, which may have reused an init container's IDs."""
        listed = {e.container for e in entries if (e.pod_uid, e.resource) == (match.pod_uid, match.resource)}
        containers = self._admission.pods[match.pod_uid].containers
        return any(c.wants(match.resource) and c.name not in listed for c in containers)

    def _prepare_all(self, matches: list[Entry], entries: Sequence[Entry]) -> list[Entry]:
        """Prepare every match, since any may be the one. Returns those not refused: the others get no CDI spec."""
        self._admission.adopt_started(entries)
        refusals = [self._prepare(match.pod_uid, match.container, entries, starting=True) for match in matches]
        if all(refusals):
            raise CallFailed(refusals[0])
        return [match for match, refusal in zip(matches, refusals, strict=True) if not refusal]

    async def _take_back(self, entry: Entry, seconds: float) -> None:
        """Wait until borrowers have left the grant of a new container.

        One that restarts stops no borrower for memory that it may not use: its allocations wait, if they have to.
        """
        pod, grant = self._admission.pods.get(entry.pod_uid), self._admission.admitted.get(entry.pod_uid)
        if pod is None or grant is None:
            return
        is_new = entry.container not in pod.ids
        mib = {use.uuid or "": use.share.memory_mib if is_new else 0 for use in grant.of(entry.container)}
        try:
            async with self._holds.taken_back(pod.uid, entry.container, mib, seconds):
                pass
        except TimeoutError:
            refusal = NotStarted(Cause.BORROWED, f"borrowers have yet to give back memory of {', '.join(mib)}")
            self._status.report_refusal(pod, refusal)
            raise CallFailed(f"{refusal.cause}: {refusal}") from None

    def _prepare(self, uid: str, container: str, entries: Sequence[Entry], *, starting: bool) -> str | None:
        pod = self._admission.pods[uid]
        try:
            self._admission.prepare(pod, container, entries, starting=starting)
        except NotStarted as refusal:
            self._status.report_refusal(pod, refusal)
            return f"{refusal.cause}: {refusal}"
        self._status.clear_refusal(pod)
        return None
