"""A real Prometheus scrapes the agent and the scheduler, with the recording rules loaded."""

from pathlib import Path

import pytest

from aliquot.manifests.jobs.queues import queue_definition
from tests.support.builders.objects import container, pod
from tests.support.builders.teams import queue
from tests.support.cluster import eventually
from tests.support.rig import NODE, working

RULES = Path(__file__).parents[3] / "deploy" / "chart" / "files" / "recording-rules.yaml"


def test_prometheus_takes_every_series_and_records_hamis_two(rig, start_scheduler, start_prometheus):
    rig.cluster.define(queue_definition())
    scheduler = start_scheduler(rig.cluster, role=None)
    llama = working("llamacpp", takes=3000, busy=40, gpu=1, mem=4000, cores=80)
    rig.cluster.create(queue("default", 1), pod("chat", container("linkerd-proxy"), llama))
    # As a ServiceMonitor would, the second job gives the agent's series the labels of the agent's own pod.
    own = {"namespace": "aliquot", "pod": "agent-x7k2p", "container": "agent", "node": NODE}
    query = start_prometheus(
        {"job_name": "plain", "static_configs": [{"targets": [rig.host.address, scheduler.address]}]},
        {"job_name": "clashing", "static_configs": [{"targets": [rig.host.address], "labels": own}]},
        rules=[RULES],
    )
    uuid = rig.cluster.grants("chat")["llamacpp"][0]["uuid"]
    selector = f'namespace_name="default",pod_name="chat",container_name="llamacpp",node="{NODE}"'
    selector += f',device_uuid="{uuid}",deviceuuid="{uuid}"'

    def by_job(name):
        return {series["metric"]["job"]: float(series["value"][1]) for series in query(f"{name}{{{selector}}}")}

    eventually(lambda: by_job("hami_container_core_util") == pytest.approx({"plain": 40, "clashing": 40}, abs=5))
    assert by_job("hami_container_memory_used") == {"plain": 3000, "clashing": 3000}
    assert len(query("hami_container_memory_used")) == 2
    assert (
        eventually(lambda: query('vGPU_device_memory_usage_in_bytes{job="plain"} / on (podname) vGPUMemoryAllocated'))[
            0
        ]["value"][1]
        == "0.75"
    )

    assert [series["value"][1] for series in query("up")] == ["1"] * 3
    assert query('kai_queue_allocated_gpus{queue_name="default"}')[0]["value"][1] == "0.8"
