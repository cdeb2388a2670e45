"""Any text gives a value or a clear error, and what is well formed gives the right value."""

import re
from contextlib import suppress
from fractions import Fraction
from unittest.mock import patch

import pytest
import ryaml
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from aliquot.agent.host import cgroups
from aliquot.manifests.api import values
from aliquot.manifests.api.values import Malformed
from aliquot.manifests.dialects import hami_annotations, native
from aliquot.manifests.files import split, yaml_reader
from aliquot.manifests.files.documents import documents_in
from aliquot.manifests.files.encoding import Unreadable
from aliquot.manifests.offline import lint
from aliquot.model.errors import InputError
from aliquot.simulate import trace
from tests.support.builders.objects import (
    GRANTS,
    HAMI_ALLOCATED,
    HAMI_REGISTER,
    granted,
    hami_node,
    labelled_node,
    node,
    pod,
)
from tests.support.planning import plan
from tests.support.properties.damage import damaged

FEW = settings(max_examples=settings().max_examples // 4)


@given(damaged("500m", "16Gi", "1.5e3", "+8k", "1h30m", "-1.5µs", "true", "0.25"))
def test_a_small_value_is_read_or_refused_by_name(text):
    for read in (values.signed_quantity, values.amount, values.natural_number, values.boolean, values.duration):
        try:
            assert read("the/field", text) is not None
        except Malformed as error:
            assert re.fullmatch(r"the/field must be .{1,700}", str(error))


SCALES = {
    "": 1,
    "m": Fraction(1, 1000),
    "k": 1000,
    "M": 10**6,
    "Ki": 1024,
    "Gi": 2**30,
    "e2": 100,
    "E-1": Fraction(1, 10),
}


@given(st.integers(0, 10**9), st.sampled_from(list(SCALES)))
def test_a_quantity_is_exact(thousandths, suffix):
    text = f"{thousandths // 1000}.{thousandths % 1000:03}{suffix}"
    assert values.quantity("q", text) == Fraction(thousandths, 1000) * SCALES[suffix]


NODES = [node("a", 16000), hami_node("b"), labelled_node("c", 2)]
NOMINATION = '{"version":1,"node":"a","containers":{"main":[]},"expires":"2026-06-01T12:00:00Z"}'
POD_NOTES = {
    "gpu-fraction": "0.5",
    "gpu-memory": "8000",
    "gpu-fraction-num-devices": "2",
    "gpu-fraction-container-name": "main",
    "nvidia.com/use-gputype": "A100,T4",
    "nvidia.com/nouse-gpuuuid": "GPU-a-0",
    "nvidia.com/numa-bind": "true",
    "nvidia.com/vgpu-mode": "hami-core",
    "hami.io/gpu-scheduler-policy": "binpack,numa",
    "hami.io/node-scheduler-policy": "spread",
    "hami.io/device-scoring-weights": "slot=1,core=2,memory=3",
    "hami.io/remote-server": "zone=a",
    "kai.scheduler/preemption-delay": "10m",
    "kai.scheduler/last-start-timestamp": "0001-01-01T00:00:00+02:00",
    "run.ai/reserve_for_gpu_index": "0",
    native.NOMINATION: NOMINATION,
    GRANTS: granted("p", "a-0", 4000)["metadata"]["annotations"][GRANTS],
    HAMI_ALLOCATED: "GPU-a-0,NVIDIA,4000,30:;",
}
NODE_NOTES = [
    *NODES[0]["metadata"]["annotations"].items(),
    *NODES[1]["metadata"]["annotations"].items(),
    (HAMI_REGISTER, "GPU-b,10,15360,100,NVIDIA-T4,0,true,0,hami-core:"),
    *NODES[2]["metadata"]["labels"].items(),
]


def one_damaged(notes):
    return st.one_of(damaged(text).map(lambda text, key=key: {key: text}) for key, text in notes)


@given(one_damaged(POD_NOTES.items()))
def test_no_annotation_of_a_pod_stops_a_plan(notes):
    asking = {} if notes.keys() & {"gpu-fraction", "gpu-memory"} else {"gpu-memory": "1"}
    waiting = pod("waiting", annotations=asking | notes) | {"status": {"nominatedNodeName": "a"}}
    running = pod("running", on="a", annotations=asking | notes, labels={"runai-gpu-group": "g"})
    result = plan(node("a", 16000), node("spare", 16000, 16000), waiting, running, pod("other", mem=1))
    assert "other" in result.placed
    if "waiting" not in result.placed and result.pending["waiting"]["reason"] == "InvalidRequest":
        assert next(iter(notes)) in result.why("waiting")


@given(one_damaged(NODE_NOTES))
def test_no_description_of_a_nodes_cards_stops_a_plan(notes):
    odd = labelled_node("odd", 2)
    odd["metadata"]["labels" if "nvidia.com" in next(iter(notes)) else "annotations"] |= notes
    result = plan(odd, node("spare", 16000), pod("p", mem=1))
    assert "p" in result.placed
    assert all(warning.startswith("test: Node odd: its cards take no pod: ") for warning in result.warnings)


@given(damaged(NOMINATION, POD_NOTES[GRANTS], POD_NOTES[HAMI_ALLOCATED], *dict(NODE_NOTES).values()))
def test_a_record_is_read_or_refused_by_name(text):
    readers = {
        native.NOMINATION: native.read_nomination,
        native.GRANTS: native.read_grants,
        native.CARDS: native.read_cards,
        HAMI_REGISTER: hami_annotations.registered_cards,
        HAMI_ALLOCATED: hami_annotations.recorded_devices,
    }
    for key, read in readers.items():
        try:
            assert read(text) is not None
        except Malformed as error:
            assert key in str(error)


@given(st.sampled_from(list(lint.NAMES)), damaged(*lint.NAMES[lint.RESOURCE], *lint.NAMES[lint.ANNOTATION]))
def test_a_spelling_that_is_offered_needs_no_correction(place, name):
    if meant := re.search(r"did you mean (\S+)\?$", lint.advise(place, name) or ""):
        assert lint.advise(place, meant[1]) is None


UID, ID = "0a1b2c3d-0000-4000-8000-0123456789ab", "ab" * 32
CGROUPS = (
    f"0::/kubepods.slice/kubepods-burstable-pod{UID.replace('-', '_')}.slice/cri-containerd-{ID}.scope\n",
    f"4:memory:/kubepods/burstable/pod{UID}/{ID}\n0::/\n",
)


@given(damaged(*CGROUPS))
def test_a_cgroup_gives_only_names_that_stand_in_it(text):
    uid, container = cgroups.parse(text)
    assert re.fullmatch(r"([0-9a-f-]{32,36}( [0-9a-f]{64})?)?", f"{uid} {container}".strip())
    assert f"pod{uid}" in text.replace("_", "-") or not uid
    assert container in text


@FEW
@given(st.uuids(), st.binary(min_size=32, max_size=32), st.sampled_from(CGROUPS), st.text("ghi.-/:\n"))
def test_a_cgroup_is_read_under_any_parent(uid, container, text, parent):
    text = text.replace(UID, str(uid)).replace(UID.replace("-", "_"), str(uid).replace("-", "_"))
    text = text.replace(ID, container.hex()).replace("/kubepods", f"/{parent}/kubepods", 1)
    assert cgroups.parse(text) == (str(uid), container.hex())


LIST = ryaml.dumps({"apiVersion": "v1", "items": [pod("p", mem=1), pod("q")], "kind": "List"})
FILES = (LIST, "a: &a {b: [1, 2]}\n---\n- <<: &b {c: d}\n  e: |\n    f\n- *b\n", '{"items": [{"kind": "Pod"}]}\n[1.10]')


@given(damaged(*FILES), st.sampled_from([0, split.WHOLE_BYTES]))
def test_a_file_gives_objects_or_a_line_of_it(text, whole_bytes):
    try:
        with patch.object(split, "WHOLE_BYTES", whole_bytes):
            lines = [found.line for found in documents_in("f", bytearray(text, "utf-8"), print)]
    except InputError as error:
        lines = [int(re.match(r"f: line ([0-9]+): \S", str(error))[1])]
    assert all(1 <= line <= len(re.split(r"[\n\r\x85\u2028\u2029]", text)) for line in lines)


WORDS = "yes No on OFF True true y ~ null = << .inf -.Inf .NaN 2026-01-01 1.5e+3 -0 !!set !x &a *a ? x"
BARE = st.text("0123456789_.:+-eExob", min_size=1, max_size=6) | st.sampled_from(WORDS.split())
LAYOUTS = ("k: X", "k:\n  X", "X: v", "X : v", "- X # c", "[X,X]", "{X: X}", '{"k":X}', "{X}", "k:\tX\t", "X", "? X")


@given(st.lists(BARE, min_size=1, max_size=10))
def test_the_fast_parser_gets_only_what_it_reads_as_the_careful_one_does(words):
    for text in (layout.replace("X", word).encode() for word in words for layout in LAYOUTS):
        outcomes = []
        for read in (yaml_reader.Parser(0).parse, yaml_reader.Parser(0).build):
            outcomes.append("refused")
            with suppress(Unreadable):
                outcomes[-1] = repr(read(text, 1))
        assert outcomes[0] == outcomes[1], text


@FEW
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text() | BARE.filter(lambda word: not re.search("[0-9]", word)),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab <", max_size=3), inner, max_size=3),
        max_leaves=8,
    ),
    st.booleans(),
)
def test_what_another_library_writes_is_read_back(value, flow):
    text = yaml.safe_dump([value, value], default_flow_style=flow)
    assert yaml_reader.Parser(0).build(text.encode(), 1) == [value, value]


@pytest.fixture(scope="module")
def csv_file(tmp_path_factory):
    return tmp_path_factory.mktemp("csv") / "pods.csv"


@given(text=damaged('name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\np,1000,1,2,600,"T4|V100"\nq,1,1,0,0,\n'))
def test_a_trace_gives_pods_or_names_its_file(csv_file, text):
    csv_file.write_bytes(text.encode())
    try:
        assert all(pod.name for pod in trace.read_pods(str(csv_file)))
    except InputError as error:
        assert re.match(r": (line [0-9]+: \S|no header row)", str(error).removeprefix(str(csv_file)))
