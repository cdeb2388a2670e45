"""Pods that come and go: slices, whole cards and gangs, of two priorities and two queues."""

import asyncio
import itertools
import random

from aliquot.kube.api import ApiError
from tests.support.builders.teams import asking, pod_group
from tests.support.checker import GANG_SIZE
from tests.support.cluster import PODS, path_of

QUEUES = ("red", "blue")
URGENT = "urgent"
GRACE_SECONDS = 10


class Churn:
    def __init__(self, api, seed, jobs_per_second, cards):
        self.created = 0
        self._api = api
        self._random = random.Random(seed)
        self._rate = jobs_per_second
        self._life = 1.3 * cards / jobs_per_second  # a job takes about one card, so some always wait
        self._ending = asyncio.Event()

    async def run(self):
        """Until `freeze`, which leaves every job whole, or wholly gone."""
        async with asyncio.TaskGroup() as tasks:
            for number in itertools.count():
                tasks.create_task(self._live(self._job(f"j{number}"), self._life * self._random.uniform(0.3, 1.7)))
                if await self._ends_within(self._random.expovariate(self._rate)):
                    break

    async def freeze(self):
        self._ending.set()

    def _job(self, name):
        pick, sort = self._random.choice, self._random.random()
        spec = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 30}
        spec |= pick([{}, {}, {}, {"priorityClassName": URGENT}])
        if sort < 0.2:
            size, share = pick([2, 3, 4]), pick([{"gpu": 1}, {"gpu": 1, "mem": 8000, "cores": 40}])
            terms = {"group": name, "annotations": {GANG_SIZE: str(size)}, "spec": spec}
            group = pod_group(name, size, stalenessGracePeriod=f"{GRACE_SECONDS}s")
            return [group, *(asking(f"{name}-{at}", **share, **terms) for at in range(size))]
        sliced = {"gpu": 1, "mem": pick([2000, 3500, 5000, 9000]), "cores": pick([0, 20, 50])}
        built = asking(name, pick([*QUEUES, None]), spec=spec, **({"gpu": pick([1, 1, 2])} if sort < 0.45 else sliced))
        if pick([True, False, False]):
            built["spec"]["containers"][0]["env"] = [{"name": "SANDBOX_RUN_SECONDS", "value": "3"}]
        return [built]

    async def _live(self, items, seconds):
        for item in items:
            await self._insist("POST", path_of(item), item)
            self.created += path_of(item) == PODS
        if not await self._ends_within(seconds):
            for item in reversed(items):
                await self._insist("DELETE", f"{path_of(item)}/{item['metadata']['name']}")

    async def _ends_within(self, seconds):
        try:
            return await asyncio.wait_for(self._ending.wait(), seconds)
        except TimeoutError:
            return False

    async def _insist(self, method, path, body=None):
        """An API server that is starting answers 403 and 404 for a moment."""
        for _ in range(600):
            try:
                return await self._api.request(method, path, body)
            except ApiError as error:
                if error.status == (409 if method == "POST" else 404):
                    return None
                last = error
                await asyncio.sleep(0.2)
        raise last
