"""The command on folders: its formats, its errors, and text that must stay text."""

import json
import re
import shlex
import socket
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from aliquot.cli.main import app
from aliquot.model.errors import InputError
from tests.support.builders import incidents as i
from tests.support.builders.oom_scenarios import SCENARIOS

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "docs" / "examples" / "evidence"
NASTY = "<script>alert(1)</script> [red]x[/] \x1b]0;title\x07 | ``` ![a](http://example.com) $(id) '\"} \u202e"


def printed(folder, *flags, pod="ml/chat"):
    return CliRunner().invoke(app, ["diagnose", pod, "--evidence", str(folder), *flags], catch_exceptions=False).stdout


def tags_of(page):
    tags = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(page)
    return tags


def test_the_example_reads_as_the_manual_shows_it_without_the_agents_extra():
    blocked = "import sys; sys.modules.update(grpc=None, pynvml=None, cryptography=None, rattler=None)"
    program = f"{blocked}; import aliquot.diagnose.collect.collect; from aliquot.cli.main import main; main()"
    command = [sys.executable, "-c", program, "diagnose", "ml/chat", "--evidence", EXAMPLE]
    report = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    shown = re.search(r"```text\n(.*?)```", (ROOT / "docs" / "diagnose.md").read_text(), re.DOTALL)[1]
    for passage in shown.split("..."):
        assert " ".join(passage.split()) in " ".join(report.split())
    headings = ["lab/sweep-3", "\nTimeline", "\nMemory used", "\nEvidence", "\nExcluded", "\nCollection plan"]
    assert sorted(headings, key=report.index) == headings
    assert "no reads ran" in report


def test_a_reply_that_is_almost_json_is_named_and_not_taken_for_a_log(tmp_path):
    (tmp_path / "pod.yaml").write_text((EXAMPLE / "pod.yaml").read_text())
    (tmp_path / "metrics.json").write_text((EXAMPLE / "metrics.json").read_text().rstrip()[:-1] + ",}")
    assert "metrics.json: not JSON" in printed(tmp_path)


def test_a_folder_contacts_nothing_whatever_flags_come_with_it(monkeypatch):
    def forbidden(*_, **__):
        raise AssertionError("it reached out")

    monkeypatch.setattr(socket.socket, "__init__", forbidden)
    monkeypatch.setattr(subprocess.Popen, "__init__", forbidden)
    flags = ["--prometheus=https://ann:hunter2@prometheus.example.com", "--aks=a/b/c", "--context=prod", "-ojson"]
    report = printed(EXAMPLE, *flags)
    assert json.loads(report)["reads"] == []
    assert "kubectl --context=prod get" in report and "https://prometheus.example.com/api" in report
    assert "hunter2" not in report


@pytest.fixture
def nasty(tmp_path):
    metrics = i.card(i.filling(), uuid=NASTY) + i.share(70, 20, uuid=NASTY, pod=NASTY)
    subject = i.pod(mib=8192, card=NASTY, meta={"name": NASTY}, spec={"nodeName": NASTY})
    return i.write(tmp_path, i.evidence(subject, i.log(f"{i.CUDA_OOM} {NASTY}"), metrics) | {"<img src=x>.bin": "?"})


@pytest.mark.parametrize("form", ["table", "markdown", "html", "json"])
def test_nothing_steers_the_terminal(nasty, form):
    report = printed(nasty, "-o", form, pod=f"ml/{NASTY}")
    assert report.replace("\n", "").isprintable()
    assert "alert(1)" in report and "img src=x" in report


def test_the_page_is_one_file_with_its_chart_and_no_markup_but_its_own(nasty):
    page = printed(nasty, "-o", "html", pod=f"ml/{NASTY}")
    own = "html head meta title style body h1 h2 h3 span table tr th td ul li b p pre svg path text"
    assert tags_of(page) == set(own.split())


def test_a_ticket_has_no_markup_but_its_own(nasty):
    page = MarkdownIt().enable("table").render(printed(nasty, "-o", "markdown", pod=f"ml/{NASTY}"))
    assert tags_of(page) == set("p strong h2 table thead tbody tr th td ul li pre code".split())  # noqa: SIM905
    assert "&lt;script&gt;alert(1)&lt;/script&gt; [red]x[/]" in page


def test_the_plan_quotes_names_for_the_shell_and_for_promql(nasty):
    plan = json.loads(printed(nasty, "-o", "json", pod=f"ml/{NASTY}"))["plan"]
    words = [word for step in plan for word in shlex.split(step["command"], comments=True)]
    assert NASTY in words
    queries = [word for word in words if word.startswith("query=")]
    assert any(f"UUID={json.dumps(NASTY, ensure_ascii=False)}" in query for query in queries)
    for query in queries:
        assert re.fullmatch(r'query=\w*\{(?:\w+=~?"(?:[^"\\]|\\.)*",?)+\}\[\d+s\]', query)


def test_files_are_known_by_content_and_the_rest_are_named(tmp_path):
    files = SCENARIOS["card-full"][0]
    i.write(tmp_path, files)
    (tmp_path / "pod.json").rename(tmp_path / "a.txt")
    (tmp_path / "metrics.json").rename(tmp_path / "b")
    odd = {"photo.png": b"\x89PNG\0\0", "cut.json": '{"status": "succ', "notes.txt": "call Ann", "deep": '{"a":' * 9999}
    denied = {"denied.json": {"status": "error", "error": "query timed out"}, "now.txt": 'DCGM_FI_DEV_FB_FREE{a="b"} 0'}
    outcome = i.diagnose(tmp_path, odd | denied)
    assert outcome.supported == {"CARD", "self"}
    assert sorted(entry.partition(":")[0] for entry in outcome.json["unrecognised"]) == sorted(odd)
    assert "query timed out" in outcome.text and "now.txt: a scrape" in outcome.excluded


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ml/other", "--evidence", EXAMPLE], r"no pod ml/other \(it has ml/chat\)"),
        (["lab/chat", "--evidence", EXAMPLE], "no pod lab/chat"),
        (["ml/chat", "--evidence", EXAMPLE / "pod.yaml"], "not a folder"),
        (["ml/chat", "--evidence", EXAMPLE, "--save", "x"], "give one of them"),
        (["ml/", "--evidence", EXAMPLE], "NAMESPACE/POD"),
        (["ml/chat", "--evidence", EXAMPLE, "--since", "noon"], "--since must be a time"),
        (["ml/chat", "--evidence", EXAMPLE, "--since", "1h", "--until", "2h"], "must be before"),
        (["ml/chat", "--evidence", EXAMPLE, "--cluster-selector", 'a=~"b"'], "LABEL=VALUE"),
        (["ml/chat", "--evidence", EXAMPLE, "--prometheus", "prometheus:9090"], "must be a URL"),
        (["ml/chat", "--kubeconfig", "missing", "--save", EXAMPLE], "is not empty"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        CliRunner().invoke(app, ["diagnose", *map(str, arguments)], catch_exceptions=False)


def test_a_broken_pod_file_is_named_with_its_line(tmp_path):
    with pytest.raises(InputError, match=r"pod\.json: line 2"):
        i.diagnose(tmp_path, {"pod.json": '{"kind": "Pod",\n "metadata": {"name": ]}}'})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            {"kind": "Pod", "metadata": {"namespace": "ml"}},
            r"no pod ml/chat\. .*\npod.json: line 1: a Pod with no name",
        ),
        ({"kind": "Pod", "metadata": {"name": None}}, "a Pod with no name"),
        ({"kind": "Pod", "metadata": {"name": "other", "namespace": None}}, r"\(it has ml/other\)"),
        ({"kind": "pod", "metadata": {"name": "chat"}}, "pod.json: has only objects of kind 'pod', and .* are Pod,"),
        ("\n", "pod.json: is empty"),
    ],
)
def test_why_a_file_is_not_the_pod_is_said(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        i.diagnose(tmp_path, {"pod.json": content})


def test_what_is_missing_is_never_printed_as_a_value(tmp_path):
    killed = {"terminated": {"reason": "OOMKilled", "finishedAt": i.at(-500)}}
    status = {"containerStatuses": [i.status_of("main", i.ended(), killed)]}
    others = [{"kind": "Node"}, i.pod(i.RUNNING, restarted=False, meta={"uid": None})]
    files = i.evidence(i.pod(status=status, spec={"nodeName": None}), objects=others, reply={"status": "error"})
    files["metrics.json"] = i.card(100, uuid=None) + i.series(None, 1)
    outcome = i.diagnose(tmp_path, files)
    assert "None" not in outcome.text
    assert "ended too (OOMKilled at" in outcome.excluded and "A pod with no UID" in outcome.excluded
    assert outcome.json["unrecognised"] == ["objects.json: line 1: a Node with no name"]


@pytest.mark.parametrize("edit", [{"time": 1e300}, {"question": {"namespace": "ml", "pod": "chat", "until": 1e300}}])
def test_a_damaged_receipt_is_named_and_stops_nothing(tmp_path, edit):
    receipt = {"format": "aliquot-diagnose", "version": 1, "question": {"namespace": "ml", "pod": "chat"}, "time": 9}
    outcome = i.diagnose(tmp_path, i.evidence(i.pod(i.RUNNING, restarted=False), receipt=receipt | edit))
    assert [entry.partition(":")[0] for entry in outcome.json["unrecognised"]] == ["receipt.json"]


@pytest.mark.parametrize(("before", "cause"), [("```json\n", "a Markdown fence"), ("// saved\n", "a comment")])
def test_a_pasted_reply_is_not_taken_for_a_scrape(tmp_path, before, cause):
    reply = before + (EXAMPLE / "metrics.json").read_text()
    outcome = i.diagnose(tmp_path, i.evidence(i.pod()) | {"metrics.json": reply})
    assert outcome.json["unrecognised"][0].startswith(f"metrics.json: line 1: {cause}")
