"""Aliquot and kube-scheduler must agree on whether a pod's claims fit.

Many small clusters share one API server, each with its own nodes and driver. In each round kube-scheduler is given
one more pod for each, and `plan` the same pod with the claims as they then stand. ALIQUOT_CASES sets how many.
"""

import os
import random
from collections import Counter
from functools import partial

import pytest

from tests.support.builders.claims import (
    allocated,
    claim,
    claiming,
    consuming,
    counter_set,
    device,
    device_class,
    either,
    exactly,
    label_in,
    resource_slice,
)
from tests.support.builders.objects import bare_node
from tests.support.cluster import CLAIMS
from tests.support.planning import plan
from tests.support.programs.peer import kube_scheduler, verdicts

CASES = int(os.environ.get("ALIQUOT_CASES", "24"))
AT_ONCE = 50
ROUNDS = 8
ADMIN = {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}


class Case:
    def __init__(self, name):
        self.name = name
        self.driver = f"{name}.example.com"
        self.objects = [device_class(self.driver)]

    def add_node(self, suffix):
        self.objects.append(bare_node(f"{self.name}-{suffix}", labels={"case": self.name}))
        return f"{self.name}-{suffix}"

    def add_slice(self, on, *devices, **spec):
        self.objects.append(resource_slice(on, *devices, driver=self.driver, **spec))

    def pod(self, name, *claims):
        return claiming(name, *claims, spec={"nodeSelector": {"case": self.name}})

    def fits(self, pod, cluster_claims, on=None):
        claims = [each for name, each in cluster_claims.items() if name.startswith(f"{self.name}-")]
        claims = [each | {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"} for each in claims]
        if on:
            pod = pod | {"spec": pod["spec"] | {"nodeSelector": {"kubernetes.io/hostname": on}}}
        return bool(plan(self.objects, claims, pod).placed)


class RandomCase(Case):
    """It keeps clear of the differences that the second test shows."""

    def __init__(self, seed, styles):
        super().__init__(f"c{seed}")
        self.chance = chance = random.Random(seed)
        self.style = chance.choice(styles)
        self.claims = []
        nodes = [self.add_node(at) for at in range(chance.randint(1, 2))]
        for node in nodes:
            self._add_pool(node, node)
        if chance.random() < 0.3:
            self._add_pool(None, f"{self.name}-shelf", nodeSelector=label_in("case", self.name))

    def _add_pool(self, node, pool, **spec):
        chance = self.chance
        if self.style == "counters":
            spec["sharedCounters"] = [counter_set("card", units=chance.randint(4, 8), left=1, right=1)]
        devices = [self._device(f"d{at}") for at in range(chance.randint(2, 6))]
        parts = [devices] if self.style == "counters" or chance.random() < 0.7 else [devices[:1], devices[1:]]
        if self.style == "shared":
            parts = [[each] for each in devices[:3]]
        for at, part in enumerate(parts):
            self.add_slice(node, *part, name=f"{pool}-{at}", pool=pool, generation=2, count=len(parts), **spec)
        if chance.random() < 0.2:
            self.add_slice(node, self._device("outdated"), name=f"{pool}-old", pool=pool, **spec)

    def _device(self, name):
        chance, fields = self.chance, {}
        memory = {"value": chance.choice(["16Gi", "40Gi", "80Gi"])}
        if self.style != "counters" and chance.random() < 0.15:
            fields["taints"] = [{"key": chance.choice("xy"), "value": "v", "effect": "NoSchedule"}]
        if self.style == "counters":
            fields |= consuming(
                "card", units=chance.randint(1, 4), **chance.choice([{}, {}, {"left": 1}, {"right": 1}])
            )
        if self.style == "shared":
            fields["allowMultipleAllocations"] = chance.random() < 0.8
            steps = {"default": "4Gi", "validRange": {"min": "4Gi", "step": "4Gi", "max": "12Gi"}}
            policy = chance.choice([None, steps, {"default": "8Gi", "validValues": ["2Gi", "8Gi"]}])
            memory |= {"requestPolicy": policy} if policy and fields["allowMultipleAllocations"] else {}
        attributes = {
            "model": chance.choice("ab"),
            "firmware": {"version": chance.choice(["8.0.0", "8.6.1", "10.0.0"])},
        }
        attributes |= {"numa": chance.randint(0, 1)} if chance.random() < 0.9 else {}
        return device(name, {"memory": memory}, fields, **attributes)

    def _wish(self, *, exact, first=True):
        chance, mine = self.chance, f"device.attributes['{self.driver}']"
        expressions = [
            f"{mine}.model == '{chance.choice('ab')}'",
            f"{mine}.firmware.isGreaterThan(semver('8.0.0'))",
            f"device.capacity['{self.driver}'].memory.compareTo(quantity('40Gi')) >= 0",
            f"{mine}.?numa.orValue(1) == 1",
            f"cel.bind(d, {mine}, has(d.numa) && d.numa < 1 || d.firmware.major() == 10)",
        ]
        fields = {"count": chance.choice([1, 1, 1, 2, 2, 3])}
        if self.style == "shared":
            fields = {"capacity": {"requests": {"memory": chance.choice(["1Gi", "5Gi", "8Gi", "10Gi", "30Gi"])}}}
            fields = fields if chance.random() < 0.8 else {}
        elif first and chance.random() < 0.12:
            fields = {"allocationMode": "All"}
        if chance.random() < 0.3:
            fields["tolerations"] = [
                chance.choice([{"operator": "Exists"}, {"key": "x", "value": chance.choice("vw")}])
            ]
        if exact and self.style == "plain" and chance.random() < 0.1:
            fields["adminAccess"] = True
        return exactly(*chance.sample(expressions, chance.choice([0, 0, 1, 1, 2])), of=self.driver, **fields)

    def _claim(self, name):
        chance, requests = self.chance, {}
        for at in range(chance.choice([1, 1, 2])):
            alternatives = either(x=self._wish(exact=False), y=self._wish(exact=False, first=False))
            requests[f"r{at}"] = alternatives if chance.random() < 0.25 else self._wish(exact=True)
        covered = chance.sample(sorted(requests), chance.randint(0, len(requests)))
        constraint = {"requests": covered, "matchAttribute": f"{self.driver}/{chance.choice(['numa', 'model'])}"}
        may_have_one = self.style != "counters" and "'All'" not in str(requests)
        return claim(name, [constraint] * (may_have_one and chance.random() < 0.35), **requests)

    def next_pod(self, number):
        """With its new claims. It may also join a claim of an earlier pod."""
        name = f"{self.name}-p{number}"
        claims = [self._claim(f"{name}-{at}") for at in range(self.chance.choice([1, 1, 1, 2]))]
        requests = [request for each in claims for request in each["spec"]["devices"]["requests"]]
        if len(requests) > 1:
            for request in requests:
                request.get("exactly", {}).pop("adminAccess", None)
        joined = self.chance.sample(self.claims, 1) if self.claims and self.chance.random() < 0.15 else []
        self.claims += [each["metadata"]["name"] for each in claims if "adminAccess" not in str(each)]
        return self.pod(name, *joined, *(each["metadata"]["name"] for each in claims)), claims


@pytest.fixture
def beside_kube_scheduler(cluster, programs, tmp_path):
    cluster.request("PATCH", "/api/v1/namespaces/default", ADMIN)
    return partial(kube_scheduler, programs, tmp_path, cluster.kubeconfig)


# With consumable capacity on, kube-scheduler 1.34 checks the wrong device of a slice, and can crash. So it is on only
# where each slice has one device, and each request takes one.
@pytest.mark.parametrize("styles", [["plain", "plain", "counters"], ["shared"]], ids=["whole", "shared"])
def test_both_agree_on_random_slices_and_claims(cluster, beside_kube_scheduler, styles):
    outcomes, disagreements = Counter(), []
    for first in range(0, CASES, AT_ONCE):
        cluster.clear()
        cases = [RandomCase(seed, styles) for seed in range(first, min(first + AT_ONCE, CASES))]
        cluster.create(*(item for case in cases for item in case.objects))
        with beside_kube_scheduler(f"--feature-gates=DRAConsumableCapacity={'shared' in styles}") as scheduler:
            for number in range(ROUNDS):
                pods, claims = zip(*(case.next_pod(number) for case in cases), strict=True)
                cluster.create(*(each for some in claims for each in some))
                before = cluster.claims()
                theirs = verdicts(cluster, scheduler, pods)
                for case, pod, (name, node) in zip(cases, pods, theirs.items(), strict=True):
                    outcomes[bool(node)] += 1
                    if case.fits(pod, before, on=node) != bool(node):
                        disagreements.append((name, node))
                        print(
                            case.objects,
                            pod,
                            [c for key, c in cluster.claims().items() if key.startswith(f"{case.name}-")],
                        )
    print(f"{outcomes[True]} pods fit and {outcomes[False]} do not")
    assert disagreements == []
    assert min(outcomes[True], outcomes[False]) > outcomes.total() / 4


def _incomplete_pool(case, node, of):
    case.add_slice(node, device("d"), count=2)
    return [claim("", r=exactly(of=of))]


def _distinct_attribute(case, node, of):
    case.add_slice(node, device("d", numa=0), device("e", numa=0))
    return [claim("", [{"distinctAttribute": f"{of}/numa"}], r=exactly(of=of, count=2))]


def _selector_failing_on_a_later_device(case, node, of):
    case.add_slice(node, device("d", fast=True), device("e"))
    return [claim("", r=exactly(f"device.attributes['{of}'].fast", of=of))]


def _admin_access_to_a_used_up_card(case, node, of):
    devices = [device(name, fields=consuming("card", n=1)) for name in "de"]
    case.add_slice(node, *devices, sharedCounters=[counter_set("card", n=1)])
    return [claim("", r=exactly(of=of, count=2, adminAccess=True))]


def _partition_beside_a_tainted_one(case, node, of):
    taints = {"taints": [{"key": "x", "effect": "NoSchedule"}]}
    devices = device("d", fields=consuming("card", n=1) | taints), device("e", fields=consuming("card", n=1))
    case.add_slice(node, *devices, sharedCounters=[counter_set("card", n=1)])
    return [claim("", r=exactly(of=of))]


def _admin_access_beside_the_pods_own_use(case, node, of):
    case.add_slice(node, device("d"))
    return [claim("", r=exactly(of=of, adminAccess=True)), claim("", r=exactly(of=of))]


def _all_with_a_used_up_shareable_device(case, node, of):
    for name in "de":
        shareable = device(name, {"memory": 1}, {"allowMultipleAllocations": True})
        case.add_slice(node, shareable, name=f"{node}-{name}", count=2)
    share = {"shareID": "0" * 8 + "-0000" * 3 + "-" + "0" * 12, "consumedCapacity": {"memory": "1"}}
    case.held = allocated(claim(f"{case.name}-held", r=exactly(of=of)), node, "d", driver=of, **share)
    return [claim("", r=exactly(of=of, allocationMode="All"))]


def _all_in_a_later_alternative(case, node, of):
    devices = [device(name, fields=consuming("card", n=1)) for name in "de"]
    case.add_slice(node, *devices, sharedCounters=[counter_set("card", n=1)])
    return [claim("", r=either(none=exactly("false", of=of), every=exactly(of=of, allocationMode="All")))]


def _all_that_breaks_a_constraint(case, node, of):
    case.add_slice(node, device("d", numa=0), device("e", numa=1))
    request = either(every=exactly(of=of, allocationMode="All"), one=exactly(of=of))
    return [claim("", [{"matchAttribute": f"{of}/numa"}], r=request)]


DIFFERENCES = {  # whether it fits under Aliquot
    _incomplete_pool: False,
    _distinct_attribute: False,
    _selector_failing_on_a_later_device: False,
    _partition_beside_a_tainted_one: True,
    _admin_access_to_a_used_up_card: True,
    _admin_access_beside_the_pods_own_use: True,
    _all_with_a_used_up_shareable_device: False,
    _all_in_a_later_alternative: False,
    _all_that_breaks_a_constraint: True,
}


def test_they_differ_where_the_docs_say_so(cluster, beside_kube_scheduler):
    cases, pods = [], []
    for build in DIFFERENCES:
        cases.append(case := Case(build.__name__.strip("_").replace("_", "-")))
        case.held = None
        claims = build(case, case.add_node("n"), case.driver)
        for at, each in enumerate(claims):
            each["metadata"]["name"] = f"{case.name}-{at}"
        pods.append(case.pod(case.name, *(each["metadata"]["name"] for each in claims)))
        cluster.create(*case.objects, *claims)
        if case.held:
            cluster.create(case.held)
            cluster.request("PATCH", f"{CLAIMS}/{case.name}-held/status", {"status": case.held["status"]})
    before = cluster.claims()
    with beside_kube_scheduler() as scheduler:
        theirs = verdicts(cluster, scheduler, pods)
    found = {
        case.name: (case.fits(pod, before), bool(theirs[case.name])) for case, pod in zip(cases, pods, strict=True)
    }
    assert found == {case.name: (ours, not ours) for case, ours in zip(cases, DIFFERENCES.values(), strict=True)}
