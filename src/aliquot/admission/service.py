"""The webhook's process: its endpoints, and its certificate, which may change while it runs."""

import asyncio
import logging
import ssl
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aiohttp import web

from aliquot.admission.cert_controller import CertController
from aliquot.admission.certificates import KeyPair
from aliquot.admission.queue_check import QueueCheck
from aliquot.admission.queue_watch import QueueWatch
from aliquot.admission.registration import NAME, ROUTE
from aliquot.admission.review import Request, Rules, answer, read_request
from aliquot.kube.api import Api, ApiError, connect
from aliquot.kube.credentials import Target
from aliquot.kube.serving import on_stop_signal, serving_app, until_one_ends, wait
from aliquot.manifests.api.values import Malformed
from aliquot.model.errors import AliquotError, InputError

log = logging.getLogger(__name__)

PORT = 9397
_REFRESH_SECONDS = 5.0
_RETRY_SECONDS = 0.5
_WATCH_LAG_SECONDS = 0.3
_MAX_BODY_BYTES = 8 << 20  # the API server takes a pod of 3 MiB at most

KeyPairSource = Callable[[], Awaitable[KeyPair]]


@dataclass(frozen=True, slots=True)
class Settings:
    target: Target
    rules: Rules
    certificate_folder: Path | None  # None: it makes its own
    namespace: str  # of the Secret that then holds it
    listen: tuple[str, int] | None
    requires_queue: bool = False


async def run_webhook(settings: Settings) -> None:
    stop = on_stop_signal()
    async with AsyncExitStack() as stack:
        source: KeyPairSource
        api: Api | None
        if settings.certificate_folder:
            source = partial(_read_pair, settings.certificate_folder)
            await source()  # if it is missing, that is the one error to report
            api = await _optional_api(stack, settings.target)
        else:
            api = await stack.enter_async_context(connect(settings.target))
            source = CertController(api, settings.namespace, NAME).reconcile
        queues = QueueWatch()
        watches = [queues.run(api)] if api else []
        await until_one_ends([stop.wait(), _serve(settings, source, queues, stop), *watches])
    log.info("stopped")


async def _optional_api(stack: AsyncExitStack, target: Target) -> Api | None:
    """Connect to the cluster. A kubeconfig or a context that is named must work; otherwise there need be none."""
    try:
        return await stack.enter_async_context(connect(target))
    except InputError as error:
        if target.kubeconfig or target.context:
            raise
        log.warning("queues are not checked", extra={"error": str(error)})
        return None


async def _serve(settings: Settings, source: KeyPairSource, queues: QueueWatch, stop: asyncio.Event) -> None:
    pair = await _first_pair(source)
    current = _context(pair)
    listening = _context(pair)
    # Each new connection takes the latest certificate.
    listening.sni_callback = lambda connection, _name, _context: setattr(connection, "context", current)
    app = web.Application(client_max_size=_MAX_BODY_BYTES)
    review = partial(_review, settings, queues)
    app.add_routes([web.post(ROUTE, review), web.get("/healthz", _ok), web.get("/readyz", _ok)])
    async with serving_app(app, settings.listen, PORT, listening) as address:
        log.info("started", extra={"address": address})
        while not stop.is_set():
            await wait(stop, _REFRESH_SECONDS)
            try:
                if (latest := await source()) != pair:
                    current, pair = _context(latest), latest
                    log.info("certificate changed")
            except AliquotError as error:
                log.warning("keeping the old certificate", extra={"error": str(error)})


async def _first_pair(source: KeyPairSource) -> KeyPair:
    """Wait for a certificate, since Helm makes the registration last and replicas start together.

    Any other error, such as a wrong role or address, is raised at once.
    """
    last_error = ""
    while True:
        try:
            return await source()
        except ApiError as error:
            if not error.is_outdated and not error.is_passing:
                raise
            if last_error != (last_error := str(error)):
                log.warning("waiting for a certificate", extra={"error": last_error})
            await asyncio.sleep(_RETRY_SECONDS)


async def _read_pair(folder: Path) -> KeyPair:
    try:
        return KeyPair((folder / "tls.crt").read_bytes(), (folder / "tls.key").read_bytes())
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None


def _context(pair: KeyPair) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with tempfile.NamedTemporaryFile() as file:  # OpenSSL reads only files
        file.write(pair.key + b"\n" + pair.certificate)
        file.flush()
        try:
            context.load_cert_chain(file.name, password="")
        except ssl.SSLError:
            raise InputError(
                "tls.crt and tls.key must be a certificate and its key, in PEM, with no password"
            ) from None
    return context


async def _review(settings: Settings, queues: QueueWatch, call: web.Request) -> web.Response:
    body = await call.read()
    try:
        refusal = await _queue_refusal(settings, queues, read_request(body)) if queues.is_synced else None
        return web.Response(body=answer(body, settings.rules, refusal), content_type="application/json")
    except Malformed as error:
        return web.Response(status=400, text=f"{error}\n")


async def _queue_refusal(settings: Settings, queues: QueueWatch, request: Request) -> str | None:
    """Check twice before refusing, since one `kubectl apply` may change a Queue or a namespace and then add a pod."""
    check = QueueCheck(settings.rules, queues.listers, requires_queue=settings.requires_queue)
    if check.refusal(request) is None:
        return None
    await asyncio.sleep(_WATCH_LAG_SECONDS)
    if refusal := check.refusal(request):
        log.info("rejected", extra={"kind": request.kind.kind, "namespace": request.namespace, "error": refusal})
    return refusal


async def _ok(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")
