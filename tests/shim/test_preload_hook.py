"""The hook that keeps an image's own /etc/ld.so.preload, run over the mounts that a runtime has made by then."""

import subprocess

import pytest

from aliquot.agent.host.libraries import preload_hook
from shim.build import SOURCES, compile_c

OURS = "/.aliquot/libaliquot.so\n"
_AS_A_RUNTIME = """
set -e
list=$1; shift
mount --bind "the root" "the root"
mount -t tmpfs token "the root/.aliquot/scratch"
[ -e "the root$list" ] || touch "the root$list"
mount --bind ours "the root$list"
"$@"
cat "the root$list"
"""


@pytest.fixture(scope="module", params=["shipped", "sanitized"])
def hook(request, built):
    if request.param == "shipped":
        return [preload_hook()]
    flags, variables = request.getfixturevalue("sanitizers")
    program = compile_c(built / "hook", [SOURCES / "hook/preload_hook.c"], (*flags, variables["LD_PRELOAD"]))
    return ["env", *map("=".join, variables.items()), program]


@pytest.fixture
def image(tmp_path):
    for folder in ("etc", ".aliquot/scratch"):
        (tmp_path / "the root" / folder).mkdir(parents=True)
    (tmp_path / "ours").write_text(OURS)
    return tmp_path / "the root"


def start(hook, image, mounted_at="/etc/ld.so.preload", source="token"):
    """Its output is the list that the container would see."""
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", _AS_A_RUNTIME, "sh", mounted_at]
    arguments = [*hook, source, "/.aliquot/scratch"]
    done = subprocess.run([*command, *arguments], cwd=image.parent, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("theirs", [None, "", "/lib/libjemalloc.so\n", "/a.so /b.so", "x" * 16384])
def test_the_images_list_follows_the_shim_and_the_image_is_unchanged(hook, image, theirs):
    own = image / "etc/ld.so.preload"
    if theirs is not None:
        own.write_text(theirs)
    assert start(hook, image) == (0, OURS + (theirs or ""), "")
    assert (own.read_text(), (image.parent / "ours").read_text()) == (theirs or "", OURS)


def test_a_link_is_followed_inside_the_image_and_never_to_the_host(hook, image):
    target = image.parent / "list"
    target.write_text("/the/hosts.so\n")
    (inside := image / target.relative_to("/")).parent.mkdir(parents=True)
    inside.write_text("/the/images.so\n")
    (image / "etc/ld.so.preload").symlink_to(target)
    assert start(hook, image, mounted_at=str(target)) == (0, f"{OURS}/the/images.so\n", "")


def test_a_list_that_is_too_long_stops_the_container(hook, image):
    (image / "etc/ld.so.preload").write_text("x" * 16385)
    assert start(hook, image) == (1, "", "aliquot: the image's /etc/ld.so.preload is longer than 16384 bytes\n")


def test_where_the_root_cannot_be_found_the_container_starts_under_the_shim(hook, image):
    status, listed, said = start(hook, image, source="another")
    assert (status, listed, said.startswith("aliquot: cannot look for the image's own")) == (0, OURS, True)
