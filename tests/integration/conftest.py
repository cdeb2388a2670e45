import json
from urllib.parse import urlencode

import pytest

from aliquot.sandbox.children import Child, free_ports
from aliquot.sandbox.control_plane import ControlPlane
from aliquot.sandbox.programs import install, install_programs
from tests.support.cluster import Cluster, Scheduler
from tests.support.programs.conda import installed
from tests.support.proxy import Proxy
from tests.support.rig import Rig
from tests.support.scrape import fetch, get


@pytest.fixture(scope="session")
def programs():
    return installed(install_programs)


@pytest.fixture(scope="session")
def prometheus_programs():
    return installed(install, "prometheus", "Prometheus", ["prometheus >=2.34"])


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

    def start(way, *flags, role="leading", **options):
        started.append(Scheduler(tmp_path, way.kubeconfig, *flags, **options))
        return started[-1].wait_until(role) if role else started[-1]

    yield start
    for scheduler in started:
        scheduler.child.stop(patience=0)
        print(scheduler.child.log.read_text()[-4000:])


@pytest.fixture
def make_rig(cluster, programs, tmp_path):
    rigs = []

    def make(**machine):
        rigs.append(Rig(cluster, programs, tmp_path, **machine))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


@pytest.fixture
def rig(make_rig):
    """Two cards of 16000 MiB, with the agent and the kubelet running."""
    rig = make_rig()
    rig.start_agent("--recovery-seconds=2")
    rig.start_kubelet()
    return rig


@pytest.fixture
def start_prometheus(prometheus_programs, tmp_path):
    started = []

    def start(*jobs, rules):
        """Returns a function that answers a query."""
        address = f"127.0.0.1:{free_ports(1)[0]}"
        intervals = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config = tmp_path / "prometheus.json"
        config.write_text(
            json.dumps({"global": intervals, "rule_files": list(map(str, rules)), "scrape_configs": jobs})
        )
        flags = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data", f"--web.listen-address={address}"]
        started.append(Child("prometheus", [prometheus_programs / "prometheus", *flags], tmp_path))
        started[-1].wait_until(lambda: get(f"http://{address}/-/ready"))
        queries = f"http://{address}/api/v1/query"
        return lambda query: json.loads(fetch(f"{queries}?{urlencode({'query': query})}"))["data"]["result"]

    yield start
    for child in started:
        child.stop(patience=0)
