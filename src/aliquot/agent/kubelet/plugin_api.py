"""The kubelet's device-plugin API, v1beta1: the messages and calls that Aliquot uses, at either end of the socket.

Field numbers and method paths are the wire format, and must stay as the kubelet has them.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from aliquot.kube.protobuf import Schema, message_classes

# gRPC reads these as it loads. Its fork handlers are for children that go on using it, and ours only exec.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

import grpc

VERSION = "v1beta1"
KUBELET_SOCKET = "kubelet.sock"
HEALTHY = "Healthy"
UNHEALTHY = "Unhealthy"

Message = Any  # the classes are made at run time

_MESSAGES: Schema = {
    "Empty": {},
    "DevicePluginOptions": {"pre_start_required": (1, "bool")},
    "RegisterRequest": {
        "version": (1, "string"),
        "endpoint": (2, "string"),
        "resource_name": (3, "string"),
        "options": (4, "DevicePluginOptions"),
    },
    "Device": {"id": (1, "string"), "health": (2, "string")},
    "DeviceList": {"devices": (1, "[Device]")},
    "DeviceIds": {"ids": (1, "[string]")},
    "AllocateRequest": {"containers": (1, "[DeviceIds]")},
    "Variable": {"name": (1, "string"), "value": (2, "string")},  # on the wire, a map is a list of such pairs
    "CdiDevice": {"name": (1, "string")},
    "Mount": {"container_path": (1, "string"), "host_path": (2, "string"), "read_only": (3, "bool")},
    "Allocation": {"envs": (1, "[Variable]"), "mounts": (2, "[Mount]"), "cdi_devices": (5, "[CdiDevice]")},
    "AllocateResponse": {"containers": (1, "[Allocation]")},
}

_CLASSES = message_classes(_MESSAGES)
Empty = _CLASSES["Empty"]
Allocation = _CLASSES["Allocation"]


class Call(NamedTuple):
    service: str
    name: str
    request: Any
    reply: Any
    streams: bool = False
    package: str = VERSION

    def on(self, channel: grpc.aio.Channel) -> Any:
        """The client's function for this call."""
        make = channel.unary_stream if self.streams else channel.unary_unary
        path = f"/{self.package}.{self.service}/{self.name}"
        return make(path, self.request.SerializeToString, self.reply.FromString)


REGISTER = Call("Registration", "Register", _CLASSES["RegisterRequest"], Empty)
OPTIONS = Call("DevicePlugin", "GetDevicePluginOptions", Empty, _CLASSES["DevicePluginOptions"])
LIST_AND_WATCH = Call("DevicePlugin", "ListAndWatch", Empty, _CLASSES["DeviceList"], streams=True)
ALLOCATE = Call("DevicePlugin", "Allocate", _CLASSES["AllocateRequest"], _CLASSES["AllocateResponse"])
PRE_START = Call("DevicePlugin", "PreStartContainer", _CLASSES["DeviceIds"], Empty)


class CallFailed(Exception):
    """What a handler raises to answer with an error."""


def channel_to(socket: Path) -> grpc.aio.Channel:
    # A shared connection pool would carry the back-off from a socket's last life into its next. Go's server wants
    # an authority that is a host name, which a path is not.
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.default_authority", "localhost")]
    return grpc.aio.insecure_channel(f"unix:{socket}", [*options, ("grpc.enable_http_proxy", 0)])


async def serve(socket: Path, handlers: Mapping[Call, Callable[[Message], Any]]) -> grpc.aio.Server:
    """Each handler takes the request. It is a coroutine function, or for a call that streams, an async generator."""
    server = grpc.aio.server()
    for call, handler in handlers.items():
        methods = {call.name: _method(call, handler)}
        service = grpc.method_handlers_generic_handler(f"{call.package}.{call.service}", methods)
        server.add_generic_rpc_handlers([service])
    try:
        server.add_insecure_port(f"unix:{socket}")
    except RuntimeError:
        raise OSError(f"cannot listen on {socket}") from None
    await server.start()
    return server


def _method(call: Call, handler: Callable[[Message], Any]) -> Any:
    async def answer(request: Message, context: Any) -> Message:
        try:
            return await handler(request)
        except CallFailed as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    async def stream(request: Message, context: Any) -> None:
        async for reply in handler(request):
            await context.write(reply)

    codecs = call.request.FromString, call.reply.SerializeToString
    if call.streams:
        return grpc.unary_stream_rpc_method_handler(stream, *codecs)
    return grpc.unary_unary_rpc_method_handler(answer, *codecs)


async def call_once(socket: Path, call: Call, request: Message, seconds: float) -> Message:
    async with channel_to(socket) as channel:
        return await ask(channel, call, request, seconds)


async def ask(channel: grpc.aio.Channel, call: Call, request: Message, seconds: float | None) -> Message:
    try:
        return await call.on(channel)(request, timeout=seconds)
    except grpc.aio.AioRpcError as error:
        raise CallFailed(error.details() or error.code().name) from None
