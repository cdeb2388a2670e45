"""Builders for Karpenter's objects, with the fields that it writes."""


def node_pool(*budgets, name="gpu"):
    """With no budget given, it has Karpenter's default."""
    spec = {"disruption": {"budgets": list(budgets)}} if budgets else {}
    return {"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": name}, "spec": spec}


def node_claim(node, *, drifted=True, pool="gpu"):
    conditions = [
        {"type": each, "status": "True", "lastTransitionTime": "2026-06-01T00:00:00Z"}
        for each in ["Initialized", *["Drifted"] * drifted]
    ]
    return {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodeClaim",
        "metadata": {"name": f"claim-{node}", "labels": {"karpenter.sh/nodepool": pool}},
        "status": {"nodeName": node, "conditions": conditions},
    }
