"""Jobs of every kind that come and go, in two priorities and three queues."""

import asyncio
import itertools
import json
import random
from contextlib import suppress

from aliquot.kube.api import ApiError
from tests.support.builders.claims import claim, claiming
from tests.support.builders.remote import client
from tests.support.builders.rules import mounting, volume_claim
from tests.support.builders.teams import asking, pod_group
from tests.support.cluster import PODS, path_of
from tests.support.fault_run.books import GANG_SIZE, LAST_RESIZE, RESIZE
from tests.support.fault_run.due import REAL_AGENT
from tests.support.storage import VOLUMES

QUEUES = ("red", "blue")
IDLE_QUEUE = "lab"
URGENT = "urgent"
GRACE_SECONDS = 10
_USED_MIB = 1500  # by a pod's real process; less than any grant
_SHORTEST_ON_AGENT = 25  # seconds: time enough to start, and then to be resized or found idle


class Churn:
    def __init__(self, api, seed, jobs_per_second, cards):
        self.created = 0
        self._api = api
        self._random = random.Random(seed)
        self._rate = jobs_per_second
        self._life = 1.5 * cards / jobs_per_second  # a job takes nearly one card, so some always wait
        self._ending = asyncio.Event()

    async def run(self):
        """Until `freeze`, which leaves every job whole, or wholly gone."""
        async with asyncio.TaskGroup() as tasks:
            for number, kind in enumerate(self._kinds()):
                items, seconds = kind(f"j{number}"), self._life * self._random.uniform(0.3, 1.7)
                if "nodeSelector" in items[-1]["spec"]:
                    seconds = max(seconds, _SHORTEST_ON_AGENT)
                resizes = self._random.choice([1, 2]) if kind in (self._resized, self._resized_anywhere) else 0
                tasks.create_task(self._live(items, seconds, resizes))
                if await self._ends_within(self._random.expovariate(self._rate)):
                    break

    async def freeze(self):
        self._ending.set()

    def _kinds(self):
        """Each round has every kind, so that a short run has too."""
        kinds = [self._gang, self._whole, self._slice] * 3 + [self._resized, self._resized_anywhere, self._mounting] * 2
        kinds += [self._claiming, self._sharing_a_claim, self._remote, self._remote, self._idle]
        return itertools.chain.from_iterable(self._random.sample(kinds, len(kinds)) for _ in itertools.count())

    def _spec(self):
        urgency = self._random.choice([{}, {}, {}, {"priorityClassName": URGENT}])
        return {"restartPolicy": "Never", "terminationGracePeriodSeconds": 30} | urgency

    def _share(self):
        return {
            "gpu": 1,
            "mem": self._random.choice([2000, 3500, 5000, 9000]),
            "cores": self._random.choice([0, 20, 50]),
        }

    def _single(self, name, share):
        built = asking(name, self._random.choice([*QUEUES, None]), spec=self._spec(), **share)
        return [_with_variable(built, "RUN_SECONDS", 3) if self._random.random() < 1 / 3 else built]

    def _whole(self, name):
        return self._single(name, {"gpu": self._random.choice([1, 1, 2])})

    def _slice(self, name):
        return self._single(name, self._share())

    def _gang(self, name):
        size = self._random.choice([2, 3, 4])
        share = self._random.choice([{"gpu": 1}, {"gpu": 1, "mem": 8000, "cores": 40}])
        terms = {"group": name, "annotations": {GANG_SIZE: str(size)}, "spec": self._spec()}
        group = pod_group(name, size, stalenessGracePeriod=f"{GRACE_SECONDS}s")
        return [group, *(asking(f"{name}-{at}", **share, **terms) for at in range(size))]

    def _working(self, name, queue):
        """A pod with a real process, which holds memory and runs no kernel."""
        spec = self._spec() | {"priorityClassName": URGENT, "nodeSelector": {REAL_AGENT: "true"}}
        return [_with_variable(asking(name, queue, gpu=1, mem=4000, cores=20, spec=spec), "MEMORY_MIB", _USED_MIB)]

    def _resized(self, name):
        return self._working(name, self._random.choice(QUEUES))

    def _resized_anywhere(self, name):
        """Where no agent runs to finish its resize, it stays at the larger size."""
        return [asking(name, gpu=1, mem=4000, cores=20, spec=self._spec())]

    def _idle(self, name):
        return self._working(name, IDLE_QUEUE)

    def _mounting(self, name):
        return [volume_claim(name), asking(name, spec=self._spec() | mounting(name), **self._share())]

    def _claiming(self, name):
        return [claim(name), claiming(name, spec=self._spec())]

    def _sharing_a_claim(self, name):
        return [claim(name), *(claiming(f"{name}-{at}", name, spec=self._spec()) for at in range(2))]

    def _remote(self, name):
        built = client(name)
        return [built | {"spec": built["spec"] | self._spec()}]

    async def _live(self, items, seconds, resizes):
        for item in items:
            await self._insist("POST", path_of(item), item)
            self.created += path_of(item) == PODS
        name, pause = items[0]["metadata"]["name"], seconds / 4
        for request_id in ["first", LAST_RESIZE][2 - resizes :]:
            if await self._ends_within(pause):
                return
            seconds, pause = seconds - pause, self._random.choice([0.2, pause])  # a quick one amends the first
            await self._resize(name, request_id)
        if not await self._ends_within(seconds):
            for item in reversed(items):
                await self._insist("DELETE", f"{path_of(item)}/{item['metadata']['name']}")
            if items[0]["kind"] == "PersistentVolumeClaim":
                await self._insist("DELETE", f"{VOLUMES}/{name}-made")

    async def _resize(self, name, request_id):
        size = {"memory_mib": self._random.choice([2000, 3000, 5000, 9000]), "cores": self._random.choice([10, 20, 30])}
        request = json.dumps({"version": 1, "id": request_id} | size)
        await self._insist("PATCH", f"{PODS}/{name}", {"metadata": {"annotations": {RESIZE: request}}})

    async def _ends_within(self, seconds):
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._ending.wait(), seconds)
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


def _with_variable(built, name, value):
    built["spec"]["containers"][0]["env"] = [{"name": f"SANDBOX_{name}", "value": str(value)}]
    return built
