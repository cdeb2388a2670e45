"""Where a pod's volumes let it run."""

import pytest

from tests.support.builders.objects import node, pod, with_meta, workload
from tests.support.builders.rules import (
    ZONE,
    attach_limit,
    attachment,
    bound,
    capacity,
    csi_driver,
    local_class,
    mounting,
    storage_class,
    volume,
    volume_claim,
)
from tests.support.builders.teams import asking, pod_group, running
from tests.support.planning import plan

FLEET = [node(name, 16000, labels={ZONE: zone}) for name, zone in zip("abc", "xxy", strict=True)]
P = pod("p", spec=mounting("data"))


def where(*objects):
    result = plan(FLEET, *objects)
    return {name: result.node(name) for name in result.placed}


@pytest.mark.parametrize(
    "placing",
    [
        {"on": "c"},
        {"zone": "y"},
        {"labels": {ZONE: "y__z"}},
        {"labels": {"failure-domain.beta.kubernetes.io/zone": "y"}},
    ],
)
def test_a_bound_volume_says_where(placing):
    assert where(bound("data", **placing), P) == {"p": "c"}
    assert (
        plan(FLEET[:2], bound("data", **placing), P).why("p")
        == "VolumeNode: its volumes are out of reach of 2 nodes, such as a"
    )


def test_each_local_volume_serves_one_claim_and_the_smallest_that_will_do():
    volumes = [volume("small", "10Gi", on="b"), volume("large", "50Gi", on="b"), volume("tiny", "1Gi", on="a")]
    claims = [volume_claim(name, size) for name, size in (("p", "5Gi"), ("q", "20Gi"), ("r", "5Gi"))]
    result = plan(FLEET, local_class(), volumes, claims, *(pod(name, spec=mounting(name)) for name in "pqr"))
    assert (result.node("p"), result.node("q")) == ("b", "b")
    assert result.why("r") == (
        "VolumeUnavailable: fits on 3 nodes, but no volume is free or can be made there for its claim r: "
        "5 GiB of the class disks"
    )


@pytest.mark.parametrize(
    "unfit",
    [
        volume("v", on="a", modes=["ReadOnlyMany"]),
        volume("v", on="a", volumeMode="Block"),
        volume("v", on="a", of="other"),
        volume("v", on="a", labels={"speed": "slow"}),
        volume("v", on="a", claimRef={"namespace": "default", "name": "another"}),
        volume("v", on="a") | {"status": {"phase": "Released"}},
    ],
)
def test_a_volume_must_suit_its_claim(unfit):
    picky = volume_claim("data", selector={"matchExpressions": [{"key": "speed", "operator": "DoesNotExist"}]})
    assert where(local_class(), unfit, volume("fit", on="c"), picky, P) == {"p": "c"}


def test_a_volume_that_names_the_claim_is_the_one():
    meant = volume("meant", "99Gi", on="c", claimRef={"namespace": "default", "name": "data"})
    assert where(local_class(), volume("free", on="a"), meant, volume_claim("data"), P) == {"p": "c"}


def test_two_claims_of_a_pod_need_two_volumes_on_one_node():
    volumes = [volume("a1", on="a"), volume("b1", on="b"), volume("c1", on="c"), volume("c2", on="c")]
    assert where(local_class(), volumes, volume_claim("x"), volume_claim("y"), pod("p", spec=mounting("x", "y"))) == {
        "p": "c"
    }


@pytest.mark.parametrize(
    ("objects", "chosen"),
    [
        ([storage_class()], "a"),
        ([storage_class(zones=["y"])], "c"),
        ([storage_class(), capacity("x", "x", "1Gi")], "a"),
        ([storage_class(), csi_driver(), capacity("x", "x", "1Gi"), capacity("y", "y", "10Gi")], "c"),
        ([storage_class(), csi_driver(), capacity("y", "y", "1Ti", maximumVolumeSize="1Gi")], None),
        ([storage_class(), volume_claim("data", annotations={"volume.kubernetes.io/selected-node": "b"})], "b"),
    ],
)
def test_a_volume_is_made_where_its_class_and_the_room_allow(objects, chosen):
    assert where(volume_claim("data"), objects, P).get("p") == chosen


def test_pods_that_share_an_unbound_claim_go_where_the_first_went():
    sharers = [asking(name, spec=mounting("data")) for name in "pq"]
    assert where(storage_class(), volume_claim("data"), sharers) == {"p": "a"}
    roomy = node("roomy", 16000, 16000)
    gang = [pod_group("g", 2), *(asking(name, group="g", spec=mounting("data")) for name in "pq")]
    assert where(roomy, storage_class(), volume_claim("data"), gang) == {"p": "roomy", "q": "roomy"}


def test_a_claim_for_one_pod_serves_one_and_is_taken_by_preemption():
    once = bound("data", modes=["ReadWriteOncePod"])
    result = plan(FLEET, once, P, pod("q", spec=mounting("data")))
    assert (
        result.why("q") == "VolumeInUse: fits on 3 nodes, but another pod has the ReadWriteOncePod claim default/data"
    )
    urgent = pod("p", spec=mounting("data") | {"priority": 50})
    assert plan(FLEET, once, running("old", "b-0", spec=mounting("data")), urgent).evicted == {"old": "preempt"}


def test_attach_limits_count_each_volume_once():
    cluster = [
        FLEET[0],
        attach_limit("a", 2),
        storage_class(),
        *bound("x"),
        *bound("y"),
        *bound("z"),
        volume_claim("new"),
    ]
    pods = [
        pod("old", on="a", spec=mounting("x")),
        *(pod(name, spec=mounting(*claims)) for name, claims in (("p", "xy"), ("q", "y"), ("r", "z"), ("s", ["new"]))),
    ]
    result = plan(cluster, pods)
    assert (list(result.placed), list(result.pending)) == (["p", "q"], ["r", "s"])
    assert (
        result.why("r")
        == "VolumeLimit: fits on 1 node, but disk.example.com can attach no more volumes; a node's limit is 2"
    )
    assert not plan(cluster, attachment("x", "a"), attachment("y", "a"), pod("p", spec=mounting("z"))).placed
    assert not plan(cluster, attachment("x", "a"), pod("p", spec=mounting("x", "z"))).placed


def test_a_pod_is_evicted_for_room_under_an_attach_limit():
    cluster = [FLEET[0], attach_limit("a", 1), *bound("x"), *bound("data"), attachment("x", "a")]
    old = [running("holder", "a-0", mib=1, spec=mounting("x")), running("other", "a-0", mib=1)]
    assert plan(cluster, old, pod("p", spec=mounting("data") | {"priority": 50})).evicted == {"holder": "preempt"}


@pytest.mark.parametrize(("read_only", "placed"), [(False, 1), (True, 2)])
def test_a_disk_named_in_the_pod_serves_one_writer_a_node(read_only, placed):
    disk = {"volumes": [{"name": "d", "gcePersistentDisk": {"pdName": "x", "readOnly": read_only}}]}
    assert len(plan(FLEET[0], pod("p", spec=disk), pod("q", spec=disk)).placed) == placed


def test_ephemeral_volumes_and_a_stateful_sets_templates_stand_for_their_claims():
    default = with_meta(local_class(), annotations={"storageclass.kubernetes.io/is-default-class": "true"})
    template = volume_claim("scratch", of=None)
    ephemeral = pod("p", spec={"volumes": [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": template}}]})
    stateful = workload("StatefulSet", "db", pod(""), replicas=3, volumeClaimTemplates=[template])
    volumes = [volume(name, on=name) for name in "bc"]
    assert where(default, volumes, ephemeral) == {"p": "b"}
    assert where(default, volumes, stateful) == {"db-0": "b", "db-1": "c"}
    assert "was not made for this pod" in plan(FLEET, default, volumes, ephemeral, volume_claim("p-scratch")).why("p")


@pytest.mark.parametrize(
    ("objects", "why"),
    [
        ([], "does not exist"),
        ([volume_claim("data")], "names the StorageClass disks, which does not exist"),
        ([storage_class(mode="Immediate"), volume_claim("data")], "is not bound to a volume yet"),
        (bound("data")[1:], "is bound to data, which does not exist"),
        ([bound("data")[0], with_meta(bound("data")[1], deletionTimestamp="2026-06-01T00:00:00Z")], "is being deleted"),
        (
            [storage_class(), volume_claim("data", "lots")],
            "cannot be read: storage must be a quantity such as 2, 500m or 16Gi, not 'lots'",
        ),
    ],
)
def test_a_claim_that_cannot_be_used_stops_only_its_pod(objects, why):
    result = plan(FLEET, objects, P, pod("q"))
    assert (result.why("p"), list(result.placed)) == (f"VolumeNotReady: its volume claim data {why}", ["q"])
