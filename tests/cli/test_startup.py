"""A command starts quickly because it loads only the libraries that it uses."""

import os
import subprocess
import sys

import ryaml

from tests.support.builders.objects import node, pod

FOR_SERVERS = {"aiohttp", "asyncio", "cryptography", "grpc", "prometheus_client", "pynvml", "ssl"}
FOR_RARE_WORK = {"cel_expr_python", "chardet", "google.protobuf", "matplotlib", "rattler", "re2"}
FOR_PLANNING = {"aliquot.engine", "aliquot.manifests", "numpy", "rich", "ryaml", "yaml"}
CLUSTER = "---\n".join(map(ryaml.dumps, [node("a", 16000), pod("new", mem=8000), pod("huge", mem=90000)]))


def loaded_by(*arguments):
    program = "import sys, aliquot.cli.main as cli\ntry: cli.main()\nfinally: print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", program, *arguments], input=CLUSTER, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.splitlines()[-1].split())


def test_help_loads_no_heavy_library():
    loaded = loaded_by("--help")
    assert "click" in loaded
    assert not loaded & (FOR_SERVERS | FOR_RARE_WORK | FOR_PLANNING)


def test_plan_loads_only_what_planning_needs():
    loaded = loaded_by("plan", "-")
    assert loaded >= FOR_PLANNING
    assert not loaded & (FOR_SERVERS | FOR_RARE_WORK)


def test_plan_starts_no_threads():
    threads = "len(os.listdir('/proc/self/task'))"
    program = f"import os, aliquot.cli.main as cli\ntry: cli.main()\nfinally: print({threads})"
    environment = {key: value for key, value in os.environ.items() if key != "OPENBLAS_NUM_THREADS"}
    command = [sys.executable, "-c", program, "plan", "-"]
    done = subprocess.run(command, input=CLUSTER, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "1"
