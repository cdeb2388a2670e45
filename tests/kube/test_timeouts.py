"""A request's time limit, against a server that never answers."""

import asyncio
import json
import socket
import time

import pytest

from aliquot.kube.api import NO_ANSWER, ApiError, connect
from aliquot.kube.credentials import Target


@pytest.fixture
def silent(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.getsockname()[1]}"}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "c",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        yield Target(str(tmp_path / "kubeconfig"))


def test_a_request_gives_up_in_time(silent):
    async def ask():
        async with connect(silent) as api:
            await api.get("/version", seconds=0.1)

    with pytest.raises(ApiError, match="no answer in time") as caught:
        asyncio.run(ask())
    assert caught.value.status == NO_ANSWER


def test_a_cancellation_is_not_lost_when_the_time_runs_out_with_it(silent):
    """Both come due together after a stall. A task that ran on would keep its term, and the Lease, for ever."""

    async def ask():
        async with connect(silent) as api:
            request = asyncio.create_task(api.get("/version", seconds=1))
            await asyncio.sleep(0.2)
            asyncio.get_running_loop().call_later(0.1, request.cancel)
            time.sleep(1)  # noqa: ASYNC251
            await asyncio.wait([request])
            return request.cancelled()

    assert asyncio.run(ask())
