"""The doctor's check of Kueue's settings."""

import json

import pytest

from aliquot.doctor.kueue import kueue
from tests.doctor.test_autoscalers_and_schedulers import AGENT, NODE, Lister, findings, namespace, thing
from tests.doctor.test_checks import own
from tests.support.builders.kueue import GPU, cluster_queue, flavor
from tests.support.builders.objects import labelled_node
from tests.support.builders.teams import queue
from tests.support.programs.real_kueue import KEY, documented_settings, manager_pod

GPUS = [NODE, cluster_queue("gpus", {"cards": 8}), cluster_queue("cpus", {"plain": 8}, resource="cpu")]
GOOD = documented_settings()
EVERYTHING = GOOD | {"manageJobsWithoutQueueName": True, "integrations": {"frameworks": ["pod"]}}
OURS = [own("scheduler", "--demand-namespace=demand"), namespace("default"), namespace("demand", {"managed": "no"})]
BY_MEMORY = {
    "excludeResourcePrefixes": ["aliquot.io/", "nvidia.com/gpucores", "nvidia.com/gpumem-percentage"],
    "transformations": [{"input": "nvidia.com/gpumem", "strategy": "Replace", "outputs": {"example.com/mib": 1}}],
}


class Discovering(Lister):
    async def get(self, path, params=None, **_):
        if params is not None:
            return await super().get(path, params)
        versions = [{"version": "v1beta2"}, {"version": "v1alpha1"}]
        groups = [{"name": name, "versions": versions} for name in ("kueue.x-k8s.io", "aliquot.io")]
        resources = [{"name": name} for name in ("clusterqueues", "resourceflavors", "queues")]
        return json.dumps({"groups": groups, "resources": resources}).encode()


def found(objects):
    return findings(kueue, objects, Discovering)


def racked(name, labels):
    return flavor(name, labels, topologyName="racks")


@pytest.mark.parametrize(
    ("settings", "objects", "words"),
    [
        (GOOD, GPUS, "ok: Kueue's settings suit Aliquot; ClusterQueues with GPUs: 1"),
        ({"resources": {"quotaCheckStrategy": "IgnoreUndeclared"}}, GPUS, "ok: "),
        ({}, GPUS, "nvidia.com/gpumem, nvidia.com/gpumem-percentage to gpus, for want of quota"),
        ({}, [labelled_node("whole-cards-only", 8), *GPUS[1:]], "ok: "),
        ({"resources": BY_MEMORY}, GPUS, "failed: Kueue admits no slice with nvidia.com/gpumem to gpus"),
        ({"resources": BY_MEMORY}, [NODE, cluster_queue("gpus", 1, resource="example.com/mib")], "ok: "),
        (
            {"resources": {"excludeResourcePrefixes": ["aliquot.io/", GPU]}},
            GPUS,
            f"warning: Kueue excludes the prefix {GPU}",
        ),
        (
            GOOD,
            [*GPUS, racked("cards", AGENT)],
            "failed: the ResourceFlavor cards has a topology and covers the agent's a",
        ),
        (GOOD, [*GPUS, racked("cards", {"pool": "other"}), racked("plain", AGENT)], "ok: "),
        (
            EVERYTHING,
            OURS,
            "failed: with manageJobsWithoutQueueName, Kueue holds Aliquot's own new pods in default, demand;",
        ),
        (EVERYTHING | {"managedJobsNamespaceSelector": {"matchLabels": {"managed": "no"}}}, OURS, "pods in demand;"),
        (EVERYTHING | {"managedJobsNamespaceSelector": {"matchLabels": {"managed": "yes"}}}, OURS, "ok: "),
        (
            GOOD,
            [queue("ml", kueue={"localQueues": ["a/b"]}), queue("other")],
            "warning: Kueue runs, and the Queues ml list",
        ),
        ({"resources": []}, GPUS, "warning: not checked: the configuration of kueue-system/kueue: resources must be"),
    ],
)
def test_the_settings_of_a_running_kueue(settings, objects, words):
    configuration = thing("ConfigMap", "kueue-manager-config", data={KEY: json.dumps(settings)})
    (finding,) = found([manager_pod(), configuration, *objects])
    assert words in finding


def test_its_objects_alone_are_no_running_kueue():
    assert found(GPUS) == []
