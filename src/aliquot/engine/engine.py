"""The engine's entry point: events go in, decisions come out."""

from collections.abc import Container, Iterable, Mapping

from msgspec import structs

from aliquot.engine.cycle.loop import SchedulingCycle
from aliquot.engine.dra.claims import ClaimInfo
from aliquot.engine.eviction.emptying import forecast
from aliquot.engine.scoring.workload_mix import WorkloadMix
from aliquot.engine.state.session import Session
from aliquot.engine.view import EngineView
from aliquot.model.claims import Claim
from aliquot.model.compaction import Forecast
from aliquot.model.decisions import Decisions, EvictionPlan, IdleSpell
from aliquot.model.devices import Pool, PoolId
from aliquot.model.errors import PodError
from aliquot.model.nodes import Node
from aliquot.model.pods import SUCCEEDED, TERMINATING, Pod, PodState
from aliquot.model.policy import EngineOptions
from aliquot.model.queues import Amounts, DisruptionBudget, IdleHold, NamespaceQuota, Queue
from aliquot.model.volumes import AttachLimits, Provisioner, Volume


class Engine:
    """Takes the cluster's changes as events, and decides where pods go. All questions go to `view`."""

    def __init__(self, options: EngineOptions) -> None:
        self._session = Session(options.policy)
        self._session.idle.warning_seconds = options.idle_warning if options.watching else None
        self._cycle = SchedulingCycle(self._session, options)
        self._mix = WorkloadMix()
        self._weighed_kinds = self._session.ledger.kinds
        self.view = EngineView(self._session, self._cycle, options)

    def decide(self, now: float, max_jobs: int | None = None, max_steps: int | None = None) -> Decisions:
        """Run one scheduling cycle, of at most `max_jobs` tries. The ledger counts each decision at once.

        A search for victims is paused after `max_steps`, and goes on in later cycles. Call `close` to drop it.
        """
        self.set_time(now)
        for parked in self._cycle.parking.pop_due():
            self.set_pod(parked)
        if self._mix.drifted or self._weighed_kinds != self._session.ledger.kinds:
            self.refresh_weights()
        return self._cycle.run(max_jobs, max_steps)

    def follow(self, now: float) -> None:
        """Prepare to explain the waiting pods while another engine decides. Call this instead of `decide`."""
        self.set_time(now)
        self._cycle.follow()

    def set_time(self, now: float) -> None:
        """Move the clock, by which terminating pods become stuck. `decide` does this too."""
        self._session.time = now
        for pod in self._cycle.stuck.pop_due():
            self.set_pod(pod)

    def close(self) -> None:
        """Drop a paused search, whose thread would keep the engine in memory."""
        self._cycle.searches.cancel()

    def set_pod(self, pod: Pod) -> None:
        """Add or update a pod. Setting an assumed pod as unbound gives its capacity back."""
        if pod.state is TERMINATING:
            pod = self._cycle.stuck.observe(pod)
        before = self._session.pods.get(pod.uid)
        if pod.state.is_leaving and (before.gives_way_idle if before else self._session.idle.was_evicted_idle(pod)):
            self._hold_after(pod)
        pod = self._session.awaited.observe(before, pod)
        if before is not None:
            self._cycle.pod_observed(before, pod)
            if self._cycle.parking.keeps(pod) or (pod := self._with_decisions(before, pod)) == before:
                return
        changes_others = before is not None and before.node is not None and _footprint(before) != _footprint(pod)
        if before is not None and changes_others:
            self._cycle.pod_leaves(before)
            ending = structs.replace(before, state=PodState.TERMINATING)
            changes_others = before.state is not PodState.RUNNING or _footprint(ending) != _footprint(pod)
        freed = self._cycle.parking.set_pod(pod) or changes_others
        self._count_in_mix(before, pod := self._session.pods[pod.uid])
        if pod.claims:  # one that has just become shared changes the equivalence key of its first pod
            self._requeue(each for each in self._session.claims.of(pod) if len(each.placed) + len(each.pending) == 2)
        self._cycle.pod_changed(before, pod, freed=freed)

    def remove_pod(self, uid: str) -> None:
        if (before := self._session.pods.get(uid)) is not None:
            self._count_in_mix(before, None)
            if before.gives_way_idle:
                self._hold_after(before)
            if before.node is not None:
                self._cycle.pod_leaves(before)
            self._session.awaited.outlive(before)
            self._session.remove_pod(uid)
            self._cycle.pod_removed(before)

    def take_errors(self) -> list[PodError]:
        """Return, once, the exceptions that were kept to one pod each."""
        errors, self._session.errors = self._session.errors, []
        return errors

    def set_node(self, node: Node) -> None:
        if (before := self._session.ledger.node(node.name)) != node:
            self._session.ledger.set_node(node.name, node)
            self._session.numa.node_changed(before, node)
            self._cycle.nodes_changed([node.name])

    def remove_node(self, name: str) -> None:
        if (before := self._session.ledger.node(name)) is not None:
            self._session.ledger.set_node(name, None)
            self._session.numa.node_changed(before, None)
            self._cycle.cluster_changed(freed=True)

    def set_pools(self, pools: Mapping[PoolId, Pool | None]) -> set[str | None]:
        """Add, update or (with None) remove pools of devices.

        Returns the nodes whose devices have changed, with None for devices that are attached over the network.
        """
        changed = (item for item in pools.items() if self._session.claims.devices.pool(item[0]) != item[1])
        nodes = {node for pool_id, pool in changed for node in self._session.set_pool(pool_id, pool)}
        if nodes:
            self._requeue(self._session.claims.by_key.values())  # their prices may differ
            self._cycle.nodes_changed(nodes)
        return nodes

    def set_claim(self, key: str, claim: Claim | None) -> None:
        """Record a claim's allocation. None is for a claim that is not allocated, or gone."""
        if (before := self.view.observed_claim(key)) != claim:
            info, _, nodes = self._session.set_claim(key, claim)
            if (before is None) != (claim is None):
                self._requeue([info])
            if claim is None:
                self._cycle.nodes_changed(nodes)
            else:
                self._cycle.cluster_changed(freed=bool(nodes or info.pending))

    def set_namespace(self, name: str, labels: Mapping[str, str] | None) -> None:
        if self._session.affinity.set_namespace(name, labels):
            self._cycle.cluster_changed(freed=True)

    def set_volume(self, name: str, volume: Volume | None) -> None:
        """Add or update an unbound volume. None is for one that no claim can be given."""
        if self._session.volumes.set_volume(name, volume):
            if volume is None:
                self._cycle.cluster_changed(freed=False)
            else:
                self._cycle.nodes_changed([None])

    def set_provisioners(self, by_storage_class: Mapping[str, Provisioner]) -> None:
        if self._session.volumes.set_provisioners(by_storage_class):
            self._cycle.nodes_changed([None])

    def set_attach_limits(self, node: str, limits: AttachLimits) -> None:
        if self._session.volumes.set_limits(node, limits):
            self._cycle.nodes_changed([node])

    def set_queues(self, queues: Mapping[str, Queue]) -> None:
        self._session.quotas.set_queues(queues)
        self._cycle.nodes_changed([None])

    def set_usage(self, usage: Mapping[str, Amounts] | None) -> None:
        """Set each queue's recent usage, in millionths of the cluster. None turns fairness over time off."""
        self._session.quotas.past_usage = usage
        self._cycle.cluster_changed(freed=False)

    def set_namespace_quotas(self, quotas: Iterable[NamespaceQuota]) -> None:
        self._session.quotas.set_namespace_quotas(quotas)
        self._cycle.nodes_changed([None])

    def set_budgets(self, budgets: Mapping[str, DisruptionBudget]) -> None:
        self._cycle.disruption.set_budgets(budgets)
        self._cycle.cluster_changed(freed=True)

    def set_idle_warnings(self, warnings: Mapping[IdleSpell, float]) -> None:
        """Say when the pods of each spell were warned. A `watching` engine evicts no other pod for being idle."""
        if warnings != self._session.idle.warnings:
            self._session.idle.warnings = dict(warnings)
            self._cycle.cluster_changed(freed=False)

    def hold(self, holds: Iterable[IdleHold]) -> None:
        """Take up the holds that a scheduler has stored."""
        self._cycle.hold(holds)

    def activate(self, uid: str) -> None:
        """Try the pod's job before all others, once."""
        if pod := self._session.pods.get(uid):
            self._cycle.activate(pod.job_key)

    def bind_failed(self, uid: str, not_before: float) -> bool:
        """Keep a gang's pod on its node after a failed Binding, to be bound again from `not_before`.

        Returns False, and does nothing, for any other pod.
        """
        pod = self._session.pods.get(uid)
        if pod is None or not pod.job.root.is_gang or pod.state is not PodState.RUNNING:
            return False
        self._cycle.bind_failed(pod, not_before)
        return True

    def binding_outdated(self, uid: str) -> None:
        """Keep an assumed pod's capacity, since it changed before its Binding landed, and have it bound again at once.

        Merely going first would not do: another job may have reserved that capacity meanwhile.
        """
        if (pod := self._session.in_state[PodState.RUNNING].get(uid)) is not None:
            self._cycle.bind_failed(pod, self._session.time)

    def eviction_failed(
        self, plan: EvictionPlan, evicted: Container[str], refused: str | None, now: float
    ) -> list[str]:
        """Abandon a plan. Its victims that are not among `evicted` run on, and `refused` is left alone for a while.

        Returns the UIDs of the pods that lose their nomination.
        """
        self._cycle.eviction_failed(plan, evicted, refused, now)
        in_vain = any(eviction.pod.uid in evicted for eviction in plan.evictions)
        return self._cycle.withdraw((placement.pod.uid for placement in plan.nominees), in_vain=in_vain)

    def withdraw(self, uids: Iterable[str]) -> list[str]:
        """Make those of the pods that are nominated pending again, and return their UIDs."""
        return self._cycle.withdraw(uids)

    def compact_on_paper(self) -> Forecast:
        """Make at once all the moves that compaction would make if nothing else changed. This is only for a plan."""
        return forecast(self._session, self._cycle.disruption, self._cycle.idle_fit)

    def refresh_weights(self) -> None:
        """Take the packing weights from the current pods now, without waiting for them to drift."""
        self._weighed_kinds = self._session.ledger.kinds
        weights = self._mix.weigh(self._session.ledger.now)
        self._session.select_now.scorer.set_weights(weights)
        self._session.select_soon.scorer.set_weights(weights)

    def _hold_after(self, victim: Pod) -> None:
        """Begin the hold of an idle victim's workload, now that the eviction is known to have happened."""
        if hold := self._session.idle.hold_for(victim, victim.evicted_at or self._session.time):
            self._cycle.hold([hold])

    def _requeue(self, claims: Iterable[ClaimInfo]) -> None:
        """Have the queue entries of the claims' pending pods made anew."""
        for claim in claims:
            for pod in claim.pending.values():
                self._cycle.queue.mark_dirty(pod.job_key)

    def _count_in_mix(self, before: Pod | None, after: Pod | None) -> None:
        old = before.shape if before and before.state is not SUCCEEDED else None
        new = after.shape if after and after.state is not SUCCEEDED else None
        if old != new:
            if old is not None:
                self._mix.count(old, -1)
            if new is not None:
                self._mix.count(new, 1)

    def _with_decisions(self, before: Pod, pod: Pod) -> Pod:
        """The pod with what the engine has decided about it and the API server does not show yet."""
        if before.was_moved:
            pod = structs.replace(pod, was_moved=True)
        if self._cycle.disruption.is_evicted(pod.uid):
            recreated, is_idle = before.will_be_recreated, before.gives_way_idle
            return structs.replace(pod, state=PodState.TERMINATING, will_be_recreated=recreated, gives_way_idle=is_idle)
        still_waits = pod.state is PodState.PENDING and not pod.blocked
        if still_waits and before.state is PodState.NOMINATED and before.node and _request(before) == _request(pod):
            pod = structs.replace(pod, volumes=before.volumes, device_resources=before.device_resources)
            return pod.placed(before.node, before.grants, PodState.NOMINATED, before.started, before.allocations)
        return pod


def _request(pod: Pod) -> object:
    """All that a nomination was chosen for."""
    return pod.shape, pod.claims, pod.constraints, pod.job_key


def _footprint(pod: Pod) -> object:
    """All about a placed pod that can matter to others."""
    taken = pod.node, pod.state, pod.card_uses, pod.lacks_grant, pod.claims, pod.server and pod.server.name, pod.shape
    return *taken, pod.device_resources, pod.constraints, pod.job, pod.priority, pod.evictable, pod.labels
