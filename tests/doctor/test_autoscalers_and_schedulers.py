"""The doctor's checks of autoscalers and other schedulers, on objects that a stand-in lists by path."""

import asyncio
import json
import time

import pytest

from aliquot.admission.registration import registration
from aliquot.doctor import nodes
from aliquot.doctor.autoscalers import autoscalers
from aliquot.doctor.schedulers import exclusions
from aliquot.doctor.survey import Survey
from aliquot.kube.api import ApiError
from aliquot.manifests.dialects.native import EXEMPT_NAMESPACES
from tests.doctor.test_checks import own, running
from tests.support.builders.claims import device_class, gpu_class
from tests.support.builders.objects import labelled_node, node, pod, with_meta
from tests.support.builders.teams import priority_class

AGENT = {"aliquot.io/agent": "true"}
TYPED = {"node.kubernetes.io/instance-type": "gpu-8"}
IN_POOL = {"karpenter.sh/nodepool": "gpu"}
THEIRS = {"schedulerName": "default-scheduler"}
NODE = node("a", 16000, labels=TYPED | AGENT)


class Lister:
    def __init__(self, objects):
        self._objects = objects

    async def get(self, path, params, **_):
        plural, name = path.rpartition("/")[2], params.get("fieldSelector", "").partition("=")[2]
        items = [each for each in self._objects if plural.startswith(each["kind"].lower()) and plural != "nodes"]
        items = [each for each in items if each["kind"] != "Node" and name in ("", each["metadata"]["name"])]
        if "karpenter" in path and not items:
            raise ApiError(404, "not served")
        return json.dumps({"metadata": {}, "items": items}).encode()


def survey_of(objects):
    return Survey(
        *([json.dumps(each).encode() for each in objects if each["kind"] == kind] for kind in ("Node", "Pod"))
    )


def findings(check, objects, lister=Lister):
    async def collect():
        return [f"{each.status}: {each.message}" async for each in check(lister(objects), survey_of(objects))]

    return asyncio.run(collect())


def thing(kind, name, labels=None, **rest):
    return {"kind": kind, "metadata": {"name": name, "labels": labels or {}}} | rest


def namespace(name, labels=None):
    return thing("Namespace", name, {"kubernetes.io/metadata.name": name} | (labels or {}))


def pool(labels=None, limits=None, **claim):
    template = {"metadata": {"labels": labels or {}}, "spec": claim}
    return thing("NodePool", "gpu", spec={"template": template, "limits": limits or {}})


def status():
    updated = {"cluster-autoscaler.kubernetes.io/last-updated": time.strftime("%F %T +0000 UTC", time.gmtime())}
    return with_meta(thing("ConfigMap", "cluster-autoscaler-status"), namespace="kube-system", annotations=updated)


def program(*flags):
    image = "registry.example/autoscaling/cluster-autoscaler:v1.36.1"
    main = {"name": "main", "image": image, "command": ["./cluster-autoscaler", *flags]}
    return pod("ca", main) | {"status": {"phase": "Running"}}


def labelled_by(manager):
    managed = [{"manager": manager, "fieldsV1": {"f:metadata": {"f:labels": {"f:aliquot.io/agent": {}}}}}]
    return with_meta(NODE, managedFields=managed) | {"spec": {"providerID": "aws:///i-1"}}


LIVE = "a status ConfigMap, made when the case runs"


@pytest.mark.parametrize(
    ("objects", "problem"),
    [
        ([NODE, pool(AGENT, {"cpu": 1000})], None),
        ([NODE, pool(requirements=[{"key": "aliquot.io/agent", "operator": "In", "values": ["true"]}])], None),
        ([NODE, pool(AGENT, {"nvidia.com/gpu": 64})], "warning: the NodePool gpu limits nvidia.com/gpu to 64"),
        ([node("a", 1, labels=TYPED | IN_POOL), pool()], "failed: the NodePool gpu has nodes with the agent, but"),
        ([NODE, pool(limits={"nvidia.com/gpu": 8})], "warning: the GPU nodes of the NodePool gpu get no agent"),
        ([NODE, pool()], "warning: no NodePool gives its nodes the agent"),
        (
            [NODE, pool(AGENT), thing("NodeOverlay", "mem", spec={"capacity": {"nvidia.com/gpumem": "1"}})],
            "failed: the NodeOverlay mem adds nvidia.com/gpumem",
        ),
        ([NODE, pool(AGENT), own("scheduler", "--demand", "off")], "warning: placeholders are off"),
        ([NODE, LIVE, own("scheduler", "--demand-namespace=gone")], "failed: the placeholders' namespace, gone,"),
        ([LIVE], "warning: there is no GPU node to learn from"),
        ([LIVE, own("scheduler", "--node-shape={}")], None),
        ([LIVE, labelled_node("b", 1)], "warning: placeholders tell node types apart"),
        ([NODE, program()], "failed: Cluster Autoscaler runs as default/ca, but keeps no ConfigMap"),
        ([NODE, program(), own("scheduler", "--demand=on")], None),
        (
            [NODE, LIVE, program("--allowed-scheduler-names=default-scheduler,aliquot")],
            "failed: Cluster Autoscaler's --al",
        ),
        ([NODE, LIVE, program("--allowed-scheduler-names", "x,aliquot-placeholder")], None),
        ([NODE, LIVE, program("--bypassed-scheduler-names=aliquot")], "warning: by --bypassed-scheduler-names"),
        ([NODE, LIVE, program("--expendable-pods-priority-cutoff=1")], "failed: Cluster Autoscaler's --expendable"),
        ([NODE, LIVE, program("--expendable-pods-priority-cutoff", "0")], None),
        (
            [NODE, LIVE, program(), priority_class("low", -20) | {"globalDefault": True}],
            "failed: Cluster Autoscaler's --expendable-pods-priority-cutoff of -10",
        ),
        ([NODE, LIVE, program("--gpu-total=a100:0:8")], "warning: Cluster Autoscaler's --gpu-total"),
        ([labelled_by("kubectl-label"), LIVE], "warning: a got the label aliquot.io/agent from kubectl"),
        ([labelled_by("kubelet"), LIVE], None),
    ],
)
def test_an_autoscaler_is_noticed_and_each_setting_that_does_not_fit_is_named(objects, problem):
    objects = [namespace("aliquot-demand"), *(status() if each is LIVE else each for each in objects)]
    found = findings(autoscalers, objects)
    assert found and "no node autoscaler" not in found[0]
    problems = [each for each in found if not each.startswith("ok")]
    assert [each[: len(problem or "")] for each in problems] == [problem] * bool(problem), problems


def test_with_no_autoscaler_no_setting_is_named():
    assert findings(autoscalers, [own("scheduler", "--demand=off")]) == ["ok: no node autoscaler was found"]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (
            pod("p", gpu=1, on="a", spec=THEIRS),
            "default-scheduler, which counts each of the agent's cards many times: ",
        ),
        (
            pod("p", gpu=1, labels={"hami.io/webhook": "ignore"}, spec=THEIRS),
            "remove their label hami.io/webhook=ignore",
        ),
        (pod("p", gpu=1, on="a", spec={"schedulerName": "volcano"}), "default/p on a. On a full node"),
        (running("volcano-scheduler-x"), "volcano-scheduler runs"),
        (pod("p", gpu=1, on="a"), None),
        (pod("p", cpu=1, on="a", spec=THEIRS), None),
        (pod("p", gpu=1, on="plain", spec=THEIRS), None),
        (pod("p", gpu=1, on="a", namespace="gpu-operator", spec=THEIRS), None),
        (pod("p", gpu=1, spec={"schedulerName": "taken-over"}), None),
        (pod("p", gpu=1, spec={"schedulerName": "aliquot-placeholder"}), None),
    ],
)
def test_another_schedulers_gpu_pods_are_named(other, words):
    scheduler = own("scheduler", "--scheduler-name=taken-over")
    (finding,) = nodes.rivals(survey_of([NODE, labelled_node("plain", 1), scheduler, other]))
    assert finding.status == ("warning" if words else "ok")
    assert (words or "no other") in finding.message


def test_the_namespaces_that_the_webhook_skips_are_named():
    webhook = registration({}, [], EXEMPT_NAMESPACES) | {"kind": "MutatingWebhookConfiguration"}
    ignored = {"aliquot.io/webhook": "ignore"}
    objects = [NODE, webhook, namespace("ml"), namespace("gpu-operator"), namespace("quiet", ignored)]
    assert findings(exclusions, objects)[0].endswith("opted out, with no GPU pod: quiet")
    objects += [namespace("busy", ignored), pod("p", gpu=1, namespace="busy", spec=THEIRS)]
    webhook["webhooks"][0]["namespaceSelector"]["matchLabels"] = {"gpu-scheduler": "aliquot"}
    assert [each.partition(" on the agent's")[0] for each in findings(exclusions, objects)] == [
        "warning: by the chart's webhook.namespaceExpressions, kube-scheduler may put the GPU pods of ml",
        "warning: by the label aliquot.io/webhook=ignore, kube-scheduler may put the GPU pods of busy",
    ]


def test_a_class_of_gpus_whose_resource_is_not_routed_is_named():
    webhook = registration({}, [], EXEMPT_NAMESPACES) | {"kind": "MutatingWebhookConfiguration"}
    classes = [
        gpu_class(extendedResourceName="example.com/card"),
        gpu_class("mig", extendedResourceName="nvidia.com/mig-1g.5gb"),
        gpu_class("vfio"),
        device_class("nic.example.com", extendedResourceName="example.com/nic"),
    ]
    [finding] = findings(exclusions, [webhook, *classes])
    assert finding.startswith("warning: pods that ask for example.com/card get a DeviceClass's GPUs")
    assert findings(exclusions, [webhook, *classes, own("webhook", "--extended-resource=example.com/card")]) == []
