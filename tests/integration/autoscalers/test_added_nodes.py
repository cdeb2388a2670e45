import json

from tests.support.builders.objects import labelled_node, node
from tests.support.programs.cloud import NODES, deployment


def test_an_added_node_is_ready_before_it_has_an_agents_counts(cloud):
    def added(name, built, **labels):
        built["metadata"]["labels"] = {k: v for k, v in built["metadata"]["labels"].items() if "nvidia" in k} | labels
        del built["status"]["conditions"]
        cloud.create(built)
        return cloud.until(lambda: (found := cloud.nodes()[name])["status"].get("conditions") and found)

    def counts(name):
        room = cloud.request("GET", f"{NODES}/{name}")["status"]["allocatable"]
        return room.get("nvidia.com/gpu"), room.get("aliquot.io/slot")

    agent = {"aliquot.io/agent": "true"}
    added("plugin", labelled_node("plugin", 2))
    added("own", node("own", {"slots": 5}), **agent)
    booted = added("new", labelled_node("new", 4, mib=45000, model="NVIDIA-L40S"), **agent)
    assert booted["metadata"]["labels"]["kubernetes.io/hostname"] == "new"
    assert "nvidia.com/gpu" not in booted["status"]["allocatable"]

    cloud.until(lambda: counts("new") == ("128", "128"))
    assert (counts("plugin"), counts("own")) == (("2", None), ("5", "5"))
    cards = json.loads(cloud.nodes()["new"]["metadata"]["annotations"]["aliquot.io/cards"])["cards"]
    assert [(card["model"], card["memory_mib"]) for card in cards] == [("NVIDIA L40S", 45000)] * 4
    cloud.start_scheduler()
    cloud.create(deployment("web", 1, gpu=1, mem=40000))
    cloud.until(lambda: list(cloud.running().values()) == ["new"])
