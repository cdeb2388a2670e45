"""Time limits, against a server that never answers or has nothing to tell."""

import asyncio
import socket

import pytest
from aiohttp import web

from aliquot.kube import watch
from aliquot.kube.api import NO_ANSWER, ApiError, connect
from aliquot.kube.credentials import Target
from tests.support.builders.kubeconfig import write_kubeconfig


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@pytest.fixture
def silent(tmp_path, listener):
    server = f"http://127.0.0.1:{listener.getsockname()[1]}"
    return Target(write_kubeconfig(tmp_path, {"user": {"token": "t"}}, server=server))


def test_a_request_gives_up_in_time(silent):
    async def request_version():
        async with connect(silent) as api:
            await api.get("/version", seconds=0.1)

    with pytest.raises(ApiError, match="no answer in time") as caught:
        asyncio.run(request_version())
    assert caught.value.status == NO_ANSWER


def test_a_cancellation_is_not_lost_when_the_time_runs_out_with_it(silent, listener):
    """Both come due together after a stall. A task that ran on would stay the leader for ever."""

    async def request_version():
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        async with connect(silent) as api:
            request = asyncio.create_task(api.get("/version", seconds=600))
            connection, _ = await loop.sock_accept(listener)
            with connection:
                await loop.sock_recv(connection, 1)
                loop.call_later(300, request.cancel)
                loop.time = lambda clock=loop.time: clock() + 900  # the stall
                await asyncio.wait([request])
            return request.cancelled()

    assert asyncio.run(request_version())


def test_a_quiet_watch_is_renewed_with_no_warning_and_no_pause(silent, listener, monkeypatch, caplog):
    """The API server sends no bookmark for a kind that nothing changes, unless etcd reports its progress."""
    monkeypatch.setattr(watch, "_SILENT_SECONDS", 1)
    monkeypatch.setattr(watch.random, "uniform", lambda *_: pytest.fail("it backed off"))
    versions = asyncio.Queue()

    async def answer(request):
        if "watch" not in request.query:
            return web.json_response({"metadata": {"resourceVersion": "7"}, "items": []})
        await web.StreamResponse().prepare(request)
        versions.put_nowait(request.query["resourceVersion"])
        return await asyncio.Future()

    async def follow():
        runner = web.ServerRunner(web.Server(answer, handler_cancellation=True))
        await runner.setup()
        await web.SockSite(runner, listener).start()
        async with connect(silent) as api, asyncio.timeout(30):
            following = asyncio.create_task(watch.Reflector(api, watch.NODES, print, print).run())
            asked = [await versions.get(), await versions.get()]
            following.cancel()
        await runner.cleanup()
        return asked

    assert asyncio.run(follow()) == ["7", "7"]
    assert "watch interrupted" not in caplog.messages
