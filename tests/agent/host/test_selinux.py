"""The labels on the files that containers mount. A table stands in for the kernel, which has no SELinux here."""

import errno
import os

import pytest

from aliquot.agent.containers.store import Store
from aliquot.agent.host import libraries
from aliquot.model.cards import CardUse, Share

CARD = "GPU-00000000-0000-0000-0000-000000000001"


def mounted_files(folder):
    store = Store(folder)
    store.install(libraries.shim_library(), libraries.preload_hook())
    (folder / "pods/u").mkdir()
    files = store.files("u", "main")
    store.write_files(files, [CardUse("main", Share(100), uuid=CARD)], (), report_only=False, starting=True)
    return store.host_files(files)


def test_under_selinux_every_file_that_a_container_gets_is_labelled_for_it(tmp_path, monkeypatch):
    labels = {}  # by inode, as a file that is replaced loses its label

    def set_label(path, name, value, **_):
        labels[path.stat().st_ino, name] = value

    monkeypatch.setattr(os, "getxattr", lambda *_, **__: b"system_u:object_r:var_lib_t:s0\0")
    monkeypatch.setattr(os, "setxattr", set_label)
    found = [labels.get((path.stat().st_ino, "security.selinux")) for path in mounted_files(tmp_path)]
    assert found == [b"system_u:object_r:container_file_t:s0\0"] * 5


def test_a_label_that_cannot_be_set_is_an_error_that_names_the_file(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(os, "getxattr", lambda *_, **__: b"system_u:object_r:var_lib_t:s0\0")
    monkeypatch.setattr(os, "setxattr", refuse)
    with pytest.raises(OSError, match=r"cannot label it for SELinux: Permission denied: .*libaliquot\.so"):
        mounted_files(tmp_path)
