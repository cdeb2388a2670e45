"""The simulated cluster: its objects, its controllers and kubelets, and the virtual clock."""

import heapq
import itertools
import json
import random
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache

from aliquot.manifests.readers.allocations import binding_annotations, without_allocation
from tests.support.builders.claims import FINALIZER
from tests.support.builders.objects import GRANTS, owned_by, with_meta
from tests.support.builders.teams import idle
from tests.support.closed_loop import history
from tests.support.closed_loop.checker import LIVE_SECONDS, Checker, Fault, Violation
from tests.support.closed_loop.scenario import NEVER, Restarts, Returns, Workload
from tests.support.closed_loop.scheduler import Scheduler
from tests.support.planning import NOW

QUIET_SECONDS = 2 * 3600  # a run ends this long after the last change
MOST_CYCLES = 300  # in one instant
MARK_SECONDS = 300  # after which an idle pod is marked
LAST_MARK = 3 * 3600  # so that a run ends
TOLERATION_SECONDS = 300  # for which pods stay on a node that is not ready
_EPOCH = NOW.timestamp()
_NAMESPACE = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default"}}
_DELAYS = {Returns.LATE: 1, Returns.BACKING_OFF: 10}


@lru_cache(maxsize=64)
def _timestamp(time):
    return (NOW + timedelta(seconds=time)).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(eq=False)
class _Job:
    """The controller of one workload, or of those that share a PodGroup."""

    pods: dict = field(default_factory=dict)
    run: object = None  # a token of a gang's present run, while it has its minimum
    is_over: bool = False


@dataclass(eq=False)
class _Pod:
    name: str
    replica: str
    number: int  # how many pods of this replica came before it
    workload: Workload
    job: _Job
    owner: str  # in a stream, the name of its Job
    node: str | None = None
    is_terminating: bool = False


class Cluster:
    """Runs a scenario. Each event goes to the checker, and into `history` if that is a list."""

    def __init__(self, scenario, history=None, make_scheduler=Scheduler):
        self.time = 0.0
        self.checker = Checker(scenario.objects, scenario.patience, scenario.grace)
        self.history = history
        self._make_scheduler = make_scheduler
        self._restarts = scenario.restarts
        self._grace = scenario.grace
        self._chance = random.Random(0)
        self._objects = {(each["kind"], each["metadata"]["name"]): each for each in (_NAMESPACE, *scenario.objects)}
        self._pods, self._gangs, self._dead = {}, {}, set()
        self._agenda, self._order = [], itertools.count()
        self.scheduler = make_scheduler(self._objects.values())
        self._arrivals = iter(scenario.workloads)
        self._await_arrival()
        for death in scenario.deaths:
            self._after(death.at, self._kill_node, death)

    def run(self, until=lambda: False):
        """Run until the cluster has long been quiet, or `until` says so. Raises Violation."""
        while not until():
            acted = False
            while self._agenda and self._agenda[0][0] <= self.time:
                _, _, action, arguments = heapq.heappop(self._agenda)
                action(*arguments)
                acted = True
            self._settle(acted)
            reserved = self.scheduler.reserved(_EPOCH + self.time)
            self._tell(history.Rested(self.time, reserved))
            timer = min(self.scheduler.engine.view.next_timer or NEVER, self.scheduler.next_warning) - _EPOCH
            if reserved:  # the checker must see a reservation that outlives its time
                timer = min(timer, self.time + LIVE_SECONDS)
            end = self.checker.changed_at + QUIET_SECONDS * self.checker.patience
            if not self._agenda and timer > end:
                self._tell(history.Ended(max(end, self.time)))
                break
            self.time = min(timer, self._agenda[0][0] if self._agenda else NEVER)
        return self

    # The scheduler's turn

    def _settle(self, has_news):
        for _ in range(MOST_CYCLES):
            if has_news and self._is_restart_due():
                self._tell(history.Restarted(self.time))
                for name, holds in self.scheduler.stored_holds().items():
                    self._objects["Queue", name] = self._objects["Queue", name] | {"status": {"idle": holds}}
                self.scheduler = self._make_scheduler(self._objects.values())
            for name in self.scheduler.warn(_EPOCH + self.time):
                self._tell(history.Warned(self.time, name))
            if (decisions := self.scheduler.decide(_EPOCH + self.time)) is None:
                return
            self._carry_out(decisions)
            has_news = decisions.placements or any(plan.evictions for plan in decisions.eviction_plans)
        raise Violation(Fault.RESTLESS, self.time, f"the engine is still busy after {MOST_CYCLES} cycles")

    def _is_restart_due(self):
        return self._restarts is Restarts.ALWAYS or (
            self._restarts is Restarts.SOMETIMES and self._chance.random() < 0.2
        )

    def _carry_out(self, decisions):
        for placement in decisions.placements:
            self._bind(self._pods[placement.pod.uid], placement)
        for uid in decisions.withdrawn:
            if uid in self._pods and self._pods[uid].node is None and not self.scheduler.is_nominated(uid):
                self._nominate(uid, {}, "")
        for plan in decisions.eviction_plans:
            for placement in plan.nominees:
                if self.scheduler.is_nominated(placement.pod.uid):
                    self._nominate(placement.pod.uid, self.scheduler.nomination(placement, plan), placement.node)
            for eviction in plan.evictions:
                beneficiary = eviction.preemptor.uid if eviction.preemptor else None
                self._tell(history.Evicted(self.time, eviction.pod.uid, str(eviction.reason), beneficiary))
                if record := self.scheduler.move(eviction, plan):
                    source = self._objects["Pod", eviction.pod.uid]
                    self._put(with_meta(source, annotations=source["metadata"]["annotations"] | record))
                self._pods[eviction.pod.uid].job.is_over |= eviction.suspends
                self._terminate(self._pods[eviction.pod.uid], "EvictionByEvictionAPI")

    def _nominate(self, name, annotations, node):
        source = self._objects["Pod", name]
        annotations = without_allocation(source["metadata"]["annotations"]) | annotations
        self._put(with_meta(source, annotations=annotations) | {"status": {"nominatedNodeName": node}})

    def _bind(self, pod, placement):
        now, devices = _timestamp(self.time), []
        for key, allocation in placement.claims.items():
            consumer = {"resource": "pods", "name": pod.name, "uid": pod.name}
            status = {"allocation": self.scheduler.allocation(key, allocation, now), "reservedFor": [consumer]}
            self._put(with_meta(self._objects["ResourceClaim", pod.name], finalizers=[FINALIZER]) | {"status": status})
            devices += [result["device"] for result in status["allocation"]["devices"]["results"]]
        source = self._objects["Pod", pod.name]
        source = with_meta(source, annotations=source["metadata"]["annotations"] | binding_annotations(placement))
        status = {"phase": "Running", "startTime": now, "conditions": [{"type": "Ready", "status": "True"}]}
        self._put(source | {"spec": source["spec"] | {"nodeName": placement.node}, "status": status})
        self._start(pod, devices)

    # Controllers and kubelets

    def _await_arrival(self):
        if (workload := next(self._arrivals, None)) is not None:
            self._after(workload.arrives - self.time, self._arrive, workload)

    def _arrive(self, workload):
        job = _Job()
        if workload.group:
            job = self._gangs.setdefault(workload.group["metadata"]["name"], job)
            self._put(with_meta(workload.group, creationTimestamp=_timestamp(self.time)))
        for at in range(workload.replicas):
            self._create(workload, job, f"{workload.name}-{at}" if workload.replicas > 1 else workload.name, 0)
        self._after(workload.deleted_after, self._end_job, workload, job)
        self._await_arrival()

    def _create(self, workload, job, replica, number, owner=None):
        if job.is_over:
            return
        name = f"{replica}.{number}" if number else replica
        source, claim, created = workload.pod, None, _timestamp(self.time)
        annotations = source["metadata"].get("annotations", {})
        if number:
            spec = {key: value for key, value in source["spec"].items() if key != "nodeName"}
            source, annotations = source | {"spec": spec, "status": {}}, without_allocation(annotations)
        else:
            created = source["metadata"].get("creationTimestamp", created)
        source = with_meta(source, name=name, uid=name, creationTimestamp=created, annotations=annotations)
        owner = owner or name
        if workload.repeats_until and "ownerReferences" in source["metadata"]:
            source = owned_by(source, "Job", owner)
        if workload.claim:
            self._put(claim := with_meta(workload.claim, name=name))
            source["spec"] = source["spec"] | {"resourceClaims": [{"name": "gpu", "resourceClaimName": name}]}
        self._pods[name] = job.pods[name] = pod = _Pod(name, replica, number, workload, job, owner)
        self._tell(history.Created(self.time, name, replica, source, claim, workload.group, workload.runs_for < NEVER))
        self._put(source)
        if "nodeName" in source["spec"]:
            self._start(pod, ())

    def _start(self, pod, devices):
        source, workload, job = self._objects["Pod", pod.name], pod.workload, pod.job
        pod.node = source["spec"]["nodeName"]
        containers = json.loads(source["metadata"]["annotations"].get(GRANTS, "{}")).get("containers", {})
        grants = tuple((g["uuid"], g["memory_mib"], g["cores"]) for each in containers.values() for g in each)
        self._tell(history.Bound(self.time, pod.name, pod.node, grants, tuple(devices)))
        if grants or devices:
            self._after(workload.busy_for + MARK_SECONDS, self._mark, pod, True)
        if not workload.group:
            # The pods of a stream take unequal times, or they would all end together and leave room for anyone.
            spread = self._chance.randrange(60, 101) / 100 if workload.repeats_until else 1
            self._after(workload.runs_for * spread // 1 if spread < 1 else workload.runs_for, self._finish, pod)
        elif job.run is None and self._has_minimum(pod):
            job.run = object()
            self._after(workload.runs_for, self._finish_gang, workload, job, job.run)

    def _mark(self, pod, is_idle):
        """Write or remove the idle mark, as the agent does."""
        if pod.name not in self._pods or pod.is_terminating or pod.node in self._dead or self.time > LAST_MARK:
            return
        source, since = self._objects["Pod", pod.name], self.time - MARK_SECONDS if is_idle else None
        self._tell(history.Marked(self.time, pod.name, since))
        self._put(idle(source, _timestamp(since) if is_idle else ""))
        wait = pod.workload.idle_for - MARK_SECONDS if is_idle else pod.workload.busy_for + MARK_SECONDS
        self._after(wait, self._mark, pod, not is_idle)

    def _has_minimum(self, member):
        running = (pod for pod in member.job.pods.values() if pod.node and not pod.is_terminating)
        return sum(pod.node not in self._dead for pod in running) >= member.workload.min_member

    def _finish(self, pod):
        if pod.name in self._pods and not pod.is_terminating and pod.node not in self._dead:
            self._remove(pod)
            if self.time < pod.workload.repeats_until:
                self._create(pod.workload, pod.job, pod.replica, pod.number + 1)

    def _finish_gang(self, workload, job, run):
        if job.run is run:
            self._end_job(workload, job)

    def _end_job(self, workload, job):
        if job.is_over:
            return
        job.is_over = True
        for pod in [pod for pod in job.pods.values() if not pod.is_terminating and pod.node not in self._dead]:
            self._remove(pod)
        if workload.group:
            del self._gangs[workload.group["metadata"]["name"]]
            self._delete("PodGroup", workload.group["metadata"]["name"])

    def _terminate(self, pod, reason):
        pod.is_terminating = True
        source = with_meta(
            self._objects["Pod", pod.name],
            deletionTimestamp=_timestamp(self.time + self._grace),
            deletionGracePeriodSeconds=self._grace,
        )
        condition = {"type": "DisruptionTarget", "status": "True", "reason": reason}
        status = source.get("status", {})
        conditions = [*status.get("conditions", ()), condition | {"lastTransitionTime": _timestamp(self.time)}]
        self._put(source | {"status": status | {"conditions": conditions}})
        self._after(pod.workload.exits_in, self._exit, pod)
        if pod.workload.exits_in > self._grace or pod.node in self._dead:
            self._after(self._grace + 1, lambda: None)  # so that the checker sees the cluster with the pod hung
        if not self._has_minimum(pod):
            pod.job.run = None
        if pod.workload.returns is Returns.AT_ONCE:
            self._replace(pod, 1)

    def _exit(self, pod):
        if pod.name in self._pods and pod.node not in self._dead:
            self._remove(pod)

    def _remove(self, pod):
        del self._pods[pod.name], pod.job.pods[pod.name]
        self._tell(history.Gone(self.time, pod.name))
        self._delete("Pod", pod.name)
        if pod.workload.claim:
            self._delete("ResourceClaim", pod.name)
        if pod.is_terminating and pod.workload.returns in _DELAYS:
            self._replace(pod, _DELAYS[pod.workload.returns])

    def _replace(self, pod, delay):
        self._after(delay, self._create, pod.workload, pod.job, pod.replica, pod.number + 1, pod.owner)

    def _kill_node(self, death):
        self._dead.add(death.node)
        self._tell(history.NodeDied(self.time, death.node))
        source = self._objects["Node", death.node]
        self._put(source | {"status": source["status"] | {"conditions": [{"type": "Ready", "status": "Unknown"}]}})
        for pod in self._pods_on(death.node):
            if not self._has_minimum(pod):
                pod.job.run = None
        self._after(TOLERATION_SECONDS, self._delete_pods_on, death.node)
        self._after(TOLERATION_SECONDS + death.removed_after, self._remove_node, death.node)

    def _delete_pods_on(self, node):
        for pod in self._pods_on(node):
            if not pod.is_terminating:
                self._tell(history.Deleted(self.time, pod.name))
                self._terminate(pod, "DeletionByTaintManager")

    def _remove_node(self, node):
        self._delete("Node", node)
        for pod in self._pods_on(node):
            self._remove(pod)

    def _pods_on(self, node):
        return [pod for pod in self._pods.values() if pod.node == node]

    # The API server and the clock

    def _put(self, source):
        self._objects[source["kind"], source["metadata"]["name"]] = source
        self.scheduler.show(source)

    def _delete(self, kind, name):
        self.scheduler.remove(self._objects.pop((kind, name)))

    def _after(self, seconds, action, *arguments):
        if seconds < NEVER:
            heapq.heappush(self._agenda, (self.time + seconds, next(self._order), action, arguments))

    def _tell(self, event):
        if self.history is not None:
            self.history.append(event)
        self.checker(event)
