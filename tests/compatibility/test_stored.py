"""What a release has stored opens, whole, in every later one.

v1/ was written by release 0.1.0 and is never edited. A new version of a format gets a folder of its own.
"""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
import ryaml

from aliquot.agent.cards.faults import Faults
from aliquot.agent.containers.policy_file import Limit, Policy, read_pace, write_policy
from aliquot.agent.containers.store import Store
from aliquot.agent.containers.usage_file import read_usage
from aliquot.engine.engine import Engine
from aliquot.manifests.api import kinds, scheduling
from aliquot.manifests.api.decode import convert
from aliquot.manifests.dialects import native
from aliquot.manifests.jobs import queues
from aliquot.model.cards import APP, CardUse, ContainerPhase, Grant, MigPlacement, Share
from aliquot.model.pods import Move, Nomination
from aliquot.model.policy import EngineOptions
from aliquot.scheduler.cache.assume_cache import AssumeCache
from tests.support.in_process import planned, run

V1 = Path(__file__).parent / "v1"
CRD = Path(__file__).parents[2] / "deploy" / "chart" / "crds" / "queues.yaml"
SNAPSHOT = V1 / "snapshot.json"
CARD = "GPU-582fa647-6ded-1ee8-e6f6-f1339d98e5a1"


def annotation(name, key):
    objects = json.loads(SNAPSHOT.read_text())["items"][1:]
    return next(each["metadata"]["annotations"][key] for each in objects if each["metadata"]["name"] == name)


@pytest.fixture
def copy(tmp_path):
    """Faults count only within one boot, so the copy's are of this one."""
    shutil.copytree(V1, tmp_path / "v1")
    edit(tmp_path / "v1/agent/faults.json", "BOOT", Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    return tmp_path / "v1"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_snapshot_is_planned_at_its_own_time():
    plan = planned(SNAPSHOT)
    assert ("warning" in plan.warnings, plan.node("ml/train")) == (False, "gpu-1")
    assert plan.queues["vision"] == {"quota": 1, "limit": 2, "fair_share": 0.75, "allocated": 0.75, "requested": 0.75}
    # The nomination keeps a place for that pod's successor, and expires five minutes after the snapshot.
    assert "uid-old" in run("plan", SNAPSHOT).stdout
    assert "uid-old" not in run("plan", SNAPSHOT, "--now=2026-06-01T12:06:00Z").stdout


@pytest.mark.parametrize(
    ("pod", "facts"),
    [
        ("chat", ["40500 MiB", "30%", "card 0"]),
        ("ocr", ["12000 MiB", "card 3", "2g.12gb"]),
        ("far", ["lupine-1"]),
        ("lost", ["1000 MiB", "card 2", "UnknownCard", "the node has no such card"]),
    ],
)
def test_grants_and_a_refusal(pod, facts):
    message = json.loads(run("why", f"ml/{pod}", SNAPSHOT, "-o", "json").stdout)["message"]
    assert [fact for fact in facts if fact in message] == facts


def test_the_queue_that_a_grant_names():
    assert native.read_granted_queue(annotation("chat", "aliquot.io/grants")) == "vision"


def test_a_nodes_cards():
    cards = native.read_cards(annotation("gpu-1", "aliquot.io/cards"))
    a, b, _, _, first, second = cards
    assert [(card.uuid, card.index, card.memory_mib, card.healthy) for card in cards] == [
        ("GPU-a", 0, 81000, True),
        ("GPU-b", 1, 81000, True),
        ("GPU-c", 2, 81000, False),
        ("GPU-d", 3, 24000, True),
        ("MIG-a", 3, 12000, True),
        ("MIG-b", 3, 12000, False),
    ]
    assert (a.model, a.slots, a.numa, a.links) == ("NVIDIA H100 80GB HBM3", 4, 1, (("GPU-b", 100),))
    assert (b.slots, b.numa) == (32, 0)
    assert (first.parent, first.profile, first.site, second.site) == (
        "GPU-d",
        "2g.12gb",
        MigPlacement(1, 0, 0, 2),
        MigPlacement(2, 0),
    )


def test_a_nomination():
    move = Move("uid-old", "ml/ReplicaSet/old-5d8f", "gpu-1", {"main": (Grant("GPU-a", 1000, 0),)}, (("pods", 1),))
    expires = datetime(2026, 6, 1, 12, 5, tzinfo=UTC).timestamp()
    assert native.read_nomination(annotation("train", "aliquot.io/nomination")) == Nomination(
        "gpu-1", {"main": (Grant("GPU-b", 20250, 0),)}, expires, (move,)
    )


def test_a_queue():
    source, problem = convert(json.loads((V1 / "queue.json").read_text()), scheduling.Queue)
    queue = queues.read_queue(source, problem)
    assert (queue.parent, queue.priority, queue.preempt_min_runtime, queue.problem) == ("research", 50, 600, "")
    assert [(each.quota, each.limit, each.weight) for each in queue.resources] == [
        (1_000_000, 2_000_000, 3_000_000),
        (8000, 400_000, 2_000_000),
        (1 << 40, 4 << 40, 2_000_000),
    ]
    assert [limit for _, limit in queue.model_limits] == [1_500_000]
    assert queues.read_usage(source) == (310_000, 200_000, 180_000)


def test_the_api_server_would_prune_no_field_of_a_queue():
    def kept(value, schema):
        if not isinstance(value, dict):
            return value
        known = schema.get("properties") or dict.fromkeys(value, schema.get("additionalProperties", {}))
        return {key: kept(item, known[key]) for key, item in value.items() if key in known}

    stored = json.loads((V1 / "queue.json").read_text())
    served = {each["name"]: each for each in ryaml.loads(CRD.read_text())["spec"]["versions"] if each["served"]}
    assert kept(stored, served["v1alpha1"]["schema"]["openAPIV3Schema"]) == stored


def test_an_evidence_folder():
    report = json.loads(run("diagnose", "ml/chat", "--evidence", V1 / "evidence", "-o", "json").stdout)
    target, card = report["target"], report["hypotheses"]["card_exhausted"]
    assert (target["cluster"], target["container"], target["node"]) == ("prod", "main", "gpu-1")
    assert target["window"] == {"start": "2026-03-02T10:00:00Z", "end": "2026-03-02T10:10:00Z"}
    assert (report["allocation_failed"], card["verdict"], report["unrecognised"]) == (True, "supported", [])
    assert card["held_by"]["neighbours"] == [
        {"namespace": "lab", "pod": "hog", "container": "main", "used_mib": 71680, "share_mib": 20480}
    ]
    assert any("replies for the node are all empty" in note for note in report["notes"])


def test_the_agents_records(copy):
    (admission,) = Store(copy / "agent").admitted_grants().values()
    assert admission.queue == "ml"
    assert admission.card_uses == (
        CardUse("fetch", Share(512), ContainerPhase(0, transient=True), CARD),
        CardUse("main", Share(258, cores=30), APP, CARD),
    )
    faults = Faults(copy / "agent", 1)
    card, instance = faults.cards()
    assert (card.uuid, card.index, card.model, card.memory_mib) == ("GPU-d", 3, "NVIDIA A30", 24000)
    assert (instance.uuid, instance.profile, instance.site) == ("MIG-a", "2g.12gb", MigPlacement(1, 0, 0, 2))
    assert [faults.recover("GPU-d", now) for now in (1299, 1300)] == [False, True]


def test_the_files_of_a_container_that_still_runs(copy):
    """Its shim is the old one, so the policy must also be written as it was. No process is alive to hold memory."""
    files = Store(copy / "agent").files("uid-chat", "main")
    (usage,) = read_usage(files.usage, 1)
    assert (usage.refusals, usage.overruns, read_pace(files.policy, 0)) == (2, 0, 2500)
    before = files.policy.read_bytes()
    write_policy(files.policy, Policy((Limit(CARD, 258 << 20),)))
    assert files.policy.read_bytes() == before


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("snapshot.json", ["plan", "snapshot.json"]),
        ("evidence/aliquot-diagnose.json", ["diagnose", "ml/chat", "--evidence", "evidence"]),
    ],
)
def test_a_file_of_a_later_version_is_refused(copy, file, command):
    edit(copy / file, '"version":1', '"version":99')
    done = run(*command, cwd=copy)
    assert (done.returncode, done.stdout) == (2, "")
    assert file in done.stderr and "version 99, and this Aliquot reads" in done.stderr


@pytest.mark.parametrize("key", [native.CARDS, native.GRANTS, native.REFUSED, native.NOMINATION])
def test_an_annotation_of_a_later_version_is_named(copy, key):
    edit(copy / "snapshot.json", key + r'":"{\"version\":1', key + r'":"{\"version\":99')
    assert f"{key} has version 99" in planned(copy / "snapshot.json").warnings


def test_a_queue_of_a_later_version_stops_its_own_pods(copy):
    vision = '","kind":"Queue","metadata":{"name":"vision"}'
    edit(copy / "snapshot.json", f"v1alpha1{vision}", f"v9{vision}")
    plan = planned(copy / "snapshot.json", "--now=2026-06-01T12:06:00Z")  # when its nomination has expired
    assert plan.why("ml/train").startswith("QueueInvalid")
    assert "written for aliquot.io/v9, and Aliquot reads aliquot.io/v1alpha1" in plan.warnings


def test_usage_of_a_later_version_is_named_and_stops_nothing(copy):
    edit(copy / "snapshot.json", '"version":1,"gpu":0.31', '"version":99,"gpu":{"days":[0.31]}')
    plan = planned(copy / "snapshot.json", "--fair-over-time")
    assert "Queue vision: status.usage has version 99" in plan.warnings and plan.node("ml/train") == "gpu-1"
    edit(copy / "snapshot.json", '"quota":1,"limit":2', '"quota":0.5,"limit":0.5')
    assert "Raise the gpu limit of the queue vision" in run("why", "ml/train", copy / "snapshot.json").stdout


def test_the_scheduler_logs_what_it_ignores_once(copy, caplog):
    edit(copy / "snapshot.json", r'refused":"{\"version\":1', r'refused":"{\"version\":99')
    edit(copy / "snapshot.json", r'nomination":"{\"version\":1', r'nomination":"{\"version\":99')
    edit(copy / "snapshot.json", '"usage":{"version":1', '"usage":{"version":99')
    cache = AssumeCache(Engine(EngineOptions()), frozenset({"aliquot"}))
    for version in ("1", "2"):
        for each in json.loads((copy / "snapshot.json").read_text())["items"][1:]:
            each["metadata"] |= {"uid": f"uid-{each['metadata']['name']}", "resourceVersion": version}
            if each["kind"] == "Pod":
                cache.pod_changed(json.dumps(each).encode())
            elif each["kind"] == "Queue":
                cache.object_changed(kinds.QUEUE, json.dumps(each).encode())
    named = [problem.partition(" has version 99")[0] for record in caplog.records for problem in record.problems]
    assert named == [native.REFUSED, native.NOMINATION, "status.usage"]
    assert not cache.refused and not cache.state.stored_usage


def test_a_record_of_a_later_agent_is_named(copy, caplog):
    for file in ("faults.json", "pods/uid-chat/admitted.json"):
        edit(copy / "agent" / file, '"version":1', '"version":99')
    assert (Store(copy / "agent").admitted_grants(), list(Faults(copy / "agent", 1).cards())) == ({}, [])
    assert ["has version 99" in record.error for record in caplog.records] == [True, True]
