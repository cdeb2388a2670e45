"""Tracks an observer's pods, the cards that each was given by another plugin or a DRA driver, and who pays for them."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from msgspec import structs

from aliquot.agent.containers.running_containers import Account, GpuContainer, RunningContainers
from aliquot.agent.grant_check import Cards, pod_loads, with_instances
from aliquot.agent.host.cgroups import Origin
from aliquot.agent.kubelet.pod_resources import Devices, uuid_of
from aliquot.agent.pods import NodePod
from aliquot.model.cards import ALL_CORES, MILLION, CardUse, Share, card_cost
from aliquot.model.nodes import ObservedCards

_MOST_PROBLEMS = 8  # the node's annotation must stay small


class ObservedPods:
    def __init__(self) -> None:
        self.pods: dict[str, NodePod] = {}  # by UID; a terminating pod is here, and a finished one is not
        # By UID. A pod keeps its devices for life, so this outlasts a kubelet that is down or has just started.
        self.known: dict[str, ObservedCards] = {}
        self.problems: list[str] = []

    def pod_changed(self, pod: NodePod) -> None:
        if pod.finished:
            self.pod_gone(pod.uid)
        else:
            self.pods[pod.uid] = pod

    def pod_gone(self, uid: str) -> None:
        self.pods.pop(uid, None)
        self.known.pop(uid, None)

    def learn(self, listed: Mapping[str, Devices], names: Mapping[str, str]) -> None:
        """Take in the kubelet's list. `names` has the UUID for each name of a device.

        Until a pod has a container, its name in the list may still be that of the pod before it.
        """
        problems = []
        for pod in self.pods.values():
            if pod.ids and not _is_recorded(pod) and (devices := listed.get(pod.key)):
                uuids = {device: uuid_of(device, names) for given in devices.values() for device in given}
                if unknown := [device for device, uuid in uuids.items() if uuid is None]:
                    problems.append(
                        f"{pod.key} has the device {unknown[0][:200]}, which is no card that the driver shows"
                    )
                found = {
                    name: tuple(sorted({uuids[each] or "" for each in given} - {""})) for name, given in devices.items()
                }
                if found := {name: cards for name, cards in found.items() if cards}:
                    self.known[pod.uid] = found
        self.problems = sorted(problems)[:_MOST_PROBLEMS]

    def pods_on(self, uuid: str, cards: Cards) -> list[NodePod]:
        """The pods that have a physical card, or one of its MIG instances."""
        family = with_instances(cards, uuid)
        return [pod for pod in self.pods.values() if any(use.uuid in family for use in self._uses(pod, cards))]

    def running_containers(self, cards: Cards) -> RunningContainers:
        """Take a snapshot for the hardware thread. Pods that each have all of one card divide its cost."""
        running = {}
        costs: dict[str, Counter[Account]] = defaultdict(Counter)  # by card, in millionths
        for pod in self.pods.values():
            uses, queue = self._uses(pod, cards), pod.queue or pod.named_queue
            for uuid, load in pod_loads(cards, uses).items():
                costs[uuid][Account(pod.namespace, queue, cards[uuid].model)] += card_cost(cards[uuid], load)
            for name in pod.running & pod.ids.keys():
                if own := tuple(use for use in uses if use.container == name):
                    container = GpuContainer(pod.namespace, pod.name, name, queue, own, None, report_only=True)
                    running[Origin(pod.uid, pod.ids[name])] = container
        granted: dict[Account, float] = defaultdict(float)
        for uuid, by_account in costs.items():
            for account, cost in by_account.items():
                granted[account] += cost / MILLION * min(cards[uuid].share / max(by_account.total(), 1), 1)
        counted = frozenset(uid for uid, pod in self.pods.items() if pod.counted or uid in self.known)
        return RunningContainers(running, counted, dict(granted))

    def _uses(self, pod: NodePod, cards: Cards) -> list[CardUse]:
        if _is_recorded(pod):
            recorded = (use for use in pod.granted if pod.ids and use.uuid in cards)
            return [_sized(use, cards[use.uuid or ""].memory_mib) for use in recorded]
        phases = {container.name: container.phase for container in pod.containers}
        return [
            CardUse(name, Share(cards[uuid].memory_mib, cores=ALL_CORES), phases[name], uuid)
            for name, uuids in self.known.get(pod.uid, {}).items()
            for uuid in uuids
            if uuid in cards and name in phases
        ]


def _is_recorded(pod: NodePod) -> bool:
    """Whether a scheduler chose its cards, as HAMi's does. The kubelet's device IDs then only count containers."""
    return any(use.uuid for use in pod.granted)


def _sized(use: CardUse, card_mib: int) -> CardUse:
    return structs.replace(use, share=Share(use.share.memory_on(card_mib), cores=use.share.cores), ceiling_mib=0)
