import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from aliquot.manifests.files.documents import Document, read_documents
from aliquot.manifests.offline.snapshot import write_snapshot
from tests.support.builders.objects import node, with_meta
from tests.support.builders.teams import asking, namespaced, queue, running
from tests.support.in_process import run
from tests.support.planning import NOW, plan

ROOT = Path(__file__).parents[3]


def saved(objects, taken_at=NOW):
    documents = (Document("test", item["apiVersion"], item["kind"], item) for item in objects)
    return b"".join(write_snapshot(documents, taken_at)).decode()


@pytest.mark.parametrize(
    "path", [ROOT / "examples", *sorted((ROOT / "docs" / "examples").glob("*.yaml"))], ids=lambda p: p.name
)
def test_a_snapshot_keeps_all_that_a_plan_reads(path):
    objects = [document.body for document in read_documents([str(path)], print)]
    whole = plan(objects).json
    assert whole["placements"]
    assert plan(json.loads(saved(objects))["items"]).json == whole


def test_a_snapshot_keeps_an_exclusive_topology():
    spec = {"replicas": 2, "leaderWorkerTemplate": {"workerTemplate": {"spec": asking("")["spec"]}}}
    owner = namespaced("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "w", **spec)
    owner = with_meta(owner, annotations={"leaderworkerset.sigs.k8s.io/exclusive-topology": "pool"})
    text = saved([node("a", 16000, 16000, labels={"pool": "x"}), owner])
    assert list(plan(json.loads(text)["items"]).placed) == ["w-0"]


def test_a_snapshot_is_planned_at_its_own_time_unless_told_otherwise():
    objects = [
        node("a", 16000),
        queue("ml", minRuntime="10m"),
        running("x", "a-0", "ml"),
        asking("p", "ml", priority=5),
    ]
    text = saved(objects)
    assert json.loads(run("plan", "-", "-o", "json", input=text).stdout)["evictions"] == []
    later = datetime(2026, 6, 2, tzinfo=UTC).isoformat()
    assert json.loads(run("plan", "-", "-o", "json", "--now", later, input=text).stdout)["evictions"]


def test_a_later_version_is_refused():
    done = run("plan", "-", input=saved([]).replace('"version":1', '"version":2'))
    assert (done.returncode, "a snapshot of version 2, and this Aliquot reads version 1" in done.stderr) == (2, True)
