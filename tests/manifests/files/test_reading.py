"""Files as people and tools really write them, and files that cannot be read."""

import gzip
import json

import pytest
import ryaml
import yaml

from aliquot.manifests.files import documents, encoding, split
from tests.support.builders.objects import granted, node, pod, with_meta
from tests.support.in_process import planned, run

OBJECTS = [
    node("a", 16000),
    granted("old", "a-0", 4000),
    pod("new", mem=8000),
    pod("huge", mem=9000, spec={"priority": -1}),
]
PARTS = [ryaml.dumps(item) for item in OBJECTS]
YAML = "---\n".join(PARTS)
POD = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: p\nspec:\n  containers:\n  - name: main\n    image: app\n"
OWNER = "apiVersion: apps/v1\nkind: ReplicaSet\nmetadata:\n  name: j\nspec:\n  replicas: 0"
LOGS = (
    "==== START logs for container c of pod a/b ====\n---\n\t{[ kind: x==== END logs for container c of pod a/b ====\n"
)


def as_list(items, kind="List"):
    return {"apiVersion": "v1", "items": items, "kind": kind, "metadata": {"resourceVersion": ""}}


def typed_list(kind):
    items = [item for item in OBJECTS if item["kind"] == kind]
    return as_list(
        [{k: v for k, v in item.items() if k not in ("kind", "apiVersion")} for item in items], f"{kind}List"
    )


LIST = ryaml.dumps(as_list(OBJECTS))
TYPED = [typed_list("Node"), as_list(None, "EventList"), typed_list("Pod")]


@pytest.fixture(params=["whole", "item by item"])
def write(request, tmp_path, monkeypatch):
    """Each case is also read as a large file would be."""
    if request.param != "whole":
        monkeypatch.setattr(split, "WHOLE_BYTES", 30)

    def write(content):
        (tmp_path / "in.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "in.yaml"

    return write


def cases(table):
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), id=name) for name, case in table.items()]


ORDINARY = {
    "BOM and CRLF": YAML.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": LIST.replace("\n", "\r"),
    "UTF-16": LIST.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 JSON": json.dumps(OBJECTS).encode("utf-16"),
    "Windows-1252": f"# caf\xe9\n{YAML}".encode("cp1252"),
    "joined, with marks": b"".join(f"---\n{part}".encode("utf-8-sig") for part in PARTS),
    "empty documents": f"---\n# nothing\n---\n{YAML}---\nkind: Service\n---\nnull\n--- # end",
    "directives": "".join(f"%YAML 1.2\n---\n{part}...\n" for part in PARTS),
    "no last line break": YAML.rstrip(),
    "an owner on an unfinished line": f"{YAML}---\n{OWNER}",
    "List": LIST,
    "List with comments": LIST.replace("\n- ", "\n\n# next\n- "),
    "indented List": "kind: List\nitems:\n" + "".join(f"  {line}\n" for line in ryaml.dumps(OBJECTS).splitlines()),
    "List in flow style": "---\n" + yaml.safe_dump(as_list(OBJECTS), default_flow_style=True),
    "JSON": json.dumps(as_list(OBJECTS), indent="\t"),
    "JSON lines": "\n".join(map(json.dumps, OBJECTS)),
    "JSON documents": "\n---\n".join(map(json.dumps, OBJECTS)),
    "dump as JSON": "".join(json.dumps(each, indent=4) + "\n" + LOGS for each in TYPED),
    "dump as YAML": "---\n".join(ryaml.dumps(each) + LOGS for each in TYPED),
    "helm install --dry-run": f"NAME: x\nLAST DEPLOYED: Mon\nMANIFEST:\n---\n{YAML}\nNOTES:\n1. Run: a: b\n---\n",
    "helm template of a pulled chart": f"Pulled: r/x:1\nDigest: sha256:0\n---\n# Source: x/templates/a.yaml\n{YAML}",
    "templates as text": YAML.replace("annotations: {}", "annotations:\n    note: |\n      {{ .Labels.pod }} ${HOME}"),
    "a no-break space as text": YAML.replace("annotations: {}", "annotations:\n    note: Note:\xa0a"),
    "anchors": f"""{PARTS[0]}---
{PARTS[1]}---
kind: List
items:
- &pod
  kind: Pod
  metadata: {{name: new}}
  spec: &spec
    containers: [&main {{name: main, resources: {{limits: {{nvidia.com/gpumem: 8000}}}}}}]
- metadata: {{name: huge}}
  <<: *pod
  spec:
    <<: [{{priority: -1}}, *spec]
    containers: [{{<<: *main, resources: {{limits: {{nvidia.com/gpumem: 9e3}}}}}}]
""",
}


@pytest.mark.parametrize("content", cases(ORDINARY))
def test_an_ordinary_file_reads_as_a_clean_one(write, content):
    result = planned(write(content))
    assert result.json == planned("-", input=json.dumps(OBJECTS)).json
    assert (result.grants("new"), list(result.pending)) == ([("GPU-a-0", 8000, 0)], ["huge"])
    assert "warning" not in result.warnings


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ascii_bytes", [0, encoding.CHUNK_BYTES - 1, 2 * encoding.CHUNK_BYTES + 5])
@pytest.mark.parametrize("word", ["é", "München", "nœud \u2013 5 €", "\xa0"])
def test_letters_are_kept_wherever_the_first_one_stands(tmp_path, saved_as, ascii_bytes, word):
    text = f"{'#' * ascii_bytes}{word}\nend: {word}\n"
    (tmp_path / "file").write_bytes(text.encode(saved_as))
    assert encoding.read_text(str(tmp_path / "file")).lstrip("#") == text.lstrip("#")


def test_a_broken_byte_does_not_garble_the_rest_of_a_log(tmp_path):
    (tmp_path / "log").write_bytes(b"\xe2\x96 cut\n" + "│ é\n".encode())
    assert b"".join(encoding.utf8_chunks(tmp_path / "log", is_log=True)).decode() == "\ufffd cut\n│ é\n"


@pytest.mark.parametrize("parts", [PARTS, list(map(ryaml.dumps, TYPED))], ids=["objects", "lists"])
def test_no_object_is_lost_for_want_of_a_separator(write, parts):
    result = planned(write("".join(parts)))
    assert (list(result.placed), list(result.pending)) == (["new"], ["huge"])
    assert f"line {parts[0].count(chr(10)) + 1}: no `---` before this object" in result.warnings


BARE = """
yes on No y True true 0755 089 0x1F 1_000 +1 1e3 1.10 1.0 .5 .inf 12:30 = <<
2026-01-01 2026-13-45 2026-06-01T12:00:00.50+02:00
"""


@pytest.mark.parametrize("bare", BARE.split())
def test_a_bare_label_is_the_text_that_was_written(bare):
    written = f"{POD}  nodeSelector:\n    {bare if bare != '<<' else 'k'}: {bare}\n"
    nodes = [node("a"), node("b", labels={bare if bare != "<<" else "k": bare})]
    assert planned("-", input=f"{json.dumps(nodes)}\n---\n{written}").node("p") == "b"


def test_a_bare_label_in_json_too():
    text = json.dumps([node("a", labels={"v": "1.10"}), pod("p", spec={"nodeSelector": {"v": "BARE"}})])
    assert planned("-", input=text.replace('"BARE"', "1.10")).node("p") == "a"


@pytest.mark.parametrize(
    ("bare", "mib"),
    [("0755", 493), ("0o17", 15), ("089", 89), ("0x10", 16), ("1_000", 1000), ("1e3", 1000), ("8.00", 8)],
)
@pytest.mark.parametrize("beside", ["", "  nodeSelector: null\n"])
def test_a_bare_amount_is_the_number_that_kubernetes_reads(bare, mib, beside):
    text = f"{PARTS[0]}---\n{POD}    resources:\n      limits:\n        nvidia.com/gpumem: {bare}\n{beside}"
    assert planned("-", input=text).grants("p") == [("GPU-a-0", mib, 0)]


@pytest.mark.parametrize(("bare", "placed"), [("yes", []), ("y", []), ("On", []), ("off", ["p"]), ("N", ["p"])])
def test_a_switch_may_be_spelt_as_in_yaml_1_1(bare, placed):
    text = PARTS[0].replace("spec: {}", f"spec: {{unschedulable: {bare}}}") + f"---\n{POD}"
    result = planned("-", input=text)
    assert (list(result.placed), "warning" in result.warnings) == (placed, False)


@pytest.mark.parametrize("bare", ["2026-01-02", "2026-01-02T00:00:00Z", "2026-01-01 20:00:00 -04:00"])
def test_a_bare_time(bare):
    pods = [
        with_meta(pod(name, mem=8000), creationTimestamp=time)
        for name, time in (("a", "2026-01-02T00:00:01Z"), ("b", "BARE"), ("c", "2026-01-01T23:59:59Z"))
    ]
    text = ryaml.dumps([node("n", 16000), *pods]).replace("BARE", bare)
    assert list(planned("-", input=text).placed) == ["c", "b"]


def doubling(first, step):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {step.replace('*', f'*a{n}')}\n" for n in range(2000))


SERVED = "  creationTimestamp: '2026-01-01T00:00:00Z'\n  resourceVersion: '7'\n  uid: u\n  name:"
BEFORE = "kind: Service\n---\nkind: List\nitems:\n- kind: Service\n- kind: Pod\n"  # six lines
UNREADABLE = {
    "tab": ("kind: Pod\nmetadata:\n\tname: x\n", "line 3: indented with a tab"),
    "tab after spaces": (f"{BEFORE}  a:\n  \tb: 1\n", "line 8: indented with a tab"),
    "tab after a value": (f"{BEFORE}\tb: 1\n", "line 7: indented with a tab"),
    "no-break space": ("kind: Pod\nmetadata:\n\xa0\xa0name: x\n", "line 3: a no-break space"),
    "no-break space after a key": ("kind: Pod\nmetadata:\n  name:\xa0x\n", "line 3: a no-break space"),
    "no-break space between keys": ("kind: Pod\napiVersion:\xa0v1\nmetadata: {}\n", "line 2: a no-break space"),
    "comment in JSON": ('// saved\n{\n"a": 1}', "line 1: a comment"),
    "JSON with tabs and no comma": ('{\n\t"a": "1"\n\t"b": 2\n}', "line 3: JSON is malformed: expected ','"),
    "indentation": (f"{BEFORE}    a: b\n", "line 7: unexpected `: `"),
    "cut in a quote": (f'{BEFORE}  a: "cut\n    off', "line 7: a quote is never closed"),
    "cut in brackets": (f"{BEFORE}  a: [1,\n    2", "line 7: a bracket is never closed"),
    "cut in a key": (f"{POD}    resou", "line 9: the file seems to be cut off"),
    "cut JSON": ('{"kind": "List",\n "items": [', "line 2: the JSON never ends"),
    "cut List": (LIST[: LIST.index("    name: new")], "begins at line 1 has no `kind: List`"),
    "cut in the List's kind": (LIST[: LIST.index("kind: List") + 8], "cut off"),
    "cut before the name": (POD[: POD.index("\n  name")], "line 3: the last object has no name"),
    "cut before the containers": (POD[: POD.index("ame: main")], "line 7: the last object has no containers"),
    "cut before the status": (POD.replace("  name:", SERVED)[:-2], "line 11: the last object has no status"),
    "cut in logs": (f"{LIST}{LOGS[:60]}", "these logs never end"),
    "cut UTF-16": ("a: 1\nb: 2".encode("utf-16")[:-1], "line 2: bytes that are not text, or a cut-off character"),
    "Shift JIS": ("a: 1\n# 、\n".encode("shift_jis"), "line 2: bytes that are not text"),
    "gzip": (gzip.compress(YAML.encode()), "line 1: bytes that are not text"),
    "JSON without a comma": ('{"kind": "List",\n "items": [],\n "a": "1" "b": 2\n}', "line 3: "),
    "table": ("NAME   READY\nchat   1/1\n", "line 1: this is a table that kubectl printed"),
    "describe": ("Name:         chat\nNamespace:    ml\n", "line 1: this is the output of `kubectl describe`"),
    "names": ("kind: Service\n---\npod/chat\n", "line 3: expected a Kubernetes object, found 'pod/chat'"),
    "template": (f"{BEFORE}  name: {{{{ .Release.Name }}}}\n", "line 7: an unrendered template"),
    "template's condition": ("{{- if .Values.on }}\n" + POD, "line 1: an unrendered template"),
    "template's include": (
        f'{POD}    {{{{- include "x" . | nindent 4 }}}}\n    a: b\n',
        "line 9: an unrendered template",
    ),
    "Jinja": (f"{POD}{{% if gpu %}}\n", "line 9: an unrendered template"),
    "template that parses": (
        f"{BEFORE}  metadata:\n    name: a-{{{{ .Values.x }}}}\n",
        "line 6: this Pod is an unrendered",
    ),
    "envsubst": (f"{POD}    resources:\n      limits:\n        cpu: ${{CPUS}}\n", "line 1: this Pod is an unrendered"),
    "fence": (f"```yaml\n{POD}```\n", "line 1: a Markdown fence"),
    "conflict": (f"{POD}<<<<<<< HEAD\na: 1\n", "line 9: a marker of a merge conflict"),
    "NUL": ("a: 1\n\0", "line 2: not a text file"),
    "colour": (f"{BEFORE}  é: é\n  \x1b[1mb: 1\n", "line 8: a control character"),
    "unknown alias": (f"{BEFORE}  a: *b\n", "line 7: *b refers to no finished anchor"),
    "alias of itself": ("a: 1\nb: &b [*b]\n", "line 2: *b refers to no finished anchor"),
    "merge of text": (f"{BEFORE}  <<: text\n", "line 7: << needs a mapping"),
    "deep brackets": ("a: 1\nb: " + "[" * 100_000, "line 2: nested deeper"),
    "deep brackets among closed ones": ("a: " + '[[], "]", ' * 100_000, "line 1: nested deeper"),
    "deep JSON": ("\n" + '{"a":' * 100_000 + "1" + "}" * 100_000, "line 2: nested deeper"),
    "deep lists": ("- " * 100_000 + "a", "line 1: nested deeper"),
    "deep keys": ("? " * 100_000 + "a", "line 1: nested deeper"),
    "deep blocks": ("".join(" " * n + "a:\n" for n in range(1100)), "nested deeper"),
    "deep aliases": (doubling("[x]", "[*]"), "line 1000: nested deeper"),
    "deep Lists": ("[" * 10 + "]" * 10, "line 1: Lists nested deeper"),
    "alias bomb": (doubling("[x]", "[*, *]"), "line 20: aliases expand to more than"),
    "merge bomb": (doubling("{x: 1}", "{<<: [*, *]}"), "aliases expand to more than"),
}


@pytest.mark.parametrize(("content", "message"), cases(UNREADABLE))
def test_what_cannot_be_read_is_refused_with_its_line(write, content, message):
    path = write(content)
    done = run("plan", path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert done.stderr.startswith(f"error: {path}: line ")
    assert message in done.stderr


@pytest.mark.parametrize("dump", [LIST, json.dumps(as_list(OBJECTS), indent=4)], ids=["YAML", "JSON"])
def test_a_list_is_refused_wherever_its_items_are_cut(write, dump):
    for end in range(dump.index("items") + 6, dump.rindex("List"), 7):
        with pytest.raises(documents.InputError, match=r"line [0-9]+: .*cut off"):
            list(documents.read_documents([str(write(dump[:end]))], print))


@pytest.mark.parametrize("dump", [ryaml.dumps, lambda value: json.dumps(value, indent=1)], ids=["YAML", "JSON"])
def test_a_warning_gives_the_line_of_its_object(write, dump):
    text = dump(as_list([node("a"), {"kind": "Node", "metadata": {"name": "b"}, "spec": {"taints": 1}}]))
    line = text[: text.rindex("Node")].count("\n") + (not text.startswith("{"))
    assert f"in.yaml: line {line}: Node b: skipped" in planned(write(text)).warnings


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (f"{POD}    resources:", "line 9: the last line is unfinished"),
        ("[{op: add}, {op: remove}]", "line 1: skipped, because it has no kind, as are 1 more"),
    ],
)
def test_what_may_not_be_meant_gets_a_warning(content, warning):
    assert warning in planned("-", input=content).warnings


def test_a_kustomization_is_not_applied_and_says_so(tmp_path):
    (tmp_path / "kustomization.yaml").write_text("resources: [a.yaml]\n")
    assert "kustomization.yaml: a kustomization is not applied" in planned(tmp_path).warnings


def test_limits_on_size_and_objects(tmp_path, monkeypatch):
    with (tmp_path / "huge.yaml").open("wb") as sparse:
        sparse.truncate(encoding.MAX_FILE_BYTES + 1)
    assert "huge.yaml: larger than the limit of 16 GiB" in run("plan", tmp_path / "huge.yaml").stderr
    (tmp_path / "huge.yaml").unlink()
    monkeypatch.setattr(split, "MAX_OBJECTS", 3)
    for many in (YAML, LIST, json.dumps(OBJECTS)):
        assert "more than the limit of 3 objects" in run("plan", "-", input=many).stderr
