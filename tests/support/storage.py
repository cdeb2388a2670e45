"""A stand-in provisioner, and the clearing of a test's volumes."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.builders.rules import volume

VOLUMES = "/api/v1/persistentvolumes"
VOLUME_CLAIMS = "/api/v1/namespaces/default/persistentvolumeclaims"
SELECTED_NODE = "volume.kubernetes.io/selected-node"


def listed(cluster, path, kind):
    return [item | {"apiVersion": "v1", "kind": kind} for item in cluster.request("GET", path)["items"]]


def provision(cluster):
    """Make a volume on the selected node for each claim that has one. The real controller then binds them."""
    for claim in cluster.request("GET", VOLUME_CLAIMS)["items"]:
        meta, spec = claim["metadata"], claim["spec"]
        node, driver = (
            meta.get("annotations", {}).get(key) for key in (SELECTED_NODE, "volume.kubernetes.io/storage-provisioner")
        )
        if node and driver and not spec.get("volumeName"):
            owner = {key: meta[key] for key in ("namespace", "name", "uid")}
            terms = {"of": spec["storageClassName"], "modes": spec["accessModes"], "driver": driver, "claimRef": owner}
            made = volume(f"{meta['name']}-made", spec["resources"]["requests"]["storage"], on=node, **terms)
            cluster.request("POST", VOLUMES, made, allow=[409])


def clear_storage(cluster):
    for kind in (
        "storageclasses",
        "csidrivers",
        "csinodes",
        "volumeattachments",
        "namespaces/default/csistoragecapacities",
    ):
        cluster.request("DELETE", f"/apis/storage.k8s.io/v1/{kind}")
    for path in (VOLUME_CLAIMS, VOLUMES):
        cluster.request("DELETE", path)
        held = [f"{path}/{item['metadata']['name']}" for item in cluster.request("GET", path)["items"]]
        with ThreadPoolExecutor(4) as threads:
            list(
                threads.map(
                    lambda each: cluster.request("PATCH", each, {"metadata": {"finalizers": []}}, allow=[404]), held
                )
            )
