"""Paces compaction: one node at a time, a few pods at a time, and only where things have been quiet."""

import math
from collections import Counter
from typing import NamedTuple

from aliquot.engine.cycle.decisions import DecisionLog
from aliquot.engine.eviction.disruption import DisruptionGuard
from aliquot.engine.eviction.emptying import Emptying, Model, NodeInUse
from aliquot.engine.reserve.idle_fit import IdleFit
from aliquot.engine.reserve.nominations import Nominator
from aliquot.engine.reserve.reservations import Reservations
from aliquot.engine.state.awaited import REPLACEMENT_SECONDS
from aliquot.engine.state.session import Session
from aliquot.model.compaction import KeptNode, Obstacle
from aliquot.model.decisions import Eviction, EvictionReason
from aliquot.model.errors import PodError, Stage
from aliquot.model.pods import Pod, PodState, Readiness
from aliquot.model.reservations import ReservationKind

_CHECK_SECONDS = 10.0  # between two looks at the cluster, or the quiet time if that is less
_MAX_TRIALS = 8  # nodes that one check tries to empty
_PATIENCE_SECONDS = 600.0  # for a replacement to become ready, and for a node's next pod to be allowed to go
_REST_SECONDS = 1800.0  # for a node that was given up
_REMOVAL_SECONDS = 1800.0  # in which an autoscaler removes an empty node, if it ever does
_EMPTYING, _EMPTIED = 1, 2  # values of `Session.avoided`


class _Current(NamedTuple):
    """The node that is being emptied."""

    name: str
    models: frozenset[Model]
    pods: int  # how many ran there when it last lost one
    since: float


class Compactor:
    """Empties underused nodes. Each step plans the whole node anew, so pods that have come since take precedence."""

    def __init__(
        self,
        session: Session,
        disruption: DisruptionGuard,
        idle_fit: IdleFit,
        nominator: Nominator,
        reservations: Reservations,
        decisions: DecisionLog,
        quiet_seconds: float,
    ) -> None:
        self._session = session
        self._disruption = disruption
        self._idle_fit = idle_fit
        self._nominator = nominator
        self._reservations = reservations
        self._decisions = decisions
        self._quiet_seconds = quiet_seconds
        self._has_adopted = False
        self._current: _Current | None = None
        self._emptied: dict[str, tuple[frozenset[Model], float]] = {}  # nodes that are still here, and since when
        self._resting: dict[str, float] = {}  # by node, until when
        self._wanted: frozenset[Model] = frozenset()  # by waiting pods, at the last check
        self._wanted_at: dict[Model, float] = {}
        self._tried: set[str] = set()  # in this round of the nodes, which may take several checks
        self._version = -1  # of the cycle, when this round began
        self._not_before = 0.0
        self._due_at = math.inf  # even if nothing changes

    def next_check(self, version: int) -> float | None:
        due_at = self._due_at if version == self._version else 0.0
        return max(due_at, self._not_before) if due_at < math.inf else None

    def adopt_moves(self) -> bool:
        """Once, take up the moves that an earlier scheduler recorded on its victims. True if there were any."""
        if self._has_adopted:
            return False
        self._has_adopted, session = True, self._session
        victims = [pod for pod in session.in_state[PodState.TERMINATING].values() if pod.nomination]
        since = min((pod.evicted_at or 0.0 for pod in victims), default=math.inf)
        running = session.in_state[PodState.RUNNING].values()
        replaced = Counter(pod.owner for pod in running if pod.was_moved and pod.created >= since)
        for pod in sorted(victims, key=lambda pod: pod.key):
            assert pod.nomination is not None
            (move,) = pod.nomination.moves
            replaced[pod.owner] -= 1
            if replaced[pod.owner] < 0 and session.ledger.node(move.node):
                expires = min(pod.leaves_by or 0.0, session.time) + REPLACEMENT_SECONDS  # put off while it terminates
                self._nominator.adopt_move(move, pod.namespace, expires, was_moved=True)
            if pod.node and self._current is None:
                self._begin(_Current(pod.node, frozenset(), 1 << 30, session.time))
        return bool(victims)

    def check(self, version: int) -> bool:
        """Take the next step, if one is due. Returns True if pods were evicted, or a move has expired."""
        now = self._session.time
        if (due_at := self.next_check(version)) is None or now < due_at:
            return False
        self._not_before, self._due_at = now + min(_CHECK_SECONDS, self._quiet_seconds), math.inf
        if not self._tried:
            self._version = version
        if expiries := self._move_expiries():
            self._wake_at(min(expiries))
            return min(expiries) <= now
        if self._awaits_replacement():
            return False
        emptying = Emptying(self._session, self._disruption, self._idle_fit, self._wake_at)
        self._wanted_at |= dict.fromkeys(self._wanted | emptying.wanted.keys(), now)
        self._wanted = frozenset(emptying.wanted)
        victims = self._continue(emptying)
        self._forget_emptied(emptying)
        if self._current is None:
            victims = self._choose(emptying)
        for pod in victims:
            self._decisions.record_preemption(pod.job_key, [], [Eviction(pod, EvictionReason.COMPACT)])
        return bool(victims)

    def _wake_at(self, time: float) -> None:
        self._due_at = min(self._due_at, time)

    def _move_expiries(self) -> list[float]:
        """When each move under way expires."""
        moves = [move for move in self._reservations.of_kinds(ReservationKind.MOVE) if self._reservations.pods(move)]
        moves = [move for move in moves if self._reservations.pods(move)[0].was_moved]
        self._nominator.put_off_moves(moves)
        return [move.expires for move in moves]

    def _awaits_replacement(self) -> bool:
        """Whether a replacement has yet to start, or to become ready."""
        in_state = self._session.in_state
        if any(pod.was_moved for pod in in_state[PodState.NOMINATED].values()):
            return True
        running = in_state[PodState.RUNNING].values()
        starts = [pod.started for pod in running if pod.was_moved and pod.readiness is not Readiness.READY]
        if is_early := (until := max(starts, default=-math.inf) + _PATIENCE_SECONDS) > self._session.time:
            self._wake_at(until)
        return is_early

    def _begin(self, current: _Current) -> None:
        self._current, self._session.avoided[current.name] = current, _EMPTYING

    def _continue(self, emptying: Emptying) -> list[Pod]:
        """Take the next step on the node that is being emptied, or be done with it."""
        if (current := self._current) is None:
            return []
        now, name = self._session.time, current.name
        if (use := emptying.in_use.get(name)) is None:
            self._current, self._emptied[name], self._session.avoided[name] = None, (current.models, now), _EMPTIED
            return []
        if len(use.gpu_pods) < current.pods:
            self._current = current = _Current(name, use.models, len(use.gpu_pods), now)
        if now < current.since + _PATIENCE_SECONDS:
            self._wake_at(current.since + _PATIENCE_SECONDS)
            outcome = self._step(emptying, use)
            if not isinstance(outcome, KeptNode):
                return outcome
            if outcome.obstacle is Obstacle.POD_PROTECTED:  # a budget's status follows its pods a little later
                return []
        self._current, self._resting[name] = None, now + _REST_SECONDS
        del self._session.avoided[name]
        return []

    def _forget_emptied(self, emptying: Emptying) -> None:
        for name in list(self._emptied):
            node = self._session.ledger.node(name)
            if node is None or node.is_kept or name in emptying.in_use:
                del self._emptied[name], self._session.avoided[name]

    def _choose(self, emptying: Emptying) -> list[Pod]:
        """Begin to empty the least used node that can be emptied."""
        now = self._session.time
        self._resting = {name: until for name, until in self._resting.items() if until > now}
        # Where an emptied node is not removed, emptying another would interrupt pods for nothing.
        futile = {model for models, at in self._emptied.values() if now >= at + _REMOVAL_SECONDS for model in models}
        trials = 0
        for use in emptying.candidates():
            name = use.node.name
            if name in self._tried or use.models & (futile | self._wanted):
                continue
            events = [pod.started for pod in use.gpu_pods] + [self._wanted_at.get(each, 0.0) for each in use.models]
            if (quiet_at := max(max(events) + self._quiet_seconds, self._resting.get(name, 0.0))) > now:
                self._wake_at(quiet_at)
                continue
            if (trials := trials + 1) > _MAX_TRIALS:
                self._wake_at(now)
                return []
            self._tried.add(name)
            if not isinstance(outcome := self._step(emptying, use), KeptNode):
                self._begin(_Current(name, use.models, len(use.gpu_pods), now))
                self._tried.clear()
                return outcome
        self._tried.clear()
        return []

    def _step(self, emptying: Emptying, use: NodeInUse) -> list[Pod] | KeptNode:
        """`Emptying.step`. An exception stays with the node, which rests."""
        try:
            return emptying.step(use)
        except Exception as error:
            self._session.errors.append(PodError.of(use.gpu_pods[0], Stage.PLACING, error))
            self._resting[use.node.name] = self._session.time + _REST_SECONDS
            return KeptNode(use.node.name, Obstacle.POD_STAYS)
