import pytest

from aliquot.manifests.files.documents import Document
from aliquot.manifests.offline.snapshot import write_snapshot
from tests.support.builders.teams import namespaced
from tests.support.planning import NOW

SECRET = "hunter2"
STEP = {"withItems": [SECRET, {"key": SECRET}], "withParam": SECRET}
WORKFLOW = {
    "arguments": {"parameters": [{"name": "token", "value": SECRET, "default": SECRET}]},
    "podSpecPatch": SECRET,
    "templates": [{"name": "kept", "steps": [[STEP]], "script": {"source": SECRET}, "resource": {"manifest": SECRET}}],
}
SPARK = {"sparkConf": {"spark.hadoop.key": SECRET}, "driver": {"labels": {"a": "kept"}, "annotations": {"b": SECRET}}}


@pytest.mark.parametrize(
    "source",
    [
        namespaced("argoproj.io/v1alpha1", "Workflow", "w", **WORKFLOW),
        namespaced("sparkoperator.k8s.io/v1beta2", "SparkApplication", "s", **SPARK),
    ],
    ids=lambda source: source["kind"],
)
def test_free_text_stays_in_the_cluster(source):
    text = b"".join(write_snapshot([Document("test", source["apiVersion"], source["kind"], source)], NOW)).decode()
    assert "kept" in text
    assert SECRET not in text
