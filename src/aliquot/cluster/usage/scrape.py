"""Finds the agents and scrapes their usage metrics."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import aiohttp
import msgspec

from aliquot.cluster.messages.units import first_names
from aliquot.kube import watch
from aliquot.kube.api import Api, ApiError, pod_path
from aliquot.manifests.api.corev1 import ApiStruct, Object
from aliquot.manifests.dialects import native
from aliquot.model.nodes import Node

_LABELS = native.component_labels("agent,observer")
_AGENTS = watch.Collection(
    "/api/v1/pods?labelSelector=" + quote(",".join(f"{key} in ({names})" for key, names in _LABELS.items()), safe=""),
    "status.phase=Running",
)
_LOOPBACK = "127.0.0.1"
_MAX_CONCURRENT = 32
_TIMEOUT_SECONDS = 5
_MAX_PAGE_BYTES = 16 << 20
_FIELDS = {
    "aliquot_gpu_memory_used_bytes": "bytes",
    "aliquot_gpu_utilization_ratio": "busy",
    "aliquot_container_gpu_memory_used_bytes": "bytes",
    "aliquot_container_gpu_utilization_ratio": "busy",
    "aliquot_container_gpu_memory_borrowed_bytes": "borrowed_bytes",
    "aliquot_container_gpu_idle_seconds": "idle_seconds",
    "aliquot_container_gpu_memory_refusals_total": "refusals",
    "aliquot_container_gpu_memory_driver_refusals_total": "driver_refusals",
    "aliquot_container_gpu_memory_failed_waits_total": "failed_waits",
    "aliquot_container_gpu_memory_overruns_total": "overruns",
    "aliquot_container_gpu_borrower_stops_total": "stops",
}
# A general parser would cost the scheduler seconds a round on a large cluster.
_SAMPLE = re.compile(rf"\n({'|'.join(_FIELDS)})\{{(.*)\}} ([0-9]{{1,20}}(?:\.[0-9]+)?(?:e-[0-9]+|e\+[01][0-9])?)(?=\n)")
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


class Sample(msgspec.Struct, gc=False):
    bytes: float | None = None
    busy: float | None = None  # from 0 to 1
    idle_seconds: float | None = None  # 0 unless it is idle
    borrowed_bytes: float | None = None
    # Counts, over the pod's life.
    refusals: float = 0
    driver_refusals: float = 0
    failed_waits: float = 0
    overruns: float = 0
    stops: float = 0


# By the card's UUID, then by `namespace/pod` and container, both empty for the card itself.
NodeSamples = dict[str, dict[tuple[str, str], Sample]]
WHOLE = ("", "")


class AgentSamples(NamedTuple):
    by_node: Mapping[str, NodeSamples]
    failures: Mapping[str, str]  # by node

    @property
    def problem(self) -> str | None:
        if not self.failures:
            return None if self.by_node else "no Aliquot agent was found, so use is not measured"
        nodes = sorted(self.failures)
        return f"use is not known on {first_names(nodes, 1)}: {self.failures[nodes[0]]}"


class _Volume(ApiStruct):
    host_path: ApiStruct | None = None


class _Spec(ApiStruct):
    node_name: str = ""
    volumes: list[_Volume] = []  # noqa: RUF012


class _Status(ApiStruct):
    pod_ip: str = msgspec.field(default="", name="podIP")


class _AgentPod(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


async def read_agents(api: Api, nodes: Iterable[Node], *, through_api: bool, only_on: str = "") -> AgentSamples:
    """Scrape every agent, or that of one node. From outside the cluster, pods can be reached only `through_api`."""
    by_node: dict[str, NodeSamples] = {}

    def parse(node: str, page: str) -> None:
        by_node[node] = parse_page(page)

    return AgentSamples(by_node, await read_pages(api, nodes, parse, through_api=through_api, only_on=only_on))


async def read_pages(
    api: Api, nodes: Iterable[Node], use: Callable[[str, str], None], *, through_api: bool, only_on: str = ""
) -> dict[str, str]:
    """Call `use` with each agent's node and page of metrics. Returns why the others could not be read, by node."""
    failures: dict[str, str] = {}
    limiter = asyncio.Semaphore(_MAX_CONCURRENT)

    async def direct(address: str) -> bytes:
        async with session.get(f"http://{address}/metrics", allow_redirects=False) as reply:
            reply.raise_for_status()
            try:
                await reply.content.readexactly(_MAX_PAGE_BYTES + 1)
            except asyncio.IncompleteReadError as whole:
                return whole.partial
            raise aiohttp.ClientError(f"its page is larger than {_MAX_PAGE_BYTES >> 20} MiB")

    async def read(node: str, fetch: Callable[[str], Awaitable[bytes]], address: str) -> None:
        async with limiter:
            try:
                use(node, (await fetch(address)).decode(errors="replace"))
            except (ApiError, aiohttp.ClientError, OSError) as error:
                failures[node] = str(error) or "its agent did not answer in time"

    sources: dict[str, tuple[Callable[[str], Awaitable[bytes]], str]] = {}
    for pod in await _agent_pods(api, only_on):
        host = f"[{pod.status.pod_ip}]" if ":" in pod.status.pod_ip else pod.status.pod_ip
        proxied = pod_path(pod.metadata.namespace, f"{pod.metadata.name}:{native.AGENT_PORT}") + "/proxy/metrics"
        sources[pod.spec.node_name] = (
            (lambda path: api.get(path, seconds=_TIMEOUT_SECONDS), proxied)
            if through_api
            else (direct, f"{host}:{native.AGENT_PORT}")
        )
    # The sandbox's agents have no pods. A real cluster's labels must not point us at this machine's ports.
    if urlsplit(api.server).hostname == _LOOPBACK:
        for node in nodes:
            if re.fullmatch(r"[0-9]{1,5}", port := node.labels.get(native.SANDBOX_AGENT_PORT, "")):
                sources[node.name] = direct, f"{_LOOPBACK}:{port}"
    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS), auto_decompress=False
    ) as session:
        await asyncio.gather(*(read(node, *source) for node, source in sources.items()))
    return failures


def parse_page(page: str) -> NodeSamples:
    found: NodeSamples = {}
    for name, label_text, value in _SAMPLE.findall(f"\n{page}\n"):
        if name.endswith("_total") and not float(value):  # nearly all are, and reading labels takes most of the time
            continue
        labels = dict(_LABEL.findall(label_text))
        who = (f"{labels.get('namespace')}/{labels['pod']}", labels.get("container", "")) if "pod" in labels else WHOLE
        on_card = found.setdefault(labels.get("uuid", ""), {})
        setattr(on_card.setdefault(who, Sample()), _FIELDS[name], float(value))
    return found


async def _agent_pods(api: Api, only_on: str) -> list[_AgentPod]:
    """List the agents' pods. Anyone can copy their labels, but only a privileged user can mount a host path."""
    agents = watch.Collection(_AGENTS.path, _AGENTS.field_selector + (only_on and f",spec.nodeName={only_on}"))
    pods = (msgspec.json.decode(item, type=_AgentPod) for item in await watch.items(api, agents))
    return [pod for pod in pods if pod.status.pod_ip and any(volume.host_path for volume in pod.spec.volumes)]
