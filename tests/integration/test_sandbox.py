import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from aliquot.sandbox.children import Child
from aliquot.sandbox.nodes import FLEET
from tests.support.builders.claims import claiming, exactly, template
from tests.support.builders.objects import container, pod, workload
from tests.support.builders.teams import queue
from tests.support.builders.vendors import on_amd
from tests.support.cluster import eventually
from tests.support.planning import command, run
from tests.support.rig import MIB, USED
from tests.support.scrape import Scrape, fetch, get

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks for leftover processes in /proc")


def processes_using(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [process] * (str(folder).encode() in process.read_bytes())
        except OSError:
            continue
    return found


@pytest.fixture
def start_sandbox(programs, tmp_path):
    started = []

    def start(*flags):
        (tmp_path / "sandbox.log").unlink(missing_ok=True)
        started.append(Child("sandbox", command("sandbox", "--dir", tmp_path / "state", *flags), tmp_path))
        started[-1].wait_until(lambda: "Ctrl-C" in started[-1].log.read_text())
        return started[-1]

    yield start
    for child in started:
        child.stop(patience=20)


def check_that_only_the_idle_notebook_gives_way(kubectl):
    """The example, with shorter times. The notebook that wakes is held stopped until it has been warned."""

    def listed(kind):
        return json.loads(kubectl("get", kind, "-o", "json"))["items"]

    def pods():
        return {each["metadata"]["name"]: each for each in listed("pods")}

    def told(reason):
        return {each["involvedObject"]["name"] for each in listed("events") if each["reason"] == reason}

    def is_marked(name):
        return "aliquot.io/idle-since" in pods()[name]["metadata"]["annotations"]

    def replicas():
        return sorted(each["status"]["phase"] for name, each in pods().items() if name.startswith("serve-"))

    example = (Path(__file__).parents[2] / "docs" / "examples" / "sandbox" / "idle.yaml").read_text()
    kubectl("create", "-f", "-", input=example.replace("after: 1m", "after: 3s").replace('"45"', '"0.1"'))
    uid = pods()["wakes"]["metadata"]["uid"]
    [process] = eventually(lambda: processes_using(uid.replace("-", "_")))
    kubectl("wait", "--for=condition=Ready", "pod/busy", "pod/wakes", "pod/forgotten")
    os.kill(int(process.parent.name), signal.SIGSTOP)
    eventually(lambda: told("IdleWarning") >= {"wakes", "forgotten"})
    os.kill(int(process.parent.name), signal.SIGCONT)
    eventually(lambda: not is_marked("wakes") and not is_marked("busy"))
    assert is_marked("forgotten")

    kubectl("scale", "deployment", "serve", "--replicas=2")
    eventually(lambda: replicas() == ["Pending", "Running"] and told("Idle"))
    assert told("Idle") == {"forgotten"}
    staying = {name for name, each in pods().items() if "deletionTimestamp" not in each["metadata"]}
    assert staying & {"busy", "wakes", "forgotten"} == {"busy", "wakes"}


def check_that_failures_are_injected_diagnosed_and_undone(kubectl, kubeconfig, saved):
    def diagnosis(name, *flags):
        return json.loads(run("diagnose", name, "--kubeconfig", kubeconfig, "-o", "json", *flags).stdout)

    def field(subject, path):
        return kubectl("get", subject, "-o", f"jsonpath={{{path}}}")

    def told(reason, name):
        return kubectl("get", "events", "-o", "name", f"--field-selector=reason={reason},involvedObject.name={name}")

    example = Path(__file__).parents[2] / "docs" / "examples" / "sandbox" / "failures.yaml"
    kubectl("create", "-f", example)
    kubectl("wait", "--for=condition=Ready", "pod/greedy", "pod/unlucky")
    eventually(lambda: told("GpuMemoryRefused", "greedy"))
    kubectl("annotate", "node", "gpu-t4", "sandbox.aliquot.io/xid=79", "sandbox.aliquot.io/xid-2=79")
    live = diagnosis("greedy", "--save", saved)
    assert "the limit of its slice, 4000 MiB" in live["summary"] and "stood at 1" in json.dumps(live["hypotheses"])
    assert live["plan"] == []
    assert diagnosis("greedy", "--evidence", saved)["hypotheses"] == live["hypotheses"]

    kubectl("annotate", "node", "gpu-l40s", "sandbox.aliquot.io/down=true")
    kubectl("wait", "--for=condition=Ready=false", "pod/greedy", "pod/unlucky")
    eventually(lambda: told("GpuFault", "unlucky") and told("SandboxAnnotationIgnored", "gpu-t4"))
    kubectl("annotate", "node", "gpu-t4", "sandbox.aliquot.io/xid-")
    assert "exited with 1: its card had a GPU fault, Xid 79" in diagnosis("unlucky")["summary"]
    assert field("node/gpu-l40s", ".status.conditions[0].status") == "Unknown"
    assert field("node/gpu-l40s", ".spec.taints[*].effect") == "NoSchedule NoExecute"
    assert field("pod/greedy", "..restartCount") == "0"

    kubectl("annotate", "node", "gpu-l40s", "sandbox.aliquot.io/down-")
    kubectl("wait", "--for=condition=Ready", "node/gpu-l40s", "pod/greedy", "pod/unlucky")
    assert (field("pod/greedy", "..lastState..exitCode"), field("node/gpu-l40s", ".spec.taints")) == ("255", "")
    kubectl("delete", "-f", example)


def test_the_sandbox_as_a_user_meets_it(programs, tmp_path, start_sandbox):
    state = tmp_path / "state"

    def kubectl(*arguments, **options):
        flags = ["--kubeconfig", state / "kubeconfig", "--cache-dir", tmp_path / "cache"]
        arguments += ("--timeout=120s",) if arguments[0] == "wait" else ()
        return subprocess.check_output([programs / "kubectl", *flags, *arguments], text=True, timeout=150, **options)

    def used():
        pages = [Scrape(get(url)) for url in json.loads((state / "sandbox.json").read_text())["metrics"]]
        return {pod: size for page in pages for pod, size in page.by("pod", USED).items()}

    sandbox = start_sandbox()
    description = json.loads((state / "sandbox.json").read_text())
    assert "<title>Aliquot</title>" in fetch(description["dashboard"])
    assert "aliquot_scheduler_leader 1.0" in fetch(description["metrics"][0])
    assert "another sandbox" in run("sandbox", "--dir", state).stderr

    printed = [line for line in sandbox.log.read_text().splitlines() if line.startswith("  ")]
    environment = os.environ | {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    tried = subprocess.run(["sh", "-e"], input="\n".join(printed), text=True, env=environment, capture_output=True)
    assert tried.returncode == 0, tried.stderr
    kubectl("wait", "--for=condition=Ready", "pod/chat")
    eventually(lambda: used() == {"chat": 3000 * MIB})
    for agent in processes_using(f"--state-dir={state}"):  # the sandbox starts them again
        os.kill(int(agent.parent.name), signal.SIGKILL)
    eventually(lambda: len(processes_using(f"--state-dir={state}")) == len(FLEET) and used() == {"chat": 3000 * MIB})
    eventually(lambda: "0" not in kubectl("get", "nodes", "-o", r"jsonpath={..allocatable.nvidia\.com/gpu}").split())

    resized = [run("resize", "chat", "--memory", mib, "--kubeconfig", state / "kubeconfig") for mib in (3000, 90000)]
    assert [each.returncode for each in resized] == [0, 1], resized

    kai = pod("kai", annotations={"gpu-fraction": "0.1"}, spec={"schedulerName": "kai-scheduler"})
    kubectl("create", "-f", "-", input=json.dumps(kai))
    kubectl("wait", "--for=condition=Ready", "pod/kai")
    kubectl("delete", "pod", "kai")

    kubectl("create", "-f", "-", input=json.dumps(queue("ml", 3)))
    kubectl("wait", "--for=jsonpath={.status.gpu.allocated}=0", "queues/ml")
    header, row = kubectl("get", "queues").splitlines()
    assert ("FAIR SHARE" in header, row.split()[:2]) == (True, ["ml", "3"])

    amd = [on_amd(f"amd-{at}", "ml", 3, spec={"schedulerName": "default-scheduler"}) for at in range(2)]
    kubectl("create", "-f", "-", input="\n".join(map(json.dumps, amd)))
    kubectl("wait", "--for=jsonpath={.status.gpu.allocated}=3", "queues/ml")
    kubectl("wait", "--for=condition=Ready", "pod/amd-0")
    assert "AMD_Instinct_MI300X_OAM" in run("top", "--kubeconfig", state / "kubeconfig").stdout
    assert "aliquot.io/grants" not in kubectl("get", "pod", "amd-0", "-o", "json")
    kubectl("delete", "pod", "amd-1", "amd-0")

    brief = container(gpu=4) | {"env": [{"name": "SANDBOX_RUN_SECONDS", "value": "0.5"}]}
    job = workload("Job", "train", pod("", brief, spec={"restartPolicy": "Never"}), parallelism=2, completions=2)
    kubectl("create", "-f", "-", input=json.dumps(pod("brief", gpu=1)))
    kubectl("wait", "--for=condition=Ready", "pod/brief")
    kubectl("delete", "pod", "brief")
    kubectl("create", "-f", "-", input=json.dumps(job))
    kubectl("wait", "--for=condition=Complete", "job/train")

    kubectl("create", "namespace", "lab")
    kubectl("create", "-f", Path(__file__).parents[2] / "examples" / "claims.yaml")
    part = [template("part", card=exactly(of="mig.nvidia.com", count=4)), claiming("parts", templates=["part"])]
    kubectl("create", "-f", "-", input="\n".join(map(json.dumps, part)))
    kubectl("wait", "--for=condition=Available", "deployment/embed", "--namespace=lab")
    kubectl("wait", "--for=condition=Ready", "pod/parts")

    kubectl("create", "-f", Path(__file__).parents[2] / "examples" / "remote-and-mig.yaml")
    kubectl("wait", "--for=condition=Ready", "pod/far", "pod/ocr", "--namespace=lab")
    pods = {each["metadata"]["name"]: each for each in json.loads(kubectl("get", "pods", "-A", "-o", "json"))["items"]}
    assert [name for name in ("chat", "ocr") if pods[name]["spec"]["nodeName"] == "mig-a30"] == ["ocr"]
    assert pods["far"]["metadata"]["annotations"]["hami.io/lupine-endpoint"] == "127.0.0.1:14833"
    kubectl("delete", "pod", "ocr", "--namespace=lab")

    elastic = Path(__file__).parents[2] / "docs" / "examples" / "sandbox" / "elastic.yaml"
    kubectl("create", "-f", elastic)
    eventually(lambda: [used().get(name) for name in ("spiky", "steady")] == [11000 * MIB, 2500 * MIB])
    kubectl("delete", "-f", elastic)
    check_that_failures_are_injected_diagnosed_and_undone(kubectl, state / "kubeconfig", tmp_path / "saved")

    sandbox.process.send_signal(signal.SIGINT)
    assert sandbox.process.wait(30) == 0
    assert (processes_using(state), (state / "sandbox.json").exists()) == ([], False)

    sandbox = start_sandbox("--idle-seconds=2")
    assert "train" in kubectl("get", "jobs")
    eventually(lambda: used() == {"chat": 3000 * MIB})
    check_that_only_the_idle_notebook_gives_way(kubectl)
    assert processes_using(state)
    sandbox.process.kill()
    eventually(lambda: not processes_using(state))


def test_the_sandbox_spares_a_kubeconfig_that_is_not_its_own(tmp_path):
    (tmp_path / "kubeconfig").write_text("precious")
    assert run("sandbox", "--dir", tmp_path).returncode == 2
    assert (tmp_path / "kubeconfig").read_text() == "precious"
