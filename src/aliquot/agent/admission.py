"""Tracks the node's pods, admits those whose grant fits, and writes and removes their containers' files."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

from aliquot.agent import grant_check
from aliquot.agent.containers.cdi import Specs
from aliquot.agent.containers.container_edits import cuda_names, shim_edits
from aliquot.agent.containers.running_containers import Account, FixedGrant, GpuContainer, RunningContainers
from aliquot.agent.containers.store import AdmittedGrant, Store
from aliquot.agent.grant_check import Cards, Cause, Loads, NotStarted
from aliquot.agent.host.cgroups import Origin
from aliquot.agent.kubelet.checkpoint import Entry
from aliquot.agent.pods import NodePod
from aliquot.manifests.dialects import native
from aliquot.model.cards import MILLION, WHOLE_CARD, CardUse, card_cost, peak
from aliquot.model.errors import AliquotError

log = logging.getLogger(__name__)


class PodAdmission:
    """The node's pods and their admitted grants. `changed` is called whenever either changes."""

    def __init__(self, store: Store, specs: Specs, changed: Callable[[], None]) -> None:
        self.cards: Cards = {}  # what a grant may name: a card in MIG mode is here as its instances
        self.is_server = False
        self.pods: dict[str, NodePod] = {}  # by UID; a terminating pod is here, and a finished one is not
        self.admitted = store.admitted_grants()
        self._store = store
        self._specs = specs
        self._changed = changed
        self._report_only: Collection[str] = ()
        self._is_clean = False  # no files of finished pods are left

    def pod_changed(self, pod: NodePod) -> None:
        if pod.finished:
            self.pod_gone(pod.uid)
        elif self.pods.get(pod.uid) != pod:
            self.pods[pod.uid] = pod
            self._changed()

    def pod_gone(self, uid: str) -> None:
        self.pods.pop(uid, None)
        if self.admitted.pop(uid, None):
            self._is_clean = False
        self._changed()

    def set_report_only(self, namespaces: Collection[str]) -> None:
        """Set the namespaces whose limits are only reported. Running containers follow at once."""
        switched = set(namespaces) ^ set(self._report_only)
        self._report_only = namespaces
        for pod, grant in self._admitted_pods():
            if pod.namespace not in switched:
                continue
            for container in pod.containers:
                if self._store.files(pod.uid, container.name).policy.exists():
                    try:
                        self._write_files(pod, container.name, grant, starting=False)
                    except (OSError, AliquotError) as error:
                        log.error("cannot switch enforcement", extra={"pod": pod.key, "error": str(error)})
        self._changed()

    def adopt_started(self, entries: Sequence[Entry]) -> None:
        """Admit, unchecked, the pods that already run: another plugin started them, or their record is lost."""
        for pod in self.pods.values():
            if pod.counted and pod.uid not in self.admitted:
                card_uses = [use for use in self._requested_uses(pod, entries) if use.uuid in self.cards]
                if any(use.container in pod.ids if use.container else pod.ids for use in card_uses):
                    try:
                        self._admit(pod, grant_check.on_named_cards(self.cards, card_uses, {}))
                    except (OSError, NotStarted) as error:
                        log.warning("cannot count a running pod", extra={"pod": pod.key, "error": str(error)})

    def prepare(self, pod: NodePod, container: str, entries: Sequence[Entry], *, starting: bool) -> None:
        """Check the container's grant, and write what lets the runtime create it. Raises NotStarted."""
        tokens = [e.token for e in entries if e.token and (e.pod_uid, e.container) == (pod.uid, container)]
        if not tokens:  # the kubelet replays what the former plugin gave it, limits included
            return
        try:
            grant = self.admitted.get(pod.uid) or self._check_and_admit(pod, container, entries)
            uuids = [use.uuid or "" for use in grant.of(container)]
            if not uuids:
                raise _no_grant(pod, container)
            for uuid in uuids:
                card = self.cards.get(uuid)
                if starting and not (card and card.healthy):
                    cause = card.cause if card else "the node no longer has it"
                    raise NotStarted(Cause.UNHEALTHY_CARD, f"{uuid} is out of service: {cause}")
            self._write_files(pod, container, grant, starting=starting and container not in pod.running)
            files = self._store.host_files(self._store.files(pod.uid, container))
            edits = shim_edits(files, min(tokens), cuda_names(uuids, self.cards) if container in pod.privileged else ())
            self._specs.write(pod.uid, container, tokens, uuids, edits)
            self._changed()
        except (OSError, AliquotError) as error:
            raise NotStarted(Cause.NODE_ERROR, str(error)) from None

    def check_growth(self, uid: str, resized: AdmittedGrant) -> None:
        """Raise NotStarted if a card on which the pod's load grows has no room for it."""
        before = grant_check.pod_loads(self.cards, self.admitted[uid].card_uses)
        after = grant_check.pod_loads(self.cards, resized.card_uses)
        growing = {uuid for uuid, load in after.items() if max(load.plus(before[uuid], -1)) > 0}
        others = (grant.card_uses for pod, grant in self._admitted_pods() if pod.uid != uid)
        uses = [use for use in resized.card_uses if use.uuid in growing]
        grant_check.check_room(self.cards, uses, grant_check.total_loads(self.cards, others))

    def replace_grant(self, pod: NodePod, grant: AdmittedGrant) -> None:
        """Record a pod's grant. Its containers' files are the caller's to change."""
        self._store.record(pod.uid, grant)
        self.admitted[pod.uid] = grant
        self._changed()

    def clean_up(self) -> None:
        """Remove the files of finished pods. Call this only once the node's pods have been listed."""
        if self._is_clean:
            return
        self.admitted = {uid: grant for uid, grant in self.admitted.items() if uid in self.pods}
        for uid, path in self._specs.written():
            if uid not in self.pods:
                path.unlink(missing_ok=True)
        self._store.keep_only(self.pods.keys())
        self._is_clean = True

    def running_containers(self) -> RunningContainers:
        """Take a snapshot of the admitted containers, for the hardware thread."""
        running, starting = {}, []
        granted: Counter[Account] = Counter()
        fixed: dict[str, list[FixedGrant]] = defaultdict(list)
        elastic: set[tuple[str, str | None, str | None]] = set()  # pod UID, container and card
        for pod, grant in self._admitted_pods():
            for uuid, load in grant_check.pod_loads(self.cards, grant.card_uses).items():
                card = self.cards[uuid]
                granted[Account(pod.namespace, grant.queue, card.model)] += card_cost(card, load)
            for name in {use.container for use in grant.card_uses if use.container}:
                gpu_container = self.gpu_container(pod, name, grant)
                if gpu_container.files or name not in pod.ids:
                    elastic.update((pod.uid, name, uuid) for uuid in gpu_container.ceilings)
                if name in pod.running and name in pod.ids:
                    running[Origin(pod.uid, pod.ids[name])] = gpu_container
                elif gpu_container.files:
                    starting.append((Origin(pod.uid), gpu_container))
            unlent = [use for use in grant.card_uses if (pod.uid, use.container, use.uuid) not in elastic]
            for uuid, fixed_grant in _fixed_grants(pod, unlent):
                fixed[uuid].append(fixed_grant)
        counted = frozenset(uid for uid, pod in self.pods.items() if pod.counted or uid in self.admitted)
        cards = {account: cost / MILLION for account, cost in granted.items()}
        elastic_cards = frozenset(uuid for _, _, uuid in elastic if uuid)
        return RunningContainers(running, counted, cards, self.is_server, starting, dict(fixed), elastic_cards)

    def pods_on(self, uuid: str, cards: Cards) -> list[NodePod]:
        """The pods that have a grant on a physical card, or on one of its MIG instances."""
        family = grant_check.with_instances(cards, uuid)
        return [pod for pod in self.pods.values() if any(use.uuid in family for use in self._card_uses_of(pod))]

    def recorded_cards(self) -> set[str]:
        """The UUIDs in the records of pods that have started, whoever started them."""
        return {use.uuid for pod in self.pods.values() if pod.ids for use in pod.granted if use.uuid}

    def _admitted_pods(self) -> Iterator[tuple[NodePod, AdmittedGrant]]:
        return ((self.pods[uid], grant) for uid, grant in self.admitted.items() if uid in self.pods)

    def gpu_container(self, pod: NodePod, container: str, grant: AdmittedGrant) -> GpuContainer:
        files, card_uses = self._store.files(pod.uid, container), grant.of(container)
        requested_whole = container in pod.requests_whole - grant.sliced
        whole = frozenset(
            use.uuid or ""
            for use in card_uses
            if grant_check.is_whole(self.cards, use, requested_whole=requested_whole)
        )
        report_only = pod.namespace in self._report_only
        ceilings = {use.uuid or "": use.ceiling_mib for use in card_uses if grant_check.can_borrow(use)}
        return GpuContainer(
            pod.namespace,
            pod.name,
            container,
            grant.queue,
            card_uses,
            files if files.policy.exists() else None,
            report_only=report_only,
            always_paced=container in pod.always_paced,
            whole=whole,
            ceilings={} if report_only else {uuid: mib for uuid, mib in ceilings.items() if uuid not in whole},
        )

    def _card_uses_of(self, pod: NodePod) -> tuple[CardUse, ...]:
        return self.admitted[pod.uid].card_uses if pod.uid in self.admitted else pod.granted

    def _other_loads(self, except_uid: str) -> Loads:
        """The load of the node's other pods on each card, admitted or not."""
        return grant_check.total_loads(
            self.cards, (self._card_uses_of(pod) for pod in self.pods.values() if pod.uid != except_uid)
        )

    def _check_and_admit(self, pod: NodePod, container: str, entries: Sequence[Entry]) -> AdmittedGrant:
        card_uses = self._requested_uses(pod, entries)
        if all(use.container != container for use in card_uses):
            raise _no_grant(pod, container)
        named = grant_check.on_named_cards(self.cards, card_uses, self._other_loads(except_uid=pod.uid))
        others = grant_check.total_loads(self.cards, (grant.card_uses for _, grant in self._admitted_pods()))
        grant_check.check_room(self.cards, named, others)
        return self._admit(pod, named)

    def _requested_uses(self, pod: NodePod, entries: Sequence[Entry]) -> Sequence[CardUse]:
        """The pod's grant; or the cards or instances that NVIDIA's plugin chose, whose device IDs begin with UUIDs."""
        if any(use.uuid for use in pod.granted):
            return pod.granted
        phases = {container.name: container.phase for container in pod.containers}
        chosen = [
            CardUse(entry.container, WHOLE_CARD, phases[entry.container], uuid)
            for entry in entries
            if entry.pod_uid == pod.uid and entry.token is None and entry.container in phases
            for uuid in self.cards
            if any(name.partition("::")[0] == uuid for name in entry.ids)
        ]
        return chosen or pod.granted

    def _admit(self, pod: NodePod, card_uses: tuple[CardUse, ...]) -> AdmittedGrant:
        grant = AdmittedGrant(card_uses, pod.queue)
        self.replace_grant(pod, grant)
        log.info("admitted", extra={"pod": pod.key, "cards": sorted({use.uuid or "" for use in card_uses})})
        return grant

    def _write_files(self, pod: NodePod, container: str, grant: AdmittedGrant, *, starting: bool) -> None:
        files, info = self._store.files(pod.uid, container), self.gpu_container(pod, container, grant)
        self._store.write_files(files, info.card_uses, info.whole, report_only=info.report_only, starting=starting)


def _fixed_grants(pod: NodePod, card_uses: Sequence[CardUse]) -> Iterator[tuple[str, FixedGrant]]:
    """By card. It needs no list of the cards, since an agent that starts lends before it has passed that on."""
    for uuid in {use.uuid or "" for use in card_uses}:
        on_card = [use for use in card_uses if use.uuid == uuid]
        mib = {use.container or "": use.share.memory_mib for use in on_card}
        yield uuid, FixedGrant(pod.uid, pod.key, peak((use.phase, use.share.memory_mib) for use in on_card), mib)


def _no_grant(pod: NodePod, container: str) -> NotStarted:
    advice = pod.problem or f"only a pod that Aliquot's scheduler placed has {native.GRANTS}"
    return NotStarted(Cause.NO_GRANT, f"container {container} has no grant: {advice}")
