"""The program that a sandbox container runs: it takes GPU memory, keeps its cards busy, and runs until it is killed.

Like a data loader's parent, the first process loads the driver without using it, and its workers are forked.
"""

import multiprocessing
import os
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from aliquot.sandbox import proc_folder
from aliquot.sandbox.children import die_with_parent
from aliquot.sandbox.driver import CONTEXT_BYTES
from aliquot.selftest.cuda import OUT, OUT_OF_MEMORY, Cuda, CudaError

_MODULE = b".version 6.0\n.target sm_50\n.address_size 64\n.global .b8 table[%d];\n"


def main(
    proc_root: Path,
    cgroup: str,
    cards: int,
    memory_mib: float,
    busy_percent: float,
    workers: int,
    code_mib: int,
    quiet_seconds: float,
) -> None:
    """Memory and busy percent are the totals for each card, split among the workers that use that card.

    Each worker first loads a module of `code_mib`, whose memory the shim cannot count. Its first kernel comes after
    `quiet_seconds`.
    """
    cuda, processes = Cuda(), max(workers, 1)
    # The process and the card of each thread, both in turn, until every process has a card and every card a process.
    threads = [(turn % processes, turn % cards) for turn in range(max(processes, cards) if cards else 0)]
    sharers = Counter(card for _, card in threads)

    def work(process: int) -> None:
        die_with_parent()()
        proc_folder.enter(proc_root, os.getpid(), cgroup)
        for turn, card in ((turn, card) for turn, (worker, card) in enumerate(threads) if worker == process):
            each, rest = divmod(int(memory_mib * 2**20), sharers[card])  # a card's first thread takes the rest
            share = (each + rest if turn < cards else each), busy_percent / 100 / sharers[card]
            threading.Thread(target=_use, args=(cuda, card, *share, code_mib, quiet_seconds)).start()
        threading.Event().wait()

    if not cards:
        _say("this container has no GPU")
    if not workers:
        work(0)
    for process in range(workers):
        multiprocessing.get_context("fork").Process(target=work, args=(process,)).start()
    proc_folder.enter(proc_root, os.getpid(), cgroup)
    threading.Event().wait()


def _use(cuda: Cuda, card: int, memory_bytes: int, busy: float, code_mib: int, quiet_seconds: float) -> None:
    try:
        cuda.use(card)
        try:
            if code_mib:
                cuda.call("cuModuleLoadData", OUT, _MODULE % (code_mib << 20))
            if memory_bytes > CONTEXT_BYTES:
                cuda.allocate(memory_bytes - CONTEXT_BYTES)
        except CudaError as error:
            _say(f"card {card}: {error}{' (CUDA_ERROR_OUT_OF_MEMORY)' if error.code == OUT_OF_MEMORY else ''}")
        if busy:
            time.sleep(quiet_seconds)
            cuda.keep_busy(busy, until=lambda: False)
    except CudaError as error:
        _say(f"card {card}: {error}")


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


if __name__ == "__main__":
    _, root, group, count, mib, percent, forks, code, quiet = sys.argv
    main(Path(root), group, int(count), float(mib), float(percent), int(forks), int(code), float(quiet))
