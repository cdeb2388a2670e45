"""Builders for pod affinity, topology spread, host ports and volumes."""

from tests.support.builders.claims import label_in

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
DRIVER = "disk.example.com"


def term(app, key=HOST, **fields):
    return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key} | fields


def near(*terms):
    return {"affinity": {"podAffinity": {REQUIRED: list(terms)}}}


def apart(*terms):
    return {"affinity": {"podAntiAffinity": {REQUIRED: list(terms)}}}


def spread(app, key=ZONE, skew=1, when="DoNotSchedule", **fields):
    return {"topologySpreadConstraints": [term(app, key, maxSkew=skew, whenUnsatisfiable=when, **fields)]}


def listening(built, port, **fields):
    first, *others = built["spec"]["containers"]
    ports = {"ports": [{"containerPort": port, "hostPort": port} | fields]}
    return built | {"spec": built["spec"] | {"containers": [first | ports, *others]}}


def mounting(*claims):
    return {"volumes": [{"name": f"v{at}", "persistentVolumeClaim": {"claimName": c}} for at, c in enumerate(claims)]}


def _storage(kind, name, **fields):
    return {"apiVersion": "storage.k8s.io/v1", "kind": kind, "metadata": {"name": name}} | fields


def storage_class(name="disks", provisioner=DRIVER, mode="WaitForFirstConsumer", zones=()):
    allowed = [{"matchLabelExpressions": [{"key": ZONE, "values": list(zones)}]}] if zones else []
    return _storage("StorageClass", name, provisioner=provisioner, volumeBindingMode=mode, allowedTopologies=allowed)


def local_class(name="disks"):
    return storage_class(name, "kubernetes.io/no-provisioner")


def csi_driver(name=DRIVER):
    return _storage("CSIDriver", name, spec={"storageCapacity": True})


def capacity(name, zone, size, of="disks", **fields):
    built = _storage("CSIStorageCapacity", name, storageClassName=of, capacity=size, **fields)
    return built | {"metadata": {"name": name, "namespace": "default"}, "nodeTopology": {"matchLabels": {ZONE: zone}}}


def attach_limit(on, count, driver=DRIVER):
    return _storage("CSINode", on, spec={"drivers": [{"name": driver, "nodeID": on, "allocatable": {"count": count}}]})


def attachment(volume_name, on, driver=DRIVER):
    spec = {"attacher": driver, "nodeName": on, "source": {"persistentVolumeName": volume_name}}
    return _storage("VolumeAttachment", f"{volume_name}-{on}", spec=spec)


def volume(
    name, size="10Gi", *, on=None, zone=None, of="disks", modes=("ReadWriteOnce",), labels=None, driver=DRIVER, **spec
):
    spec |= {"capacity": {"storage": size}, "accessModes": list(modes), "storageClassName": of}
    spec |= {"csi": {"driver": driver, "volumeHandle": name}}
    if on or zone:
        spec["nodeAffinity"] = {"required": label_in(HOST, on) if on else label_in(ZONE, zone)}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": spec,
    }


def volume_claim(name, size="10Gi", *, of="disks", modes=("ReadWriteOnce",), annotations=None, **spec):
    spec |= {"accessModes": list(modes), "resources": {"requests": {"storage": size}}, "storageClassName": of}
    meta = {"name": name, "namespace": "default", "annotations": annotations or {}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": meta, "spec": spec}


def bound(name, *, modes=("ReadWriteOnce",), **where):
    """A volume, and the claim of the same name that has it."""
    held = volume(name, modes=modes, claimRef={"namespace": "default", "name": name}, **where)
    claim = volume_claim(name, modes=modes, of=held["spec"]["storageClassName"], volumeName=name)
    return [held, claim | {"status": {"phase": "Bound"}}]


def declaring(built, *features):
    return built | {"status": built["status"] | {"declaredFeatures": list(features)}}


def numa_zones(on, *zones, policy="single-numa-node", scope="container", **attributes):
    """A node's NodeResourceTopology. A zone gives for each resource its size, or its size and what is available."""
    attributes |= {"topologyManagerPolicy": policy, "topologyManagerScope": scope}
    return {
        "apiVersion": "topology.node.k8s.io/v1alpha2",
        "kind": "NodeResourceTopology",
        "metadata": {"name": on},
        "attributes": [{"name": name, "value": value} for name, value in attributes.items()],
        "zones": [
            {"name": f"node-{at}", "type": "Node", "resources": [_zone_resource(*each) for each in zone.items()]}
            for at, zone in enumerate(zones)
        ],
    }


def _zone_resource(name, figures):
    size, available = map(str, figures if isinstance(figures, tuple) else (figures, figures))
    name = "nvidia.com/gpu" if name == "gpu" else name
    return {"name": name, "capacity": size, "allocatable": size, "available": available}
