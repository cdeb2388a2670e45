"""The part of `kubernetes_asyncio` that reads credentials, imported without the rest.

The library's packages import a generated class for every Kubernetes object, which costs 60 MiB and seconds in each
process, on each node. Aliquot uses none of them, so those packages are entered without running their `__init__`.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec

__all__ = ["Configuration", "kube_config", "load_incluster_config"]

_LIBRARY = "kubernetes_asyncio"


def _enter_packages() -> None:
    for name in (_LIBRARY, f"{_LIBRARY}.client", f"{_LIBRARY}.client.models"):
        spec = find_spec(name)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        sys.modules[name] = module_from_spec(spec)
    # The two names that the config package takes from the client package.
    for module, name in (("configuration", "Configuration"), ("api_client", "ApiClient")):
        setattr(sys.modules[f"{_LIBRARY}.client"], name, getattr(import_module(f"{_LIBRARY}.client.{module}"), name))


if _LIBRARY not in sys.modules:
    _enter_packages()

from kubernetes_asyncio.client import Configuration  # noqa: E402
from kubernetes_asyncio.config import kube_config, load_incluster_config  # noqa: E402
