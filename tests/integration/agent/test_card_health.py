"""Which cards the agent offers: after a fault, with a stale CDI spec, and with no memory figure."""

import json

import pytest
import ryaml

from aliquot.sandbox.toolkit import DRIVER_VERSION, UVM_MAJOR
from tests.support.builders.objects import pod
from tests.support.cluster import eventually
from tests.support.rig import NODE, working

NEEDS_NOTHING, NEEDS_A_RESET, NEEDS_A_REBOOT = range(3)


def causes(rig):
    return [card.get("cause") for card in rig.cards()]


def test_a_card_that_needs_a_reset_stays_out_until_it_has_had_one(rig):
    """The other card's fault, which comes later and needs nothing, shows that the wait for recovery is over."""
    sick, other = rig.uuids
    rig.cluster.create(
        rig.granting(pod("on-it", working(takes=100, gpu=1)), main=[(0, 100, 0)]),
        rig.granting(pod("init", init=[working("warm", takes=100, seconds=600, gpu=1)]), warm=[(0, 100, 0)]),
        pod("cpu", on=NODE),
    )
    rig.wait_for_use(**{"on-it": 100, "init": 100})
    rig.driver.set_recovery_action(sick, NEEDS_A_RESET)
    rig.driver.raise_xid(sick, 95)
    fault = "GpuFault", f"{sick} is out of service: Xid 95; the card needs a reset"
    for name in (NODE, "on-it", "init"):
        eventually(lambda name=name: fault in rig.cluster.events(name))
    rig.driver.raise_xid(other, 63)
    eventually(lambda: ("GpuRecovered", f"{other} is back in service") in rig.cluster.events(NODE))
    eventually(lambda: causes(rig) == ["Xid 95; the card needs a reset", None])
    assert rig.cluster.events("cpu") == []

    rig.driver.set_recovery_action(sick, NEEDS_NOTHING)
    eventually(lambda: rig.health() == [True, True])
    eventually(lambda: ("GpuRecovered", f"{sick} is back in service") in rig.cluster.events(NODE))


def test_a_fault_from_while_no_agent_ran_is_seen(make_rig):
    rig = make_rig()
    rig.driver.set_recovery_action(rig.uuids[1], NEEDS_A_REBOOT)
    rig.start_agent()
    assert rig.health() == [True, False]
    assert "reboot" in causes(rig)[1]


def test_where_the_driver_cannot_say_what_a_card_needs_the_xid_does(make_rig):
    rig = make_rig()
    for uuid in rig.uuids:
        rig.driver.set_recovery_action(uuid, None)
    rig.start_agent("--recovery-seconds=1")
    for uuid, code in zip(rig.uuids, (119, 63), strict=True):
        rig.driver.raise_xid(uuid, code)
    eventually(lambda: "GpuRecovered" in dict(rig.cluster.events(NODE)))
    rig.kill_agent()
    rig.start_agent("--recovery-seconds=1")
    assert causes(rig) == ["Xid 119; the card needs a reset", None]

    rig.kill_agent()
    (rig.state / "faults.json").unlink()  # as docs/agent.md says to, after a reset
    rig.start_agent()
    assert rig.health() == [True, True]


@pytest.mark.parametrize("change", ["minor", "version", "major"])
def test_a_stale_cdi_spec_withdraws_the_card_until_it_is_made_again(make_rig, change):
    rig = make_rig()
    spec, devices = rig.host.runtime.cdi_folder / "nvidia.yaml", rig.host.runtime.proc_root / "devices"
    rig.start_agent()
    assert rig.health() == [True, True]
    if change == "minor":
        rig.driver.set_minor(rig.uuids[1], 5)
        old, new, cause = "/dev/nvidia1", "/dev/nvidia5", "it names /dev/nvidia1, and the card is /dev/nvidia5"
    elif change == "version":
        old, new = DRIVER_VERSION, "999.10.01"
        rig.driver.set_driver_version(new)
        cause = f"it is for the driver {old}, and the node runs {new}"
    else:
        devices.write_text(devices.read_text().replace(str(UVM_MAJOR), "234"))
        old, new = f"major: {UVM_MAJOR}", "major: 234"
        cause = f"it gives /dev/nvidia-uvm the major number {UVM_MAJOR}, and the kernel gives it 234"
    stale = f"the CDI spec {spec} is stale: {cause}"
    eventually(lambda: causes(rig) == [None if change == "minor" else stale, stale] and not rig.health()[1])
    spec.write_text(spec.read_text().replace(old, new))
    eventually(lambda: rig.health() == [True, True])


def test_every_container_gets_the_further_cdi_devices(make_rig):
    rig = make_rig(cards=1)
    rig.agent = rig.host.start_agent(rig.cluster.kubeconfig, "--cdi-device=nvidia.com/gdrcopy=all")
    eventually(lambda: "aliquot.io/cards" in rig.node()["metadata"].get("annotations", {}))
    assert causes(rig)[0].endswith("has the device nvidia.com/gdrcopy=all; it is named by --cdi-device")

    devices = [{"name": "all", "containerEdits": {"deviceNodes": [{"path": "/dev/gdrdrv"}]}}]
    further = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gdrcopy", "devices": devices}
    (rig.host.runtime.cdi_folder / "gdrcopy.yaml").write_text(ryaml.dumps(further))
    eventually(lambda: rig.health() == [True] and rig.node()["status"]["allocatable"].get("nvidia.com/gpu") == "32")
    rig.start_kubelet()
    rig.cluster.create(rig.granting(pod("chat", working(takes=100, gpu=1)), main=[(0, 100, 0)]))
    rig.wait_for_use(chat=100)
    (written,) = rig.host.runtime.cdi_folder.glob("aliquot_*")
    assert {"path": "/dev/gdrdrv"} in json.loads(written.read_text())["containerEdits"]["deviceNodes"]


def test_a_card_with_no_memory_figure_is_given_whole(make_rig, start_scheduler):
    rig = make_rig(cards=1)
    rig.driver.set_no_memory_figure(rig.uuids[0], True)
    start_scheduler(rig.cluster, role=None)
    rig.start_agent()
    rig.start_kubelet()
    assert rig.cards()[0]["memory_mib"] == 0
    rig.cluster.create(pod("slice", gpu=1, mem=1000))
    rig.cluster.condition("slice")
    rig.cluster.create(pod("whole", working(takes=9000, gpu=1)))
    rig.wait_for_use(whole=9000)
    assert (list(rig.cluster.bound()), rig.published().get("problems")) == (["whole"], None)
