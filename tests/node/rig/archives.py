"""Writes the images that the cases run, as one archive that containerd imports."""

import hashlib
import io
import json
import tarfile

import ryaml

from tests.node.rig.commands import CHECKOUT
from tests.support.programs.release import CHART

ALIQUOT = f"aliquot:{ryaml.loads((CHART / 'Chart.yaml').read_text())['appVersion']}"
APP = "app:1"  # Aliquot's files, to have Python, with the workload as its entry point
OWN_PRELOAD = "own-preload:1"  # the same, with a preload list
NO_LIBDL = "no-libdl:1"  # glibc, a shell and two commands; also each pod's sandbox

PRELOADED = "libBrokenLocale.so.1"  # a part of glibc that nothing else loads
WORKLOAD = CHECKOUT / "tests/node/workload.py"
_SMALL = ("bin/sh", "bin/cat", "bin/sleep", "lib/x86_64-linux-gnu/libc.so.6", "lib64/ld-linux-x86-64.so.2")


def write_archive(path, root, settings):
    """`root` and `settings` are the files and the configuration of Aliquot's image.

    Unpacking it would take minutes under emulation. So its layer here is one marker file, and guest/usr/local/bin/
    mount-image binds the real files over that layer.
    """
    marker = _tar({"aliquot-image": b""})
    workload = _tar({"workload.py": WORKLOAD.read_bytes()})
    preload = _tar({"etc/ld.so.preload": f"/usr/lib/x86_64-linux-gnu/{PRELOADED}\n".encode()})
    small = _tar({name: _inside(root, name).read_bytes() for name in _SMALL})
    app = {"Env": settings["Env"], "Entrypoint": ["python", "/workload.py"]}
    images = {
        ALIQUOT: (settings, [marker]),
        APP: (app, [marker, workload]),
        OWN_PRELOAD: (app, [marker, workload, preload]),
        NO_LIBDL: ({"Env": ["PATH=/bin"], "Entrypoint": ["sleep", "infinity"]}, [small]),
    }
    files, manifest = {}, []

    def add(content):
        files[name := hashlib.sha256(content).hexdigest()] = content
        return name

    for name, (config, layers) in images.items():
        names = list(map(add, layers))
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{each}" for each in names]}
        described = {"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs}
        manifest.append({"RepoTags": [name], "Config": add(json.dumps(described).encode()), "Layers": names})
    path.write_bytes(_tar(files | {"manifest.json": json.dumps(manifest).encode()}))


def _inside(root, name):
    """Follows a link to an absolute path as a container would."""
    path = root / name
    return root / path.readlink().relative_to("/") if path.is_symlink() and path.readlink().is_absolute() else path


def _tar(files):
    written = io.BytesIO()
    with tarfile.open(fileobj=written, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return written.getvalue()
