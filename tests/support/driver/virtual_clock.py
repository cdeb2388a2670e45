"""Runs a function, and the containers that it starts, on the stand-in driver and the clock of virtual_clock.c.

On a real clock, the processes' timing decides who owns each of NVML's samples, so that shares differ in each run.
"""

import json
import os
import pkgutil
import sys
from pathlib import Path

from aliquot.agent.host.libraries import shim_environment, stand_in_folder
from aliquot.sandbox.driver import StandInDriver
from aliquot.selftest import container
from shim.build import compile_c
from tests.support.driver.gpus import CARDS, run


def run_on_virtual_clock(function, children, folder):
    """Call `function(driver, folder)` in a new process, and return its result. It must start that many children."""
    clock = compile_c(folder / "virtual_clock.so", [Path(__file__).with_suffix(".c")], ("-shared", "-fPIC"))
    (folder / "clock").touch()
    variables = {
        "LD_PRELOAD": str(clock),
        "LD_LIBRARY_PATH": str(stand_in_folder()),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "VIRTUAL_CLOCK_FILE": str(folder / "clock"),
        "VIRTUAL_CLOCK_PROCESSES": str(1 + children),
    }
    command = [sys.executable, "-m", __name__, f"{function.__module__}:{function.__name__}", folder]
    return json.loads(run(command, os.environ | variables, seconds=600).stdout)


def _with_the_clock(*paths):
    variables = shim_environment(*paths)
    return variables | {"LD_PRELOAD": f"{variables['LD_PRELOAD']} {os.environ['LD_PRELOAD']}"}


if __name__ == "__main__":
    function, folder = pkgutil.resolve_name(sys.argv[1]), Path(sys.argv[2])
    container.shim_environment = _with_the_clock
    driver = StandInDriver.create(folder / "driver", CARDS)
    os.environ.update(driver.environment())
    print(json.dumps(function(driver, folder)))
