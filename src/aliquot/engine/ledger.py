"""Who holds what, on every node and card.

The ledger records facts and refuses none: a pod that someone else bound is counted even if it overfills a card.
Its state depends only on the nodes and pods that it holds now.
"""

from collections import Counter
from collections.abc import Iterator

from aliquot.engine.columns import Columns
from aliquot.engine.holdings import Loads, named_loads, settle
from aliquot.model.cards import Load
from aliquot.model.nodes import Node
from aliquot.model.pods import Pod


class Account:
    """The books of one node. Pods may be known before their node is, or after it is gone."""

    def __init__(self) -> None:
        self.node: Node | None = None
        self.row = -1
        self.pods: dict[str, Pod] = {}
        self.requested: Counter[str] = Counter()
        self.loads: dict[str, Loads] = {}  # by pod UID
        self.used: list[Load] = []  # by card position
        self._guessing = False  # some pod's cards are not named, so any change may move the guess

    def describe(self, node: Node | None) -> None:
        self.node = node
        self._settle()

    def add(self, pod: Pod) -> None:
        self.pods[pod.uid] = pod
        for resource, amount in pod.shape.resources:
            self.requested[resource] += amount
        loads = named_loads(self.node.cards, pod) if self.node else {}
        if loads is None or (loads and self._guessing):
            self._settle()
        else:
            self.loads[pod.uid] = loads
            self._charge(loads, 1)

    def remove(self, pod: Pod) -> None:
        del self.pods[pod.uid]
        for resource, amount in pod.shape.resources:
            self.requested[resource] -= amount
        loads = self.loads.pop(pod.uid)
        if loads and self._guessing:
            self._settle()
        else:
            self._charge(loads, -1)

    def _charge(self, loads: Loads, times: int) -> None:
        for position, load in loads.items():
            self.used[position] = self.used[position].plus(load, times)

    def _settle(self) -> None:
        cards = self.node.cards if self.node else ()
        self._guessing = any(named_loads(cards, pod) is None for pod in self.pods.values())
        self.loads = settle(cards, self.pods.values())
        self.used = [Load()] * len(cards)
        for loads in self.loads.values():
            self._charge(loads, 1)


class Ledger:
    def __init__(self) -> None:
        self.columns = Columns()
        self.pods: dict[str, Pod] = {}
        self.freed = 0  # counts the changes that could let a refused pod fit
        self._accounts: dict[str, Account] = {}

    def account(self, node: str) -> Account:
        return self._accounts[node]

    def node(self, name: str) -> Node | None:
        account = self._accounts.get(name)
        return account.node if account else None

    def accounts(self) -> Iterator[Account]:
        """The books of every known node, in order of name."""
        return (self._accounts[self.columns.node(row).name] for row in self.columns.rows().tolist())

    def set_node(self, node: Node) -> None:
        account = self._open(node.name)
        if account.node == node:
            return
        if account.node is None:
            account.row = self.columns.claim_row()
        account.describe(node)
        self.columns.describe(account.row, node)
        self._publish(node.name)
        self.freed += 1

    def remove_node(self, name: str) -> None:
        if self.node(name) is None:
            return
        account = self._accounts[name]
        self.columns.release_row(account.row)
        account.describe(None)
        self._publish(name)
        self.freed += 1  # its pods no longer repel others

    def add(self, pod: Pod) -> None:
        assert pod.node is not None
        self.pods[pod.uid] = pod
        account = self._open(pod.node)
        before = account.used
        account.add(pod)
        if account.used is not before and any(map(_lessened, before, account.used)):
            self.freed += 1  # a guess moved
        self._publish(pod.node)

    def remove(self, uid: str) -> Pod:
        pod = self.pods.pop(uid)
        assert pod.node is not None
        self._accounts[pod.node].remove(pod)
        self._publish(pod.node)
        self.freed += 1
        return pod

    def _open(self, name: str) -> Account:
        if name not in self._accounts:
            self._accounts[name] = Account()
        return self._accounts[name]

    def _publish(self, name: str) -> None:
        account = self._accounts[name]
        if account.node is not None:
            self.columns.account(account.row, account.requested, account.used)
        elif not account.pods:
            del self._accounts[name]


def _lessened(before: Load, after: Load) -> bool:
    return any(now < was for was, now in zip(before, after, strict=True))
