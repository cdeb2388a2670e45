"""What can happen to a node under running containers: faults, strangers, damage and restarts."""

import os
import random
import signal

import pytest

from aliquot.agent.containers.policy_file import read_pace
from tests.support.builders.objects import A100, container, pod
from tests.support.cluster import eventually
from tests.support.planning import run
from tests.support.rig import BUSY, LIMIT, MIB, NODE, REFUSALS, USED, working

HEALTHY = "aliquot_gpu_healthy"
XIDS = "aliquot_gpu_xid_errors_total"
ENFORCED = "aliquot_container_gpu_compute_limit_enforced"
UNTRACKED = "aliquot_container_gpu_memory_untracked_bytes"
OUTSIDE = "aliquot_gpu_memory_outside_bytes"


def test_cards_are_published_less_the_reserve_and_stay_published(rig):
    described = [{"uuid": uuid, "index": at, "model": A100, "memory_mib": 16000} for at, uuid in enumerate(rig.uuids)]
    assert rig.cards() == described
    room = rig.node()["status"]["allocatable"]
    assert (room["nvidia.com/gpu"], room["aliquot.io/slot"]) == ("64", "64")
    edit = {"metadata": {"annotations": {"aliquot.io/cards": '{"version": 1, "cards": []}'}}}
    rig.cluster.request("PATCH", f"/api/v1/nodes/{NODE}", edit)
    eventually(lambda: rig.cards() == described)

    second = rig.host.start_agent(rig.cluster.kubeconfig)
    assert second.process.wait(60) == 1
    assert "another agent is running there" in second.log.read_text()
    rig.agent.process.send_signal(signal.SIGTERM)
    assert rig.agent.process.wait(30) == 0


def test_a_card_that_no_container_could_start_on_is_not_offered(make_rig):
    rig = make_rig(cards=3)
    spec = rig.host.runtime.cdi_folder / "nvidia.yaml"
    whole = spec.read_text()
    spec.write_text(whole.replace(rig.uuids[1], "GPU-replaced"))
    rig.driver.set_mig(rig.uuids[2], True)
    rig.start_agent()
    assert rig.health() == [True, False, True]
    assert (rig.cards()[2]["instances"], rig.node()["status"]["allocatable"]["nvidia.com/gpu"]) == ([], "32")
    assert "nvidia-ctk cdi generate" in rig.agent.log.read_text()
    spec.write_text(whole)
    eventually(lambda: rig.health() == [True, True, True])


def test_a_fatal_xid_withdraws_the_whole_card_until_it_recovers(make_rig, start_scheduler):
    rig = make_rig()
    start_scheduler(rig.cluster, role=None)
    rig.start_agent("--recovery-seconds=600", "--ignore-xid=94")
    rig.start_kubelet()
    sick, sound = rig.uuids
    for code in (13, 31, 43, 45, 68, 109, 94):
        rig.driver.raise_xid(sound, code)
    rig.driver.raise_xid(sick, 48)
    page = rig.scrape_until(lambda page: page.by("uuid", HEALTHY) == {sick: 0, sound: 1})
    assert (len(page.find(XIDS, uuid=sound)), page.by("xid", XIDS, uuid=sick)) == (7, {"48": 1})
    eventually(lambda: rig.health() == [False, True] and rig.node()["status"]["allocatable"]["nvidia.com/gpu"] == "32")

    rig.kill_agent()
    rig.start_agent()  # the driver does not say it again
    assert rig.scrape().by("uuid", HEALTHY) == {sick: 0, sound: 1}
    rig.cluster.create(pod("both", gpu=2), rig.granting(pod("too-late", gpu=1), main=[(0, 100, 0)]))
    rig.cluster.condition("both")
    assert rig.why_waiting("too-late").startswith(f"UnhealthyCard: {sick} is out of service")


def test_a_card_that_recovers_comes_back_without_a_restart(rig):
    sick, sound = rig.uuids
    rig.cluster.create(rig.granting(pod("beside", working(takes=100, gpu=1)), main=[(1, 100, 0)]))
    rig.driver.raise_xid(sick, 79)
    rig.driver.set_lost(sick, True)
    eventually(lambda: rig.health() == [False, True])
    rig.cluster.create(rig.granting(pod("patient", working(takes=200, gpu=1)), main=[(0, 200, 0)]))
    assert "UnhealthyCard" in rig.why_waiting("patient")
    assert rig.wait_for_use(beside=100).by("uuid", "aliquot_gpu_memory_used_bytes") == {sound: 100 * MIB}

    rig.driver.set_recovery_action(sick, 0)
    rig.driver.set_lost(sick, False)
    rig.driver.set_recovery_action(sick, 0)
    rig.wait_for_use(beside=100, patient=200)
    eventually(lambda: rig.health() == [True, True] and rig.node()["status"]["allocatable"]["nvidia.com/gpu"] == "64")
    rig.driver.raise_xid(sick, 79)  # and it is watched again
    rig.scrape_until(lambda page: page.one(XIDS, uuid=sick) == 2)
    assert rig.is_undisturbed("beside")


def test_memory_held_outside_kubernetes_is_shown_and_not_granted(make_rig, start_scheduler):
    rig = make_rig(cards=1)
    start_scheduler(rig.cluster, role=None)
    with rig.unshimmed(0, 6400):
        eventually(lambda: rig.driver.used_bytes(rig.uuids[0]) == 6400 * MIB)
        rig.start_agent()
        rig.start_kubelet()
        rig.cluster.create(pod("small", working(takes=1000, gpu=1, mem=1000)))
        assert rig.wait_for_use(small=1000).one(OUTSIDE) == 6400 * MIB
        rig.cluster.create(pod("large", gpu=1, mem=10000))
        rig.cluster.condition("large", "the most free is 8600 MiB")
    assert rig.cluster.grants("large")["main"][0]["memory_mib"] == 10000
    assert (rig.scrape().one(OUTSIDE), rig.cards()[0]["memory_mib"]) == (0, 16000)


def test_a_remote_servers_cards_are_offered_whole_whatever_runs_on_them(make_rig):
    rig = make_rig(cards=1, is_server=True)
    (rig.host.runtime.cdi_folder / "nvidia.yaml").unlink()
    with rig.unshimmed(0, 6400):
        eventually(lambda: rig.driver.used_bytes(rig.uuids[0]) == 6400 * MIB)
        rig.start_agent()
        page = rig.scrape()
        assert [page.one(name) for name in ("aliquot_gpu_memory_used_bytes", OUTSIDE)] == [6400 * MIB, None]
        assert (rig.cards()[0]["memory_mib"], rig.health()) == (16000, [True])
        rig.cluster.request("PATCH", f"/api/v1/nodes/{NODE}", {"metadata": {"labels": {"hami.io/lupine-server": None}}})
        eventually(lambda: (rig.cards()[0]["memory_mib"], rig.health()) == (9600, [False]))


def test_a_process_that_avoids_the_shim_is_still_measured(rig):
    rig.cluster.create(rig.granting(pod("sly", gpu=1), main=[(0, 1000, 20)]))
    assert rig.wait_for_use(sly=0).one(ENFORCED) == 1
    with rig.unshimmed(0, 3000, busy=60, cgroup=rig.cgroup("sly")):
        page = rig.scrape_until(lambda page: (page.one(BUSY) or 0) > 0.3)
    assert [page.one(name) for name in (USED, UNTRACKED, ENFORCED)] == [3000 * MIB, 3000 * MIB, 0]
    assert page.one(OUTSIDE, uuid=rig.uuids[0]) == 0


def test_what_nvml_cannot_give_is_absent_and_never_zero(rig):
    rig.cluster.create(
        rig.granting(pod("unlucky", working(takes=300, busy=20, gpu=1)), main=[(0, 1000, 50)]),
        rig.granting(pod("lucky", working(takes=400, busy=20, gpu=1)), main=[(1, 1000, 50)]),
    )

    def busy(page):
        return sorted(name for name, ratio in page.by("pod", BUSY).items() if 0.1 < ratio < 0.3)

    rig.driver.set_junk_samples(rig.uuids[0], True)
    rig.scrape_until(lambda page: busy(page) == ["lucky", "unlucky"])
    for code in (3, 4, 7, 15, 999):  # not supported, no permission, too small a buffer, lost, unknown
        rig.driver.fail(rig.uuids[0], "nvmlDeviceGetProcessUtilization", code)
        page = rig.scrape_until(lambda page: list(page.by("pod", BUSY)) == ["lucky"])
        assert list(page.by("podname", "Device_utilization_desc_of_container")) == ["lucky"]
        assert page.by("pod", ENFORCED) == {"lucky": 1, "unlucky": 0}
        rig.driver.fail(rig.uuids[0], "nvmlDeviceGetProcessUtilization", 0)
        rig.scrape_until(lambda page: page.one(BUSY, pod="unlucky") is not None)

    # The shim's own count stands in for NVML's list of processes.
    rig.driver.fail(rig.uuids[0], "nvmlDeviceGetComputeRunningProcesses_v3", 4)
    page = rig.wait_for_use(unlucky=300, lucky=400)
    assert list(page.by("uuid", OUTSIDE)) == [rig.uuids[1]]
    assert list(page.by("pod", UNTRACKED)) == ["lucky"]
    assert rig.health() == [True, True]


def test_a_damaged_usage_file_harms_neither_the_agent_nor_a_neighbour(rig):
    rig.cluster.create(
        rig.granting(pod("vandal", working(takes=300, gpu=1)), main=[(0, 1000, 50)]),
        rig.granting(pod("neighbour", working(takes=2000, busy=20, gpu=1)), main=[(0, 1000, 50)]),
    )
    rig.scrape_until(lambda page: page.by("pod", REFUSALS) == {"vandal": 0, "neighbour": 1})
    rig.wait_for_use(vandal=300, neighbour=2)
    usage, theirs = rig.files("vandal") / "usage", rig.files("neighbour") / "usage"
    whole, noise = usage.read_bytes(), random.Random(1).randbytes
    damages = {
        "empty": usage.touch,
        "truncated": lambda: usage.write_bytes(whole[:100]),
        "random": lambda: usage.write_bytes(noise(len(whole))),
        "random after its header": lambda: usage.write_bytes(whole[:64] + noise(len(whole))),
        "oversized": lambda: (usage.touch(), os.truncate(usage, 1 << 36)),
        "a link to the neighbour's": lambda: usage.symlink_to(theirs),
        "missing": lambda: None,
        "a FIFO": lambda: os.mkfifo(usage),
    }
    for name, damage in damages.items():
        usage.unlink(missing_ok=True)
        damage()
        page = rig.scrape()
        assert page.by("pod", REFUSALS) == {"neighbour": 1}, name
        assert page.by("pod", USED) == {"vandal": 300 * MIB, "neighbour": 2 * MIB}, name
    rig.scrape_until(lambda page: 0.1 < page.one(BUSY, pod="neighbour") < 0.3)

    os.kill(rig.pids("vandal")[0], signal.SIGKILL)  # its next run gets a new file
    rig.scrape_until(lambda page: (page.one(REFUSALS, pod="vandal"), page.one(USED, pod="vandal")) == (0, 300 * MIB))
    assert "Traceback" not in rig.agent.log.read_text()


def test_restarts_and_upgrades_disturb_no_container(rig):
    main = working(takes=3000, busy=100, gpu=1)
    main["env"].append({"name": "GPU_CORE_UTILIZATION_POLICY", "value": "force"})
    rig.cluster.create(rig.granting(pod("chat", main), main=[(0, 4000, 40)]))
    rig.scrape_until(lambda page: 0.3 < (page.one(BUSY, pod="chat") or 0) < 0.5)
    files, pids = rig.files("chat"), rig.pids("chat")
    inodes = {path: path.stat().st_ino for path in files.iterdir()}

    rig.kill_agent()
    before = rig.driver.busy_seconds(rig.uuids[0])
    eventually(lambda: rig.driver.busy_seconds(rig.uuids[0]) > before + 0.2)
    assert read_pace(files / "policy", 0)

    # As if the container had been started by a release with another shim.
    shim = rig.state / "lib/libaliquot.so"
    shim.rename(older := shim.with_name("libaliquot-older.so"))
    rig.start_agent()
    rig.wait_for_use(chat=3000)
    eventually(lambda: (shim.exists(), older.exists()) == (True, False))

    rig.restart_kubelet()
    rig.cluster.create(rig.granting(pod("later", working(takes=500, gpu=1)), main=[(0, 500, 0)]))
    rig.wait_for_use(chat=3000, later=500)
    assert (rig.pids("chat"), rig.is_undisturbed("chat")) == (pids, True)
    assert {path: path.stat().st_ino for path in files.iterdir()} == inodes
    assert rig.published().get("problems") is None  # the shim that it has mapped still counts as one


def test_finished_pods_leave_nothing(rig):
    def left():
        folders = rig.state / "pods", rig.host.runtime.cdi_folder
        return [len(list(folder.iterdir())) for folder in folders]

    def running(name, **rest):
        return rig.granting(
            pod(name, working(takes=100, gpu=1, **rest), spec={"restartPolicy": "Never"}), main=[(0, 100, 0)]
        )

    job = pod("job", container(), init=[working("init", takes=50, seconds=0.2, gpu=1)], spec={"restartPolicy": "Never"})
    job["spec"]["containers"] = [working(takes=100, seconds=0.2, gpu=1)]
    rig.cluster.create(*map(running, ("deleted", "crashed", "unseen")))
    rig.cluster.create(rig.granting(job, init=[(1, 50, 0)], main=[(1, 100, 0)]))
    eventually(lambda: rig.cluster.pod("job")["status"]["phase"] == "Succeeded")
    rig.wait_for_use(deleted=100, crashed=100, unseen=100)
    eventually(lambda: left() == [3, 4])  # NVIDIA's spec is the fourth

    rig.delete("deleted")
    os.kill(rig.pids("crashed")[0], signal.SIGKILL)
    eventually(lambda: left() == [1, 2])
    assert (
        rig.cluster.pod("crashed")["status"]["phase"],
        rig.status("crashed")["state"]["terminated"]["exitCode"],
    ) == ("Failed", 137)
    rig.scrape_until(lambda page: list(page.by("pod", LIMIT)) == ["unseen"])

    rig.kill_agent()
    rig.delete("unseen")
    rig.start_agent("--no-hami-metrics")
    eventually(lambda: left() == [0, 1])
    assert [name for name in rig.scrape().names if not name.startswith(("aliquot_", "process_"))] == []


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--node", "a/b"], 2, "--node must be the name of a node"),
        (["--device-plugin-dir", "nowhere"], 2, "--device-plugin-dir: nowhere is not a folder"),
        (["--node", "other"], 1, 'nodes "other" not found'),
    ],
)
def test_an_agent_that_cannot_work_says_why(make_rig, tmp_path, flags, status, message):
    rig = make_rig()
    usual = ["--node", NODE, "--kubeconfig", rig.cluster.kubeconfig, "--state-dir", "state", "--cdi-dir", "cdi"]
    environment = os.environ | rig.driver.environment()
    done = run("agent", *usual, "--device-plugin-dir", ".", *flags, cwd=tmp_path, env=environment)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (status, True, False), done.stderr
