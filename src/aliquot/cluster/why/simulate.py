"""Tries changes for one waiting pod: quickly, in a statement of the engine, or in full, by planning them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec import structs

from aliquot.cluster.plan.load import ref_of
from aliquot.cluster.sync.state import ClusterState
from aliquot.engine.engine import Engine
from aliquot.manifests.api import corev1, kinds
from aliquot.manifests.api.kinds import Ref
from aliquot.manifests.api.values import Malformed
from aliquot.manifests.jobs.pod_refs import PodRefs
from aliquot.manifests.offline.edits import Edit
from aliquot.manifests.offline.inputs import Inputs, SourcedObject
from aliquot.manifests.readers.nodes import read_node
from aliquot.manifests.readers.pods import read_pod
from aliquot.model.pods import Pod, PodState, natural_sort_key
from aliquot.model.times import seconds

_STEPS = 400_000  # for all the quick tries together
_STEPS_PER_TRY = 100
_STEPS_PER_EDITED_OBJECT = 10
_LONG_LINE, _FIRST_JOBS = 256, 16
_GRACE = timedelta(seconds=30)


class Outcome(NamedTuple):
    node: str | None
    evicted: list[str]  # for its job


@dataclass
class Simulator:
    inputs: Inputs
    known: dict[str, Pod]  # the pods of `inputs` as they were read
    state: ClusterState  # it has been loaded from `inputs`, and has decided
    uid: str
    now: datetime
    load: Callable[[Inputs, dict[str, Pod]], ClusterState]
    steps_left: int = _STEPS

    def fits(self, edits: Sequence[Edit] = (), ended: Sequence[Pod] = ()) -> bool:
        """Whether the pod would fit in the capacity that the plan leaves. False once the step limit is reached."""
        objects = sum(len(edit.refs) for edit in edits)
        self.steps_left -= _STEPS_PER_TRY + len(ended) + _STEPS_PER_EDITED_OBJECT * objects
        if self.steps_left < 0:
            return False
        terminating = [structs.replace(pod, state=PodState.TERMINATING) for pod in ended]
        try:
            with self._applied(self._edited(edits)) as changed:
                return self.state.engine.view.would_fit(self.uid, changed + terminating)
        except Malformed:
            return False

    def plan(self, edits: Sequence[Edit], ended: Sequence[Pod]) -> Outcome:
        """Plan the changed objects in a new engine, where every other pending pod competes with this one."""
        engine = self._loaded(edits, ended)
        if len(engine.view.waiting) > _LONG_LINE and engine.view.would_fit(self.uid, []):
            # A long line is slow to plan, and the first jobs in it mostly take what the change frees.
            for _ in range(_FIRST_JOBS):
                engine.decide(seconds(self.now), max_jobs=1)
                if not (engine.view.pods[self.uid].node or engine.view.would_fit(self.uid, [])):
                    return Outcome(None, [])
            engine = self._loaded(edits, ended)  # a plan in parts may differ from a plan in one
        eviction_plans = engine.decide(seconds(self.now)).eviction_plans
        pod = engine.view.pods[self.uid]
        evicted = (each.pod.key for plan in eviction_plans if plan.job == pod.job_key for each in plan.evictions)
        return Outcome(pod.node, sorted(evicted, key=natural_sort_key))

    def _loaded(self, edits: Sequence[Edit], ended: Sequence[Pod]) -> Engine:
        inputs, edited = self.inputs.copy(), self._edited(edits)
        for ref, found in edited.items():
            inputs.found[ref.kind][ref] = found
        pods = inputs.found[kinds.POD]
        for ref in map(ref_of, ended):
            meta = structs.replace(pods[ref].object.metadata, deletion_timestamp=self.now + _GRACE)
            pods[ref] = pods[ref]._replace(object=structs.replace(pods[ref].object, metadata=meta))
        with self._applied(edited) as changed:
            stale = {pod.key for pod in (*changed, *ended)}
        return self.load(inputs, {key: pod for key, pod in self.known.items() if key not in stale}).engine

    def _edited(self, edits: Sequence[Edit]) -> dict[Ref, SourcedObject]:
        edited: dict[Ref, SourcedObject] = {}
        for edit in edits:
            for ref in edit.refs:
                if ref not in edited:
                    found = self.inputs.found[ref.kind][ref]
                    edited[ref] = found._replace(object=copy.deepcopy(found.object))
                edit.apply(edited[ref].object)
        return edited

    @contextmanager
    def _applied(self, edited: dict[Ref, SourcedObject]) -> Iterator[list[Pod]]:
        try:
            yield self._apply(edited.items())
        finally:
            self._apply((ref, self.inputs.found[ref.kind][ref]) for ref in edited)

    def _apply(self, objects_by_ref: Iterable[tuple[Ref, SourcedObject]]) -> list[Pod]:
        """Give the engine every object but the pods, and return the pods that may have changed."""
        state, sources = self.state, []
        for ref, (item, _, problem) in objects_by_ref:
            if isinstance(item, corev1.Pod):
                sources.append((item, [problem] if problem else []))
            elif isinstance(item, corev1.Node):
                state.devices.set_node(read_node(item, []))
            else:
                with suppress(Malformed):  # it was reported when it was loaded
                    state.set_object(ref.kind, item, problem)
        pods = [pod for pod, _ in state.flush() if pod.uid in state.engine.view.pods]
        for source, problems in sources:
            pod = read_pod(source, problems, as_if_installed=state.as_if_installed, accelerators=state.accelerators)
            pods.append(state.resolve(pod, PodRefs.of(source, ours=True))[0])
        return pods
