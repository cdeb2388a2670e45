"""Decides which pending pods count as their queues' demand: those that could run on the idle cluster."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from aliquot.engine.reserve.idle_fit import IdleFit
from aliquot.engine.state.job_info import JobInfo
from aliquot.engine.state.session import Session
from aliquot.model.pods import PENDING, Pod

_Subject = TypeVar("_Subject", Pod, JobInfo)


@dataclass(slots=True)
class _PodClass:
    """Pending pods for which `IdleFit.pod_fits` gives one answer."""

    key: Hashable
    fits: bool
    uids: set[str] = field(default_factory=set)


class Demand:
    """Keeps `Quotas.not_demand` up to date, and judges again only what a change may have affected.

    Each pod must fit alone. A gang's pod also needs its gang and its sub-group to be complete, and the minimum to fit.
    """

    def __init__(self, session: Session, idle_fit: IdleFit) -> None:
        self._session = session
        self._idle_fit = idle_fit
        self._classes: dict[Hashable, _PodClass] = {}
        self._class_of: dict[str, _PodClass] = {}  # by UID
        self._gangs: dict[str, frozenset[str]] = {}  # of each waiting gang, the sub-groups that are no demand
        self._regrouping: set[str] = set()  # the incomplete gangs that count, since their victims are awaited
        self._limits_version = self._nodes_version = -1

    def update(self, *, thorough: bool = False) -> None:
        """Judge the pods that have changed, and all if a node, a device, a queue or a limit has.

        Some answers rest on other pods, on claims or on volumes. Those are renewed only if `thorough`.
        """
        session = self._session
        session.awaited.match_found()
        changed, pods = session.pop_changed(), session.pods
        if self._limits_version != session.quotas.limits_version:
            self._limits_version = session.quotas.limits_version
            changed = changed | dict.fromkeys([*self._class_of, *session.in_state[PENDING]])
            self._nodes_version = -1
        gangs, self._regrouping = self._regrouping, set()
        moved = []
        for uid, before in changed.items():
            if (pod := pods.get(uid)) is not before or pod is None:  # or the change was undone
                for each in (before, pod):
                    if each is not None and each.job.root.is_gang:
                        gangs.add(each.job_key)
                self._classify(uid, pod)
                moved.append(uid)
        everything = self._nodes_version != session.ledger.nodes_version
        self._nodes_version = session.ledger.nodes_version
        if everything or thorough:
            for members in self._classes.values():
                pod = pods[next(iter(members.uids))]
                is_due = everything or self._idle_fit.may_change(pod, members.fits)
                if is_due and members.fits != _fits(self._idle_fit.pod_fits, pod):
                    members.fits = not members.fits
                    moved += members.uids
            gangs.update([key for key in self._gangs.keys() - gangs if everything or self._may_change(key)])
        for key in sorted(gangs):
            moved += self._judge_gang(key)
        for uid in moved:
            session.quotas.set_demand(uid, uid not in self._class_of or self._counts(uid))
        session.pop_changed()  # the trial placements, all undone

    def _counts(self, uid: str) -> bool:
        pod = self._session.pods[uid]
        return self._class_of[uid].fits and pod.sub_group not in self._gangs.get(pod.job_key, ())

    def _classify(self, uid: str, pod: Pod | None) -> None:
        """Move the pod to its class, or out of all if it is not charged to a queue as pending."""
        before, members = self._class_of.pop(uid, None), None
        is_pending = pod is not None and pod.state is PENDING and pod.blocked is None
        if pod is not None and is_pending and pod.job.queue in self._session.quotas.usage_by_queue:
            if (members := self._classes.get(key := self._idle_fit.equivalence_key(pod))) is None:
                members = self._classes[key] = _PodClass(key, _fits(self._idle_fit.pod_fits, pod))
            members.uids.add(uid)
            self._class_of[uid] = members
        if before is not None and before is not members:
            before.uids.remove(uid)
            if not before.uids:
                del self._classes[before.key]

    def _may_change(self, key: str) -> bool:
        job, fits = self._session.jobs.get(key), not self._gangs[key]
        return job is None or any(self._idle_fit.may_change(pod, fits) for pod in job.next_pods())

    def _judge_gang(self, key: str) -> Iterable[str]:
        """Judge a job, if it is a gang that waits in a queue. Returns its pods' UIDs if the answer has changed."""
        job, before = self._session.jobs.get(key), self._gangs.pop(key, frozenset())
        if job is None:
            return ()
        if job.is_gang and job.has_pending and job.spec.queue in self._session.quotas.usage_by_queue:
            self._gangs[key] = self._left_out(job)
        return job.pods if self._gangs.get(key, frozenset()) != before else ()

    def _left_out(self, job: JobInfo) -> frozenset[str]:
        """The names of the gang's sub-groups whose pods cannot run."""
        root, existing = job.spec.root, job.placed_or_pending()
        if not job.has_min_placed and job.has_min_members(root, existing) and not _fits(self._idle_fit.fits, job):
            return root.leaf_names
        incomplete, groups = frozenset[str](), [root]
        for group in groups:
            if job.has_min_members(group, existing):
                groups += group.sub_groups
            else:
                incomplete |= group.leaf_names
        if incomplete and any(victim.job_key == job.key for victim in self._session.awaited.in_queue(job.spec.queue)):
            self._regrouping.add(job.key)
            return frozenset()
        return incomplete


def _fits(test: Callable[[_Subject], bool], subject: _Subject) -> bool:
    try:
        return test(subject)
    except Exception:  # it is raised again when the job is tried, which parks the pod
        return True
