"""Keeps a pod out of the topology domains from which placed pods' anti-affinity bars it."""

import numpy as np

from aliquot.engine.columns import Mask
from aliquot.engine.ledger import Ledger
from aliquot.model.filters import Repulsion
from aliquot.model.pods import Pod

Domains = frozenset[tuple[str, str]]  # label key and value
NO_DOMAINS: Domains = frozenset()


class Repellers:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._nodes: dict[Repulsion, dict[str, str]] = {}  # the node of each pod that has the term, by UID

    def add(self, pod: Pod) -> None:
        assert pod.node is not None
        for repulsion in pod.repulsions:
            self._nodes.setdefault(repulsion, {})[pod.uid] = pod.node

    def remove(self, pod: Pod) -> None:
        for repulsion in set(pod.repulsions):
            del self._nodes[repulsion][pod.uid]
            if not self._nodes[repulsion]:
                del self._nodes[repulsion]

    def barred(self, pod: Pod) -> Domains:
        if not self._nodes:
            return NO_DOMAINS
        return frozenset(
            (repulsion.topology_key, node.labels[repulsion.topology_key])
            for repulsion, names in self._nodes.items()
            if repulsion.repels(pod.namespace, pod.labels)
            for node in map(self._ledger.node, names.values())
            if node is not None and repulsion.topology_key in node.labels
        )

    def allowed(self, barred: Domains) -> Mask | None:
        if not barred:
            return None
        return np.array(
            [node is not None and barred.isdisjoint(node.labels.items()) for node in self._ledger.now.nodes]
        )
