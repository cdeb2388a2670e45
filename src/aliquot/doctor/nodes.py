"""Checks of the GPU nodes."""

import re
from collections.abc import Iterator

from aliquot.doctor.findings import Finding, failed, listed, ok, warning
from aliquot.doctor.survey import AGENT_LABEL, Pod, Survey, release
from aliquot.manifests import hami_records, lupine, native, nvidia
from aliquot.manifests.values import Malformed

# The first release with CDI, and the first that has it on by default.
_RUNTIMES = {"containerd": ((1, 7), (2, 0)), "cri-o": ((1, 24), (1, 24))}
_RIVAL_PLUGIN = re.compile(r"(nvidia|hami|vgpu).*device-plugin")
_RIVAL_SCHEDULERS = {"hami-scheduler": re.compile(r".*hami-scheduler"), "kai-scheduler": re.compile(r"kai-scheduler")}


def agents(survey: Survey) -> Iterator[Finding]:
    nodes = survey.agent_nodes
    # A remote server's cards are published, and offered to no kubelet.
    local = {name: node for name, node in nodes.items() if lupine.SERVER_LABEL not in node.metadata.labels}
    silent = {name for name, node in local.items() if not node.offers(native.SLOT)}
    silent |= {name for name, node in nodes.items() if native.CARDS not in node.metadata.annotations}
    silent |= {pod.spec.node_name for pod in survey.own("agent") if pod.spec.node_name and not pod.is_ready}
    others = sum(node.offers(nvidia.GPU) for node in survey.nodes if node.metadata.name not in nodes)
    if silent:
        yield failed(f"the agent is not ready, or offers no card, on {listed(silent)}; read its pod's events and log")
    elif not nodes:
        yield warning(f"no node has the label {AGENT_LABEL}=true, so no pod can get part of a card")
    else:
        yield ok(f"nodes with the agent: {len(nodes)}; with another GPU plugin: {others}")


def runtimes(survey: Survey) -> Iterator[Finding]:
    named: dict[str, list[str]] = {}
    for name, node in survey.agent_nodes.items():
        named.setdefault(node.status.node_info.container_runtime_version, []).append(name)
    for runtime, names in sorted(named.items()):
        known, version = _RUNTIMES.get(runtime.partition(":")[0]), release(runtime)
        where = f"{runtime or 'the runtime'} on {listed(names)}"
        if known is None or version is None:
            yield warning(f"{where} is not known; it must support CDI")
        elif version < known[0]:
            yield failed(f"{where} has no CDI; it needs release {known[0][0]}.{known[0][1]} or later")
        elif version < known[1]:
            yield warning(f"{where} needs enable_cdi = true, which cannot be seen from here")
        else:
            yield ok(f"{where} has CDI")


def cdi(survey: Survey) -> Iterator[Finding]:
    """The agent publishes a card that NVIDIA's spec lacks as unhealthy."""
    findings, total = [], 0
    for name, node in sorted(survey.agent_nodes.items()):
        try:
            cards = native.read_cards(text) if (text := node.metadata.annotations.get(native.CARDS)) else ()
        except Malformed as error:
            findings.append(failed(f"{name}: {error}"))
            continue
        total += sum(not card.parent for card in cards)
        out = [card.uuid or "" for card in cards if not card.healthy]
        if out and len(out) == len(cards):
            findings.append(failed(f"no card of {name} is in service; most likely it needs `nvidia-ctk cdi generate`"))
        elif out:
            findings.append(warning(f"{name}: {listed(out)} has a fault or no CDI device; the agent's log says which"))
    stuck = [pod.key for pod in survey.pods if "CDI" in pod.waits_for and pod.spec.node_name in survey.agent_nodes]
    if stuck:
        findings.append(failed(f"containers wait for a CDI device: {listed(stuck)}"))
    yield from findings or [ok(f"cards in service, each with its CDI device: {total}")] * bool(total)


def rivals(survey: Survey) -> Iterator[Finding]:
    findings, nodes = [], survey.agent_nodes
    if plugins := [
        f"{p.key} on {p.spec.node_name}" for p in survey.pods if p.spec.node_name in nodes and _is_plugin(p)
    ]:
        findings.append(failed(f"another plugin competes with the agent for {nvidia.GPU}: {listed(plugins)}"))
    schedulers = (container for pod in survey.own("scheduler") for container in pod.spec.containers)
    flags = {flag for container in schedulers for flag in container.args}
    running = {
        name: [pod.key for pod in survey.pods if pattern.match(pod.metadata.name) and pod.status.phase == "Running"]
        for name, pattern in _RIVAL_SCHEDULERS.items()
    }
    for name, keys in running.items():
        if keys and f"--scheduler-name={name}" in flags:
            findings.append(failed(f"Aliquot has taken over {name}, which still runs as {listed(keys)}; stop it"))
    stale = [name for name, node in nodes.items() if hami_records.REGISTER in node.metadata.annotations]
    if stale and running["hami-scheduler"]:
        findings.append(failed(f"HAMi can still place pods on {listed(stale)}; remove {hami_records.REGISTER} there"))
    yield from findings or [ok("no other plugin or scheduler competes with Aliquot")]


def _is_plugin(pod: Pod) -> bool:
    """Others of the same chart, such as feature discovery, have a like name but no way to the kubelet."""
    reaches_kubelet = any(volume.host_path.path.rstrip("/").endswith("/device-plugins") for volume in pod.spec.volumes)
    return reaches_kubelet and _RIVAL_PLUGIN.search(pod.metadata.name) is not None
