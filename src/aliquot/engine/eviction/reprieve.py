"""Reprieves the victims that turn out to be needless. Each is chosen for one pod, and may make another needless."""

from collections.abc import Collection, Mapping

from msgspec import structs

from aliquot.engine.eviction.disruption import DisruptionGuard, VictimGroups
from aliquot.engine.placement.gang import place_members
from aliquot.engine.placement.pod import nomination_is_valid, nominations_are_valid, place_pod
from aliquot.engine.state.job_info import JobInfo, rank
from aliquot.engine.state.session import Session
from aliquot.model.jobs import Disruption
from aliquot.model.pods import Pod, PodState, moved_uid

_MAX_PLACEMENTS = 400  # of whole gangs anew, in pods, for one pass


def unevict(session: Session, victim: Pod) -> None:
    """Mark a victim as running again, and drop any placeholder for its replacement."""
    session.set_pod(structs.replace(victim, state=PodState.RUNNING, will_be_recreated=False, gives_way_idle=False))
    if moved_uid(victim.uid) in session.pods:
        session.remove_pod(moved_uid(victim.uid))


class Reprieve:
    """One pass over victims, dearest first. Each runs on if the nominees still fit, where they are or elsewhere."""

    def __init__(self, session: Session, nominees: Collection[str], preemptors: Mapping[str, str]) -> None:
        """`nominees` are the UIDs of the pods that may be moved, and `preemptors` gives each victim's, by UID."""
        self._session = session
        self._nominees = nominees
        self._preemptors = preemptors
        self._placements_left = _MAX_PLACEMENTS

    def run(self, victims: list[Pod], disruption: DisruptionGuard) -> list[Pod]:
        """Mark the needless victims as running again, and return them."""
        groups = sorted(self._groups(victims, disruption), key=disruption.eviction_cost, reverse=True)
        return [victim for group in groups if self._reprieve(group) for victim in group]

    def _groups(self, victims: list[Pod], disruption: DisruptionGuard) -> VictimGroups:
        """Group the victims as they can be reprieved: alone, or together if none of their sub-group runs on."""
        groups: dict[str, list[Pod]] = {}
        starting = {victim.job_key for victim in victims if disruption.is_just_assumed(victim)}
        for victim in victims:
            root = victim.job.root
            together = root.is_gang and not self._session.jobs[victim.job_key].running.get(victim.sub_group)
            if root.is_gang and root.disruption is Disruption.SINGLE:  # it may run on, but not start, in part
                job = self._session.jobs[victim.job_key]
                together = job.key in starting or (together and bool(job.failed_sub_groups([victim])))
            groups.setdefault(victim.job_key if together else victim.uid, []).append(victim)
        return list(groups.values())

    def _reprieve(self, victims: list[Pod]) -> bool:
        session = self._session
        session.steps.count(len(victims))
        nodes = sorted({victim.node or "" for victim in victims})
        uids = {uid for node in nodes for uid in session.ledger.node_info(node).pods}
        uids.update(self._preemptors[victim.uid] for victim in victims)
        concerned = sorted(self._nominated(uids), key=rank)
        if not any(map(self._may_move, concerned)) and any(map(self._would_overfill, victims)):
            return False
        with session.statement() as statement:
            for victim in victims:
                unevict(session, victim)
            if any(map(self._exceeds_limit, victims)):
                return False
            for pod in (session.pods[pod.uid] for pod in concerned):
                if not (nomination_is_valid(session, pod) or self._move(pod)):
                    return False
            # A victim's node may also be where a moved pod, or a nominee of an earlier cycle, is to go.
            return all(nominations_are_valid(session, node) for node in nodes) and statement.commit()

    def _nominated(self, uids: Collection[str]) -> list[Pod]:
        nominated = self._session.in_state[PodState.NOMINATED]
        return [nominated[uid] for uid in uids if uid in self._nominees and uid in nominated]

    def _would_overfill(self, victim: Pod) -> bool:
        """Whether the victim no longer fits on its cards beside the nominees. This settles most victims quickly."""
        info = self._session.node_of(victim)
        return any(not info.soon_on(at).plus(load).fits(info.cards[at]) for at, load in info.loads[victim.uid].items())

    def _exceeds_limit(self, victim: Pod) -> bool:
        """Whether the victim, running again, would keep a nominee over a limit."""
        quotas = self._session.quotas
        return any(
            limit.of(quotas.charges[victim.uid])
            and limit.usage.figures[PodState.NOMINATED][limit.figure]
            and limit.used(now=False) > limit.bound
            for limit in quotas.limits(victim.job.queue, victim.namespace)
        )

    def _moves_with_gang(self, pod: Pod) -> bool:
        return pod.job.root.is_gang and len(self._session.jobs[pod.job_key].pods) <= self._placements_left

    def _may_move(self, pod: Pod) -> bool:
        return self._moves_with_gang(pod) or (
            not pod.job.root.has_topology and self._session.select_soon.best(pod.shape) is not None
        )

    def _move(self, pod: Pod) -> bool:
        """Place the nominee anew. Within the step limit its gang is, too, since that may take another arrangement."""
        session = self._session
        if self._moves_with_gang(pod):
            return self._move_gang(session.jobs[pod.job_key])
        return not pod.job.root.has_topology and place_pod(session, session.unplace(pod), None, PodState.NOMINATED)

    def _move_gang(self, job: JobInfo) -> bool:
        session = self._session
        uids = {session.unplace(pod).uid for pod in self._nominated(job.pods)}
        self._placements_left -= len(uids)
        return place_members(session, job, uids, PodState.NOMINATED)
