"""Calls a function when a file is written or a folder's entries change, through one inotify instance."""

import asyncio
import errno
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Self

from asyncinotify import Inotify, Mask

from aliquot.model.errors import AliquotError

log = logging.getLogger(__name__)

_LEAST_GAP_SECONDS = 0.002  # so that a container which writes without pause cannot keep the agent busy


class FileEvents:
    """A context manager. A watch ends by itself when its file is gone.

    Where the node has no watch left, that is logged, and the listener is not called. So each must also look by itself.
    """

    def __init__(self) -> None:
        self._listeners: dict[int, Callable[[], None]] = {}  # by watch descriptor
        self._has_run_out = False

    def __enter__(self) -> Self:
        try:
            self._inotify = Inotify()
        except OSError as error:
            raise AliquotError(f"cannot use inotify: {error.strerror}; raise fs.inotify.max_user_instances") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._inotify.close()

    def on_write(self, file: Path, listener: Callable[[], None]) -> None:
        """Replaces the file's listener. A store through a mapping is not a write. Raises OSError."""
        self._watch(file, Mask.MODIFY | Mask.DONT_FOLLOW, listener)

    def on_entries_changed(self, folder: Path, listener: Callable[[], None]) -> None:
        self._watch(folder, Mask.CREATE | Mask.DELETE, listener)

    async def run(self) -> None:
        async for event in self._inotify:
            if event.watch and Mask.IGNORED in event:
                self._listeners.pop(event.watch.wd, None)
            elif event.watch:
                self._listeners[event.watch.wd]()
                if Mask.MODIFY in event:
                    await asyncio.sleep(_LEAST_GAP_SECONDS)

    def _watch(self, path: Path, mask: Mask, listener: Callable[[], None]) -> None:
        try:
            self._listeners[self._inotify.add_watch(path, mask).wd] = listener
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            if not self._has_run_out:
                self._has_run_out = True
                log.warning("no inotify watch is left; raise fs.inotify.max_user_watches", extra={"path": str(path)})
