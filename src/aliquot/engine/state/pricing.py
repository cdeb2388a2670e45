"""What pods and claims cost their queues: the charge for what is held, and the price of what is waited for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from msgspec import structs

from aliquot.engine.dra.claims import ClaimInfo, ClaimTracker
from aliquot.engine.dra.cost import ClaimCost, ClaimCostEstimator, Costs
from aliquot.engine.ledger.ledger import Ledger
from aliquot.engine.quota.charges import (
    FIGURES,
    NON_PREEMPTIBLE,
    Charge,
    Models,
    kinds_for,
    made_non_preemptible,
    on_one_model,
    price_on,
    with_claims,
)
from aliquot.engine.quota.quotas import Quotas
from aliquot.engine.state.model_choices import ModelChoices
from aliquot.model.pods import Pod, PodState
from aliquot.model.queues import NOTHING, Amounts


class Pricing:
    """Prices pending pods on the cards and devices that the cluster has, and charges that as their queues' demand."""

    def __init__(
        self, ledger: Ledger, claims: ClaimTracker, quotas: Quotas, choices: ModelChoices, pending: Mapping[str, Pod]
    ) -> None:
        self._choices = choices
        self.claim_cost = ClaimCostEstimator(claims.devices)
        self._ledger = ledger
        self._claims = claims
        self._quotas = quotas
        self._pending = pending
        self._priced_on: set[object] = set()  # the hardware that was in service when each pending pod was priced

    def price(self, pod: Pod) -> Charge:
        """The pod's cost on the smallest card that could take it."""
        price = self._own_price(pod)
        if pod.claims:
            price = self._with_unallocated(price, pod, lambda claim: claim.usual)
        return structs.replace(price, choices=self.by_model(pod)) if self._quotas.models else price

    def by_model(self, pod: Pod) -> Models:
        """The pod's price on each model that it could get."""
        return self._choices.prices(pod, self._unallocated(pod))

    def least_price(self, pods: list[Pod], figure: Callable[[Charge], int]) -> int:
        """The sum of one figure of the pods' prices, each on the kind of card that makes it least."""
        return sum(min(map(figure, self._possible_prices(pod))) for pod in pods)

    def fits_limits(self, queue: str | None, pods: list[Pod]) -> bool:
        """Whether a job's pods would be within their limits if nothing else were charged to those."""
        limits = self._quotas.limits(queue, pods[0].namespace)
        return all(self.least_price(pods, limit.of) <= limit.bound for limit in limits)

    def demand(self, pods: list[Pod], division: Quotas | None = None) -> Amounts:
        """The sum of the pods' charges, in all or in one division. One that has no charge counts with its price."""
        charges = [self._quotas.charges.get(pod.uid) or self.price(pod) for pod in pods]
        if division is not None and division.model:
            charges = [part for charge in charges if (part := on_one_model(charge, division.model))]
        return _total(charges)

    def model_demands(self, queue: str | None, pods: list[Pod]) -> list[tuple[Quotas, Amounts]]:
        """The division of each model that the queue has a quota of and that the pods could get, with their demand."""
        divisions = (quotas for quotas in self._quotas.models.values() if quotas.has_quota(queue))
        return [(quotas, demand) for quotas in divisions if any(demand := self.demand(pods, quotas))]

    def demands(self, queue: str | None, pods: list[Pod]) -> list[tuple[Quotas, Amounts]]:
        """`model_demands`, and then the general division with the pods' whole demand."""
        return [*self.model_demands(queue, pods), (self._quotas, self.demand(pods))]

    def least_demand(self, pods: list[Pod]) -> Amounts:
        """The sum of the pods' prices, with each claim's cheapest sub-request."""
        return _total([self._with_unallocated(self._own_price(pod), pod, lambda claim: claim.least) for pod in pods])

    def charge_pending(self, pod: Pod) -> None:
        if pod.job.queue is not None and pod.blocked is None:
            self._priced_on.add(self._hardware)
            try:
                self._quotas.charge(pod.uid, self.price(pod))
            except Exception:  # it is raised again when the pod's job is queued, which parks the pod
                return

    def charge_unpaid(self, claim: ClaimInfo) -> None:
        """Charge a claim that no pod pays for to a queue, since it still holds its cards."""
        observed, charge = claim.observed, None
        if observed is not None and claim.payer is None and not observed.charged_to_pod:
            queue = min(filter(None, (pod.job.queue for pod in claim.placed.values())), default=observed.queue)
            state = PodState.RUNNING if claim.soon else PodState.TERMINATING
            empty = Charge(queue, "", state, (0,) * FIGURES, (), will_be_recreated=False)
            charge = with_claims(empty, claim.costs, non_preemptible=False)
        self._quotas.charge(f"claim {claim.key}", charge)

    def reprice(self) -> None:
        """Price the pending pods again, if the hardware has changed since any of them was priced."""
        if self._is_outdated:
            self._priced_on = set()
            for pod in self._pending.values():
                self.charge_pending(pod)

    @contextmanager
    def repriced(self) -> Iterator[None]:
        """Apply `reprice` for the length of a `with` block, and undo it afterwards."""
        priced_on = self._priced_on
        charges = {uid: self._quotas.charges.get(uid) for uid in self._pending} if self._is_outdated else {}
        self.reprice()
        try:
            yield
        finally:
            self._priced_on = priced_on
            for uid, charge in charges.items():
                self._quotas.charge(uid, charge)

    @property
    def _is_outdated(self) -> bool:
        return bool(self._priced_on - {self._hardware})

    @property
    def _hardware(self) -> object:
        """All that prices depend on. The models that a pod could get also depend on the nodes that it accepts."""
        nodes = (self._ledger.nodes_version, self._quotas.tree) if self._quotas.models else None
        return self._ledger.kinds, self._claims.devices.version, nodes

    def _own_price(self, pod: Pod) -> Charge:
        return price_on(pod, next(iter(kinds_for(pod.shape, self._ledger.kinds)), None), self._ledger.kinds)

    def _possible_prices(self, pod: Pod) -> list[Charge]:
        kinds = self._ledger.kinds
        prices = [price_on(pod, kind, kinds) for kind in kinds_for(pod.shape, kinds)] or [price_on(pod, None, kinds)]
        if not pod.claims:
            return prices
        if not pod.job.preemptible:  # joining a claim that preemptible pods pay for makes it non-preemptible
            joined = (claim for claim in self._claims.of(pod) if not claim.payer or claim.payer.job.preemptible)
            amount = sum(cost for claim in joined for _, cost in claim.costs)
            prices = [made_non_preemptible(price, amount) for price in prices]
        return [self._with_unallocated(price, pod, lambda claim: claim.least) for price in prices]

    def _with_unallocated(self, price: Charge, pod: Pod, costs_of: Callable[[ClaimCost], Costs]) -> Charge:
        if not pod.claims:
            return price
        costs = [cost for claim in self._unallocated(pod) for cost in costs_of(claim)]
        return with_claims(price, costs, non_preemptible=not pod.job.preemptible)

    def _unallocated(self, pod: Pod) -> Iterator[ClaimCost]:
        """The pod's claims that have no devices yet. One that several pods wait for counts for the first."""
        for key, spec in zip(pod.claims, pod.shape.claims, strict=True):
            claim = self._claims.by_key.get(key)
            if claim and claim.allocation is None and claim.payer and claim.payer.uid == pod.uid:
                yield self.claim_cost(spec)


def charge_placed(claims: ClaimTracker, quotas: Quotas, pod: Pod, charge: Charge) -> None:
    """Charge a placed pod for its cards, and for the claims that it is the payer of."""
    if pod.claims:
        paid = (claim for claim in claims.of(pod) if claim.payer and claim.payer.uid == pod.uid)
        costs = [cost for claim in paid for cost in claim.costs]
        charge = with_claims(charge, costs, non_preemptible=not pod.job.preemptible)
    quotas.charge(pod.uid, charge)


def _total(charges: list[Charge]) -> Amounts:
    if len(charges) == 1:
        return charges[0].figures[:NON_PREEMPTIBLE]
    return tuple(map(sum, zip(NOTHING, *[charge.figures for charge in charges], strict=False)))
