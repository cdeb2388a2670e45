import os

import pytest

from aliquot.model.errors import AliquotError
from aliquot.sandbox.control_plane import ControlPlane
from aliquot.sandbox.programs import install_programs
from tests.support.cluster import Cluster, Scheduler
from tests.support.proxy import Proxy


@pytest.fixture(scope="session")
def programs():
    try:
        return install_programs()
    except AliquotError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def shared_plane(programs, tmp_path_factory):
    """Bare: no controller manager, and nothing of ours."""
    with ControlPlane(programs, tmp_path_factory.mktemp("plane"), controllers=False) as plane:
        yield plane


@pytest.fixture
def cluster(shared_plane):
    cluster = Cluster(shared_plane)
    cluster.clear()
    return cluster


@pytest.fixture
def proxy(shared_plane, tmp_path):
    proxy = Proxy(shared_plane, tmp_path)
    yield proxy
    proxy.close()


@pytest.fixture
def start_scheduler(programs, tmp_path):
    """Takes anything with a `kubeconfig`: the cluster, or the proxy before it."""
    started = []

    def start(way, *flags, role="leading"):
        started.append(Scheduler(tmp_path, way.kubeconfig, *flags))
        return started[-1].wait_until(role) if role else started[-1]

    yield start
    for scheduler in started:
        scheduler.child.stop(patience=0)
        print(scheduler.child.log.read_text()[-4000:])
