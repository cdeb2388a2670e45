"""How long a command takes when it has next to nothing to do, beside an empty Python.

Usage: python -m bench.start [RUNS]
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.report import spread

ROOT = Path(__file__).parents[1]
COMMANDS = {
    "python -c pass": ["-c", "pass"],
    **{
        f"aliquot {words}": ["-m", "aliquot", *words.split()]
        for words in ("--help", "plan examples/remote-and-mig.yaml", "plan examples/")
    },
}


def main() -> None:
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 9
    print("| Command | Time, ms | CPU, ms |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as compiled:
        # An installed package has its bytecode. The first run, which is not counted, writes it.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": compiled, "PYTHONDONTWRITEBYTECODE": ""}
        for name, arguments in COMMANDS.items():
            times, cpu = [], []
            for _ in range(1 + runs):
                began, used = time.perf_counter(), _cpu_seconds()
                subprocess.run([sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, check=True)
                times.append(1000 * (time.perf_counter() - began))
                cpu.append(1000 * (_cpu_seconds() - used))
            print(f"| `{name}` | {spread(times[1:], 0)} | {spread(cpu[1:], 0)} |")


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


if __name__ == "__main__":
    main()
