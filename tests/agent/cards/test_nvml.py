"""What the agent makes of NVML's answers, and of its failures."""

import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from aliquot.agent.cards.faults import Faults
from aliquot.agent.cards.inventory import Inventory
from aliquot.agent.cards.nvml import Device, Load, Memory, Samples, Xid
from aliquot.manifests.dialects import native
from aliquot.sandbox.driver import CONTEXT_BYTES
from tests.support.builders.objects import node, pod
from tests.support.driver.gpus import UUIDS
from tests.support.planning import plan

CARD = UUIDS[0]


def test_cards_are_listed_less_their_reserve_and_a_lost_one_is_left_out(nvml, driver):
    driver.set_mig(UUIDS[2], True)
    driver.set_lost(UUIDS[1], True)
    listed = [Device(UUIDS[index], index, "Stand-in", 16000, 0, index == 2, minor=index) for index in (0, 2)]
    assert nvml.devices()[:2] == listed
    driver.set_lost(UUIDS[1], False)
    assert [device.uuid for device in nvml.devices()] == UUIDS


def test_a_card_that_has_never_answered_is_named_in_the_log_once(nvml, driver, tmp_path, caplog):
    for call in ("MemoryInfo", "MemoryInfo_v2"):
        driver.fail(UUIDS[1], f"nvmlDeviceGet{call}", 999)
    inventory = Inventory(nvml, Faults(tmp_path, 0), None, (), Path("/proc"))
    for now in (0, 2):
        inventory.survey(now, is_server=True)
    assert (UUIDS[1] in inventory.cards, caplog.messages) == (
        False,
        ["the driver cannot describe card 1: Unknown Error"],
    )


def test_a_card_with_no_memory_figure_is_listed_with_none(nvml, driver):
    driver.set_no_memory_figure(CARD, True)
    assert ([device.memory_mib for device in nvml.devices()[:2]], nvml.unlisted) == ([0, 16000], [])
    assert nvml.memory(CARD) == Memory(None, {})


def test_minor_numbers_and_the_version_are_the_drivers_of_the_moment(nvml, driver):
    assert nvml.driver_version() == "580.142"
    driver.set_driver_version("590.44.01")
    driver.set_minor(CARD, 7)
    driver.set_wsl(UUIDS[1], True)
    assert (nvml.driver_version(), [device.minor for device in nvml.devices()[:3]]) == ("590.44.01", [7, None, 2])


@pytest.mark.parametrize(
    ("action", "words"), [(0, ""), (1, "a reset"), (2, "a reboot"), (99, "NVML's recovery action 99"), (None, None)]
)
def test_the_recovery_action_is_told_in_words(action, words, nvml, driver):
    driver.set_recovery_action(CARD, action)
    assert [nvml.recovery_action(uuid) for uuid in (CARD, UUIDS[1], "GPU-unknown")] == [words, "", None]
    driver.set_lost(CARD, True)
    assert nvml.recovery_action(CARD) is None


_IN_A_CONTAINER = """
mount -t tmpfs none /run && mkdir -p /run/aliquot-stand-in/proc && touch /run/aliquot-stand-in/machine &&
mount --bind "$1" /run/aliquot-stand-in/machine && mount --rbind /proc /run/aliquot-stand-in/proc &&
mount -t tmpfs none /dev && touch /dev/nvidia70 && exec "$2" -c "$3"
"""
_USES_A_CARD = """
import ctypes, os, pynvml
cuda = ctypes.CDLL("libcuda.so.1")
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
pynvml.nvmlInit()
card = pynvml.nvmlDeviceGetHandleByIndex(0)
[process] = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
is_the_hosts = process.pid == int(os.readlink("/proc/self"))
print(pynvml.nvmlDeviceGetCount(), pynvml.nvmlDeviceGetUUID(card), os.getpid(), is_the_hosts)
"""


def test_in_a_real_container_the_stand_in_goes_by_device_nodes_and_host_pids(driver):
    unshare = ("unshare", "--map-root-user", "--mount", "--pid", "--fork")
    if subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("this user may not make namespaces")
    driver.set_minor(UUIDS[1], 70)
    variables = driver.environment() | {"PATH": os.environ["PATH"]}
    state = variables.pop("ALIQUOT_STAND_IN")
    command = (*unshare, "sh", "-c", _IN_A_CONTAINER, "sh", state, sys.executable, _USES_A_CARD)
    assert subprocess.check_output(command, env=variables, text=True).split() == ["1", UUIDS[1], "1", "True"]
    assert Path(state).stat().st_mode & 0o777 == 0o666


def test_the_links_that_the_driver_tells_decide_which_cards_a_container_gets(nvml, driver, tmp_path):
    def published():
        inventory = Inventory(nvml, Faults(tmp_path, 0), None, (), Path("/proc"))
        inventory.survey(0, is_server=True)
        return node(
            "a", *[16000] * len(UUIDS), annotations={native.CARDS: native.write_cards([*inventory.cards.values()])}
        )

    assert "links" not in str(published())
    driver.bridge(UUIDS[0], UUIDS[2])
    assert "links" not in str(published())  # the driver is asked only when the cards change
    driver.set_lost(UUIDS[1], True)
    assert UUIDS[1] not in dict(nvml.devices()[0].links)
    driver.set_lost(UUIDS[1], False)
    assert dict(nvml.devices()[0].links[:2]) == {UUIDS[1]: 20, UUIDS[2]: 100}
    assert [f"GPU-{card}" for card in plan(published(), pod("p", gpu=2)).cards("p")] == [UUIDS[0], UUIDS[2]]


def test_memory_is_told_by_process_where_the_driver_can(nvml, driver, worker):
    worker.ask("allocate", 1000)
    used = CONTEXT_BYTES + 1000
    assert nvml.memory(CARD) == Memory(used, {worker.pid: used})
    driver.set_wsl(CARD, True)
    assert nvml.memory(CARD) == Memory(used, {worker.pid: None})
    assert (nvml.samples(CARD), nvml.watch_xids(CARD)) == (None, False)


@pytest.mark.parametrize("code", [3, 4, 7, 15, 999])
def test_a_figure_that_cannot_be_had_is_none_and_not_zero(code, nvml, driver):
    assert (nvml.samples(CARD).by_pid, nvml.load(CARD), nvml.memory(CARD)) == ({}, Load(0, 0), Memory(0, {}))
    for call in ("ProcessUtilization", "UtilizationRates", "ComputeRunningProcesses_v3", "MemoryInfo", "MemoryInfo_v2"):
        driver.fail(CARD, f"nvmlDeviceGet{call}", code)
    for uuid in (CARD, "GPU-unknown"):
        assert (nvml.samples(uuid), nvml.load(uuid), nvml.memory(uuid)) == (None, Load(None, None), (None, None))
    assert nvml.samples(UUIDS[1]).by_pid == {}


def each_sample(nvml, count):
    """The next samples' busy time and owners, read as they come."""
    nvml.samples(CARD)
    found = []
    while len(found) < count:
        time.sleep(0.02)
        if len((samples := nvml.samples(CARD)).busy) == 1:
            found.append((samples.busy[0], samples.by_pid))
    return found


def test_a_sample_has_one_owner_junk_is_dropped_and_a_stopped_load_falls_to_nothing(nvml, driver, container):
    driver.set_junk_samples(CARD, True)
    workers = container.start(), container.start()
    for worker in workers:
        worker.ask("spin", 600)
    each_sample(nvml, 1)
    owned = Counter()
    while len(owned) < 2 and owned.total() < 30:
        [(busy, by_pid)] = each_sample(nvml, 1)
        assert (busy, list(by_pid.values())) == (1, [1])
        owned.update(by_pid)
    assert owned.keys() == {worker.pid for worker in workers}
    for worker in workers:
        worker.kill()
    assert nvml.memory(CARD).by_pid == {}
    assert each_sample(nvml, 2)[-1] == (0, {})


@pytest.mark.parametrize("to_last_user", [False, True])
def test_a_sample_that_finds_the_engine_idle_is_its_last_users_or_nobodys(to_last_user, nvml, driver, worker):
    driver.set_idle_credit(to_last_user)
    worker.ask("start_work", 0.2, 0.005)
    # The first sample's owner may be drawn before any kernel has run, when there is no last user.
    _, *owners = (list(by_pid) for busy, by_pid in each_sample(nvml, 11) if busy)
    assert (owners == [[worker.pid]] * len(owners)) is to_last_user
    assert len(owners) > 5


def test_no_sample_is_lost_or_read_twice_however_seldom_they_are_read(nvml, driver, worker):
    nvml.samples(CARD)
    worker.ask("spin", 0.9)
    busy = []
    for seconds in (0.05, 0.7, 0, 0.1, 0.6):
        time.sleep(seconds)
        busy += nvml.samples(CARD).busy
    assert 0.2 * sum(busy) == pytest.approx(0.9, abs=0.01)


def test_a_driver_that_keeps_no_samples_of_the_card_has_its_latest_figure_used(nvml, driver, worker):
    driver.fail(CARD, "nvmlDeviceGetSamples", 3)
    worker.ask("spin", 600)
    time.sleep(1.25)
    assert nvml.samples(CARD) == Samples([1], {worker.pid: 1})


@pytest.mark.parametrize(
    ("before", "xid", "needs"),
    [(0, 79, "a reboot"), (0, 95, "a reset"), (0, 13, ""), (1, 13, "a reset"), (None, 95, None)],
)
def test_an_xid_sets_the_recovery_action_where_the_driver_has_one(before, xid, needs, nvml, driver):
    driver.set_recovery_action(CARD, before)
    driver.raise_xid(CARD, xid)
    assert (nvml.recovery_action(CARD), nvml.recovery_action(UUIDS[1])) == (needs, "")


def test_xids_come_for_watched_cards_even_lost_ones(nvml, driver):
    driver.raise_xid(CARD, 48)
    assert nvml.next_xid(0) is None
    assert nvml.watch_xids(CARD)
    driver.raise_xid(UUIDS[1], 74)
    driver.raise_xid(CARD, 79)
    driver.set_lost(CARD, True)
    assert (nvml.next_xid(0), nvml.next_xid(0)) == (Xid(CARD, 79), None)
