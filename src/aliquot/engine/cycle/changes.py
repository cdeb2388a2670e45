"""What has changed since the unschedulable jobs were last tried, and which of them that could help."""

from collections import Counter
from collections.abc import Iterable

from aliquot.engine.capacity.arrays import Mask
from aliquot.engine.eviction.actions import Consolidation
from aliquot.engine.quota.limits import QuotaLimit
from aliquot.engine.state.job_info import JobInfo
from aliquot.engine.state.session import Session
from aliquot.model.pods import Pod, PodState

_RESERVATIONS = tuple(state for state in PodState if state.is_reservation)


class Changes:
    """The changes of one *round*, which lasts until no job is active.

    Only the end of a pod that nothing else depends on is looked at closely. Any other change could help any job.
    """

    def __init__(self, session: Session) -> None:
        self.helps_any_job = False
        self.shifts_shares = False
        self._session = session
        self._nodes: set[str | None] = set()  # on which capacity was freed; None is for what is on no node
        self._frees_claims = False  # of devices or of volumes
        self._resources: dict[str, Counter[str]] = {}  # that were freed, by node
        self._nodes_with_cards: set[str] = set()  # on which part of a card was freed
        self._limits: set[QuotaLimit] = set()  # under which room was freed
        self._reserved: set[tuple[str, str]] = set()  # the UID and node of each nominee and placeholder seen

    def pod_leaves(self, pod: Pod) -> None:
        """Note that a pod gives up its place. Call this while the session still has it there."""
        session, node = self._session, pod.node or ""
        self._nodes.add(node)
        self._resources.setdefault(node, Counter()).update(dict(pod.resources))
        if pod.uses_gpu:
            self._nodes_with_cards.add(node)
        if charge := session.quotas.charges.get(pod.uid):
            self._limits.update(each for each in session.quotas.limits(charge.queue, pod.namespace) if each.of(charge))
        self.shifts_shares |= self.counts_toward_shares(pod)
        self._frees_claims |= bool(pod.claims or pod.constraints)
        self.helps_any_job |= bool(pod.claims or pod.constraints or pod.job.root.is_gang or pod.state.is_reservation)

    def may_offer_more(self, nodes: Iterable[str | None]) -> None:
        self._nodes.update(nodes)

    def note_reservations(self) -> None:
        """Remember where capacity is reserved, so that it counts as freed if it is given up."""
        in_state = self._session.in_state
        self._reserved.update((pod.uid, pod.node or "") for state in _RESERVATIONS for pod in in_state[state].values())

    def counts_toward_shares(self, pod: Pod) -> bool:
        return pod.uses_gpu or self._session.quotas.tree.divides_more_than_gpu

    def could_help(self, job: JobInfo) -> bool:
        """Whether an unschedulable job is worth another try."""
        session = self._session
        if self.helps_any_job or (self.shifts_shares and job.spec.queue is not None):
            return True
        if not self._resources:
            return False
        pods = list(job.pending(job.spec.root))
        if job.spec.min_resources or job.spec.root.has_followers:
            return True  # it needs room for more than these pods
        if not pods or any(pod.claims or session.inter_pod.applies_to(pod) for pod in pods):
            return True
        if self._is_under_freed_limit(job, pods[0].namespace):
            return True
        if any(Consolidation(session, job, session.pricing.demand(job.next_pods())).candidates()):
            return True  # a pod that it would move may fit on any node
        return self._frees_a_node_for(pods)

    def nodes_unchanged_for(self, job: JobInfo, taken: Iterable[str]) -> Mask | None:
        """The nodes on which the job could as well have started before this round. None if there are none.

        So it takes nothing that was freed for others. A job that uses a GPU also stays off the `taken` nodes.
        """
        session, pods = self._session, job.next_pods()
        if not pods or self._is_under_freed_limit(job, pods[0].namespace, pods):
            return None
        has_claims = any(pod.claims or (pod.constraints and pod.constraints.unbound_claims) for pod in pods)
        if has_claims and (self._frees_claims or None in self._nodes):
            return None
        given_up = (node for uid, node in self._reserved if uid not in session.pods or session.pods[uid].node != node)
        closed = {*self._nodes, *given_up, *(taken if any(pod.uses_gpu for pod in pods) else ())}
        return session.mask_without(closed)

    def _is_under_freed_limit(self, job: JobInfo, namespace: str, pods: list[Pod] | None = None) -> bool:
        limits = self._session.quotas.limits(job.spec.queue, namespace)
        freed = limits if None in self._nodes else self._limits.intersection(limits)
        return any(pods is None or self._session.pricing.least_price(pods, limit.of) for limit in freed)

    def _frees_a_node_for(self, pods: list[Pod]) -> bool:
        """Whether a node that one of the pods accepts has gained anything that they could have lacked there."""
        session, wanted = self._session, Counter[str]()
        shapes = Counter(pod.shape for pod in pods)
        for shape, count in shapes.items():
            wanted.update({name: amount * count for name, amount in shape.resources})
        failures = [session.select_soon.static_filters.node_failures(shape.nodes) for shape in shapes]
        wants_cards = any(shape.gpu_requests for shape in shapes)
        for node, freed in self._resources.items():
            if session.ledger.node(node) is None:
                continue
            row = session.row_of(node)
            lacked = (session.ledger.now.free(name)[row] - freed[name] < wanted[name] for name in freed & wanted)
            if not all(each[row] for each in failures) and (
                (wants_cards and node in self._nodes_with_cards) or any(lacked)
            ):
                return True
        return False
