"""The checker's own account of the cluster, and the rules that must hold after every write.

It knows the pods of the fault run: each has one container, and asks for whole cards, a slice, a claim or a server.
"""

import json
import time
from collections import Counter, defaultdict

GANG = "pod-group-name"
GANG_SIZE = "gang-size"
RESIZE = "aliquot.io/resize"
LAST_RESIZE = "last"  # the ID of a pod's last request
PLACEHOLDERS = "aliquot-demand"
# What must have happened for a run to count.
KINDS = ("claims", "volumes", "remote servers", "grown", "shrunk", "idle evictions", "placeholders")


def name_of(item):
    return item["metadata"]["name"]


def notes(item):
    return item["metadata"].get("annotations", {})


def node_of(pod):
    return pod["spec"].get("nodeName")


def is_leaving(pod):
    return "deletionTimestamp" in pod["metadata"]


def has_ended(pod):
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def limits(pod):
    asked = pod["spec"]["containers"][0]["resources"].get("limits", {})
    return {key.removeprefix("nvidia.com/"): int(text.replace("k", "000")) for key, text in asked.items()}


def asks(pod):
    """Cards, MiB (None for all) and percent."""
    asked = limits(pod)
    return asked.get("gpu", 0), asked.get("gpumem"), asked.get("gpucores", 100)


def record(pod, key="aliquot.io/grants"):
    return json.loads(notes(pod).get(key, "{}"))


def grants(pod):
    """The card, MiB and percent of each."""
    given = record(pod).get("containers", {}).get("main", [])
    return [(each["uuid"], each["memory_mib"], each["cores"]) for each in given]


def claims_of(pod):
    return [each["resourceClaimName"] for each in pod["spec"].get("resourceClaims", [])]


def volume_claims_of(pod):
    return [each["persistentVolumeClaim"]["claimName"] for each in pod["spec"].get("volumes", [])]


def devices_of(claim):
    """The node, which names the pool here, and the name of each."""
    results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", [])
    return {(each["pool"], each["device"]) for each in results}


def is_server(node):
    return "hami.io/lupine-server" in node["metadata"]["labels"]


class Books:
    def __init__(self, limits_in_force=lambda pod: None):
        """`limits_in_force` gives the MiB by card to which a pod's agent holds it, if it has one."""
        self.objects = defaultdict(dict)  # by kind, and then by name
        self.pods = self.objects["Pod"]
        self.cards = {}  # the MiB of each, by node
        self.violations = set()
        self.counts = Counter()
        self.partly_bound = {}  # since when, by gang
        self.longest_partly_bound = 0.0
        self._limits_in_force = limits_in_force
        self._sizes = defaultdict(set)  # all that a card has been published with
        self._requests = defaultdict(dict)  # for resizes, by pod and then by ID
        self._devices = {}  # that a pod was bound with
        self._warned, self._left_idle = set(), set()

    def see(self, item, *, gone=False):
        """Take one write."""
        kind, name = item["kind"], name_of(item)
        if kind == "Event":
            self._see_event(item["reason"], item["involvedObject"]["name"])
        elif item["metadata"].get("namespace") == PLACEHOLDERS:
            self._see_placeholder(item, gone)
        elif gone:
            for table in (self.objects[kind], *([self._requests, self._devices] * (kind == "Pod"))):
                table.pop(name, None)
        else:
            before, self.objects[kind][name] = self.objects[kind].get(name), item
            if kind == "Node":
                self._see_node(item)
            elif kind == "Pod":
                self._see_pod(before, item)
        if kind in ("Pod", "ResourceClaim"):
            self.counts["states"] += 1
            self._check_cards()
            self._check_claims()
            self._check_servers()
            self.time_gangs()

    def holders(self):
        """A terminating pod still holds its grant."""
        return [pod for pod in self.pods.values() if node_of(pod) and not has_ended(pod)]

    def held(self):
        """MiB, percent and containers, by card."""
        memory, cores, users = Counter(), Counter(), Counter()
        for uuid, mib, percent in (grant for pod in self.holders() for grant in grants(pod)):
            memory[uuid] += mib
            cores[uuid] += percent
            users[uuid] += 1
        return memory, cores, users

    def held_servers(self):
        return Counter(filter(None, (record(pod).get("remote_server") for pod in self.holders())))

    def gangs(self):
        gangs = defaultdict(list)
        for pod in self.pods.values():
            if GANG in notes(pod) and not (is_leaving(pod) or has_ended(pod)):
                gangs[notes(pod)[GANG]].append(pod)
        return gangs

    def time_gangs(self):
        now = time.monotonic()
        self.longest_partly_bound = max([self.longest_partly_bound, *(now - t for t in self.partly_bound.values())])
        self.partly_bound = {
            name: self.partly_bound.get(name, now)
            for name, pods in self.gangs().items()
            if 0 < sum(bool(node_of(pod)) for pod in pods) < int(notes(pods[0])[GANG_SIZE])
        }

    def node_of_volume(self, claim_name):
        """None unless the claim is bound."""
        claim = self.objects["PersistentVolumeClaim"].get(claim_name, {"spec": {}})
        if volume := self.objects["PersistentVolume"].get(claim["spec"].get("volumeName")):
            return volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"][0]["matchExpressions"][0]["values"][
                0
            ]
        return None

    def _require(self, holds, violation):
        if not holds:
            self.violations.add(violation)

    def _see_node(self, node):
        published = record(node, "aliquot.io/cards").get("cards", [])
        self.cards[name_of(node)] = cards = {card["uuid"]: card["memory_mib"] for card in published}
        for uuid, size in cards.items():
            self._sizes[uuid].add(size)

    def _see_placeholder(self, pod, gone):
        self._require(not node_of(pod), f"the placeholder {name_of(pod)} was bound")
        known = self.objects["Placeholder"]
        self.counts["placeholders"] += name_of(pod) not in known
        known[name_of(pod)] = pod
        if gone:
            del known[name_of(pod)]

    def _see_event(self, reason, name):
        if reason == "IdleWarning":
            self._warned.add(name)
        elif reason == "Idle":
            self.counts["idle evictions"] += 1
            self._require(name in self._warned, f"{name} was evicted as idle with no warning")
            self._require(name in self._left_idle, f"{name} was evicted as idle, and was not")

    def _see_pod(self, before, pod):
        name, status = name_of(pod), pod.get("status", {})
        if request := record(pod, RESIZE):
            self._requests[name][request["id"]] = request["memory_mib"], request["cores"]
        if before and node_of(before):
            self._check_change(before, pod)
        elif node_of(pod):
            self._check_binding(pod)
        if before and is_leaving(pod) and not is_leaving(before) and "aliquot.io/idle-since" in notes(before):
            self._left_idle.add(name)
        self._require("aliquot.io/refused" not in notes(pod), f"the agent had to refuse {name}")
        ends = [each.get("state", {}).get("terminated", {}) for each in status.get("containerStatuses", [])]
        self._require(not any(end.get("exitCode") for end in ends), f"the container of {name} was stopped")
        if before and not has_ended(before) and status.get("reason") == "UnexpectedAdmissionError":
            self.counts["bound as their agent died"] += 1

    def _check_binding(self, pod):
        name, (count, mib, percent), nodes = name_of(pod), asks(pod), self.objects["Node"]
        self.counts["bound"] += 1
        right = {
            uuid
            for uuid, memory, cores in grants(pod)
            if uuid in self.cards[node_of(pod)] and memory in ({mib} if mib else self._sizes[uuid]) and cores == percent
        }
        server = nodes.get(record(pod).get("remote_server"))
        has_server = server is not None and is_server(server)
        is_right = len(grants(pod)) == len(right) == count and has_server == ("remote-gpu" in limits(pod))
        self._require(is_right, f"{name} was not granted what it asked for")
        self._require(not (is_server(nodes[node_of(pod)]) and (count or server)), f"{name} was bound to a server")
        for claim in volume_claims_of(pod):
            self._require(self.node_of_volume(claim) == node_of(pod), f"{name} was bound without its volume")
        self.counts["remote servers"] += has_server
        self.counts["volumes"] += len(volume_claims_of(pod))
        self.counts["claims"] += len(claims_of(pod))

    def _check_change(self, before, pod):
        """Only a resize changes a grant: to an amount that was requested, and downward once the agent has reported."""
        name, old, new = name_of(pod), grants(before), grants(pod)
        requests, has_report = self._requests.get(name, {}), "aliquot.io/resize-report" in notes(before)
        places = [([uuid for uuid, *_ in grants(each)], record(each).get("remote_server")) for each in (before, pod)]
        self._require(places[0] == places[1], f"the cards of {name} changed")
        for (_, *had), (_, *has) in zip(old, new, strict=False):
            for at in (at for at in (0, 1) if had[at] != has[at]):
                wanted = {asks(pod)[at + 1], *(amounts[at] for amounts in requests.values())}
                self._require(has[at] in wanted, f"the grant of {name} changed to what nobody asked for")
                self._require(has[at] > had[at] or has_report, f"the grant of {name} shrank before its agent agreed")
        answer = record(pod, "aliquot.io/resize-status")
        if answer != record(before, "aliquot.io/resize-status") and answer.get("state") == "Done":
            self._check_resize(pod, answer["id"], requests.get(answer["id"]))

    def _check_resize(self, pod, request_id, amounts):
        name, given = name_of(pod), grants(pod)
        self._require({grant[1:] for grant in given} == {amounts}, f"{name} was not resized as it asked")
        self.counts["grown" if given[0][1] > asks(pod)[1] else "shrunk"] += 1
        if request_id == LAST_RESIZE and (in_force := self._limits_in_force(pod)) is not None:
            self.counts["limits compared"] += 1
            self._require(in_force == {uuid: mib for uuid, mib, _ in given}, f"the limit of {name} is not its grant")

    def _check_cards(self):
        memory, cores, _ = self.held()
        for uuid, mib in memory.items():
            fits = mib <= max(self._sizes[uuid], default=0) and cores[uuid] <= 100
            self._require(fits, f"{uuid} is overfilled: {mib} MiB, {cores[uuid]}%")

    def _check_claims(self):
        users = defaultdict(set)
        for pod, claim_name in ((each, claim) for each in self.holders() for claim in claims_of(each)):
            name, claim = name_of(pod), self.objects["ResourceClaim"].get(claim_name, {})
            devices = devices_of(claim)
            is_reserved = any(each["name"] == name for each in claim.get("status", {}).get("reservedFor", []))
            is_kept = self._devices.setdefault(name, devices) == devices
            has_them = is_reserved and is_kept and {node for node, _ in devices} == {node_of(pod)}
            self._require(has_them, f"{name} is bound without the devices of its claim")
            for device in devices:
                users[device].add(claim_name)
        for (node, device), claims in users.items():
            self._require(len(claims) == 1, f"{device} of {node} is used through {len(claims)} claims")

    def _check_servers(self):
        for server, pods in self.held_servers().items():
            self._require(pods == 1, f"the server {server} is held by {pods} pods")
