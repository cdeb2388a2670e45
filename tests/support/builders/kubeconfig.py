"""Builds a kubeconfig file."""

import json


def write_kubeconfig(folder, entry, **cluster):
    """Write one with a single context, and return its path. `entry` is its user's item in `users`."""
    config = {
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1", **cluster}}],
        "users": [{"name": "u", **entry}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    return str(folder / "kubeconfig")
