import pytest

from tests.support.programs.cloud import ClusterAutoscaler, Karpenter, running_cloud


@pytest.fixture(params=[ClusterAutoscaler, Karpenter], ids=["cluster-autoscaler", "karpenter"])
def autoscaler(request):
    """Each in turn. Ask for it before `cloud`, so that a test that skips starts nothing."""
    return request.param()


@pytest.fixture
def karpenter():
    return Karpenter()


@pytest.fixture
def cloud(programs, tmp_path):
    with running_cloud(programs, tmp_path) as cloud:
        yield cloud
