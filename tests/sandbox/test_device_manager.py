import asyncio

import pytest

from aliquot.agent.kubelet import plugin_api as api
from aliquot.manifests.core.containers import Container
from aliquot.model.cards import APP
from aliquot.sandbox.device_manager import DeviceManager
from tests.support.rig import call

SLOT = "aliquot.io/slot"


async def allocate_from_a_plugin_that_never_answers(folder, interrupt):
    """The task that allocates, once it has ended. `interrupt` is given it, and the event that ends the stream."""
    changed, asked, stream_ends = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def options(_):
        return api.OPTIONS.reply()

    async def list_and_watch(_):
        yield api.LIST_AND_WATCH.reply(devices=[{"id": "share-0", "health": api.HEALTHY}])
        await stream_ends.wait()

    async def allocate(_):
        asked.set()
        await asyncio.Event().wait()

    manager = DeviceManager(folder, changed.set)
    await manager.start()
    handlers = {api.OPTIONS: options, api.LIST_AND_WATCH: list_and_watch, api.ALLOCATE: allocate}
    plugin = await api.serve(folder / "plugin.sock", handlers)
    try:
        request = api.REGISTER.request(version=api.VERSION, endpoint="plugin.sock", resource_name=SLOT)
        await api.call_once(folder / api.KUBELET_SOCKET, api.REGISTER, request, 60)
        while not manager.allocatable()[SLOT]:
            changed.clear()
            await changed.wait()
        task = asyncio.create_task(manager.allocate("uid", Container("main", APP, {SLOT: 1}, {}), ["uid"]))
        await asked.wait()
        interrupt(task, stream_ends)
        await asyncio.wait([task])
        return task
    finally:
        await plugin.stop(grace=None)
        await manager.stop()


def test_an_allocation_fails_if_its_plugin_goes_meanwhile(socket_folder):
    task = call(allocate_from_a_plugin_that_never_answers(socket_folder, lambda _, stream_ends: stream_ends.set()))
    assert not task.cancelled()  # which would end the stand-in kubelet of every node
    with pytest.raises(api.CallFailed, match=f"the device plugin of {SLOT} has disconnected"):
        task.result()


def test_an_allocation_can_be_cancelled(socket_folder):
    assert call(allocate_from_a_plugin_that_never_answers(socket_folder, lambda task, _: task.cancel())).cancelled()
