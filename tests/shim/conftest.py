import subprocess
from pathlib import Path

import pytest

from aliquot.agent.host.libraries import stand_in_folder
from aliquot.sandbox.programs import install
from shim.build import SOURCES, build_library, compile_c
from tests.support.driver.stand_in import container, driver, new_container, nvml, state_folder, worker  # noqa: F401
from tests.support.programs.conda import installed


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return tmp_path_factory.mktemp("built")


@pytest.fixture(scope="session")
def lookups(built):
    return compile_c(built / "lookups", [SOURCES / "tests/lookups.c"], ())


@pytest.fixture(scope="session")
def program(built):
    return compile_c(built / "processes", [SOURCES / "tests/processes.c"], [stand_in_folder() / "libcuda.so.1"])


@pytest.fixture(scope="session")
def sanitizers():
    """The compiler's flags for ASan and UBSan, and the variables that a program needs. Zig lacks ASan's library."""
    runtime = installed(install, "sanitizer-14", "the sanitizers", ["libsanitizer >=14"]).parent / "lib/libasan.so"
    flags = ("-g", "-O1", "-Xclang", "-fsanitize=address", "-fsanitize=undefined", "-fsanitize-trap=undefined")
    return flags, {"LD_PRELOAD": str(runtime), "ASAN_OPTIONS": "detect_leaks=0:handle_sigill=1"}


@pytest.fixture(scope="session")
def sanitized(built, sanitizers):
    """The variables that put a process under a shim built with the sanitizers."""
    flags, variables = sanitizers
    shim = build_library("libaliquot.so", built / "sanitized", flags)
    return variables | {"LD_PRELOAD": f"{variables['LD_PRELOAD']} {shim}"}


@pytest.fixture(params=["shipped", "sanitized"])
def either_build(request):
    return request.getfixturevalue("sanitized") if request.param == "sanitized" else {}


@pytest.fixture
def overlay(tmp_path):
    """A folder on overlayfs. It is mounted in namespaces of its own, and reached through the process that is there."""
    for name in ("lower", "upper", "work", "merged"):
        (tmp_path / name).mkdir()
    script = "mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged && echo mounted && exec cat"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield Path(f"/proc/{holder.pid}/cwd/merged")
