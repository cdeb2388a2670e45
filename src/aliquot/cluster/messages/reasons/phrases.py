"""Phrases that several messages share."""

from aliquot.cluster.messages.units import plural
from aliquot.manifests.dialects.lupine import NO_SERVER
from aliquot.model.pods import Pod
from aliquot.model.unschedulable import FilterFailure

MAX_NAMED = 3


def node_count(why: FilterFailure) -> str:
    return plural(why.nodes, "node")


def which_nodes(why: FilterFailure) -> str:
    return f"1 node: {why.node}" if why.nodes == 1 else f"{why.nodes} nodes, such as {why.node}"


def best_node(why: FilterFailure, count: int, adjective: str = "best") -> str:
    return f"the {adjective} node, {why.node}, has {count}" if why.is_closest else f"{why.node} has {count}"


def agent_away(node: str) -> str:
    return f"has room on {node}, whose agent is restarting or has left, and takes no new pod meanwhile"


def own_selector(pod: Pod) -> str:
    """Format the node selector as its author wrote it, without what Aliquot adds for a remote pod."""
    return ", ".join(str(each) for each in pod.shape.nodes.selector if each != NO_SERVER)
