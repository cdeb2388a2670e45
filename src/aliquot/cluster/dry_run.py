"""Shows what admission would do with a GPU pod, by a dry run."""

from aliquot.kube.api import Api
from aliquot.manifests import nvidia, objects
from aliquot.manifests.lenient import decode


async def try_gpu_pod(api: Api, namespace: str, node: str = "") -> str:
    """The scheduler that it would get. It passes the restricted Pod Security Standard, and is not stored."""
    container = {
        "name": "main",
        "image": "none",
        "resources": {"limits": {"cpu": "10m", "memory": "16Mi", nvidia.GPU: "1"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    meta = {"generateName": "aliquot-trial-"}
    pod = {"metadata": meta, "spec": {"containers": [container], "nodeName": node}}
    reply = await api.request("POST", f"/api/v1/namespaces/{namespace}/pods", pod, params={"dryRun": "All"})
    return decode(reply, objects.Pod).spec.scheduler_name
