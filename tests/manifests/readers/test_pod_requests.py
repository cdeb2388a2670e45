import pytest

from aliquot.manifests.api import corev1
from aliquot.manifests.api.decode import convert
from aliquot.manifests.readers.pod_requests import read_pod_requests
from tests.support.builders.objects import pod


def read(built, *, as_if_installed=False):
    return read_pod_requests(convert(built, corev1.Pod)[0], as_if_installed=as_if_installed)


def replica(name, *, key_type="RSA3072", held=1, cpu=1, annotations=None):
    token = {"name": f"token-{name}", "projected": {"sources": [{"podCertificate": {"keyType": key_type}}]}}
    annotations = {"example.com/id": name, "gpu-memory": "1000", **(annotations or {})}
    status = {"name": "main", "restartCount": len(name), "resources": {"requests": {"cpu": held}}}
    built = pod(name, on=f"node-{name}", annotations=annotations, spec={"volumes": [token]}, cpu=cpu)
    return built | {"status": {"containerStatuses": [status]}}


def test_replicas_are_read_once():
    assert read(replica("a")) is read(replica("bb"))


@pytest.mark.parametrize(
    "other",
    [
        {"cpu": 2},
        {"held": 2},
        {"key_type": "MLDSA44"},
        {"annotations": {"gpu-memory": "2000"}},
        {"annotations": {"nvidia.com/use-gputype": "T4"}},
    ],
)
def test_a_pod_that_asks_for_something_else_is_read_anew(other):
    assert read(replica("a")).shape != read(replica("a", **other)).shape


def test_supposing_the_webhook_changes_no_other_reading():
    assert [bool(read(replica("a"), as_if_installed=each).slotless) for each in (False, True, False)] == [1, 0, 1]


def test_a_number_of_any_size_is_read():
    assert read(pod("a", spec={"priority": 1 << 80}, gpu=1)).shape == read(pod("a", gpu=1)).shape
