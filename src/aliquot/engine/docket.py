"""The decisions of one cycle. Nobody has been told of them yet, so a later job can still overturn one at no cost."""

from collections.abc import Callable

from msgspec import structs

from aliquot.engine.clearing import moved_uid
from aliquot.engine.nominations import KEEP_SECONDS, Nominations
from aliquot.engine.protection import Protection
from aliquot.engine.seating import is_sound, keeps_its_promises
from aliquot.engine.world import World
from aliquot.model.decisions import Clearance, Decisions, Eviction
from aliquot.model.pods import Placement, Pod


class Docket:
    def __init__(
        self,
        world: World,
        protection: Protection,
        nominations: Nominations,
        touched: set[str],
        remind: Callable[[float], None],
    ) -> None:
        """It adds to `touched` each job that it changes."""
        self._world = world
        self._protection = protection
        self._nominations = nominations
        self._touched = touched
        self._remind = remind
        self._started = protection.unstarted
        self._decided = Decisions()

    def close(self) -> Decisions:
        decided, self._decided = self._decided, Decisions()
        decided.placements = list(map(Placement.of, self._started.values()))
        self._started.clear()
        return decided

    def start(self, pods: list[Pod]) -> None:
        for pod in pods:
            self._started[pod.uid] = pod
            self._protection.unconfirmed.add(pod.uid)
            self._touched.add(pod.job_key)

    def withdraw(self, pods: list[Pod]) -> None:
        self._decided.withdrawn += [pod.uid for pod in pods]
        self._touched.update(pod.job_key for pod in pods)

    def clear(self, job: str, nominees: list[Pod], evictions: list[Eviction]) -> bool:
        """Whether some victim had only just been placed, so that its room is free at once."""
        expires = self._world.time + KEEP_SECONDS
        real, moves = [], []
        for eviction in evictions:
            victim = eviction.pod
            self._touched.add(victim.job_key)
            if move := self._nominations.move_of(victim):
                self._nominations.keep_move(moved_uid(victim.uid), expires)
            if self._started.pop(victim.uid, None):
                self._protection.unconfirmed.discard(victim.uid)
                self._world.put(victim.unplaced())
                continue
            self._protection.doom(victim)
            real.append(structs.replace(eviction, moves_to=move.node) if move else eviction)
            moves += [move] if move else []
        if nominees:
            self._nominations.promise(job, [pod.uid for pod in nominees], expires, anywhere=not evictions)
            self._remind(expires)
        placements = tuple(map(Placement.of, nominees))
        self._decided.clearances.append(Clearance(job, placements, tuple(real), tuple(moves), expires))
        return len(real) < len(evictions)

    def overturn(self, displaced: list[Pod]) -> None:
        """These lost their room to the last clearance. Their victims are spared, or else are evicted for it."""
        self.withdraw(displaced)
        uids = {pod.uid for pod in displaced}
        *earlier, last = self._decided.clearances
        void = [clearance for clearance in earlier if any(p.pod.uid in uids for p in clearance.nominees)]
        winners = [placement.pod for placement in last.nominees]
        lots: dict[str, list[Eviction]] = {}
        for eviction in (eviction for clearance in void for eviction in clearance.evictions):
            victim = eviction.pod
            lots.setdefault(victim.uid if victim.job.root.is_loose else victim.job_key, []).append(eviction)
        needed = [self._for(e, winners) for lot in lots.values() if not self._spared(lot, winners) for e in lot]
        moves = [move for eviction in needed if (move := self._nominations.move_of(eviction.pod))]
        last = structs.replace(last, evictions=(*needed, *last.evictions), moves=(*moves, *last.moves))
        self._decided.clearances = [*(c for c in earlier if not any(c is other for other in void)), last]

    def _spared(self, lot: list[Eviction], winners: list[Pod]) -> bool:
        world, victims = self._world, [eviction.pod for eviction in lot]
        with world.what_if() as trial:
            for victim in victims:
                world.put(victim)
                if moved_uid(victim.uid) in world.pods:
                    world.drop(moved_uid(victim.uid))
            within_limits = all(is_sound(world, pod) for pod in (*victims, *winners))
            if not (within_limits and all(keeps_its_promises(world, victim.node) for victim in victims)):
                return False
            for victim in victims:
                self._protection.undoom(victim)
                self._touched.add(victim.job_key)
            return trial.keep()

    @staticmethod
    def _for(eviction: Eviction, winners: list[Pod]) -> Eviction:
        winner = next((pod for pod in winners if pod.node == eviction.pod.node), winners[0])
        return structs.replace(eviction, beneficiary=winner)  # it is in the same queue, so the grounds are the same
