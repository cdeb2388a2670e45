"""Stand-in cards, and what the tests of the shim ask of them."""

import subprocess
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from aliquot.agent.host.libraries import shim_library
from aliquot.sandbox.driver import CONTEXT_BYTES, StandInCard, card_uuid
from aliquot.selftest.cuda import OUT_OF_MEMORY, CudaError

MIB = 1 << 20
CARDS = [StandInCard(card_uuid("test", index), "Stand-in", 16000, reserve_mib=300) for index in range(8)]
UUIDS = [card.uuid for card in CARDS]
ROOM = 256 * MIB  # what a container of one process can take
LIMIT = ROOM + CONTEXT_BYTES
NODE_BYTES = 4096  # what the stand-in takes for each node of an instantiated graph


def exports(library):
    with Path(library).open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        return {each.name for each in symbols if each["st_info"]["type"] == "STT_FUNC" and each["st_value"]}


def hooks():
    return exports(shim_library()) - {"dlsym"}


def error_of(action, *arguments):
    with pytest.raises(CudaError) as caught:
        action(*arguments)
    return caught.value.code


def is_refused(action, *arguments):
    return error_of(action, *arguments) == OUT_OF_MEMORY


def run(command, environment, seconds=60):
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=seconds)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def compare_lookups(program, cuda, nvml, names, environment):
    """Every lookup must find what it finds with no shim, or if that is hooked, the hook of the very same symbol.

    Returns the hooks that were found, by the kind of lookup.
    """
    command = [program, cuda, nvml, *sorted(names)]
    bare = run(command, {name: value for name, value in environment.items() if name != "LD_PRELOAD"})
    shimmed = run(command, environment)
    assert shimmed.stderr == ""
    hooked, found = hooks(), {"dlsym": set(), "v1": set(), "v2": set()}
    for before, after in zip(bare.stdout.splitlines(), shimmed.stdout.splitlines(), strict=True):
        question, answer = before.split("\t")
        if (symbol := answer.split()[1]) in hooked:
            assert after == f"{question}\tlibaliquot.so {symbol}"
            found[question.split()[0]].add(symbol)
        else:
            assert after == before
    return found
