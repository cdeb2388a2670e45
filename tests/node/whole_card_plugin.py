"""Stands in for NVIDIA's device plugin, in a pod of Aliquot's image: each device's ID is a UUID from the arguments."""

import asyncio
import sys
from pathlib import Path

from aliquot.agent.kubelet import plugin_api as api

FOLDER = Path("/var/lib/kubelet/device-plugins")
GPU = "nvidia.com/gpu"


async def options(_):
    return api.OPTIONS.reply()


async def devices(_):
    yield api.LIST_AND_WATCH.reply(devices=[{"id": uuid, "health": api.HEALTHY} for uuid in sys.argv[1:]])
    await asyncio.Event().wait()


async def allocate(request):
    given = [{"cdi_devices": [{"name": f"{GPU}={uuid}"} for uuid in each.ids]} for each in request.containers]
    return api.ALLOCATE.reply(containers=given)


async def main():
    handlers = {api.OPTIONS: options, api.LIST_AND_WATCH: devices, api.ALLOCATE: allocate}
    server = await api.serve(FOLDER / "whole-cards.sock", handlers)
    request = api.REGISTER.request(version=api.VERSION, endpoint="whole-cards.sock", resource_name=GPU)
    await api.call_once(FOLDER / api.KUBELET_SOCKET, api.REGISTER, request, 120)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(main())
