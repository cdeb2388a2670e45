import pytest

from aliquot.agent.host.cgroups import RECHECK_SECONDS, Origin, Processes, parse

UID = "0a1b2c3d-4e5f-6a7b-8c9d-0e1f2a3b4c5d"
SYSTEMD = UID.replace("-", "_")
ID = "9f" * 32
SLICE = f"/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{SYSTEMD}.slice"


@pytest.mark.parametrize(
    "text",
    [
        f"0::/kubepods/burstable/pod{UID}/{ID}",
        f"0::/kubepods/pod{UID}/{ID}",
        f"0::/kubepods/besteffort/pod{UID}/crio-{ID}",
        f"0::{SLICE}/cri-containerd-{ID}.scope",
        f"0::/kubepods.slice/kubepods-pod{SYSTEMD}.slice/cri-containerd-{ID}.scope",
        f"0::{SLICE}/crio-{ID}.scope",
        f"0::{SLICE}/crio-{ID}.scope/container",
        f"0::/system.slice/containerd.service/kubepods-burstable-pod{SYSTEMD}.slice:cri-containerd:{ID}",
        f"0::/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{SYSTEMD}.slice/cri-containerd-{ID}.scope",
        f"0::/system.slice/docker-{'11' * 32}.scope/kubelet/kubepods/pod{UID}/{ID}",
        f"0::/../../pod{UID}/{ID}",
        f"0::/../../kubepods-burstable-pod{SYSTEMD}.slice/cri-containerd-{ID}.scope",
        f"12:rdma:/\n11:cpu,cpuacct:/kubepods/burstable/pod{UID}/{ID}\n1:name=systemd:/system.slice/containerd.service",
        f"5:memory:/kubepods/pod{UID}/{ID}\n0::/\n",
        f"0::{SLICE}/cri-containerd-{ID}.scope/pod{'1' * 32}/{'22' * 32}",  # one that the container made inside its own
    ],
)
def test_every_form_names_the_pod_and_the_container(text):
    assert parse(text) == Origin(UID, ID)


@pytest.mark.parametrize(
    ("text", "origin"),
    [
        (f"0::{SLICE}/crio-conmon-{ID}.scope", Origin(UID)),
        (f"0::/system.slice/docker-{ID}.scope", Origin()),
        (f"0::/machine.slice/libpod-{ID}.scope", Origin()),
        ("0::/user.slice/user-1000.slice/session-3.scope", Origin()),
        ("", Origin()),
    ],
)
def test_other_processes_are_no_container(text, origin):
    assert parse(text) == origin


def test_a_reused_pid_is_looked_up_again(tmp_path):
    def become(start_time, cgroup):
        (tmp_path / "7").mkdir(exist_ok=True)
        (tmp_path / "7" / "stat").write_text(f"7 (a) name) S {'1 ' * 18}{start_time} 0 0")
        (tmp_path / "7" / "cgroup").write_text(cgroup)

    processes = Processes(tmp_path)
    assert processes.origin(7, 0) is None
    become(100, f"0::/kubepods/pod{UID}/{ID}")
    assert processes.origin(7, 0) == Origin(UID, ID)
    become(200, "0::/user.slice")
    assert processes.origin(7, RECHECK_SECONDS) == Origin()
    (tmp_path / "7" / "stat").unlink()
    assert processes.origin(7, 2 * RECHECK_SECONDS) is None
