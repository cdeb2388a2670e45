"""What the shim adds to a launch and to an allocation, over the stand-in driver.

Usage: python -m bench.shim [LIBRARY]

LIBRARY is another preloaded library to time in the same way. It is given the files of the container with one card, so
it can be an earlier build of the shim. Any other reads its limits from this program's environment.
"""

import math
import os
import runpy
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from aliquot.agent.containers.policy_file import Limit, Loan, Policy, add_loans, write_loan
from aliquot.agent.containers.usage_file import add_waits
from aliquot.agent.host.libraries import stand_in_folder
from aliquot.sandbox.driver import StandInCard, StandInDriver, card_uuid
from aliquot.selftest.container import Container

SHIM = Path(__file__).parent.parent / "shim"
MAX_ADDED_NANOSECONDS = 40
MAX_GROWTH = 2
RUNS = 25


def costs(
    program: Path, environments: dict[str, dict[str, str]], before_run: Callable[[], None]
) -> dict[str, dict[str, float]]:
    """The cases take turns, since a shared machine's speed drifts."""
    least: dict[str, dict[str, float]] = {name: {} for name in environments}
    for _ in range(RUNS):
        for name, environment in environments.items():
            before_run()
            for line in subprocess.check_output([program], env=environment, text=True).splitlines():
                kind, nanoseconds = line.split()
                least[name][kind] = min(float(nanoseconds), least[name].get(kind, math.inf))
    return least


def measure(folder: Path, other: str | None) -> dict[str, dict[str, float]]:
    compile_c = runpy.run_path(str(SHIM / "build.py"))["compile_c"]
    program = compile_c(folder / "costs", [SHIM / "tests/costs.c"], [stand_in_folder() / "libcuda.so.1"])
    cards = [StandInCard(card_uuid("bench", index), "Stand-in", 16000) for index in range(8)]
    variables = StandInDriver.create(folder, cards).environment()
    environments = {"No shim": os.environ | variables}
    with ExitStack() as stack:
        containers = []
        for count, name in ((1, "Shim, 1 card"), (8, "Shim, 8 cards"), (1, "Shim, with a ceiling")):
            policy = Policy(tuple(Limit(card.uuid, 8 << 30) for card in cards[:count]), measured=True)
            containers.append(stack.enter_context(Container(folder / str(len(containers)), policy, variables)))
            add_loans(containers[-1].policy_file, count)
            add_waits(containers[-1].usage_file, count)
            environments[name] = containers[-1].environment
        if other:
            environments[Path(other).name] = containers[0].environment | {"LD_PRELOAD": other}

        def renew_terms() -> None:
            write_loan(containers[-1].policy_file, 0, 1, Loan(12 << 30, 8 << 30, began=time.monotonic_ns()))

        results = costs(program, environments, renew_terms)
        if not all(container.usage().launches for container in containers):
            sys.exit("the program did not run under the shim")
    return results


def main() -> int:
    with TemporaryDirectory() as folder:
        results = measure(Path(folder), sys.argv[1] if len(sys.argv) > 1 else None)
    print("| | Launch | On its own stream | Pair, 1 live | Pair, 10,000 live | Growth | Start |")
    print("| --- " * 7 + "|")
    missed = []
    for name, cost in results.items():
        growth = cost["pair_of_many"] / cost["pair_of_few"]
        added = max(cost[kind] - results["No shim"][kind] for kind in ("launch", "stream_launch"))
        print(
            f"| {name} | {cost['launch']:.0f} ns | {cost['stream_launch']:.0f} ns | {cost['pair_of_few']:,.0f} ns "
            f"| {cost['pair_of_many']:,.0f} ns | {growth:.2f} | {cost['start'] / 1e6:.2f} ms |"
        )
        if name.startswith("Shim") and (added > MAX_ADDED_NANOSECONDS or growth > MAX_GROWTH):
            missed.append(name)
    print(f"Targets missed by: {'; '.join(missed)}" if missed else "All targets met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
