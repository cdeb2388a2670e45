import json

import pytest

from tests.support.builders.objects import with_meta
from tests.support.builders.teams import namespaced, node_with, queue
from tests.support.builders.workloads import TEAM, gpus, pods_of
from tests.support.planning import plan

API = "argoproj.io/v1alpha1"
FIT = {"name": "fit", "container": {"resources": gpus(1)}}
WIDE = {"name": "wide", "script": {"resources": gpus(4)}}


def workflow(*templates, kind="Workflow", name="w", **spec):
    entry = {"entrypoint": templates[0]["name"], "templates": list(templates)} if templates else {}
    return namespaced(API, kind, name, **entry, **spec)


def steps(*groups, **rest):
    return {"name": "main", "steps": [list(group) for group in groups]} | rest


def call(name, template="fit", **rest):
    return {"name": name, "template": template} | rest


def test_a_step_that_is_too_large_waits():
    assert "GpuCount" in plan(node_with(2), workflow(WIDE)).why("w-wide-0")


def test_the_stage_with_most_gpus_is_planned_and_the_others_are_named():
    result = plan(node_with(4), workflow(steps([call("a"), call("b")], [call("c", "wide")]), FIT, WIDE))
    assert list(result.placed) == ["w-c-0"]
    assert result.warnings == [
        "test: Workflow w: only the steps that need most GPUs at one time are planned, and not a, b"
    ]


def test_tasks_of_a_dag_run_together_unless_one_needs_the_other():
    tasks = [
        call("a"),
        call("b", dependencies=["a"]),
        call("c", depends="a.Succeeded || a.Failed"),
        call("d", depends="b && c"),
    ]
    assert list(pods_of(workflow({"name": "main", "dag": {"tasks": tasks}}, FIT))) == ["w-b-0", "w-c-0"]


@pytest.mark.parametrize(
    ("loop", "spec", "count"),
    [
        ({"withItems": [1, 2, 3]}, {}, 3),
        ({"withItems": [1, 2, 3]}, {"parallelism": 2}, 2),
        ({"withSequence": {"count": "4"}}, {}, 4),
        ({"withSequence": {"start": "3", "end": "5"}}, {}, 3),
        (
            {"withParam": "{{workflow.parameters.all}}"},
            {"arguments": {"parameters": [{"name": "all", "value": "[1, 2]"}]}},
            2,
        ),
    ],
)
def test_a_loop_makes_a_pod_for_each_item(loop, spec, count):
    assert list(pods_of(workflow(steps([call("a", **loop)]), FIT, **spec))) == [f"w-a-{at}" for at in range(count)]


def test_a_patch_sets_the_request_from_a_parameter():
    patch = json.dumps({"containers": [{"name": "main", "resources": gpus("{{inputs.parameters.n}}")}]})
    patched = FIT | {"podSpecPatch": patch, "inputs": {"parameters": [{"name": "n"}]}}
    each = call("a", withItems=[{"n": 2}, {"n": 3}], arguments={"parameters": [{"name": "n", "value": "{{item.n}}"}]})
    result = plan(node_with(5), workflow(steps([each]), patched))
    assert [len(result.cards(name)) for name in ("w-a-0", "w-a-1")] == [2, 3]
    assert "inputs.parameters.n" in plan(node_with(5), workflow(patched)).why("w-fit-0")


def test_templates_come_from_other_objects():
    library = workflow(FIT, kind="WorkflowTemplate", name="lib", nodeSelector={"pool": "a"})
    whole = workflow(workflowTemplateRef={"name": "lib"})
    assert pods_of(whole, library)["w-fit-0"].spec.node_selector == {"pool": "a"}
    step = {"name": "a", "templateRef": {"name": "lib", "template": "fit", "clusterScope": True}}
    assert list(pods_of(workflow(steps([step])), library | {"kind": "ClusterWorkflowTemplate"})) == ["w-a-0"]


def test_a_cron_workflow_is_planned_for_one_run_in_its_queue():
    cron = with_meta(namespaced(API, "CronWorkflow", "w", workflowSpec=workflow(FIT)["spec"]), labels=TEAM)
    assert "QueueLimit" in plan(node_with(1), queue("team", 0, limit=0), cron).why("w-fit-0")


DOUBLING = [steps([call("a", f"t{at + 1}"), call("b", f"t{at + 1}")], name=f"t{at}") for at in range(30)]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (workflow(workflowTemplateRef={"name": "lib"}), "its WorkflowTemplate, lib, is not in the input"),
        (workflow(steps([call("a", "gone")])), "no template named 'gone'"),
        (
            workflow(steps([call("a", withParam="{{steps.list.outputs.result}}")]), FIT),
            "items of its step a is not known",
        ),
        (workflow({"name": "main", "dag": {"tasks": [call("a", depends="a")]}}, FIT), "in a cycle"),
        (workflow({"name": "make", "resource": {"manifest": "kind: Job"}}), "its step make creates is not planned"),
        (workflow(FIT | {"podSpecPatch": "["}), "without a podSpecPatch"),
        (workflow(FIT) | {"status": {"phase": "Running"}}, "it has started"),
        (workflow(*DOUBLING, FIT | {"name": "t30"}), "more than the limit of 10000 steps"),
    ],
)
def test_what_cannot_be_known_is_named(source, text):
    assert text in plan(source).warnings[0]


def test_a_template_may_call_itself():
    assert list(pods_of(workflow(steps([call("a")], [call("again", "main")]), FIT))) == ["w-a-0"]
