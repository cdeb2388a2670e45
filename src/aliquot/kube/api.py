"""Sends requests to the API server, and returns the replies as raw bytes."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import aiohttp
import msgspec

from aliquot.kube.credentials import Credentials, Target
from aliquot.kube.proxies import proxy_name
from aliquot.kube.retry_after import LONGEST_SECONDS, RetryAfter
from aliquot.model.errors import AliquotError, InputError

NO_ANSWER = 0
JSON = "application/json"
PROTOBUF = "application/vnd.kubernetes.protobuf"
_CONNECT_SECONDS = 10
_FIRST_CONTACT_SECONDS = 10
_TOO_MANY_REQUESTS = 429
_MOST_TRIES = 10
_LONGEST_WRITE_DELAY = 4.0  # after this, its caller should decide again whether it is still wanted

Params = Mapping[str, str]


class ApiError(AliquotError):
    """A failed request. `status` is the HTTP status, or NO_ANSWER."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_definite(self) -> bool:
        """Whether the request certainly changed nothing. After a timeout or a server error it may have."""
        return 400 <= self.status < 500 and self.status != 408

    @property
    def is_refusal(self) -> bool:
        """Whether the server considered the request, and refused it."""
        return self.is_definite and not isinstance(self, Throttled)

    @property
    def is_outdated(self) -> bool:
        """Whether the object is gone, or is no longer as the request supposed."""
        return self.status in (404, 409)

    @property
    def is_passing(self) -> bool:
        """Whether the server answered, but is overloaded or failing, so that a retry may succeed."""
        return self.status == _TOO_MANY_REQUESTS or self.status >= 500


class Throttled(ApiError):
    """The server was too busy for a request, which says nothing of whether it would have been accepted."""

    def __init__(self, message: str) -> None:
        super().__init__(_TOO_MANY_REQUESTS, message)


class _TryAgain(Exception):
    """A request changed nothing, and its reply had a Retry-After."""

    def __init__(self, error: ApiError) -> None:
        self.error = error


class Silence(ApiError):
    """A streamed reply began, and then nothing more came in time."""


class _Reply(NamedTuple):
    response: aiohttp.ClientResponse
    body: bytes


class Api:
    """A client for one API server. Every failure is raised as an ApiError."""

    def __init__(self, credentials: Credentials, session: aiohttp.ClientSession) -> None:
        self._credentials = credentials
        self._session = session
        self._retry_after = RetryAfter()

    @property
    def server(self) -> str:
        return self._credentials.server

    async def get(self, path: str, params: Params | None = None, *, seconds: float = 60) -> bytes:
        return await self.request("GET", path, params=params, seconds=seconds)

    async def check_access(self, path: str, params: Params | None = None) -> None:
        """Fail at start-up on a wrong address or missing permission. A busy server is not an error."""
        try:
            await self.get(path, params, seconds=_FIRST_CONTACT_SECONDS)
        except ApiError as error:
            if not error.is_passing:
                raise

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: Params | None = None,
        seconds: float = 30,
        media_type: str = JSON,
        lands_within: int | None = None,
    ) -> bytes:
        """Send one request. A PATCH is a strategic merge patch for core objects, and a merge patch for others.

        `lands_within` has the server abandon the request so many seconds after this call, however often it is sent.
        """
        reply = await self._open(method, path, body, params, media_type, seconds=seconds, lands_within=lands_within)
        return reply.body

    async def stream(
        self, path: str, params: Params, *, silent_seconds: float, media_type: str = JSON
    ) -> AsyncGenerator[bytes, None]:
        """Yield a long reply in the chunks in which it arrives."""
        reply = await self._open("GET", path, None, params, media_type, silent_seconds=silent_seconds)
        try:
            async with reply.response as response:
                async for chunk in response.content.iter_any():
                    yield chunk
        except aiohttp.ServerTimeoutError:
            raise Silence(NO_ANSWER, f"GET {path}: no answer in time") from None
        except (aiohttp.ClientError, OSError) as error:
            raise self._unreachable(error) from None

    async def _open(
        self,
        method: str,
        path: str,
        body: object,
        params: Params | None,
        media_type: str,
        *,
        seconds: float | None = None,
        silent_seconds: float | None = None,
        lands_within: int | None = None,
    ) -> _Reply:
        """Send a request no sooner than Retry-After allows, and again if the server asks for that and there is time."""
        started = time.monotonic()
        patience = LONGEST_SECONDS if seconds is None else seconds / 2
        if method != "GET":
            patience = min(patience, _LONGEST_WRITE_DELAY, (lands_within or math.inf) / 2)
        error: ApiError | None = None
        for _ in range(_MOST_TRIES):
            pause = self._retry_after.seconds_left(method, path)
            if 0 < pause <= patience - (time.monotonic() - started):
                await asyncio.sleep(pause)
            elif pause:
                break
            waited = time.monotonic() - started if pause or error else 0.0
            if waited > patience:  # as after a stall
                break
            if lands_within is not None:
                params = {**(params or {}), "timeout": f"{lands_within - waited:.3g}s"}
            left = seconds and seconds - waited
            try:
                return await self._send(method, path, body, params, media_type, left, silent_seconds)
            except _TryAgain as again:
                error = again.error
        raise error or Throttled(f"{method} {path}: not sent, since the API server has asked for a pause")

    async def _send(
        self,
        method: str,
        path: str,
        body: object,
        params: Params | None,
        media_type: str,
        seconds: float | None,
        silent_seconds: float | None,
    ) -> _Reply:
        """With `silent_seconds`, the caller reads the body of a successful reply, and releases the response."""
        credentials = self._credentials
        try:
            await credentials.refresh()
        except InputError as error:
            raise ApiError(401, str(error)) from None
        patch = "strategic-merge-patch" if path.startswith("/api/") else "merge-patch"
        content_type = f"application/{patch}+json" if method == "PATCH" else media_type
        headers = {"User-Agent": "aliquot", "Content-Type": content_type, "Accept": media_type}
        if credentials.authorization:
            headers["Authorization"] = credentials.authorization
        try:
            # Not aiohttp's total limit, which swallows a cancellation that comes at the same moment.
            async with asyncio.timeout(seconds):
                response = await self._session.request(
                    method,
                    credentials.server + path,
                    data=body if body is None or isinstance(body, bytes) else msgspec.json.encode(body),
                    params=params,
                    headers=[*headers.items(), *credentials.impersonation],
                    timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=silent_seconds),
                    ssl=credentials.tls,
                    server_hostname=credentials.server_name,
                    proxy=credentials.proxy,
                    allow_redirects=False,
                )
                if response.status == 401:
                    credentials.expire()
                if response.status >= 300:
                    raise self._failure(method, path, response, await response.read())
                return _Reply(response, await response.read() if silent_seconds is None else b"")
        except (aiohttp.ClientError, OSError) as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: Exception) -> ApiError:
        credentials = self._credentials
        cause = "no answer in time" if isinstance(error, TimeoutError) else _cause(error)
        route = f" through the proxy {proxy_name(credentials.proxy)}" if credentials.proxy else ""
        return ApiError(NO_ANSWER, f"cannot reach the API server at {credentials.server}{route}: {cause}")

    def _failure(self, method: str, path: str, response: aiohttp.ClientResponse, reply: bytes) -> Exception:
        message = f"{method} {path}: {response.status} {_status_message(reply) or response.reason}"
        error = ApiError(response.status, message)
        if not error.is_passing or _is_refused_by_budget(reply):
            return error
        if response.status == _TOO_MANY_REQUESTS:
            error = Throttled(message)
        has_time = self._retry_after.note(method, path, response.headers.get("Retry-After", ""))
        return _TryAgain(error) if has_time and (error.is_definite or method == "GET") else error


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Api]:
    credentials = await Credentials.find(target)
    connector = aiohttp.TCPConnector(limit=0)
    no_cookies = aiohttp.DummyCookieJar()
    async with aiohttp.ClientSession(connector=connector, cookie_jar=no_cookies) as session:
        yield Api(credentials, session)


def pod_path(namespace: str, name: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods/{name}"


def _status_message(reply: bytes) -> str:
    try:
        status: Any = msgspec.json.decode(reply)
        return str(status["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return ""


def _is_refused_by_budget(reply: bytes) -> bool:
    """Whether a disruption budget refused an eviction. That has the status of throttling, and may have its header."""
    with suppress(msgspec.DecodeError, KeyError, TypeError):
        return any(cause["reason"] == "DisruptionBudget" for cause in msgspec.json.decode(reply)["details"]["causes"])
    return False


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError):
        refused = isinstance(error.os_error, ConnectionRefusedError)
        return "connection refused" if refused else str(error.os_error)
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"{error.status} {error.message}"
    return str(error) or type(error).__name__
