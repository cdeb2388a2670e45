"""Divides a card's busy time among its users, and tells who is using it.

A user that is alone has it all. Several share it by their launches times what a launch costs, and by the owners of
NVML's samples as far as the launches do not explain the card's busy time.
"""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence

from aliquot.agent.compute.launch_costs import LaunchCosts, Stretch
from aliquot.agent.compute.pacer import WINDOW_STEPS
from aliquot.model.cards import ALL_CORES

QUIET_SECONDS = 10  # a user that has shown no work for this long does not want the card

_QUEUE_SECONDS = 1.5  # a sample this long after a launch may still be of that launch
_STRETCH_SECONDS = 2
_FORGET_SECONDS = 600
_OWNED_KEPT = 0.75  # in each step
# Idle time that is credited to the last user can all go to one of them, stretch after stretch.
_DOUBT, _LEAST_DOUBTFUL = 2, 0.05
_NEW_SECONDS = 30
_HOPELESS = 0.6  # a misfit
_EVIDENCE = 2  # samples that should have found the engine idle


class _User:
    def __init__(self) -> None:
        self.launched_at = self.owned_at = -math.inf
        self.launches = deque([0] * (WINDOW_STEPS + 1), maxlen=WINDOW_STEPS + 1)
        self.owned = 0.0  # samples, fading

    @property
    def seen_at(self) -> float:
        return max(self.launched_at, self.owned_at)

    @property
    def is_uncounted(self) -> bool:
        """It runs kernels that no recent launch explains: it has no shim, a long kernel or a long queue."""
        return self.owned_at > self.launched_at + _QUEUE_SECONDS


class _OpenStretch:
    def __init__(self, began: float) -> None:
        self.began = began
        self.samples: list[float] = []
        self.launches: dict[Hashable, float] = defaultdict(float)
        self.owned: dict[Hashable, float] = defaultdict(float)  # samples
        self.is_counted = True


class CardTime:
    def __init__(self, now: float) -> None:
        self.parts: Mapping[Hashable, float] = {}  # of the card's time in the last second
        self.noise = 0.0  # from 0 to 1: how much of `parts` rests on the samples' owners
        self._users: dict[Hashable, _User] = {}
        self._costs = LaunchCosts()
        self._window = deque[Sequence[float]](maxlen=WINDOW_STEPS)
        self._stretch = _OpenStretch(now)
        self._idle = self._unowned = 0.0  # busy time in samples that should have found the engine idle, and that did
        self._is_doubtful = self._is_shared = False

    @property
    def is_busy(self) -> bool:
        """Whether a sample or a count of launches has shown work in the last second."""
        return any(map(any, self._window)) or any(any(user.launches) for user in self._users.values())

    def needs_variation(self, cores: int) -> bool:
        """Whether the pace under this limit should go up and down, since that tells the users' costs apart.

        It is needed while the costs are new, and for as long as the samples' owners mislead.
        """
        if not self._is_shared or self._costs.misfit > _HOPELESS:
            return False
        # On a full card, a limit above half could go down but not up.
        return self._is_doubtful or (self._costs.age_seconds < _NEW_SECONDS and cores <= ALL_CORES / 2)

    def forget(self, key: Hashable) -> None:
        self._users.pop(key, None)
        self._stretch.is_counted &= self._stretch.launches.pop(key, None) is None
        self._costs.forget(key)

    def wanted_by(self, now: float) -> set[Hashable]:
        return {key for key, user in self._users.items() if now - user.seen_at < QUIET_SECONDS}

    def step(
        self, now: float, samples: Sequence[float], owners: Mapping[Hashable, float], launched: Mapping[Hashable, int]
    ) -> None:
        """All three are what is new since the last step. `samples` and `owners` are as in `nvml.Samples`."""
        self._window.append(samples)
        owned = self._count_owned(samples, owners)
        for key in (*launched, *owned):
            if key not in self._users:
                self._users[key] = _User()
        stretch = self._stretch
        stretch.samples += samples
        for key, user in self._users.items():
            # The samples end about half a step before the count of launches does.
            if count := user.launches[-1] + launched.get(key, 0):
                stretch.launches[key] += count / 2
            user.launches.append(launched.get(key, 0))
            user.owned = _OWNED_KEPT * user.owned + owned.get(key, 0)
            if key in launched:
                user.launched_at = now
            if key in owned:
                user.owned_at = now
                stretch.owned[key] += owned[key]
                stretch.is_counted &= not user.is_uncounted
        if now - stretch.began > _STRETCH_SECONDS - 0.1:
            self._close_stretch(now)
        self._divide(now)

    @property
    def _credits_last_user(self) -> bool:
        """Whether this driver gives a sample that finds the engine idle an owner."""
        return self._idle > _EVIDENCE and self._unowned < self._idle / 2

    def _count_owned(self, samples: Sequence[float], owners: Mapping[Hashable, float]) -> dict[Hashable, float]:
        """How many samples' worth of busy time each owner stands for."""
        busy, claimed = sum(samples), sum(owners.values()) * len(samples)
        self._idle += sum(each * (1 - each) for each in samples)
        self._unowned += max(busy - claimed, 0)
        if not busy or not claimed:
            return {}
        # If an idle engine has no owner, to be found on it is worth a whole sample, however busy the rest of that was.
        worth = busy if self._credits_last_user else len(samples)
        return {key: worth * part * len(samples) / max(busy, claimed) for key, part in owners.items()}

    def _close_stretch(self, now: float) -> None:
        stretch, self._stretch = self._stretch, _OpenStretch(now)
        if stretch.samples and (stretch.launches or stretch.owned):
            seconds = now - stretch.began
            sample_seconds = seconds / len(stretch.samples)
            is_shared = self._is_shared = len(stretch.launches.keys() | stretch.owned.keys()) > 1
            idle = sum(each * (1 - each) for each in stretch.samples) if is_shared and self._credits_last_user else 0
            self._is_doubtful = idle > _LEAST_DOUBTFUL * len(stretch.samples)
            busy_seconds = sum(stretch.samples) * sample_seconds if stretch.is_counted else None
            owned = {key: count * sample_seconds for key, count in stretch.owned.items()}
            doubt = _DOUBT * idle * sample_seconds
            self._costs.learn(Stretch(seconds, sample_seconds, busy_seconds, stretch.launches, owned, doubt))
        for key in [key for key, user in self._users.items() if now - user.seen_at > _FORGET_SECONDS]:
            self.forget(key)

    def _divide(self, now: float) -> None:
        count = sum(map(len, self._window))
        busy = sum(map(sum, self._window)) / count if count else 0
        active = {
            key: user
            for key, user in self._users.items()
            if now - user.seen_at < (QUIET_SECONDS if user.is_uncounted else _QUEUE_SECONDS)
        }
        if len(active) < 2 or not busy:
            self.parts, self.noise = dict.fromkeys(active, busy), 0
            return
        costs = self._costs.seconds
        predicted = {key: costs.get(key, 0) * sum(user.launches) for key, user in active.items()}
        all_predicted, all_owned = sum(predicted.values()), sum(user.owned for user in active.values())
        is_explained = all_predicted and not any(user.is_uncounted or key not in costs for key, user in active.items())
        self.noise = self._costs.misfit if is_explained else 1
        for_predicted = busy * (1 - self.noise) / all_predicted if all_predicted else 0
        for_owned = busy * self.noise / all_owned if all_owned else 0
        self.parts = {key: for_predicted * predicted[key] + for_owned * user.owned for key, user in active.items()}
