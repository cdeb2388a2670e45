"""All that the engine knows of nodes, pods and queues, and the statements that undo changes to pods."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import NamedTuple, Self

import numpy as np
from msgspec import structs

from aliquot.engine.capacity.arrays import Mask
from aliquot.engine.capacity.search_limits import StepCounter
from aliquot.engine.dra.claims import Change, ClaimTracker
from aliquot.engine.filters.affinity_index import AffinityIndex
from aliquot.engine.filters.node_labels import NodeLabelIndex
from aliquot.engine.filters.numa import NumaFilter
from aliquot.engine.filters.pod_affinity import InterPodFilters
from aliquot.engine.filters.static import StaticFilters
from aliquot.engine.filters.volumes import VolumeBinding
from aliquot.engine.ledger.ledger import Ledger, NodeInfo
from aliquot.engine.quota.charges import Charge
from aliquot.engine.quota.limits import QuotaLimit
from aliquot.engine.quota.quotas import Quotas, minus, plus
from aliquot.engine.scoring.select_node import NodeChoice, NodeSelection
from aliquot.engine.state.awaited import AwaitedVictims
from aliquot.engine.state.idle_pods import IdlePods
from aliquot.engine.state.job_info import JobInfo
from aliquot.engine.state.min_resources import MinResourcesIndex
from aliquot.engine.state.model_choices import ModelChoices
from aliquot.engine.state.pricing import Pricing, charge_placed
from aliquot.engine.state.replicas import ReplicaCounts
from aliquot.engine.state.waiting import WaitingIndex
from aliquot.model.claims import Allocation, Claim
from aliquot.model.devices import Pool, PoolId
from aliquot.model.errors import PodError
from aliquot.model.pods import NOMINATED, PENDING, RUNNING, Pod, PodState, Shape, added
from aliquot.model.policy import Policy
from aliquot.model.queues import Amounts

_Journal = list[tuple[str, Pod | None]]  # each changed pod's UID, with the pod as it was before
_VictimIndex = dict[str | None, dict[int, dict[str, Pod]]]  # by queue, priority and UID


class Statement:
    """A `with` block whose changes to pods are undone at its end, newest first, unless it is committed.

    Statements nest: what an inner one commits, an outer one can still undo.
    """

    __slots__ = ("_end", "_journal", "committed", "start")

    def __init__(self, journal: _Journal, end: Callable[["Statement"], None]) -> None:
        self.committed = False
        self.start = len(journal)
        self._journal = journal
        self._end = end

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end(self)

    def commit(self) -> bool:
        """Keep the changes. Returns True, so that it can end a chain of conditions."""
        self.committed = True
        return True

    def changed(self) -> list[str]:
        """The UIDs of the pods that have been changed so far, in the order of their first change."""
        return list(dict.fromkeys(uid for uid, _ in self._journal[self.start :]))


class _Branch(NamedTuple):
    """The one of two versions of the pods that the session does not hold at present."""

    pods: dict[str, Pod | None]  # by UID, only where the versions may differ
    journal: _Journal
    open_statements: int
    time: float


class Session:
    """Holds every pod, and keeps the ledger, the quotas and the indexes in step with them. It outlives a cycle."""

    def __init__(self, policy: Policy) -> None:
        self.time = 0.0
        self.errors: list[PodError] = []  # until `Engine.take_errors`
        self.steps = StepCounter()
        self.pods: dict[str, Pod] = {}
        self.jobs: dict[str, JobInfo] = {}
        self.in_state: list[dict[str, Pod]] = [{} for _ in PodState]
        self.evictable: _VictimIndex = {}  # running pods
        self.displaceable: _VictimIndex = {}  # nominated pods
        self.waiting = WaitingIndex()
        self.gangs: dict[str | None, dict[str, int]] = {}  # by queue, each gang with its number of evictable pods
        self.replicas = ReplicaCounts()
        self.min_resources = MinResourcesIndex()
        self.avoided: dict[str, int] = {}  # nodes that take a pod only if no other has room; a higher value is later
        self.quotas = Quotas()
        set_pod = partial(Session.set_pod, weakref.proxy(self))  # a reference cycle would keep the session in memory
        self.awaited = AwaitedVictims(self.quotas, self.pods, set_pod)
        self.claims = ClaimTracker()
        self.ledger = Ledger(self.claims, partial(charge_placed, self.claims, self.quotas), self.quotas.count_supply)
        self.idle = IdlePods(self.jobs, self.ledger, self.quotas)
        static_filters = StaticFilters(self.ledger.soon)  # both views have the same nodes in the same rows
        self.select_now = NodeSelection(self.ledger, self.claims, static_filters, policy, now=True)
        self.select_soon = NodeSelection(self.ledger, self.claims, static_filters, policy, now=False)
        self.model_choices = choices = ModelChoices(self.ledger, self.select_soon, self.quotas)
        self.pricing = Pricing(self.ledger, self.claims, self.quotas, choices, self.in_state[PodState.PENDING])
        self.node_labels = NodeLabelIndex(self.ledger)
        self.affinity = AffinityIndex(self.node_labels, self.pods)
        self.volumes = VolumeBinding(self.ledger, self.node_labels)
        self.numa = NumaFilter(self.ledger, self.pods)
        self.inter_pod = InterPodFilters(self.node_labels, self.affinity, self.volumes, self.numa, static_filters)
        self._victim_indexes = {RUNNING: self.evictable, NOMINATED: self.displaceable}
        self._changed: dict[str, Pod | None] = {}
        self._journal: _Journal = []
        self._open_statements = 0
        self._other_branch: _Branch | None = None
        self._emptied_jobs: dict[str, JobInfo] = {}  # since the branch began; a paused search may hold them

    @property
    def supply(self) -> Amounts:
        """What the queues divide: the ready nodes and the cards attached over the network, less what is stuck."""
        whole = plus(self.ledger.supply, (self.claims.devices.attached_gpu.total(), 0, 0))
        return reduce(minus, (charge.figures for charge in self.stuck_charges), whole)

    @property
    def stuck_charges(self) -> list[Charge]:
        """What stuck pods hold of the ready nodes."""
        stuck = self.in_state[PodState.STUCK].values()
        return [
            self.quotas.charges[pod.uid] for pod in stuck if (node := self.ledger.node(pod.node or "")) and node.ready
        ]

    @property
    def has_queues(self) -> bool:
        return bool(self.quotas.usage_by_queue)

    def node_of(self, pod: Pod) -> NodeInfo:
        """The ledger's entry for the node of a placed pod."""
        return self.ledger.node_info(pod.node or "")

    def row_of(self, node: str) -> int:
        """The node's position in every mask and array."""
        return self.ledger.node_info(node).row

    def mask_of(self, node: str | None) -> Mask:
        """A mask that allows only this node, or none if the node is unknown."""
        mask = np.zeros(self.ledger.now.height, np.bool_)
        if node and self.ledger.node(node):
            mask[self.row_of(node)] = True
        return mask

    def mask_without(self, nodes: Iterable[str | None]) -> Mask:
        """A mask that allows every node but these. Unknown ones are ignored."""
        mask = np.ones(self.ledger.now.height, np.bool_)
        mask[[self.row_of(node) for node in nodes if node and self.ledger.node(node)]] = False
        return mask

    def exceeded_limit(self, pod: Pod, *, now: bool = False) -> QuotaLimit | None:
        """The first limit that a placed pod is charged to, and that is exceeded."""
        return self.quotas.exceeded_limit(self.quotas.charges[pod.uid], now=now, counted=True)

    def ceiling_of(self, pod: Pod) -> int:
        """The ceiling that the pod asks for, or 0 if its queue forbids that."""
        asked = pod.shape.ceiling_mib
        return 0 if asked and self.quotas.tree.forbidding_ceilings(pod.job.queue) else asked

    def shape_of(self, pod: Pod) -> Shape:
        """What the pod still needs. A claim that has its devices needs none, and limits the pod to their nodes."""
        shape = pod.shape
        if shape.ceiling_mib and not self.ceiling_of(pod):
            shape = structs.replace(shape, ceiling_mib=0)
        if not (pod.claims and any(allocations := list(map(self.claims.allocation, pod.claims)))):
            return shape
        specs = tuple(spec for spec, allocation in zip(shape.claims, allocations, strict=True) if allocation is None)
        selectors = tuple(each.node_selector for each in allocations if each and each.node_selector is not None)
        if costs := self._device_costs(pod, allocations):
            room = dict(shape.pod_level_room)
            shape = structs.replace(
                shape,
                resources=added(shape.resources, (cost for cost in costs if cost[0] not in room)),
                pod_level_room=tuple((name, left - dict(costs).get(name, 0)) for name, left in room.items()),
            )
        return structs.replace(shape, claims=specs, nodes=structs.replace(shape.nodes, claims=selectors))

    def _device_costs(self, pod: Pod, allocations: Iterable[Allocation | None]) -> tuple[tuple[str, int], ...]:
        """What the devices of these allocations, one for each of the pod's claims, take of its node's resources."""
        pairs = zip(pod.shape.claims, allocations, strict=True)
        return added(*(self.claims.devices.node_costs(spec, allocation) for spec, allocation in pairs if allocation))

    def is_demand(self, job: JobInfo) -> bool:
        """Whether the job's next pods counted as demand when the fair shares were last divided."""
        return self.quotas.not_demand.isdisjoint(pod.uid for pod in job.next_pods())

    def held_until(self, job: JobInfo) -> float | None:
        """Until when the job may evict nobody, if it has lost an idle pod of late."""
        pods = job.next_pods() if self.idle.has_holds else ()
        return self.idle.held_until(pods[0], self.time) if pods else None

    def pop_changed(self) -> dict[str, Pod | None]:
        """Return by UID the pods that were set or removed since the last call, each as it was then.

        None is for a pod that is new, or whose claims have changed. Nothing is recorded while there are no queues.
        """
        changed, self._changed = self._changed, {}
        return changed

    def statement(self) -> Statement:
        self._open_statements += 1
        return Statement(self._journal, self._end)

    def begin_branch(self) -> None:
        """Start a second version of the pods, with its own statements and time. Changes go to it from now on."""
        self._other_branch = _Branch({}, self._journal, self._open_statements, self.time)
        self._journal, self._open_statements = [], 0

    def switch_branch(self) -> int:
        """Change to the other version of the pods, and return in how many they differ."""
        differing, other = self._differences(), self._other_branch
        assert other is not None
        self._other_branch = _Branch({}, self._journal, self._open_statements, self.time)
        _, self._journal, self._open_statements, self.time = other
        for uid, pod in differing:
            self._apply(uid, pod)
        return len(differing)

    def merge_branch(self) -> None:
        """End a branch that was never left. The statements that were open before it can undo its changes."""
        assert self._other_branch is not None
        _, self._journal, self._open_statements, _ = self._other_branch
        if self._open_statements:
            self._journal += self._differences()
        self.drop_other_branch()

    def drop_other_branch(self) -> None:
        self._other_branch = None
        self._emptied_jobs.clear()

    def set_pod(self, pod: Pod) -> bool:
        """Add or replace a pod in the ledger, the quotas and every index. An open statement can undo it.

        Returns True if the cards that were inferred for other pods of its node may have changed.
        """
        if self._open_statements:
            self._journal.append((pod.uid, self.pods.get(pod.uid)))
        return self._apply(pod.uid, pod)

    def remove_pod(self, uid: str) -> None:
        if self._open_statements:
            self._journal.append((uid, self.pods.get(uid)))
        self._apply(uid, None)

    def place_at(self, pod: Pod, choice: NodeChoice, state: PodState) -> None:
        """Put the pod on the node and cards chosen for `shape_of(pod)`, and give it its devices and volumes."""
        chosen = iter(choice.allocations)
        allocations = {key: self.claims.allocation(key) or next(chosen) for key in pod.claims} if pod.claims else None
        if allocations and (costs := self._device_costs(pod, allocations.values())):
            covered = dict(pod.shape.pod_level_room)
            pod = structs.replace(pod, device_resources=tuple(cost for cost in costs if cost[0] not in covered))
        if pod.constraints is not None and pod.constraints.unbound_claims:
            pod = structs.replace(pod, volumes=self.volumes.choose(pod.constraints.unbound_claims, choice.node))
        grants = choice.grants_for(pod, self.ceiling_of(pod))
        self.set_pod(pod.placed(choice.node.name, grants, state, self.time, allocations))

    def unplace(self, pod: Pod) -> Pod:
        """Make a placed pod pending again, and return it as it now is."""
        self.set_pod(pending := pod.unplaced())
        return pending

    def set_claim(self, key: str, claim: Claim | None) -> Change:
        change = self.claims.set_claim(key, claim)
        self._apply_claim_changes([change])
        return change

    def set_pool(self, pool_id: PoolId, pool: Pool | None) -> set[str | None]:
        self.quotas.count_supply(self.claims.devices.attached_gpu.items(), -1)
        nodes, changes = self.claims.set_pool(pool_id, pool)
        self.quotas.count_supply(self.claims.devices.attached_gpu.items(), 1)
        self._apply_claim_changes(changes)
        self.ledger.record_pool_change(filter(None, nodes))
        return nodes

    def update_fair_shares(self) -> None:
        self.pricing.reprice()
        if self.has_queues:
            self.quotas.update_fair_shares(self.supply, self.stuck_charges)

    def _differences(self) -> _Journal:
        pods = self._other_branch.pods if self._other_branch else {}
        return [(uid, pod) for uid, pod in pods.items() if self.pods.get(uid) is not pod]

    def _end(self, statement: Statement) -> None:
        self._open_statements -= 1
        while not statement.committed and len(self._journal) > statement.start:
            self._apply(*self._journal.pop())
        if not self._open_statements:
            self._journal.clear()

    def _apply(self, uid: str, pod: Pod | None) -> bool:
        before = self.pods.pop(uid, None)
        if self.quotas.usage_by_queue:
            self._changed.setdefault(uid, before)
        if self._other_branch is not None:
            self._other_branch.pods.setdefault(uid, before)
        if before is not None:
            self._index(before, -1)
            self.quotas.charge(uid, None)
        try:
            changes = self.claims.replace(before, pod) if (before and before.claims) or (pod and pod.claims) else ()
            inference_changed = self.ledger.replace(before, pod)
        except Exception:
            self._update_jobs(before, None)
            self._discard([each for each in (before, pod) if each])
            raise
        self._update_jobs(before, pod)
        if self.numa.usage:
            self.numa.replace(before, pod)
        if pod is not None:
            self.pods[uid] = pod
            self._index(pod, 1)
            if pod.node is None and pod.state is PENDING:
                self.pricing.charge_pending(pod)
        if changes:
            self._apply_claim_changes(changes, charged=uid)
        return inference_changed

    def _discard(self, versions: list[Pod]) -> None:
        """Remove what a change that failed has left of a pod, so that it can be set again as if it were new."""
        for pod in versions:
            self.ledger.discard(pod)
            self._apply_claim_changes(self.claims.discard(pod))
            self.quotas.charge(pod.uid, None)

    def _apply_claim_changes(self, changes: Iterable[Change], charged: str = "") -> None:
        """Charge the claims' payers again, except the pod `charged`, and refresh the nodes of their devices."""
        for claim, payers, nodes in changes:
            self.pricing.charge_unpaid(claim)
            if claim.pending and self.has_queues:
                self._changed |= dict.fromkeys(claim.pending.keys() - {charged})
            for pod in filter(None, map(self.pods.get, {payer.uid for payer in payers} - {charged})):
                if pod.node is not None:
                    self.ledger.recharge(pod)
                elif pod.state is PodState.PENDING:
                    self.pricing.charge_pending(pod)
            for name in filter(None, nodes):
                self.ledger.refresh_devices(name)

    def _index(self, pod: Pod, times: int) -> None:
        uid, state, spec = pod.uid, pod.state, pod.job
        gang = pod.job_key if spec.root.is_gang else ""
        victims = self._victim_indexes.get(state) if pod.evictable else None
        if times > 0:
            self.in_state[state][uid] = pod
            if victims is not None:
                victims.setdefault(spec.queue, {}).setdefault(pod.priority, {})[uid] = pod
        else:
            del self.in_state[state][uid]
            if victims is not None:
                del victims[spec.queue][pod.priority][uid]
        if state is PENDING:
            self.waiting.count(pod, times, gang)
        elif gang and victims is self.evictable:
            gangs = self.gangs.setdefault(spec.queue, {})
            gangs[gang] = gangs.get(gang, 0) + times
            if not gangs[gang]:
                del gangs[gang]
        self.affinity.count(pod, times)
        if spec.min_resources is not None:
            self.min_resources.count(pod, spec.min_resources, times)
        if (gang and spec.key) or pod.idle_since is not None or pod.gives_way_idle:
            self.idle.count(pod, times)
        if pod.will_be_recreated:
            self.awaited.count(pod, times)
        if pod.service or pod.failures_left is not None:
            self.replicas.count(pod, times)
        if pod.constraints is not None and pod.node is not None:
            self.volumes.count(pod, times)

    def _update_jobs(self, before: Pod | None, pod: Pod | None) -> None:
        """Add a pod to its job, change it there, or remove it. A placeholder is in no job."""
        old = None if before is None or before.placeholder else self.jobs[before.job_key]
        pod = None if pod is None or pod.placeholder else pod
        if old and before:
            if pod and pod.job is before.job and pod.priority == before.priority:
                old.replace(before, pod)
                return
            old.count(before, -1)
        if pod:
            if (job := self.jobs.get(key := pod.job_key)) is None:
                job = self.jobs[key] = self._emptied_jobs.get(key) or JobInfo(key)
            job.count(pod, 1)
        if old and not old.pods:
            del self.jobs[old.key]
            if self._other_branch is not None:
                self._emptied_jobs[old.key] = old
