"""Retry-After, against a server that gives set replies."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager
from email.utils import formatdate

import pytest
from aiohttp import web

from aliquot.kube import writes
from aliquot.kube.api import ApiError, connect
from aliquot.kube.credentials import Target
from aliquot.kube.retry_after import RetryAfter
from tests.support.builders.kubeconfig import write_kubeconfig

POD = writes.PodVersion("default", "p", "uid", "7")
BUDGET = {"message": "Cannot evict pod", "details": {"causes": [{"reason": "DisruptionBudget"}]}}


def busy(seconds, status=429):
    return web.Response(status=status, text="Too many requests", headers={"Retry-After": str(seconds)})


@pytest.fixture
def serving(tmp_path):
    @asynccontextmanager
    async def serve(*replies):
        """Yields a client, and the time and the query of each request. After `replies`, all succeed."""
        left, seen = list(replies), []

        async def answer(request):
            seen.append((time.monotonic(), dict(request.query)))
            return left.pop(0) if left else web.json_response({})

        listener = socket.create_server(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{listener.getsockname()[1]}"
        kubeconfig = write_kubeconfig(tmp_path, {"user": {"token": "t"}}, server=server)
        runner = web.ServerRunner(web.Server(answer))
        await runner.setup()
        await web.SockSite(runner, listener).start()
        try:
            async with connect(Target(kubeconfig)) as api:
                yield api, seen
        finally:
            await runner.cleanup()

    return serve


def outcome(serving, replies, *calls):
    """The error of each call, or None, and the requests that the server saw."""

    async def run():
        async with serving(*replies) as (api, seen):
            errors = []
            for call in calls:
                try:
                    await call(api)
                    errors.append(None)
                except ApiError as error:
                    errors.append(error)
            return errors, seen

    return asyncio.run(run())


def bind(api):
    return writes.bind(api, POD, "a", {})


def evict(api):
    return writes.evict(api, POD, dry_run=False)


async def stream(api):
    assert [chunk async for chunk in api.stream("/pods", {}, silent_seconds=5)] == [b"{}"]


def test_a_binding_is_sent_again_after_the_pause_and_may_land_no_later_than_the_first(serving):
    errors, ((first, before), (second, after)) = outcome(serving, [busy(1)], bind)
    assert errors == [None] and second - first >= 1
    assert before["timeout"] == "5s"
    assert float(after["timeout"].removesuffix("s")) <= 4


def test_a_pause_that_is_too_long_fails_the_request_and_holds_back_only_its_like(serving):
    errors, seen = outcome(serving, [busy(20)], bind, bind, evict)
    assert len(seen) == 2 and errors[2] is None
    assert all(error.is_definite and not error.is_refusal for error in errors[:2])


def test_a_budgets_refusal_is_no_throttling(serving):
    refusal = web.json_response(BUDGET, status=429, headers={"Retry-After": "1"})
    (error, later), seen = outcome(serving, [refusal], evict, evict)
    assert error.is_refusal and later is None and len(seen) == 2


def test_after_a_server_error_a_read_is_sent_again_and_a_write_is_not(serving):
    assert outcome(serving, [busy(0, 503)], stream)[0] == [None]
    (error,), seen = outcome(serving, [busy(0, 504)], bind)
    assert not error.is_definite and len(seen) == 1


def test_a_server_that_stays_busy_is_asked_ten_times(serving):
    (error,), seen = outcome(serving, [busy(0) for _ in range(20)], lambda api: api.get("/version"))
    assert (error.status, len(seen)) == (429, 10)


@pytest.mark.parametrize(
    ("header", "seconds"), [("3", 3), ("9" * 400, 30), ("date", 10), ("", None), ("-1", None), ("nan", None)]
)
def test_the_header_is_read_and_bounded(header, seconds):
    pauses = RetryAfter()
    header = formatdate(time.time() + 10, usegmt=True) if header == "date" else header
    assert pauses.note("GET", "/a", header) is (seconds is not None)
    assert pauses.seconds_left("GET", "/a") == pytest.approx(seconds or 0, abs=2)
