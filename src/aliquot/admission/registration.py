"""How the API server is told of the webhook where there is no chart. A test holds the chart's to the same terms."""

import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from aliquot.manifests.arrivals import OPT_OUT, OPT_OUT_LABELS
from aliquot.manifests.native import DEFAULT_SCHEDULER, SCHEDULER_NAME

REGISTRATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
NAME = "aliquot-webhook"
ROUTE = "/mutate"


def registration(client: dict[str, Any], takeover: Sequence[str], exempt: Sequence[str]) -> dict[str, Any]:
    """It fails closed, so only GPU pods are sent, and those with a claim, whose kind cannot be told from the pod."""
    not_opted_out = [{"key": label, "operator": "NotIn", "values": [OPT_OUT]} for label in OPT_OUT_LABELS]
    not_exempt = {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": list(exempt)}
    names = json.dumps([DEFAULT_SCHEDULER, SCHEDULER_NAME, *takeover], separators=(",", ":"))
    asks = files(__package__).joinpath("gpu_pod.cel").read_text().strip()
    webhook = {
        "name": "gpu-pods.aliquot.io",
        "admissionReviewVersions": ["v1"],
        "clientConfig": client,
        "rules": [
            {
                "apiGroups": [""],
                "apiVersions": ["v1"],
                "operations": ["CREATE"],
                "resources": ["pods"],
                "scope": "Namespaced",
            }
        ],
        "objectSelector": {"matchExpressions": not_opted_out},
        "namespaceSelector": {"matchExpressions": not_opted_out + [not_exempt] * bool(exempt)},
        "matchConditions": [
            {"name": "our-scheduler", "expression": f"object.spec.schedulerName in {names}"},
            {"name": "gpu-pod", "expression": f"has(object.spec.resourceClaims) ||\n{asks}"},
        ],
        "failurePolicy": "Fail",
        "reinvocationPolicy": "IfNeeded",
        "sideEffects": "None",
        "timeoutSeconds": 10,
    }
    return {"metadata": {"name": NAME}, "webhooks": [webhook]}
