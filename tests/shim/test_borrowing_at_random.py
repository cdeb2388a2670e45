"""Containers on one card allocate, free, die, restart and are resized at once, while the agent is killed."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from aliquot.selftest import routes
from aliquot.selftest.cuda import OUT, OUT_OF_MEMORY, CudaError
from aliquot.selftest.routes import ROUTES, STEP
from aliquot.selftest.worker import Ended
from tests.support.driver.lending import CARD, CARD_MIB, MIB, Node

SEEDS = int(os.environ.get("ALIQUOT_BORROWING_SEEDS", "2"))
TURNS = 100
STEP_MIB = STEP // MIB
OVERHEAD_MIB = 8  # two contexts, and the nodes of instantiated graphs
STEPS_ON_CARD = CARD_MIB // STEP_MIB - 2


class Player:
    """Drives one pod, and keeps its own account of what that holds. Sizes are in steps."""

    def __init__(self, node, name, steps, ceiling, seed):
        self.node, self.chance = node, random.Random(f"{seed}/{name}")
        self.pod = node.run(name, steps * STEP_MIB + OVERHEAD_MIB, ceiling)
        self.loans = self.stops = 0
        self._begin()

    @property
    def steps(self):
        return self.pod.grant // STEP_MIB

    def play(self):
        actions = [self._allocate, self._free, self._resize, self._restart, self._restart_agent]
        for action in self.chance.choices(actions, [42, 50, 6, 1, 1], k=TURNS):
            try:
                action()
            except Ended:
                assert self._has_borrowed, f"{self.pod.name} was stopped inside its grant"
                self.stops += 1
                self._restart()

    def _begin(self):
        self._workers, self._live, self._has_borrowed = [self.pod.worker, self.pod.add_process()], [], False

    def _held(self, *, surely=False):
        """A graph's memory lies idle after its run, so it may have been trimmed or reused."""
        return sum(steps for steps, route, _ in self._live if not (surely and route is routes.graph))

    def _allocate(self):
        """Take a little, the rest of the grant, or all that is shown as free."""
        free = self.chance.choice(self._workers).call("cuMemGetInfo_v2", OUT, OUT)[0] // STEP
        [steps] = self.chance.choices([self.chance.randint(1, 20), self.steps - self._held(), free], [4, 3, 1])
        steps, route = max(steps, 1), self.chance.choice(list(ROUTES.values()))
        is_inside = self._held() + steps <= self.steps
        if route is routes.graph and not is_inside and self.pod.ceiling <= self.pod.grant:
            return  # a graph can overshoot a grant with no ceiling, which has nothing to do with borrowing
        self._has_borrowed |= bool(self.pod.ceiling) and not is_inside
        try:
            self._live.append((steps, route, route(self.chance.choice(self._workers), steps * STEP)))
            self.loans += self._held(surely=True) > self.steps
        except CudaError as error:
            assert error.code == OUT_OF_MEMORY
            assert not is_inside, self.pod.container.log()[-3:]

    def _free(self):
        if self._live:
            self._live.pop(self.chance.randrange(len(self._live)))[-1]()

    def _resize(self):
        with self.node.lock:
            unpromised = STEPS_ON_CARD - sum(pod.grant // STEP_MIB for pod in self.node.pods.values())
            least, most = max(min(self._held(), self.steps), 1), min(self.steps + unpromised, 80)
            self.pod.resize(self.chance.randint(least, most) * STEP_MIB + OVERHEAD_MIB)

    def _restart(self):
        self.pod.start()
        self._begin()

    def _restart_agent(self):
        with self.node.lock:
            self.node.agent.kill()
            self.node.start_agent(grace_seconds=0)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_card_is_never_asked_for_more_than_it_has_and_no_allocation_inside_a_grant_fails(seed, tmp_path, sanitized):
    pods = [("fixed", 40, 0), ("small", 10, CARD_MIB), ("large", 80, CARD_MIB), ("capped", 50, 4000), ("b", 40, 6000)]
    with Node(tmp_path, sanitized) as node, ThreadPoolExecutor(len(pods)) as threads:
        node.start_agent(grace_seconds=0)
        players = [Player(node, *pod, seed) for pod in pods]
        for _ in range(8):  # whether a stop is needed depends on how the threads meet
            list(threads.map(Player.play, players))
            if any(player.stops for player in players):
                break
        assert (node.driver.denials(CARD), node.errors()) == (0, [])
        assert [player.pod.waits().failed for player in players] == [0] * len(pods)
        assert players[0].pod.waits().count == players[0].loans == 0
        # Or the card was never full, and the sequence showed nothing.
        assert sum(player.loans for player in players) > 10
        assert sum(player.stops for player in players) > 0
        assert sum(player.pod.waits().count for player in players) > 0
