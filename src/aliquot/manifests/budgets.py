"""Reads what limits a namespace: its ResourceQuotas on GPU, and its disruption budgets."""

import math
from collections.abc import Sequence
from fractions import Fraction

from aliquot.manifests import hami_asks, team_objects
from aliquot.manifests.constraints import label_selector
from aliquot.manifests.values import amount, natural_number
from aliquot.model.filters import selects
from aliquot.model.pods import Pod, State
from aliquot.model.queues import Budget, NamespaceQuota


def read_namespace_quota(source: team_objects.ResourceQuota) -> NamespaceQuota | None:
    mib, cores = (
        amount(key, source.spec.hard[key]) if key in source.spec.hard else None
        for key in (f"limits.{hami_asks.MEMORY}", f"limits.{hami_asks.CORES}")
    )
    if mib is None and cores is None:
        return None
    return NamespaceQuota(source.metadata.namespace, mib and hami_asks.as_mib(mib), cores)


def read_budget(source: team_objects.DisruptionBudget, pods: Sequence[Pod] | None) -> Budget | None:
    """`pods` stands in for the controller, where it has not written the status."""
    if source.spec.selector is None:
        return None
    namespace, selector, status = source.metadata.namespace, label_selector(source.spec.selector), source.status
    # `kubectl create --dry-run` prints a status of zeros that no controller wrote.
    is_counted = status.disruptions_allowed is not None and (status.observed_generation or status.expected_pods != 0)
    if pods is None or is_counted:
        return Budget(namespace, selector, status.disruptions_allowed or 0)
    chosen = [
        p for p in pods if p.namespace == namespace and p.state is not State.FINISHED and selects(selector, p.labels)
    ]
    needed = _of("spec.minAvailable", source.spec.min_available or 0, len(chosen))
    if source.spec.max_unavailable is not None:
        needed = len(chosen) - _of("spec.maxUnavailable", source.spec.max_unavailable, len(chosen))
    return Budget(namespace, selector, sum(pod.state is State.RUNNING for pod in chosen) - needed)


def _of(name: str, value: int | str, total: int) -> int:
    number = natural_number(name, str(value).removesuffix("%"))
    return math.ceil(Fraction(number * total, 100)) if str(value).endswith("%") else number
