"""The pods of one job, by sub-group and state, and whether they make up its minimum."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from aliquot.model.jobs import Disruption, Job, SubGroup
from aliquot.model.pods import PENDING, RUNNING, STUCK, SUCCEEDED, TERMINATING, Pod, PodState, natural_sort_key

_Rank = tuple[int, float, tuple[str, str], str]
_Counts = Mapping[str, int]  # pods by the name of their sub-group
_NO_PODS: _Counts = {}
_NO_JOB = Job()


def rank(pod: Pod) -> _Rank:
    """The order of a job's pods. The lowest is placed first, and evicted last."""
    return -pod.rank, pod.created, natural_sort_key(pod.name), pod.uid


def _pending_key(pod: Pod) -> _Rank:
    """`rank`, or a cheaper key for a pod that is a job by itself."""
    return rank(pod) if pod.job.key else (0, 0.0, ("", ""), pod.uid)


def _precedence(terms: tuple[int, Job]) -> tuple[int, bool, str]:
    """Where a job's pods disagree, those with the highest priority speak for it, and then those with a topology."""
    priority, spec = terms
    return priority, spec.root.has_topology, repr(spec)


class JobInfo:
    """One job's pods. A job is scheduled in steps: first its whole minimum, then one pod or sub-group at a time."""

    __slots__ = (
        "_existing",
        "_pending",
        "_specs",
        "_succeeded",
        "is_gang",
        "key",
        "placed",
        "pods",
        "priority",
        "running",
        "spec",
    )

    def __init__(self, key: str) -> None:
        self.key = key
        self.priority, self.spec, self.is_gang = 0, _NO_JOB, False  # by its pods' `_precedence`
        self.pods: dict[str, Pod] = {}
        # The next five are by the name of the sub-group.
        self.running: dict[str, int] = {}
        self.placed: dict[str, int] = {}  # running, nominated or reserved
        self._succeeded: dict[str, int] = {}
        self._existing: dict[str, int] = {}  # in any state but that; not for the unnamed root
        self._pending: dict[str, list[_Rank]] = {}  # sorted, and without the blocked pods
        self._specs: dict[tuple[int, Job], int] = {}  # how many pods give each priority and spec

    @property
    def has_pending(self) -> bool:
        return any(self._pending.values())

    @property
    def has_min_placed(self) -> bool:
        return self.has_min_members(self.spec.root, self.placed)

    @property
    def is_stale(self) -> bool:
        """Whether some of its pods run, but fewer than its minimum."""
        if not any(self.running.values()) or any(self._succeeded.values()):
            return False
        return not self.has_min_members(self.spec.root, self.running)

    def count(self, pod: Pod, times: int) -> None:
        """Add a pod, or with -1 remove it."""
        specs, terms = self._specs, (pod.priority, pod.job)
        seen = specs.get(terms, 0)
        if times > 0:
            self.pods[pod.uid] = pod
            if not seen:
                self._follow(max(terms, (self.priority, self.spec), key=_precedence) if specs else terms)
            specs[terms] = seen + 1
        else:
            del self.pods[pod.uid]
            if seen > 1:
                specs[terms] = seen - 1
            else:
                del specs[terms]
                if specs and terms == (self.priority, self.spec):
                    self._follow(max(specs, key=_precedence))
        self._count_state(pod, times)

    def replace(self, before: Pod, pod: Pod) -> None:
        """Take a new version of a pod, which has the same priority and spec."""
        del self.pods[pod.uid]  # they are in the order of their last change
        self.pods[pod.uid] = pod
        self._count_state(before, -1)
        self._count_state(pod, 1)

    def _count_state(self, pod: Pod, times: int) -> None:
        state, group = pod.state, pod.sub_group
        if group and state is not SUCCEEDED:
            self._existing[group] = self._existing.get(group, 0) + times
        if state is PENDING:
            if pod.blocked is None:
                keys = self._pending.setdefault(group, [])
                if times > 0:
                    insort(keys, _pending_key(pod))
                else:
                    del keys[bisect_left(keys, _pending_key(pod)) if len(keys) > 1 else 0]
        elif state is SUCCEEDED:
            self._succeeded[group] = self._succeeded.get(group, 0) + times
        elif state is not TERMINATING and state is not STUCK:
            self.placed[group] = self.placed.get(group, 0) + times
            self.running[group] = self.running.get(group, 0) + (times if state is RUNNING else 0)

    def pending(self, group: SubGroup) -> Iterator[Pod]:
        """The sub-group's pods that can be tried, by rank. The caller may place each pod as it is given."""
        for leaf in group.leaves() if group.sub_groups else (group,):
            keys, at = self._pending.get(leaf.name, []), 0
            while at < len(keys):
                key = keys[at]
                yield self.pods[key[-1]]
                if at < len(keys) and keys[at] == key:
                    at += 1

    def members(self, group: SubGroup, *states: PodState) -> list[Pod]:
        names = group.leaf_names
        return [pod for pod in self.pods.values() if pod.state in states and pod.sub_group in names]

    def size(self, group: SubGroup, counts: _Counts, less: _Counts = _NO_PODS) -> int:
        """The sub-group's pods among `counts`. Succeeded pods count too, or a job's last pods could never start."""
        if group.sub_groups:
            return sum(self.size(child, counts, less) for child in group.sub_groups)
        return counts.get(group.name, 0) + self._succeeded.get(group.name, 0) - less.get(group.name, 0)

    def has_only_its_leader(self, group: SubGroup) -> bool:
        """Whether the sub-group's other pods have yet to be created, which they are only once this one is bound."""
        return group.cards_with_followers is not None and self.size(group, self._existing) == 1

    def with_only_their_leader(self, group: SubGroup) -> Iterator[SubGroup]:
        """The outermost such sub-groups, from this one down."""
        if self.has_only_its_leader(group):
            yield group
        else:
            for child in group.sub_groups:
                yield from self.with_only_their_leader(child)

    def minimum(self, group: SubGroup) -> tuple[int, int]:
        """How many pods, and how many whole children, the sub-group needs at present."""
        if group.cards_with_followers is not None and self.has_only_its_leader(group):
            return 1, min(group.min_sub_groups, 1)
        return group.min_member, group.min_sub_groups

    def has_min_members(self, group: SubGroup, counts: _Counts, less: _Counts = _NO_PODS) -> bool:
        pods, children = self.minimum(group)
        if self.size(group, counts, less) < pods:
            return False
        return not children or sum(self.has_min_members(child, counts, less) for child in group.sub_groups) >= children

    def runs_minimums_of(self, pods: Iterable[Pod]) -> bool:
        """Whether the job runs its minimum, and so does each sub-group that has one of these pods."""
        names, groups = {pod.sub_group for pod in pods}, [self.spec.root]
        for group in groups:
            groups += [child for child in group.sub_groups if not names.isdisjoint(child.leaf_names)]
        return all(self.has_min_members(group, self.running) for group in groups)

    def placed_or_pending(self) -> _Counts:
        names = {*self.placed, *self._pending}
        return {name: self.placed.get(name, 0) + len(self._pending.get(name, ())) for name in names}

    def next_pods(self) -> list[Pod]:
        """The pods that must be placed together for the job to take its next step."""
        root = self.spec.root
        if not self.is_gang:
            return [self.pods[keys[0][-1]]] if (keys := self._pending.get(root.name)) else []
        return self._pods_for_minimum(root) or self._pods_beyond_minimum(root)

    def fails_without(self, removed: Iterable[Pod]) -> bool:
        """Whether the whole job would fall below its minimum without these running pods."""
        root, less = self.spec.root, Counter(pod.sub_group for pod in removed)
        if root.disruption is Disruption.ALL:
            return bool(less)
        taken_along = self._lost_sub_groups(less) if root.disruption is Disruption.SINGLE else ()
        return not self._keeps_minimum(root, {**less, **{name: self.running.get(name, 0) for name in taken_along}})

    def failed_sub_groups(self, removed: Iterable[Pod]) -> set[str]:
        """The names of the sub-groups whose pods must all go if these running pods do."""
        return self._lost_sub_groups(Counter(pod.sub_group for pod in removed))

    def sub_groups_below_minimum(self, removed: Iterable[Pod]) -> set[str]:
        """`failed_sub_groups`, with those too whose running pods would be left to run on below a minimum."""
        return self._lost_sub_groups(Counter(pod.sub_group for pod in removed), singles_run_on=False)

    def _lost_sub_groups(self, less: _Counts, *, singles_run_on: bool = True) -> set[str]:
        failed, groups = set[str](), [self.spec.root]
        for group in groups:
            runs_on = singles_run_on and group.disruption is Disruption.SINGLE
            if runs_on or (group.disruption is not Disruption.ALL and self._keeps_minimum(group, less)):
                groups += group.sub_groups
            elif not group.leaf_names.isdisjoint(less):
                failed |= group.leaf_names
        return failed

    def open_sub_groups(self, group: SubGroup) -> Sequence[SubGroup]:
        """The children that may be placed now. If they start in order, each waits for earlier ones that are pending."""
        if group.starts_in_order:
            for at, child in enumerate(group.sub_groups):
                if not self.has_min_members(child, self.placed) and any(self.pending(child)):
                    return group.sub_groups[: max(at + 1, group.min_sub_groups)]
        return group.sub_groups

    def _keeps_minimum(self, group: SubGroup, less: _Counts) -> bool:
        needed = [group]
        if group.starts_in_order:
            needed += [child for child in group.sub_groups if self.has_min_members(child, self.running)]
        return all(self.has_min_members(each, self.running, less) for each in needed)

    def _pods_for_minimum(self, group: SubGroup) -> list[Pod]:
        if self.has_min_members(group, self.placed):
            return []
        members, children = self.minimum(group)
        missing = members - self.size(group, self.placed)
        if not group.sub_groups:
            return [self.pods[key[-1]] for key in self._pending.get(group.name, [])[: max(missing, 0)]]
        existing = self.placed_or_pending()
        complete = [child for child in self.open_sub_groups(group) if self.has_min_members(child, existing)]
        complete.sort(key=lambda child: not self.has_min_members(child, self.placed))
        pods = {pod.uid: pod for child in complete[:children] for pod in self._pods_for_minimum(child)}
        for pod in self.pending(group):
            if len(pods) >= missing:
                break
            pods[pod.uid] = pod
        return list(pods.values())

    def _pods_beyond_minimum(self, group: SubGroup) -> list[Pod]:
        if not group.sub_groups:
            return next(([pod] for pod in self.pending(group)), [])
        steps = (
            self._pods_for_minimum(each) or self._pods_beyond_minimum(each) for each in self.open_sub_groups(group)
        )
        return next(filter(None, steps), [])

    def _follow(self, terms: tuple[int, Job]) -> None:
        self.priority, spec = terms
        if spec is not self.spec:
            self.spec, self.is_gang = spec, spec.root.is_gang
