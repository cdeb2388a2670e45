"""The command behind `make test-node`. It runs as root, in namespaces that end with it, and one run at a time."""

import argparse
import fcntl
import os
import platform
import shutil
import signal
import subprocess
import sys

from aliquot.model.errors import AliquotError
from aliquot.sandbox.children import die_with_parent
from tests.node.rig import cache, disks, images, packages
from tests.node.rig.commands import CHECKOUT, say
from tests.node.rig.start_up import RUN_VARIABLE, running_node
from tests.support.programs.conda import helm_program

_AGAIN = [sys.executable, "-B", "-m", "tests.node.rig", *sys.argv[1:]]
_CONFINED = "ALIQUOT_NODE_CONFINED"


def main():
    parser = argparse.ArgumentParser("make test-node ARGS=", epilog="The rest go to pytest.", allow_abbrev=False)
    parser.add_argument("--shell", action="store_true", help="start a shell in place of pytest")
    spare = min(max(len(os.sched_getaffinity(0)) - 1, 1), 4)
    parser.add_argument("--cpus", type=int, default=spare, help=f"of the emulated machine (default: {spare})")
    options, pytest_arguments = parser.parse_known_args()
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("apt-get"):
        raise AliquotError("the node tests need Debian or Ubuntu on x86_64")
    if os.geteuid() != 0:
        say("Becoming root with sudo, to build images and make namespaces")
        os.execvp("sudo", ["sudo", "--set-home", "--", *_AGAIN])
    return _run(options, pytest_arguments) if os.environ.pop(_CONFINED, "") else _run_confined()


def _run_confined():
    """Runs this program again as the first process of a PID namespace. When that ends, so does all that it started."""
    cache.folder().mkdir(parents=True, exist_ok=True)
    with (cache.folder() / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for the run that holds {lock.name}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        packages.install_on_host()
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the namespace too, which stops in order
        confined = ["unshare", "--pid", "--kill-child", "--mount-proc", *_AGAIN]
        return subprocess.run(confined, env=os.environ | {_CONFINED: "1"}, preexec_fn=die_with_parent()).returncode


def _run(options, pytest_arguments):
    helm_program()  # while there is still a network
    root, image_disk = disks.root_disk(), disks.image_disk(images.build())
    with running_node(root, image_disk, options.cpus) as node:
        environment = os.environ | {RUN_VARIABLE: str(node.folder), "KUBECONFIG": str(node.cluster.kubeconfig)}
        if options.shell:
            say(f"Here run kubectl, helm, `pytest tests/node`, or `ssh -F ${RUN_VARIABLE}/ssh node`. Exit to stop.")
            return _wait_for([os.environ.get("SHELL", "bash")], environment | {"PATH": node.search_path()})
        pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-v", "-o", "testpaths=tests/node"]
        return _wait_for([*pytest, *pytest_arguments], environment)


def _wait_for(command, environment):
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command
    return subprocess.run(command, env=environment | {"PYTHONDONTWRITEBYTECODE": "1"}, cwd=CHECKOUT).returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except AliquotError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
