"""Ceilings in the Bindings and grants that the scheduler writes, under a Queue's ban too."""

from aliquot.manifests.jobs.queues import queue_definition
from tests.support.builders.ceilings import elastic
from tests.support.builders.objects import GRANTS, node, pod
from tests.support.builders.teams import asking, queue
from tests.support.cluster import eventually


def test_a_grant_has_the_ceiling_that_the_queue_allows_whoever_binds_the_pod(cluster, start_scheduler):
    cluster.define(queue_definition())
    cluster.create(node("a", 16000), queue("ml"), queue("default", allowCeilings=False))
    start_scheduler(cluster)
    theirs = {"schedulerName": "other"}
    cluster.create(
        elastic(asking("ours", "ml", gpu=1, mem=2000), 9000),
        elastic(asking("theirs", "ml", gpu=1, mem=2000, on="a", spec=theirs)),
        elastic(pod("ours-banned", gpu=1, mem=2000)),
        elastic(pod("theirs-banned", gpu=1, mem=2000, on="a", spec=theirs)),
    )
    eventually(lambda: all(GRANTS in each["metadata"]["annotations"] for each in cluster.pods().values()))
    given = {name: cluster.grants(name)["main"][0].get("ceiling_mib") for name in cluster.pods()}
    assert given == {"ours": 9000, "theirs": 16000, "ours-banned": None, "theirs-banned": None}
    for name in ("ours-banned", "theirs-banned"):
        eventually(lambda name=name: "the queue default does not allow ceilings" in str(cluster.events(name)))
    eventually(lambda: "with a ceiling of 9000 MiB" in str(cluster.events("ours")))
