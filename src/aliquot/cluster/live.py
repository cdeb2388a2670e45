"""Reads a cluster's objects once."""

import msgspec

from aliquot.kube import watch
from aliquot.kube.api import connect
from aliquot.kube.credentials import Target
from aliquot.manifests.documents import Document

_COLLECTIONS = {"Node": watch.NODES, "Pod": watch.UNFINISHED_PODS, "PriorityClass": watch.PRIORITY_CLASSES}


async def read_cluster(target: Target) -> list[Document]:
    async with connect(target) as api:
        return [
            Document("the cluster", "", kind, msgspec.json.decode(item))
            for kind, collection in _COLLECTIONS.items()
            async for page in watch.pages(api, collection)
            for item in page.items or ()
        ]
