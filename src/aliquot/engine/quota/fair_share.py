"""Divides an amount of one resource among sibling queues. docs/queues.md gives the steps."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from aliquot.model.cards import MILLION


class QueueDemand(NamedTuple):
    quota: int | None
    weight: int
    demand: int  # already capped by its limit
    priority: int = 100
    usage: int | None = None  # millionths of the cluster that it has used recently; None without time-based fairness
    limit: int | None = None
    is_rounded: bool = False


def fair_shares(amount: int, queues: Sequence[QueueDemand], unit: int) -> list[int]:
    """Divide the amount among the queues. Ties go to the earlier queue.

    The queues that are rounded divide what the exact shares of the others leave, with the surplus in whole `unit`s.
    So rounding moves a share only between those.
    """
    queues = [QueueDemand(amount, *q[1:]) if q.quota is None else q for q in queues]
    rounded = [at for at, q in enumerate(queues) if q.is_rounded]
    if len(rounded) == len(queues):
        return _divide(amount, queues, unit)
    shares = _divide(amount, queues, None)
    if rounded:
        theirs = _divide(sum(shares[at] for at in rounded), [queues[at] for at in rounded], unit)
        for at, share in zip(rounded, theirs, strict=True):
            shares[at] = share
    return shares


def _divide(amount: int, queues: Sequence[QueueDemand], unit: int | None) -> list[int]:
    """Give each queue its quota, and the surplus by priority and weight.

    With a `unit` this is KAI's division: a queue whose demand is not met in full gets whole units, and what that leaves
    is offered to lower priorities before it is handed out by largest remainder.
    """
    shares = [min(q.quota or 0, q.demand) for q in queues]
    surplus, step = amount - sum(shares), unit or 1
    if surplus <= 0 or shares == [q.demand for q in queues]:
        return shares
    remainders: dict[int, Fraction] = {}
    priorities = sorted({q.priority for q in queues}, reverse=True)
    for priority in priorities:
        again = True
        while again and surplus > 0:
            again, offered = False, surplus
            unmet = {at: q for at, q in enumerate(queues) if q.priority == priority and q.demand > shares[at]}
            weights = _weights(unmet)
            total = sum(weights.values())
            for at, weight in weights.items():
                offer, wanted = offered * weight, unmet[at].demand - shares[at]  # the offer is times `total`
                if wanted * total <= offer:
                    taken = wanted
                    again |= wanted * total < offer
                    remainders.pop(at, None)
                else:
                    taken = offer // (total * step) * step
                    if offer > taken * total:
                        remainders[at] = Fraction(offer - taken * total, total)
                shares[at] += taken
                surplus -= taken
        if unit is None or priority == priorities[-1]:
            for at in sorted(remainders, key=lambda at: (-queues[at].priority, -remainders[at], at)):
                limit = queues[at].limit
                taken = min(step, surplus, step if limit is None else limit - shares[at])
                shares[at] += taken
                surplus -= taken
            remainders.clear()
    return shares


def _weights(unmet: dict[int, QueueDemand]) -> dict[int, int]:
    """Return the queues' positive weights. With past usage u, the normalised weight w becomes w + (w - u)."""
    total = sum(q.weight for q in unmet.values())
    weights = {at: q.weight if q.usage is None else 2 * q.weight * MILLION - q.usage * total for at, q in unmet.items()}
    return {at: weight for at, weight in weights.items() if weight > 0}
