"""Tracks the allocation, the limits and the fair share of each queue and namespace."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import add, sub

from aliquot.engine.quota.charges import CORES, MIB, NON_PREEMPTIBLE, Charge, QuotaUsage, on_one_model
from aliquot.engine.quota.fair_share import QueueDemand, fair_shares
from aliquot.engine.quota.hierarchy import QueueTree
from aliquot.engine.quota.limits import QuotaLimit
from aliquot.engine.quota.model_quotas import ModelQuotas
from aliquot.model.cards import MILLION, Load
from aliquot.model.pods import Pod, PodState
from aliquot.model.queues import (
    NOTHING,
    Amounts,
    ModelSummary,
    NamespaceQuota,
    Queue,
    QueueSummary,
    Resource,
    ResourceShare,
)
from aliquot.model.selectors import model_key, model_matches, on_model
from aliquot.model.unschedulable import Reason

Bounds = tuple[int | None, ...]  # by resource; None is unlimited

_RESOURCES = range(len(Resource))
_UNITS = {Resource.GPU: MILLION, Resource.CPU: 1, Resource.MEMORY: 1}


class Quotas:
    """The charge of every pod, summed by queue and by namespace.

    It is one *division* of the cluster among the queues. Each model that has a quota is another, in `models`: a
    `Quotas` whose GPU is only the cards of that model, and which has no CPU or memory.
    """

    def __init__(self, model: str = "") -> None:
        self.model = model
        self._supply_by_model = Counter[str]()
        self.charges: dict[str, Charge] = {}  # by pod UID
        self.not_demand: set[str] = set()  # the UIDs of the pending pods that could not run on the idle cluster
        self.tree = QueueTree({})
        self.limits_version = 0  # changes with any queue, or quota of a namespace
        self.shares: dict[str, Amounts] = {}
        self.exact_shares = self.shares  # as they would be if no KAI Queue were rounded
        self.shares_version = 0
        self.past_usage: Mapping[str, Amounts] | None = None
        self._namespace_quotas: dict[str, tuple[int | None, int | None]] = {}
        self._rebuild()

    @property
    def divisions(self) -> list["Quotas"]:
        """Those of the models, and then the general one."""
        return [*self.models.values(), self]

    def dividing(self, model: str) -> list["Quotas"]:
        """Return the divisions that have the cards of this model."""
        return [quotas for name, quotas in self.models.items() if model_matches(name, model)]

    def count_supply(self, by_model: Iterable[tuple[str, int]], times: int) -> None:
        """Add cards to the cluster, or with -1 remove them."""
        for model, amount in by_model:
            self._supply_by_model[model] += times * amount
            if self.models:
                self._forget_limits()

    def set_queues(self, queues: Mapping[str, Queue]) -> None:
        self.tree = QueueTree(queues)
        self._rebuild()

    def set_namespace_quotas(self, quotas: Iterable[NamespaceQuota]) -> None:
        """Replace all the quotas of namespaces. Of several in one namespace, the smallest applies."""
        self._namespace_quotas = {}
        for quota in quotas:
            mib, cores = self._namespace_quotas.get(quota.namespace, (None, None))
            self._namespace_quotas[quota.namespace] = least(mib, quota.memory_mib), least(cores, quota.cores)
        self._rebuild()

    def charge(self, uid: str, charge: Charge | None) -> None:
        """Set or remove the charge of a pod."""
        if (before := self.charges.get(uid)) == charge:
            return
        if before is not None:
            del self.charges[uid]
            self._add(before, -1)
        if charge is not None:
            self.charges[uid] = charge
            self._add(charge, 1)
        if uid in self.not_demand:
            self._leave_out(before, -1)
            self._leave_out(charge, 1)
        if self.models:
            for model, quotas in self.models.items():
                quotas.charge(uid, charge and on_one_model(charge, model))

    def set_demand(self, uid: str, counts: bool) -> None:
        """Say whether a pod counts as its queue's demand while it is pending."""
        if counts == (uid in self.not_demand):
            self.not_demand ^= {uid}
            self._leave_out(self.charges.get(uid), -1 if counts else 1)
            for quotas in self.models.values():
                quotas.set_demand(uid, counts)

    def limits(self, queue: str | None, namespace: str) -> list[QuotaLimit]:
        if (queue, namespace) not in self._limits:
            of_queues = *self._model_quotas.limits(queue), *self._queue_limits(queue)
            self._limits[queue, namespace] = [*of_queues, *self._namespace_limits(namespace)]
        return self._limits[queue, namespace]

    def has_limit_for(self, pod: Pod) -> bool:
        """Whether any limit applies to the pod. A queue's quota limits only non-preemptible pods."""
        queue, namespace, preemptible = key = pod.job.queue, pod.namespace, pod.job.preemptible
        if key not in self._has_limit:
            limits = self.limits(queue, namespace)
            self._has_limit[key] = any(not preemptible or not limit.is_quota for limit in limits)
        return self._has_limit[key]

    def exceeded_limit(self, charge: Charge, *, now: bool, counted: bool = False) -> QuotaLimit | None:
        """Return the first limit that the charge exceeds. `counted` says that the usage includes it already."""
        for limit in self.limits(charge.queue, charge.namespace):
            if (wanted := limit.of(charge)) and limit.used(now=now) + (0 if counted else wanted) > limit.bound:
                return limit
        return None

    def allocated(self, queue: str) -> Amounts:
        return tuple(map(self.usage_by_queue[queue].allocated, _RESOURCES))

    def entitlement(self, queue: str) -> Bounds:
        """Return what cannot be reclaimed from a queue: the larger of its quota and fair share, within its limit."""
        return _entitlement(self.tree.queues[queue].resources, self.shares[queue])

    def quota(self, queue: str) -> Bounds:
        return tuple(spec.quota for spec in self.tree.queues[queue].resources)

    def has_quota(self, queue: str | None) -> bool:
        """Whether the queue may reclaim this GPU. For a model, it or an ancestor or a descendant has a quota of it."""
        terms = self.tree.queues.get(queue or "")
        return terms is not None and terms.resources[Resource.GPU].is_set

    def has_quota_left(self, queue: str | None, gpu: int) -> bool:
        """Whether so much more GPU is within the quota of the queue, or of the nearest ancestor that has any."""
        quotas = ((name, self.quota(name)[Resource.GPU]) for name in self.tree.path(queue) if self.has_quota(queue))
        return next((self.allocated(name)[Resource.GPU] + gpu <= quota for name, quota in quotas if quota), False)

    def fair_share(self, queue: str) -> Bounds:
        """Return the queue's fair share. It is None for CPU or memory with no quota, which is not divided."""
        pairs = enumerate(zip(self.shares[queue], self.quota(queue), strict=True))
        return tuple(None if quota is None and at != Resource.GPU else share for at, (share, quota) in pairs)

    def guarantee(self, queue: str) -> Bounds:
        """Return the queue's quota. An unlimited quota of GPU guarantees the fair share."""
        pairs = zip(self.quota(queue), self.fair_share(queue), strict=True)
        return tuple(share if quota is None else quota for quota, share in pairs)

    def reclaimable_above(self, queue: str) -> Bounds:
        """Return the entitlement, by the share before rounding if that is larger."""
        shares = tuple(map(max, self.shares[queue], self.exact_shares[queue]))
        return _entitlement(self.tree.queues[queue].resources, shares)

    def demand(self, queue: str, resource: Resource) -> int:
        return self._demand(self.tree.queues[queue], resource, exact=True).demand

    def siblings_below_share(self, leaf: str | None, more: int = 0) -> list[str]:
        """Return those of each queue on the leaf's path that, with `more` GPU, is above its entitlement."""
        gpu, usage, found = Resource.GPU, self.usage_by_queue, list[str]()
        for name in self.tree.path(leaf):
            entitled = self.entitlement(name)[gpu]
            if entitled is not None and usage[name].allocated(gpu) + more > entitled:
                siblings = self.tree.children[self.tree.queues[name].parent]
                found += (other for other in siblings if usage[other].allocated(gpu) < self.shares[other][gpu])
        return found

    def update_fair_shares(self, supply: Amounts, stuck: Sequence[Charge] = ()) -> None:
        """Divide the supply. The `stuck` charges, which it already lacks, are taken from the supply of each model."""
        for model, quotas in self.models.items():
            version, quotas.past_usage = quotas.shares_version, self.past_usage
            quotas.update_fair_shares(self._supply_of(model, stuck))
            self.shares_version += quotas.shares_version - version
        shares = self._fair_shares(supply)
        exact = self._fair_shares(supply, exact=True) if self.tree.has_rounding else shares
        self.shares_version += (shares, exact) != (self.shares, self.exact_shares)
        self.shares, self.exact_shares = shares, exact

    def _fair_shares(self, supply: Amounts, *, exact: bool = False) -> dict[str, Amounts]:
        tree = self.tree
        total = tuple(max(supply[r] - self._outside.allocated(r), 0) for r in _RESOURCES)
        shares: dict[str | None, Amounts] = {None: total}
        for parent, names in tree.children.items():
            if names:
                queues = sorted((tree.queues[name] for name in names), key=lambda queue: (queue.created, queue.name))
                columns = [
                    fair_shares(shares[parent][r], [self._demand(q, r, exact=exact) for q in queues], unit)
                    for r, unit in _UNITS.items()
                ]
                shares.update(zip((queue.name for queue in queues), zip(*columns, strict=True), strict=True))
        return {name: shares[name] for name in tree.paths}

    def _supply_of(self, model: str, stuck: Sequence[Charge]) -> Amounts:
        held = sum(on_model(charge.models, model) for charge in stuck)
        return on_model(self._supply_by_model.items(), model) - held, 0, 0

    def summaries(self, supply: Amounts, stuck: Sequence[Charge] = ()) -> list[QueueSummary]:
        shares, by_model = self._fair_shares(supply), {}
        for model, quotas in self.models.items():
            quotas.past_usage = self.past_usage
            by_model[model] = {each.queue.name: each for each in quotas.summaries(self._supply_of(model, stuck))}
        return [
            QueueSummary(
                queue,
                shares[name],
                *self._of_real_pods(self.usage_by_queue[name]),
                "",
                tuple(sorted(self._model_summaries(queue, by_model))),
            )
            if name in self.usage_by_queue
            else QueueSummary(queue, NOTHING, NOTHING, NOTHING, self.tree.problem(name))
            for name, queue in sorted(self.tree.queues.items())
        ]

    def _model_summaries(
        self, queue: Queue, by_model: Mapping[str, Mapping[str, QueueSummary]]
    ) -> Iterator[ModelSummary]:
        """Yield the figures of each model that the queue has a quota or a limit of, or whose division it is in."""
        limits = {model_key(name): (name, limit) for name, limit in queue.model_limits}
        for model, summaries in by_model.items():
            its, (_, limit) = summaries[queue.name], limits.pop(model_key(model), ("", None))
            share, gpu = its.queue.resources[Resource.GPU], Resource.GPU
            if share.is_set or limit is not None or its.requested[gpu]:
                figures = its.fair_share[gpu], its.allocated[gpu], its.requested[gpu]
                yield ModelSummary(model, share.quota or 0, limit, *figures)
        by_state = self.usage_by_queue[queue.name].models
        for name, limit in limits.values():
            held = sum(on_model(by_state[state].items(), name) for state in (PodState.RUNNING, PodState.NOMINATED))
            yield ModelSummary(name, 0, limit, None, held, None)

    def namespace_usage(self) -> list[tuple[NamespaceQuota, Load]]:
        """Return each namespace's quota, with what is charged to it."""
        return [
            (NamespaceQuota(name, *self._namespace_quotas[name]), Load(usage.allocated(MIB), usage.allocated(CORES)))
            for name, usage in self._namespaces.items()
        ]

    @staticmethod
    def _of_real_pods(usage: QuotaUsage) -> tuple[Amounts, Amounts]:
        """Return allocated and requested, without the replacements of moved pods, which do not exist yet."""
        moved = tuple(usage.figures[PodState.MOVED])
        return minus(tuple(map(usage.allocated, Resource)), moved), minus(tuple(map(usage.requested, Resource)), moved)

    def _demand(self, queue: Queue, resource: Resource, *, exact: bool) -> QueueDemand:
        spec = queue.resources[resource]
        usage = self.usage_by_queue[queue.name]
        demand = least(usage.demand(resource), spec.limit) or 0
        past = None if self.past_usage is None else self.past_usage.get(queue.name, NOTHING)[resource]
        quota = spec.quota
        if self.models and resource is Resource.GPU and quota is not None:  # nobody else can be given those cards
            held = (
                least(q.allocated(queue.name)[resource], q.quota(queue.name)[resource]) for q in self.models.values()
            )
            quota = max(quota, sum(amount or 0 for amount in held))
        return QueueDemand(
            quota, spec.weight, demand, queue.priority, past, spec.limit, queue.rounds_share and not exact
        )

    def _rebuild(self) -> None:
        self.usage_by_queue: dict[str, QuotaUsage] = {}
        for name in self.tree.paths:
            queue = self.tree.queues[name]
            parent = self.usage_by_queue.get(queue.parent or "")
            self.usage_by_queue[name] = QuotaUsage(parent, by_model=bool(queue.model_limits))
        self.recharged: set[str | None] = set()  # the queues whose pods' charges have changed; the reader empties it
        self._outside = QuotaUsage()  # pods in no queue, or in an invalid one
        self._namespaces = {name: QuotaUsage(of_namespace=True) for name in self._namespace_quotas}
        self._model_quotas = ModelQuotas(self.tree, self._supply_by_model)
        self.models = {name: self._division(name, queues) for name, queues in self._model_quotas.queues_by_model()}
        self._forget_limits()
        self.shares = {name: self.shares.get(name, NOTHING) for name in self.usage_by_queue}
        exact = {name: self.exact_shares.get(name, NOTHING) for name in self.usage_by_queue}
        self.exact_shares = exact if self.tree.has_rounding else self.shares
        self.shares_version += 1
        for charge in self.charges.values():
            self._add(charge, 1)
        for uid in self.not_demand:
            self._leave_out(self.charges.get(uid), 1)

    def _division(self, model: str, queues: Mapping[str, Queue]) -> "Quotas":
        quotas = Quotas(model)
        quotas.charges = {uid: part for uid, each in self.charges.items() if (part := on_one_model(each, model))}
        quotas.not_demand = set(self.not_demand)
        quotas.set_queues(queues)
        return quotas

    def _forget_limits(self) -> None:
        self._limits: dict[tuple[str | None, str], list[QuotaLimit]] = {}
        self._has_limit: dict[tuple[str | None, str, bool], bool] = {}
        self.limits_version += 1

    def _leave_out(self, charge: Charge | None, times: int) -> None:
        if charge is not None and charge.state is PodState.PENDING:
            for name in self.tree.path(charge.queue):
                for resource in _RESOURCES:
                    self.usage_by_queue[name].not_demand[resource] += times * charge.figures[resource]

    def _add(self, charge: Charge, times: int) -> None:
        if usage := self.usage_by_queue.get(charge.queue or ""):
            usage.add(charge, times)
            self.recharged.add(charge.queue)
        else:
            self._outside.add(charge, times)
        if charge.namespace in self._namespaces:
            self._namespaces[charge.namespace].add(charge, times)
        if self.models:
            self._model_quotas.add(charge, times)

    def _queue_limits(self, leaf: str | None) -> Iterable[QuotaLimit]:
        for name in self.tree.path(leaf):
            queue, usage = self.tree.queues[name], self.usage_by_queue[name]
            for resource, spec in enumerate(queue.resources):
                if spec.limit is not None:
                    yield QuotaLimit(Reason.QUEUE_LIMIT, name, usage, spec.limit, resource)
                if spec.quota is not None:
                    quota = max(spec.quota, self._model_quotas.total(name) if resource == Resource.GPU else 0)
                    yield QuotaLimit(Reason.QUEUE_QUOTA, name, usage, quota, NON_PREEMPTIBLE + resource)
            for model, limit in queue.model_limits:
                yield QuotaLimit(Reason.QUEUE_MODEL_LIMIT, name, usage, limit, model=model)

    def _namespace_limits(self, namespace: str) -> Iterable[QuotaLimit]:
        for figure, bound in zip((MIB, CORES), self._namespace_quotas.get(namespace, ()), strict=False):
            if bound is not None:
                yield QuotaLimit(Reason.NAMESPACE_QUOTA, namespace, self._namespaces[namespace], bound, figure)


@lru_cache(maxsize=4096)
def _entitlement(specs: tuple[ResourceShare, ...], shares: Amounts) -> Bounds:
    return tuple(
        least(None if spec.quota is None else max(spec.quota, share), spec.limit)
        for spec, share in zip(specs, shares, strict=True)
    )


def within(amounts: Iterable[int], bounds: Iterable[int | None]) -> bool:
    return all(bound is None or amount <= bound for amount, bound in zip(amounts, bounds, strict=True))


def plus(one: Amounts, other: Amounts) -> Amounts:
    return tuple(map(add, one, other))


def minus(one: Amounts, other: Amounts) -> Amounts:
    return tuple(map(sub, one, other))


def least(one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None else min(one, other)
