"""Builders for slices, classes and claims."""

from tests.support.builders.objects import A100, bare_node, pod
from tests.support.builders.teams import STARTED

API = "resource.k8s.io/v1"
GPU = "gpu.nvidia.com"
NIC = "nic.example.com"
FINALIZER = "resource.kubernetes.io/delete-protection"


def selectors(*expressions):
    return [{"cel": {"expression": expression}} for expression in expressions]


def device_class(name, *expressions, **spec):
    spec["selectors"] = selectors(*expressions or [f"device.driver == '{name}'"])
    return {"apiVersion": API, "kind": "DeviceClass", "metadata": {"name": name}, "spec": spec}


def gpu_class(kind="gpu", **spec):
    expression = f"device.driver == '{GPU}' && device.attributes['{GPU}'].type == '{kind}'"
    return device_class(GPU if kind == "gpu" else f"{kind}.nvidia.com", expression, **spec)


def _typed(value):
    return value if isinstance(value, dict) else {{str: "string", int: "int", bool: "bool"}[type(value)]: value}


def amounts(table):
    return {name: value if isinstance(value, dict) else {"value": str(value)} for name, value in table.items()}


def device(name, capacity=None, fields=None, **attributes):
    typed = {key: _typed(value) for key, value in attributes.items()}
    return {"name": name, "attributes": typed, "capacity": amounts(capacity or {})} | (fields or {})


def gpu(on, index, memory="16Gi", fields=None, **attributes):
    attributes = {"type": "gpu", "uuid": f"GPU-{on}-{index}", "productName": A100} | attributes
    return device(f"gpu-{index}", {"memory": memory}, fields, **attributes)


def mig(on, index, name, memory, fields=None, **attributes):
    attributes = {"type": "mig", "parentUUID": f"GPU-{on}-{index}", "productName": A100} | attributes
    return device(f"gpu-{index}-mig-{name}", {"memory": memory}, fields, **attributes)


def consuming(counter_set, **counters):
    return {"consumesCounters": [{"counterSet": counter_set, "counters": amounts(counters)}]}


def counter_set(name, **counters):
    return {"name": name, "counters": amounts(counters)}


def resource_slice(on, *devices, driver=GPU, name=None, pool=None, generation=1, count=1, **spec):
    """With `on` None, `spec` says where the devices are."""
    pool = pool or on
    spec |= {"nodeName": on} if on else {}
    spec |= {"driver": driver, "pool": {"name": pool, "generation": generation, "resourceSliceCount": count}}
    spec |= {"devices": list(devices)}
    return {"apiVersion": API, "kind": "ResourceSlice", "metadata": {"name": name or f"{pool}-{driver}"}, "spec": spec}


def dra_node(name, *memories, **rest):
    """A node with no device plugin, and its slice. A number stands for that many cards of 16 GiB."""
    memories = ["16Gi"] * memories[0] if isinstance(memories[0], int) else memories
    return [bare_node(name, **rest), resource_slice(name, *(gpu(name, at, size) for at, size in enumerate(memories)))]


def label_in(key, *values):
    return {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": list(values)}]}]}


def exactly(*expressions, of=GPU, **fields):
    return {"deviceClassName": of, "selectors": selectors(*expressions)} | fields


def either(**alternatives):
    return [{"name": name} | each for name, each in alternatives.items()]


def claim(name, constraints=(), config=(), **requests):
    """Each request is an `exactly` or an `either`. With none, it asks for one GPU as `card`."""
    written = [
        {"name": key, "firstAvailable" if isinstance(value, list) else "exactly": value}
        for key, value in (requests or {"card": exactly()}).items()
    ]
    return {
        "apiVersion": API,
        "kind": "ResourceClaim",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"devices": {"requests": written, "constraints": list(constraints), "config": list(config)}},
    }


def template(name, **requests):
    built = claim(name, **requests)
    return built | {"kind": "ResourceClaimTemplate", "spec": {"spec": built["spec"]}}


def allocated(built, on, *devices, to=(), driver=GPU, pool=None, finalizer=True, **result):
    request = built["spec"]["devices"]["requests"][0]["name"]
    results = [{"request": request, "driver": driver, "pool": pool or on, "device": name} | result for name in devices]
    allocation = {"devices": {"results": results}}
    if on:
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [on]}]}
        allocation["nodeSelector"] = {"nodeSelectorTerms": [term]}
    status = {"allocation": allocation, "reservedFor": [{"resource": "pods", "name": name} for name in to]}
    return built | {"metadata": built["metadata"] | {"finalizers": [FINALIZER] * finalizer}, "status": status}


def claiming(name, *claims, templates=(), queue=None, priority=None, group=None, **rest):
    """With no claim or template named, it uses the claim of its own name."""
    entries = [{"name": each, "resourceClaimName": each} for each in claims or [name] * (not templates)]
    entries += [{"name": each, "resourceClaimTemplateName": each} for each in templates]
    spec = {"resourceClaims": entries} | ({} if priority is None else {"priority": priority}) | rest.pop("spec", {})
    labels = ({"aliquot.io/queue": queue} if queue else {}) | rest.pop("labels", {})
    return pod(name, spec=spec, labels=labels, annotations={"pod-group-name": group} if group else {}, **rest)


def wanting(name, queue=None, *, terms=None, constraints=(), **requests):
    """A waiting pod and its claim."""
    return [claim(name, constraints, **requests), claiming(name, queue=queue, **(terms or {}))]


def started(built):
    return built | {"status": {"phase": "Running", "startTime": STARTED}}


def holding(name, on, *devices, queue=None, **terms):
    """A running pod and its claim."""
    built = claim(name, card=exactly(count=len(devices)))
    return [allocated(built, on, *devices, to=[name]), started(claiming(name, on=on, queue=queue, **terms))]
