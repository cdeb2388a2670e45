"""Where the API server is and how to sign in. `kubernetes_asyncio` reads kubeconfigs and runs their plugins."""

import os
import ssl
import time
from collections.abc import Awaitable, Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from aliquot.kube.client_config import Configuration, load_incluster_config
from aliquot.kube.kubeconfig import Headers, Kubeconfig, existing
from aliquot.kube.proxies import proxy_for
from aliquot.model.errors import InputError

_RELOAD_SECONDS = 60

_Load = Callable[[Configuration], Awaitable[Headers]]


class Target(NamedTuple):
    """The user's choice of cluster."""

    kubeconfig: str | None = None
    context: str | None = None


def in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


class Credentials:
    def __init__(self, source: str, load: _Load) -> None:
        self._source = source
        self._load = load
        self._fresh_until = 0.0
        self._tls_files: object = None
        self.server = ""
        self.server_name: str | None = None
        self.proxy: str | None = None
        self.authorization: str | None = None
        self.impersonation: Headers = []
        self.tls: ssl.SSLContext | bool = True

    @classmethod
    async def find(cls, target: Target) -> Self:
        """As kubectl does: the flag, KUBECONFIG, ~/.kube/config, and last the pod's service account."""
        named = target.kubeconfig or os.environ.get("KUBECONFIG")
        paths = named or "~/.kube/config"
        if existing(paths):
            credentials = cls(paths, _kubeconfig_loader(paths, target.context))
        elif named:
            raise InputError(f"{named}: no such kubeconfig file")
        elif in_cluster() and not target.context:
            credentials = cls("the pod's service account", _load_service_account)
        else:
            raise InputError("no cluster is configured: pass --kubeconfig, or set KUBECONFIG")
        await credentials.refresh()
        return credentials

    def expire(self) -> None:
        self._fresh_until = 0.0

    async def refresh(self) -> None:
        """Tokens and certificates rotate, so they are read again every so often."""
        if time.monotonic() < self._fresh_until:
            return
        self._fresh_until = time.monotonic() + _RELOAD_SECONDS
        settings = Configuration()
        settings.host = ""
        try:
            self.impersonation = await self._load(settings)
            paths = (settings.ssl_ca_cert, settings.cert_file, settings.key_file)
            tls_files = [path and Path(path).read_bytes() for path in paths]  # noqa: ASYNC240
            if tls_files != self._tls_files:  # a new context would also mean new connections
                self.tls, self._tls_files = _tls_context(settings), tls_files
        except Exception as error:  # the library lets whatever a bad file causes escape
            raise InputError(f"{self._source}: cannot load credentials: {' '.join(str(error).split())}") from None
        if not settings.host:
            raise InputError(f"{self._source}: the cluster has no server")
        self.server = (settings.host if "://" in settings.host else f"https://{settings.host}").rstrip("/")
        self.server_name = settings.tls_server_name
        self.proxy = proxy_for(self.server, settings.proxy)
        self.authorization = (settings.api_key.get("BearerToken") or "").strip() or None


def _kubeconfig_loader(paths: str, context: str | None) -> _Load:
    # Read once: a `kubectl config use-context` must not move a running process to another cluster.
    read = cache(lambda: Kubeconfig(paths, context))
    return lambda settings: read().load(settings)


async def _load_service_account(settings: Configuration) -> Headers:
    load_incluster_config(settings, try_refresh_token=False)
    return []


def _tls_context(settings: Configuration) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    # Python 3.13 turned this on, and many clusters' older CAs fail it though kubectl accepts them.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if settings.cert_file:
        context.load_cert_chain(settings.cert_file, settings.key_file)
    if not settings.verify_ssl:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
