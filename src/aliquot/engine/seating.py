"""Seats one pod in room that is free, or will be, within the limits of its queue and namespace."""

from functools import lru_cache

import numpy as np
from msgspec import structs

from aliquot.engine.charges import kinds_for, price_on
from aliquot.engine.columns import Mask
from aliquot.engine.fit import room_on_one
from aliquot.engine.world import World
from aliquot.model.cards import WHOLE_CARD, Card, Load, Share
from aliquot.model.pods import Pod, Shape, State


def seat(world: World, pod: Pod, allowed: Mask | None, state: State) -> bool:
    """As RUNNING it takes room that is free now; as NOMINATED, room that is free soon."""
    now = state is State.RUNNING
    if not world.quotas.caps(pod.job.queue, pod.namespace):
        return put_best(world, pod, pod.shape, allowed, state)
    shape = affordable(world, pod, now=now)
    with world.what_if() as trial:
        # The prices above assume one kind of card. This is the charge for the cards really chosen.
        if shape and put_best(world, pod, shape, allowed, state):
            return not world.quotas.breach(world.quotas.charges[pod.uid], now=now, counted=True) and trial.keep()
    return False


def put_best(world: World, pod: Pod, shape: Shape, allowed: Mask | None, state: State) -> bool:
    """Whatever the limits. `shape` is the pod's, perhaps narrowed to some kinds of card."""
    if world.quotas.tree.refusal(pod.job.queue):
        return False
    placer = world.now if state is State.RUNNING else world.soon
    place = placer.best(shape, open_to(world, pod, allowed))
    if place is not None:
        world.put(place.given_to(pod, state, world.time))
    return place is not None


def affordable(world: World, pod: Pod, *, now: bool) -> Shape | None:
    """The pod's shape, narrowed to the kinds of card on which it breaks no limit. None if there is none."""
    shape = pod.shape
    if not shape.asks:
        return None if world.quotas.breach(price_on(pod, None), now=now) else shape
    kinds = kinds_for(shape, world.ledger.kinds)
    within = frozenset(kind for kind in kinds if not world.quotas.breach(price_on(pod, kind), now=now))
    if len(within) == len(kinds) or (not within and len(shape.asks) > 1):
        return shape  # several containers may cost less than their price, by sharing a card or using unlike ones
    return structs.replace(shape, cards=structs.replace(shape.cards, kinds=within)) if within else None


def is_sound(world: World, pod: Pod) -> bool:
    """Whether the room that is kept for the pod will really be there, on a node that it accepts, within its limits."""
    if pod.node is None or (node := world.ledger.node(pod.node)) is None:
        return False
    account, shape = world.ledger.account(pod.node), pod.shape
    requested, used = account.soon()
    eligible = world.soon.eligible_cards(shape, account.row)
    for at, load in account.loads[pod.uid].items():
        if not eligible[at] or not fits_beside(pod, node.cards[at], load, used[at].plus(load, -1)):
            return False
    return (
        (pod.placeholder or not world.soon.eligibility.node_faults(shape.nodes)[account.row])
        and all(requested[name] <= node.allocatable.get(name, 0) for name, _ in shape.resources)
        and not world.quotas.breach(world.quotas.charges[pod.uid], now=False, counted=True)
    )


def keeps_its_promises(world: World, node: str | None) -> bool:
    """Whether all the pods for which room is kept on the node will fit there."""
    pods = world.ledger.account(node or "").pods.values()
    return all(is_sound(world, pod) for pod in pods if pod.state in (State.NOMINATED, State.MOVED))


def fits_beside(pod: Pod, card: Card, load: Load, others: Load) -> bool:
    """Whether what a pod takes of a card goes with what others take there."""
    size = Load(card.memory_mib, card.cores, card.slots)
    return others.plus(load).fits(card) and _has_room(load, pod.shape.unshared, size, size.plus(others, -1))


@lru_cache(maxsize=4096)
def _has_room(load: Load, unshared: bool, size: Load, free: Load) -> bool:
    share = Share(load.memory_mib, cores=load.cores) if size.memory_mib else WHOLE_CARD
    # Containers whose compute adds up to all of it are not thereby exclusive.
    return load.slots > 1 or bool(room_on_one(share, unshared, size, free).fits)


def open_to(world: World, pod: Pod, allowed: Mask | None) -> Mask | None:
    unbarred = world.repellers.allowed(world.repellers.barred(pod))
    return allowed if unbarred is None else unbarred if allowed is None else allowed & unbarred


def only(world: World, node: str) -> Mask:
    mask = np.zeros(world.ledger.now.height, np.bool_)
    if world.ledger.node(node):
        mask[world.ledger.account(node).row] = True
    return mask
