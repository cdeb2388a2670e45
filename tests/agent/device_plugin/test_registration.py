"""The agent registers because the kubelet's socket appears, and not because it looks again after a while."""

import asyncio

import pytest

from aliquot.agent.device_plugin import plugin
from aliquot.agent.host.file_events import FileEvents
from aliquot.sandbox import device_manager
from aliquot.sandbox.device_manager import DeviceManager
from tests.support.rig import call


@pytest.fixture
def folder(socket_folder, monkeypatch):
    """The folder of the sockets. Nothing that uses it polls or times out."""
    monkeypatch.setattr(plugin, "_LONGEST_PAUSE_SECONDS", 3600)
    monkeypatch.setattr(plugin, "_REGISTER_SECONDS", 3600)
    monkeypatch.setattr(device_manager, "_CONNECT_SECONDS", 3600)
    return socket_folder


async def allocatable_after_each_start(folder, kubelet_class, starts):
    changed, seen = asyncio.Event(), []
    kubelet, ours = kubelet_class(folder, changed.set), plugin.Plugin("aliquot.io/slot", folder, None, lambda: None)
    ours.offer({"share-0": True})
    with FileEvents() as events:
        events.on_entries_changed(folder, ours.sockets_changed)
        jobs = [asyncio.create_task(job) for job in (events.run(), ours.run())]
        for _ in range(starts):
            await kubelet.start()
            while not any(kubelet.allocatable().values()):
                changed.clear()
                await changed.wait()
            seen.append(kubelet.allocatable())
            await kubelet.stop()
        for job in jobs:
            job.cancel()
        await asyncio.wait(jobs)
    return seen


def test_a_plugin_that_never_polls_is_registered_after_each_restart(folder):
    assert call(allocatable_after_each_start(folder, DeviceManager, 20)) == [{"aliquot.io/slot": 1}] * 20


def test_a_registration_starts_again_if_the_kubelet_deletes_the_socket_that_it_names(folder):
    """A call that is on its way when the kubelet starts reaches it after it has deleted the plugins' sockets."""
    requests = []

    class Deleting(DeviceManager):
        async def _register(self, request):
            requests.append(request)
            if len(requests) == 1:
                (folder / request.endpoint).unlink()
            return await super()._register(request)

    assert call(allocatable_after_each_start(folder, Deleting, 1)) == [{"aliquot.io/slot": 1}]
    assert len(requests) == 2
