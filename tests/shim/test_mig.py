"""MIG instances, as NVML lists them and as a container under the shim sees one."""

import pytest

from aliquot.agent.cards.nvml import Instance, Load, Memory
from aliquot.agent.containers.policy_file import Limit, Policy
from aliquot.model.cards import MigPlacement
from aliquot.sandbox.driver import CONTEXT_BYTES, StandInDriver, StandInInstance, instance_uuid
from aliquot.selftest import routes
from aliquot.selftest.container import Container
from tests.support.driver.gpus import CARDS, LIMIT, ROOM, UUIDS, is_refused

PARENT = UUIDS[0]
MEDIA, LEFT, RIGHT = (instance_uuid(PARENT, index) for index in range(3))
INSTANCES = (
    StandInInstance(MEDIA, "1g.4gb+me", 4000, MigPlacement(3, 0, 0, 1)),
    StandInInstance(LEFT, "1c.2g.8gb", 8000, MigPlacement(2, 0, 2, 2)),
    StandInInstance(RIGHT, "1c.2g.8gb", 8000, MigPlacement(2, 1, 2, 2)),
)
NO_PERMISSION, UNKNOWN = 4, 999


@pytest.fixture
def driver(tmp_path):
    return StandInDriver.create(tmp_path / "driver", [CARDS[0]._replace(instances=INSTANCES), CARDS[1]])


def test_instances_are_listed_and_those_that_share_memory_get_a_part_each(nvml, driver):
    divided, whole = nvml.devices()
    assert (divided.memory_mib, divided.mig, whole.index, whole.instances) == (16000, True, 1, ())
    assert divided.instances == (
        Instance(MEDIA, "1g.4gb+me", 4000, MigPlacement(3, 0, 0, 1)),
        Instance(LEFT, "1c.2g.8gb", 4000, MigPlacement(2, 0, 2, 2)),
        Instance(RIGHT, "1c.2g.8gb", 4000, MigPlacement(2, 1, 2, 2)),
    )
    driver.destroy_instance(MEDIA)
    assert [instance.uuid for instance in nvml.devices()[0].instances] == [LEFT, RIGHT]
    assert nvml.memory(MEDIA) == Memory(None, None)
    driver.fail(LEFT, "nvmlDeviceGetName", UNKNOWN)
    assert [device.uuid for device in nvml.devices()] == [UUIDS[1]]


def test_instances_are_listed_without_the_calls_that_need_privilege(nvml, driver):
    for call in ("nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetGpuInstanceById"):
        driver.fail(PARENT, call, NO_PERMISSION)
    divided = nvml.devices()[0]
    assert (divided.memory_mib, divided.instances[0]) == (0, Instance(MEDIA, "1g.4gb+me", 4000, MigPlacement(3, 0)))


def test_a_container_is_limited_and_measured_on_its_instance(nvml, driver, tmp_path):
    with Container(tmp_path / "container", Policy((Limit(RIGHT, LIMIT),)), driver.environment([RIGHT])) as container:
        worker = container.start()
        routes.plain(worker, ROOM)
        assert is_refused(routes.plain, worker, CONTEXT_BYTES)
        assert worker.ask("nvml_memory", RIGHT) == [(LIMIT, 0, LIMIT)] * 2
        nvml.devices()
        assert nvml.memory(RIGHT) == nvml.memory(PARENT) == Memory(LIMIT, {worker.pid: LIMIT})
        assert nvml.memory(MEDIA) == Memory(0, {})
        assert (nvml.samples(RIGHT), nvml.load(RIGHT)) == (None, Load(None, None))
