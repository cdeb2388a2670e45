"""Labels the files that containers mount, since a runtime relabels no mount that comes from CDI."""

import errno
import os
from pathlib import Path

_ATTRIBUTE = "security.selinux"
_SHARED = b"system_u:object_r:container_file_t:s0\0"  # with no category, so that any container may use it


def label_for_containers(path: Path) -> None:
    """Give a file the type that confined containers may use. One that has no label is left alone: SELinux is off."""
    try:
        if os.getxattr(path, _ATTRIBUTE, follow_symlinks=False) != _SHARED:
            os.setxattr(path, _ATTRIBUTE, _SHARED, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise OSError(error.errno, f"cannot label it for SELinux: {error.strerror}", str(path)) from None
