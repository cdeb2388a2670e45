import io
import os
import sys
import zipfile

from elftools.elf.elffile import ELFFile

from shim.build import SOURCES
from tests.support.driver.gpus import run


def test_the_wheel_has_a_shim_for_each_processor_that_an_old_glibc_can_load(tmp_path, monkeypatch):
    monkeypatch.chdir(SOURCES.parent)
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"]
    run(build, os.environ, seconds=600)  # on a fresh machine, Zig first compiles musl for the static hook
    [path] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        for machine, code in (("x86_64", "EM_X86_64"), ("aarch64", "EM_AARCH64")):
            assert f"aliquot/lib/{machine}/stand-in/libcuda.so.1" in wheel.namelist()
            shim = ELFFile(io.BytesIO(wheel.read(f"aliquot/lib/{machine}/libaliquot.so")))
            needed = {tag.needed for tag in shim.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")}
            wanted = shim.get_section_by_name(".gnu.version_r").iter_versions()
            newest = max(int(version.name.split(".")[1]) for _, versions in wanted for version in versions)
            assert (shim["e_machine"], newest, needed) == (code, 17, {"libc.so.6"})
            hook = ELFFile(io.BytesIO(wheel.read(f"aliquot/lib/{machine}/preload-hook")))
            assert (hook["e_machine"], hook.get_section_by_name(".interp")) == (code, None)
