"""Counts what allocated devices use up. A device itself, its capacities and its pool's counters are counted alike."""

from collections.abc import Hashable

from msgspec import Struct

from aliquot.model.cards import MILLION
from aliquot.model.claims import DeviceResult
from aliquot.model.devices import Compatibility, Consumed, ConsumedCounters, CounterUse, Device, DeviceId
from aliquot.model.remote import Server

_WHOLE = 1 << 40  # of a device. A share takes 1, so there is room for any number of shares, or for one whole use


class DeviceUse(Struct, frozen=True, gc=False):
    """One device, as one request takes it."""

    id: DeviceId
    device: Device | None  # None where it is no longer published
    consumed: Consumed | None
    draws: tuple[CounterUse, ...]
    counters: tuple[CounterUse, ...]  # drawn once, however many shares the device has
    cost: int  # millionths of a card
    card: str
    model: str
    requested: ConsumedCounters = ()  # the counters among `draws`
    compatibility: tuple[Compatibility, ...] = ()

    @property
    def server(self) -> Server | None:
        return self.device.server if self.device else None

    @property
    def costs(self) -> tuple[tuple[str, int], ...]:
        """The millionths of a card that it costs, by model."""
        if self.server:
            return tuple((card.model, card.share) for card in self.server.cards)
        return ((self.model, self.cost),) if self.cost else ()

    @property
    def counter_keys(self) -> set[Hashable]:
        return {draw.counter for draw in self.draws + self.counters} | {each.counter_set for each in self.compatibility}


def use_of(device: Device, consumed: Consumed | None, requested: ConsumedCounters = ()) -> DeviceUse:
    own = CounterUse(device.id, _WHOLE if consumed is None else 1, _WHOLE)
    if (gpu := device.gpu) and not (consumed or requested):
        return DeviceUse(
            device.id,
            device,
            consumed,
            (own,),
            device.counters,
            gpu.share,
            gpu.card,
            gpu.model,
            (),
            device.compatibility,
        )
    capacities = [
        CounterUse((device.id, name), n, device.capacity[name].value)
        for name, n in consumed or ()
        if name in device.capacity
    ]
    counters = [
        CounterUse(counter, amount, policy.value)
        for counter_set, name, amount in requested
        for counter, _, policy in device.requested_counters
        if (counter.counter_set, counter.name) == (counter_set, name)
    ]
    cost, card, model = sum(card.share for card in device.server.cards) if device.server else 0, "", ""
    if gpu:
        shares = [gpu.share * draw.amount // draw.limit for draw in capacities if draw.limit]
        if counters:
            shares += [MILLION * draw.amount // draw.limit for draw in (*counters, *device.counters) if draw.limit]
        cost, card, model = min(max(shares, default=gpu.share), MILLION), gpu.card, gpu.model
    draws = own, *capacities, *counters
    return DeviceUse(
        device.id, device, consumed, draws, device.counters, cost, card, model, requested, device.compatibility
    )


def unpublished_use(result: DeviceResult) -> DeviceUse:
    draw = CounterUse(result.device, _WHOLE if result.consumed is None else 1, _WHOLE)
    return DeviceUse(result.device, None, result.consumed, (draw,), (), result.assumed_cost, "", "")


class Counters:
    """How much of each counter is in use. With a base, it stores only its differences, and never changes the base."""

    __slots__ = ("_base", "_drawn")

    def __init__(self, base: "Counters | None" = None) -> None:
        self._base = base
        self._drawn: dict[Hashable, int] = {}

    def drawn(self, counter: Hashable) -> int:
        """Return how much of a counter is in use. For the key of a card, that is the millionths that claims hold."""
        own = self._drawn.get(counter, 0)
        return own if self._base is None else own + self._base.drawn(counter)

    def add(self, use: DeviceUse, times: int) -> None:
        was_idle = not self.drawn(use.id)
        for counter, amount, _ in use.draws:
            self._bump(counter, times * amount)
        if (use.counters or use.compatibility) and (was_idle or not self.drawn(use.id)):
            for counter, amount, _ in use.counters:
                self._bump(counter, times * amount)
            for counter_set, groups in use.compatibility:  # the devices in use on the set, and those in each group
                for key in (counter_set, *((counter_set, group) for group in set(groups))):
                    self._bump(key, times)
        if use.card:
            self._bump(use.card, times * max(use.cost, 1))

    def has_room(self, use: DeviceUse) -> bool:
        drawn = self._drawn.get if self._base is None else self.drawn
        for counter, amount, limit in use.draws:
            if (drawn(counter) or 0) + amount > limit:
                return False
        if (use.counters or use.compatibility) and not drawn(use.id):
            for counter, amount, limit in use.counters:
                if (drawn(counter) or 0) + amount > limit:
                    return False
            return not use.compatibility or all(map(self._shares_a_group, use.compatibility))
        return True

    def overdrawn(self, use: DeviceUse) -> list[Hashable]:
        """Return the counters that are above their limits, for a use that has been added."""
        over = [counter for counter, _, limit in use.draws + use.counters if self.drawn(counter) > limit]
        return over + [each.counter_set for each in use.compatibility if not self._shares_a_group(each)]

    def _shares_a_group(self, own: Compatibility) -> bool:
        """Whether every device in use on the counter set is in one of these groups."""
        return any(self.drawn((own.counter_set, group)) == self.drawn(own.counter_set) for group in own.groups)

    def _bump(self, counter: Hashable, amount: int) -> None:
        if total := self._drawn.get(counter, 0) + amount:
            self._drawn[counter] = total
        else:
            self._drawn.pop(counter, None)
