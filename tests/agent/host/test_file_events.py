"""The agent goes on when the node has no inotify watch left for it."""

import errno
import os

import pytest
from asyncinotify import Inotify

from aliquot.agent.host.file_events import FileEvents


def test_running_out_of_watches_is_logged_once_and_stops_nothing(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with FileEvents() as events:
        with pytest.raises(FileNotFoundError):
            events.on_write(tmp_path / "absent", print)
        monkeypatch.setattr(Inotify, "add_watch", refuse)
        events.on_entries_changed(tmp_path, print)
        events.on_write(tmp_path, print)
    assert ["fs.inotify.max_user_watches" in message for message in caplog.messages] == [True]
