"""Time and peak memory of `aliquot diagnose` on a log of 1 GB, beside `grep` for one phrase."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "evidence"
STAMP = b"2026-03-02T10:05:00.123456789Z "
LINE = b"\x1b[32mINFO\x1b[0m step 1200 loss 0.5312 lr 3e-4 memory 41.2 GiB 1532 tokens/s"
FILLERS = {"lines": (STAMP + LINE + b"\n") * 10_000, "one progress bar": (LINE + b"\r") * 10_000}


def measure(*command: str | Path) -> tuple[str, bytes]:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss >> 10} MiB", printed


def with_a_long_log(folder: Path, filler: bytes) -> Path:
    log = shutil.copytree(EXAMPLE, folder) / "server.log"
    first, rest = log.read_bytes().split(b"\n", 1)
    with log.open("wb") as stream:
        stream.write(first + b"\n")
        for _ in range(10**9 // len(filler) + 1):
            stream.write(filler)
        stream.write(b"\n" + rest)
    return log


def main() -> None:
    for name, filler in FILLERS.items():
        with tempfile.TemporaryDirectory() as temporary:
            log = with_a_long_log(Path(temporary, "evidence"), filler)
            peer, _ = measure("grep", "-ci", "out of memory", log)
            command = "diagnose", "ml/chat", "--evidence", log.parent, "-ojson"
            ours, printed = measure(sys.executable, "-m", "aliquot", *command)
            assert json.loads(printed)["allocation_failed"]
            print(f"{name}: {ours}; grep: {peer}")


if __name__ == "__main__":
    main()
