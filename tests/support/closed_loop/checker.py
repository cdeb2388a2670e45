"""Holds a history to the seven properties that docs/closed-loop.md defines. It imports nothing of Aliquot's."""

from collections import Counter
from enum import StrEnum
from functools import partial

from tests.support.closed_loop import history
from tests.support.closed_loop.books import Books, Usage, read_pod
from tests.support.closed_loop.idle_rules import IdleRules
from tests.support.closed_loop.scenario import GRACE_SECONDS

MOST_EVICTIONS = 4  # of one replica, with no change between but that pods hang
SETTLING_SECONDS = 5400  # after a change, in which pods may be evicted
BENEFICIARY_SECONDS = 90  # after its victim's grace period
STARVING_SECONDS = 5400
IDLE_SECONDS = 120
LIVE_SECONDS = 3600  # for which any reservation may gain nothing
ABSENT_SECONDS = 600  # for which a victim that is gone and not replaced counts as demand


class Fault(StrEnum):
    OVERFILLED = "overfilled"
    CIRCLE = "circle"
    IN_VAIN = "in-vain"
    STARVED = "starved"
    IDLE = "idle"
    NOT_IDLE = "not-idle"
    QUOTA_TAKEN = "quota-taken"
    RESTLESS = "restless"  # the engine does not come to rest within one instant
    CRASHED = "crashed"


class Violation(Exception):
    def __init__(self, fault, time, text):
        super().__init__(f"{fault} at {time:g} s: {text}")
        self.fault, self.time = fault, time


class Checker:
    """Takes each event in turn, and raises Violation at the first that breaks a property."""

    def __init__(self, objects, patience=1, grace=GRACE_SECONDS):
        self.patience = patience
        self._grace = grace
        self.figures = Counter()
        self.changed_at = 0.0
        self._books = Books(objects)
        self._idle_rules = IdleRules(self._books, objects)
        self._time = 0.0
        self._left_at = 0.0
        self._terminating = {}  # the pods that are not past their deadline, by name
        self._victims = {}  # those that have not been replaced, by replica
        self._evictions = Counter()  # by replica
        self._owed = {}  # the time and the victim of the first eviction for it, by beneficiary
        self._served = set()  # the beneficiaries that were bound since the last change
        self._idle_since, self._starving_since, self._reserved_since = {}, {}, {}
        self._giving_way = []  # the first pods of due jobs that wait only for an older job's reservation
        self._handlers = {
            history.Created: self._created,
            history.Bound: self._bound,
            history.Evicted: self._evicted,
            history.Marked: self._marked,
            history.Warned: self._idle_rules.warned,
            history.Deleted: self._deleted,
            history.Gone: self._gone,
            history.NodeDied: self._node_died,
            history.Restarted: lambda _: self.figures.update(["restarts"]),
            history.Rested: self._rested,
            history.Ended: lambda _: None,
        }

    def __call__(self, event):
        if event.time > self._time:
            self._advance(event.time)
        self._handlers[type(event)](event)

    def _advance(self, time):
        """Let time pass, in which nothing happens but that pods pass their deadlines."""
        usage = self._books.usage
        for pod in [pod for pod in self._terminating.values() if pod.deadline < time]:
            self._check_waits(pod.deadline)
            del self._terminating[pod.name]
            usage.add_pod(pod, -1)
            pod.hangs = True
            usage.add_pod(pod)
            self._changed(by_hang=True)
            self.figures["pods that hung"] += 1
        self._check_waits(time)

    def _check_waits(self, time):
        for pod in self._giving_way:
            self._starving_since[pod] += time - self._time
        self._time = time
        for pod, (since, victim) in self._owed.items():
            if time - since > self._grace + BENEFICIARY_SECONDS:
                text = f"{victim} was evicted for {pod.name} at {since:g} s, which still waits, though nothing changed"
                raise Violation(Fault.IN_VAIN, since + self._grace + BENEFICIARY_SECONDS, text)
        for pod, since in self._idle_since.items():
            if time - since > IDLE_SECONDS:
                text = f"{pod.name} has fitted capacity that is free and not reserved since {since:g} s"
                raise Violation(Fault.IDLE, since + IDLE_SECONDS, text)
        for pod, since in self._starving_since.items():
            if time - since > STARVING_SECONDS * self.patience:
                text = (
                    f"{pod.name} has been within its share, and has waited only for work that ends, since {since:g} s"
                )
                raise Violation(Fault.STARVED, since + STARVING_SECONDS * self.patience, text)

    def _changed(self, *, by_hang=False):
        """Note a change that the scheduler could not foresee. Victims that hang are no excuse to evict for ever."""
        self.changed_at = self._time
        self.figures["beneficiaries excused by a change"] += len(self._owed)
        self._owed.clear()
        self._served.clear()
        if not by_hang:
            self._evictions.clear()

    def _created(self, event):
        self._books.pods[event.name] = read_pod(event)
        if (victim := self._victims.pop(event.replica, None)) is None:
            self._changed()
        elif victim.hangs and victim.name not in self._books.pods:
            self._changed(by_hang=True)

    def _bound(self, event):
        books, pod = self._books, self._books.pods[event.name]
        if pod.node is not None:
            raise Violation(Fault.OVERFILLED, event.time, f"{pod.name} is bound twice")
        pod.node, pod.grants = event.node, books.grants_of(event.node, event.grants, event.devices)
        pod.charge = books.cost(pod.grants)
        books.usage.add_pod(pod)
        if problem := self._overfilled(pod):
            raise Violation(Fault.OVERFILLED, event.time, f"with {pod.name}, {problem}")
        self.figures["placements"] += 1
        for owed in [owed for owed in self._owed if owed is pod or (owed.job == pod.job and pod.min_member > 1)]:
            del self._owed[owed]
            self._served.add(pod)
            self.figures["beneficiaries that ran"] += 1
        for other in self._starving_since:
            if pod.priority > other.priority or pod.created <= other.created or books.has_quota_against(pod, other):
                self._starving_since[other] = event.time

    def _overfilled(self, pod):
        node, usage = self._books.nodes[pod.node], self._books.usage
        if not node.alive:
            return f"a pod is bound to {node.name}, which is dead"
        if usage.cpu[node.name] > node.cpu:
            return f"{node.name} has promised {usage.cpu[node.name]} of {node.cpu} millicores"
        if len({uuid for uuid, _, _ in pod.grants} & node.cards.keys()) != pod.request.cards:
            return f"{len(pod.grants)} cards are granted where {pod.request.cards} of {node.name} are wanted"
        for uuid, mib, cores in pod.grants:
            size = node.cards[uuid]
            if (mib, cores) != pod.request.on(size):
                return f"{mib} MiB and {cores}% of {uuid} are granted, which is not what it asked for"
            if usage.mib[uuid] > size or usage.cores[uuid] > 100:
                return f"{uuid} has promised {usage.mib[uuid]} of {size} MiB, and {usage.cores[uuid]}% of its compute"
        return usage.passed_limit(pod, pod.grants) if pod.charge else None

    def _marked(self, event):
        self._idle_rules.marked(event)
        self._changed()

    def _evicted(self, event):
        if rule := self._idle_rules.broken_by(event):
            raise Violation(Fault.NOT_IDLE, event.time, rule)
        pod = self._books.pods[event.name]
        if event.reason == "reclaim" and self._books.model_rules.divided:
            self._check_model_reclaim(pod, self._books.pods[event.beneficiary])
        self._terminate(pod)
        self._victims[pod.replica] = pod
        self.figures.update(["evictions", f"evictions: {event.reason}"])
        self.figures["beneficiaries evicted again with no change"] += pod in self._served
        self._evictions[pod.replica] += 1
        if self._evictions[pod.replica] > MOST_EVICTIONS:
            text = f"{pod.replica} was evicted {MOST_EVICTIONS + 1} times, and no pod arrived or ended"
            raise Violation(Fault.CIRCLE, event.time, text)
        if event.time - self.changed_at > SETTLING_SECONDS * self.patience:
            text = f"{pod.name} is evicted, and the last change was at {self.changed_at:g} s"
            raise Violation(Fault.CIRCLE, event.time, text)
        if event.beneficiary is not None and (beneficiary := self._books.pods[event.beneficiary]).node is None:
            self._owed.setdefault(beneficiary, (event.time, pod.name))

    def _check_model_reclaim(self, victim, beneficiary):
        books, rules = self._books, self._books.model_rules
        absent = [pod for pod in self._victims.values() if pod.name not in books.pods]
        if rule := rules.broken_by_reclaim(victim, beneficiary, absent):
            raise Violation(Fault.QUOTA_TAKEN, self._time, rule)
        if all(books.usage.charged.get(queue.name, 0) <= queue.quota for queue in books.paths[victim.queue]):
            self.figures["reclaims from within a general quota"] += 1

    def _deleted(self, event):
        self._terminate(self._books.pods[event.name])
        self._changed()

    def _terminate(self, pod):
        pod.deadline = self._time + self._grace
        self._terminating[pod.name] = pod

    def _gone(self, event):
        pod = self._books.pods.pop(event.name)
        pod.gone_at = event.time
        if pod.node is not None:
            self._books.usage.add_pod(pod, -1)
            self._left_at = event.time
        if self._terminating.pop(pod.name, None) is None:
            self._changed(by_hang=pod.hangs)

    def _node_died(self, event):
        self._books.nodes[event.node].alive = False
        self._changed()

    def _rested(self, event):
        time, steps = event.time, list(self._books.next_steps())
        self._victims = {key: pod for key, pod in self._victims.items() if time - pod.gone_at < ABSENT_SECONDS}
        self._reserved_since = {each.name: self._reserved_since.get(each.name, time) for each in event.reserved}
        live = list(filter(self._is_live, event.reserved))
        idle = [pods[0] for pods, _ in steps if self._fits_free_capacity(pods, live)]
        self._idle_since = {pod: self._idle_since.get(pod, time) for pod in idle}
        minimums = [pods for pods, is_below_minimum in steps if is_below_minimum]
        due = [*self._due(minimums), *filter(self._is_due_a_model, minimums)]
        due = list({pods[0]: pods for pods in due}.values())
        self._starving_since = {pods[0]: self._starving_since.get(pods[0], time) for pods in due}
        self._giving_way = [pods[0] for pods in due if self._gives_way(pods, live)]

    def _gives_way(self, pods, reserved):
        books = self._books
        older = [
            each for each in reserved if each.name in books.pods and books.pods[each.name].created <= pods[0].created
        ]
        return bool(older) and books.usage.fits(pods) and not self._fits_free_capacity(pods, older)

    def _is_live(self, reserved):
        """Whether the reservation has not gone too long without a gain. A job that has waited long may hold it long."""
        began, holder = self._reserved_since[reserved.name], self._books.pods.get(reserved.name)
        return self._time - max(began, self._left_at) < max(LIVE_SECONDS, began - holder.created if holder else 0)

    def _fits_free_capacity(self, pods, reserved):
        books = self._books
        if not books.usage.fits(pods):
            return False
        usage = Usage(books, (pod for pod in books.pods.values() if pod.node))
        for each in reserved:
            if not (each.name in books.pods and books.pods[each.name].job == pods[0].job):
                grants = books.grants_of(each.node, each.grants, each.devices)
                usage.hold(each.node, grants, each.cpu)
                usage.charge(each.queue, grants, is_preemptible=False)
        return usage.fits(pods)

    def _is_due_a_model(self, pods):
        """Whether the step is within a model's quota, and fits there once the pods that only borrow it are gone."""
        books, rules, first = self._books, self._books.model_rules, pods[0]
        for model in sorted(rules.divided) if first.queue and first.request.cards else ():
            if first.request.model in (None, model):
                lasting = books.lasting_usage(partial(rules.is_reclaimable, by=first, model=model))
                price = sum(books.highest_price(pod.request) for pod in pods)
                if rules.is_within_quota(lasting, first, price, model) and lasting.fits(pods, model):
                    return True
        return False

    def _due(self, steps):
        """The jobs' steps that fit beside the work that never ends, within their limits and their share."""
        if not steps:
            return []
        books, lasting = self._books, self._books.lasting_usage()
        if not (steps := [pods for pods in steps if lasting.fits(pods)]):
            return []
        shares = books.least_shares(pod for pod in self._victims.values() if pod.name not in books.pods)

        def is_within_share(pods):
            price = sum(books.highest_price(pod.request) for pod in pods)
            path = books.paths[pods[0].queue]
            return all(lasting.charged.get(queue.name, 0) + price <= shares[queue.name] for queue in path)

        return list(filter(is_within_share, steps))
