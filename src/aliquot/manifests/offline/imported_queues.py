"""Gives a plan the Queues that `aliquot import` would make of Kueue's and Volcano's objects in its input."""

from aliquot.manifests.api import kinds
from aliquot.manifests.api.decode import convert
from aliquot.manifests.api.kinds import Ref
from aliquot.manifests.imports.conversion import Note, name_of
from aliquot.manifests.imports.projects import PROJECTS
from aliquot.manifests.offline.inputs import Inputs, SourcedObject
from aliquot.manifests.offline.tally import Tally


def add_imported_queues(inputs: Inputs, accelerators: tuple[str, ...]) -> None:
    """Convert the objects, once. A Queue that is in the input itself wins over one of the same name."""
    documents, inputs.to_import = inputs.to_import, []
    if not documents:
        return
    nodes = inputs.nodes()
    for command, project in PROJECTS.items():
        result = project.convert(list(filter(project.reads, documents)), nodes, accelerators)
        notes, replaced = [], set()
        for body, document in result.queues:
            name = body["metadata"]["name"]
            if any(inputs.get(Ref(kind, "", name)) for kind in (kinds.QUEUE, kinds.KAI_QUEUE)):
                notes.append(Note(document, "it is not planned, as a Queue of the same name is in the input"))
                replaced.add((document.kind, name_of(document)))
                continue
            queue, problem = convert(body, kinds.QUEUE.api_type)
            inputs.found[kinds.QUEUE][Ref(kinds.QUEUE, "", name)] = SourcedObject(queue, document.place, problem)
            notes.append(Note(document, f"planned as if `aliquot import {command}` had made a Queue of it"))
        notes += (each for each in result.notes if (each.document.kind, name_of(each.document)) not in replaced)
        tally = Tally()
        for where, text in dict.fromkeys((each.where, each.text) for each in notes):
            tally.add(where, text)
        tally.warn(inputs.warn)
