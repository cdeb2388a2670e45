"""The shim is loaded into every process of a container, whatever its image holds."""

import platform
import shutil
import sys
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from aliquot.agent.host.libraries import shim_library, stand_in_folder
from aliquot.sandbox.programs import install
from shim.build import SOURCES, compile_c
from tests.support.driver.gpus import UUIDS, run
from tests.support.programs.conda import installed

SHOW = {
    "bash": ["bash", "-c", "echo ${CUDA_VISIBLE_DEVICES-unset}"],
    "bash's child": ["bash", "-c", "(env -u LD_PRELOAD printenv CUDA_VISIBLE_DEVICES); true"],
    "python": [sys.executable, "-c", "import os; print(os.environ.get('CUDA_VISIBLE_DEVICES', 'unset'))"],
}


@pytest.fixture(scope="module")
def old_glibc():
    """The folder of its libraries."""
    subdir = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[platform.machine()]
    programs = installed(install, "glibc-2.17", "glibc 2.17", [f"sysroot_{subdir} 2.17.*"])
    return next(programs.parent.glob("*/sysroot/lib64"))


@pytest.fixture(scope="module")
def this_glibc():
    mapped = (Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines())
    return next(path.parent for path in mapped if path.name.startswith(("libc.so", "libc-2.")))


def loader_in(glibc):
    return next(glibc.glob("ld-linux-*"))


def on_glibc(glibc, *command):
    return [loader_in(glibc), "--inhibit-cache", "--library-path", f"{glibc}:{stand_in_folder()}", *command]


def needed(program):
    with program.open("rb") as file:
        return {tag.needed for tag in ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_NEEDED")}


@pytest.mark.parametrize("glibc", ["old_glibc", "this_glibc"])
def test_a_program_starts_in_an_image_that_has_only_libc(glibc, request, tmp_path):
    folder, root = request.getfixturevalue(glibc), tmp_path / "root"
    source = tmp_path / "maps.c"
    source.write_text(
        "#include <link.h>\n#include <stdio.h>\n"
        "int main(void) { for (struct link_map *each = _r_debug.r_map; each; each = each->l_next) puts(each->l_name); }"
    )
    compile_c(root / "program", [source], ["-fPIE", "-pie"])
    for library in (loader_in(folder), folder / "libc.so.6", shim_library()):
        shutil.copy(library, root)
    (root / "etc").mkdir()
    (root / "etc/ld.so.preload").write_text("/libaliquot.so\n")
    command = [f"/{loader_in(folder).name}", "--library-path", "/", "/program"]
    done = run([shutil.which("unshare"), "--map-root-user", f"--root={root}", *command], {})
    assert ("/libaliquot.so" in done.stdout.split(), done.stderr) == (True, "")


def test_on_an_old_glibc_a_program_that_links_only_libc_is_held_to_the_limit(old_glibc, container, tmp_path):
    source = SOURCES / "tests/plugin.c"
    host = compile_c(tmp_path / "host", [source], ["-DHOST", "-fPIE", "-pie"])
    plugin = compile_c(tmp_path / "plugin.so", [source], ["-shared", "-fPIC"])
    assert needed(host) == {"libc.so.6"}
    assert run(on_glibc(old_glibc, host, plugin), container.environment).stdout == "0 2 1\n"
    assert container.usage().refusals == 1


@pytest.mark.parametrize("scenario", ["racing_threads", "fork_under_load"])
def test_on_an_old_glibc_threads_and_forks_keep_the_count(scenario, old_glibc, program, container):
    run(on_glibc(old_glibc, program, scenario), container.environment)
    assert container.usage().refusals > 0


@pytest.mark.parametrize("command", SHOW.values(), ids=SHOW)
@pytest.mark.parametrize("own", [None, "", "1"])
def test_the_granted_cards_are_the_visible_ones_unless_the_process_names_its_own(command, own, container):
    environment = {name: value for name, value in container.environment.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment |= {"ALIQUOT_CUDA_VISIBLE_DEVICES": UUIDS[1]} | ({} if own is None else {"CUDA_VISIBLE_DEVICES": own})
    assert run(command, environment).stdout == f"{UUIDS[1] if own is None else own}\n"


def test_a_process_that_has_every_card_starts_on_the_one_it_was_granted(new_container):
    container = new_container({1: 1 << 30})
    container.start(0, ALIQUOT_CUDA_VISIBLE_DEVICES=UUIDS[1]).ask("allocate", 1000)
    assert container.usage().used_bytes == container.usage().context_bytes + 1000
