"""Programs that conda-forge lacks."""

import fcntl
import shutil
import subprocess
import tempfile
from pathlib import Path

from aliquot.model.errors import AliquotError
from aliquot.sandbox.programs import cache_folder


def chromium():
    """`make test` installs it, since it needs many of the system's libraries."""
    if found := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None):
        return found
    raise AliquotError("no Chromium is on PATH; run `make browser`")


def promtool():
    """From PATH, or else unpacked into the cache from the system's package, which needs no root."""
    kept = cache_folder() / "promtool"
    if found := shutil.which("promtool"):
        return Path(found)
    kept.parent.mkdir(parents=True, exist_ok=True)
    with (kept.parent / "promtool.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not kept.exists():
            with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
                _unpack(Path(folder)).rename(kept)
    return kept


def _unpack(folder):
    (folder / "lists" / "partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={folder / 'lists'}", "-o", f"Dir::Cache={folder}"]

    def run(*command):
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)

    try:
        said = run(*apt, "update").stderr
        for package in ("promtool", "prometheus"):  # newer releases give it a package of its own
            said += run(*apt, "download", package).stderr
            for archive in folder.glob("*.deb"):
                run("dpkg-deb", "-x", archive, "unpacked").check_returncode()
                return folder / "unpacked" / "usr" / "bin" / "promtool"
    except (OSError, subprocess.SubprocessError) as error:
        said = str(error)
    raise AliquotError(f"promtool is not on PATH, and apt-get cannot fetch it: {said}")
