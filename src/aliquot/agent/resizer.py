"""Carries out the resizes that the scheduler has accepted, and reports how each stands.

The admitted grant records the order that it has answered. So a restarted agent repeats an answer, and never changes it.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager

from msgspec import structs

from aliquot.agent.admission import PodAdmission
from aliquot.agent.containers.policy_file import write_limit
from aliquot.agent.containers.running_containers import GpuContainer
from aliquot.agent.containers.store import AdmittedGrant, AnsweredResize, Files, limit_bytes
from aliquot.agent.containers.usage_file import read_usage
from aliquot.agent.grant_check import Cause, NotStarted
from aliquot.agent.hardware import Readings
from aliquot.agent.memory.grant_holds import GrantHolds
from aliquot.agent.pods import NodePod
from aliquot.agent.status.status_writer import StatusWriter
from aliquot.manifests.dialects import native
from aliquot.manifests.dialects.resize_annotations import Order, Report, State
from aliquot.model.cards import Share
from aliquot.model.resize import Size

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1
_TAKE_BACK_SECONDS = 20


class _Waiting(Exception):
    """The order cannot be carried out yet, for the reason given."""


class Resizer:
    """`read` measures the node's containers, and raises TimeoutError if the driver does not answer."""

    def __init__(
        self,
        admission: PodAdmission,
        status_writer: StatusWriter,
        holds: GrantHolds,
        read: Callable[[], Awaitable[Readings]],
    ) -> None:
        self._admission = admission
        self._status = status_writer
        self._holds = holds
        self._read = read
        self._changed = asyncio.Event()

    def pods_changed(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        """Keep one task for each order, and cancel it as soon as the order is replaced or gone."""
        following: dict[tuple[str, str], asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._changed.clear()
                pods = self._admission.pods.values()
                orders = {(pod.uid, pod.resize.revision): pod.resize for pod in pods if pod.resize}
                for key in following.keys() - orders.keys():
                    following.pop(key).cancel()
                for key in orders.keys() - following.keys():
                    following[key] = tasks.create_task(self._follow(key[0], orders[key]))
                await self._changed.wait()

    async def _follow(self, uid: str, order: Order) -> None:
        """Try until the order is answered, and keep the pod's report in step."""
        while (pod := self._admission.pods.get(uid)) and pod.resize == order:
            try:
                self._report(pod, await self.step(pod, order))
            except Exception:  # it stays with this pod
                log.exception("cannot resize", extra={"pod": pod.key})
            await asyncio.sleep(_RETRY_SECONDS)

    def _report(self, pod: NodePod, report: Report) -> None:
        """Write the report if the pod shows none in that state. A new figure is not worth a write."""
        if pod.resize_report is None or pod.resize_report.state is not report.state:
            self._status.report_resize(pod, report)

    async def step(self, pod: NodePod, order: Order) -> Report:
        """Try once to carry out the order, unless it has been answered."""
        try:
            if self._admitted(pod, order).resize.revision != order.revision:
                await self._answer(pod, order)
            grant = self._admitted(pod, order)
        except _Waiting as waiting:
            return _waiting(order, str(waiting))
        except OSError as error:
            return _waiting(order, f"the agent cannot write: {error}")
        sizes = {use.uuid or "": Size(use.share.memory_mib, use.share.cores) for use in grant.of(order.container)}
        refusal = grant.resize.refusal
        return Report(native.VERSION, order.revision, State.REFUSED if refusal else State.DONE, refusal, sizes)

    def _admitted(self, pod: NodePod, order: Order) -> AdmittedGrant:
        """The pod's grant. Call this again after each wait, in which the order may have been replaced."""
        current = self._admission.pods.get(pod.uid)
        if current is None or current.resize != order:
            raise _Waiting("the order has been replaced")
        if (grant := self._admission.admitted.get(pod.uid)) is None:
            raise _Waiting("the pod's GPU containers have not started")
        return grant

    async def _answer(self, pod: NodePod, order: Order) -> None:
        admission, grant = self._admission, self._admitted(pod, order)
        resized = _resized(grant, order)
        before, after = (admission.gpu_container(pod, order.container, each) for each in (grant, resized))
        try:
            self._check(pod, order, before, resized)
            pairs = enumerate(zip(_limits(before), _limits(after), strict=True))
            lower = {position: new for position, (old, new) in pairs if new < old}
            uncounted = await self._measure(before, lower) if before.files and lower else {}
            async with self._taken_back(pod, order, before):
                self._admitted(pod, order)
                self._check(pod, order, before, resized)
                self._apply(pod, order.container, resized, lower, uncounted)
        except NotStarted as refusal:
            admission.replace_grant(pod, grant._replace(resize=AnsweredResize(order.revision, str(refusal))))
            log.warning("resize refused", extra={"pod": pod.key, "error": str(refusal)})
        else:
            log.info("resized", extra={"pod": pod.key, "container": order.container})

    def _check(self, pod: NodePod, order: Order, before: GpuContainer, resized: AdmittedGrant) -> None:
        """Raise NotStarted if the order can never be carried out."""
        granted = {use.uuid: use.share for use in pod.granted if use.container == order.container}
        if not order.cards.keys() == granted.keys() == {use.uuid for use in before.card_uses}:
            raise NotStarted(Cause.NO_GRANT, f"container {order.container} was started on other cards")
        for uuid, size in order.cards.items():
            if not (0 < size.memory_mib <= granted[uuid].memory_mib and 0 <= size.cores <= granted[uuid].cores):
                raise NotStarted(Cause.NO_GRANT, f"the pod's grant does not cover that size on {uuid}")
            if (card := self._admission.cards.get(uuid)) is None or card.parent:
                raise NotStarted(Cause.UNKNOWN_CARD, f"{uuid} is not a card that this node offers in slices")
        if before.files is None and order.container in pod.ids:
            cause = f"another device plugin started container {order.container}, so it does not run under the shim"
            raise NotStarted(Cause.NO_GRANT, cause)
        self._admission.check_growth(pod.uid, resized)

    async def _measure(self, container: GpuContainer, lower: Mapping[int, int]) -> dict[int, int]:
        """Raise _Waiting unless its use fits the `lower` limits. Returns by position what the shim does not count."""
        _check_fit(container, lower, {})  # this costs little, and mostly settles it
        try:
            shares = [each for each in (await self._read()).shares if each.container.files == container.files]
        except TimeoutError:
            raise _Waiting("the driver does not answer") from None
        uncounted = {}
        for share in (each for each in shares if each.position in lower):
            if share.used_bytes is None:
                raise _Waiting(f"neither NVML nor the shim tells what container {container.name} holds")
            uncounted[share.position] = max(share.used_bytes - (share.usage.used_bytes if share.usage else 0), 0)
        _check_fit(container, lower, uncounted)
        return uncounted

    @asynccontextmanager
    async def _taken_back(self, pod: NodePod, order: Order, before: GpuContainer) -> AsyncIterator[None]:
        """Enter once borrowers have left the memory by which the container grows."""
        held = {use.uuid: use.share.memory_mib for use in before.card_uses}
        growing = {uuid: size.memory_mib for uuid, size in order.cards.items() if size.memory_mib > held[uuid]}
        cause = f"borrowers have yet to give back memory of {', '.join(growing)}"
        notice = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._report, pod, _waiting(order, cause))
        try:
            async with self._holds.taken_back(pod.uid, order.container, growing, _TAKE_BACK_SECONDS):
                yield
        except TimeoutError:
            raise _Waiting(cause) from None
        finally:
            notice.cancel()

    def _apply(
        self, pod: NodePod, name: str, resized: AdmittedGrant, lower: Mapping[int, int], uncounted: Mapping[int, int]
    ) -> None:
        """Lower the limits, see that the container has not allocated past them meanwhile, record, and raise the rest.

        Whenever the agent is killed, the next one writes the limits that the record has.
        """
        admission = self._admission
        container = admission.gpu_container(pod, name, resized)
        try:
            if container.files:
                _write_limits(container.files, lower)
                _check_fit(container, lower, uncounted)
            admission.replace_grant(pod, resized)
        finally:
            if container.files:
                limits = _limits(admission.gpu_container(pod, name, admission.admitted[pod.uid]))
                _write_limits(container.files, dict(enumerate(limits)))


def _waiting(order: Order, cause: str) -> Report:
    return Report(native.VERSION, order.revision, State.WAITING, cause, {})


def _resized(grant: AdmittedGrant, order: Order) -> AdmittedGrant:
    uses, sliced = [], grant.sliced
    for use in grant.card_uses:
        size = order.cards.get(use.uuid or "") if use.container == order.container else None
        uses.append(structs.replace(use, share=Share(size.memory_mib, cores=size.cores)) if size else use)
        if size and size.memory_mib != use.share.memory_mib:
            sliced |= {order.container}
    return grant._replace(card_uses=tuple(uses), sliced=sliced, resize=AnsweredResize(order.revision))


def _limits(container: GpuContainer) -> list[int]:
    return [limit_bytes(use, container.whole) for use in container.card_uses]


def _write_limits(files: Files, limits: Mapping[int, int]) -> None:
    for position, limit in limits.items():
        write_limit(files.policy, position, limit)


def _check_fit(container: GpuContainer, limits: Mapping[int, int], uncounted: Mapping[int, int]) -> None:
    usage = read_usage(container.files.usage, len(container.card_uses)) if container.files else None
    for position, limit in limits.items():
        if (held := (usage[position].used_bytes if usage else 0) + uncounted.get(position, 0)) > limit:
            figures = f"{-(-held >> 20)} MiB of {container.card_uses[position].uuid}"
            raise _Waiting(f"container {container.name} held {figures}, and shrinks once it fits in {limit >> 20} MiB")
