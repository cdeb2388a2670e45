"""The dashboard in Chromium. Each test leaves a screenshot in its tmp_path."""

import http.client
import random
import re
from contextlib import AsyncExitStack
from itertools import pairwise
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from aliquot.cluster.usage.scrape import AgentSamples, Sample
from aliquot.manifests.dialects import native
from aliquot.manifests.jobs.queues import queue_definition
from aliquot.sandbox.children import free_ports
from aliquot.scheduler.dashboard.data import collect_data
from aliquot.scheduler.dashboard.server import serving_dashboard
from aliquot.scheduler.metrics.scheduler import Evicted
from tests.support.builders.claims import allocated, claim, claiming, dra_node, gpu_class
from tests.support.builders.objects import GRANTS, agent_says, granted, node, pod
from tests.support.builders.teams import asking, idle, priority_class, queue, running
from tests.support.builders.vendors import amd_node, on_amd
from tests.support.caches import cache_of
from tests.support.programs import debian
from tests.support.programs.conda import installed
from tests.support.rig import call, working

MARKUP = '<img src=x onerror="document.title=1">'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = installed(debian.chromium)
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def page(browser, tmp_path):
    """It fails the test on a script's error, and on a request to anywhere but loopback."""
    context, faults = browser.new_context(), []
    context.on("weberror", lambda raised: faults.append(raised.error))
    context.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
    context.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
    yield (page := context.new_page())
    page.screenshot(path=tmp_path / "dashboard.png")
    context.close()
    assert faults == []


@pytest.fixture
def serve():
    """Serves the dashboard's data for these objects. Returns the URL, which is the same at each call."""
    stack, shown = AsyncExitStack(), []

    async def collect(objects, samples, evictions):
        cache = cache_of(objects)
        cache.decide(100)
        return await collect_data(cache, samples, evictions, leads=True)

    async def latest():
        return shown and shown[-1]

    def show(objects, silent=None, evictions=(), **samples):
        shown.append(call(collect(objects, AgentSamples(samples, silent or {}), list(evictions))))
        return url

    feed = SimpleNamespace(latest=latest, run=latest)
    url = call(stack.enter_async_context(serving_dashboard(feed, ("127.0.0.1", 0))))
    yield show
    call(stack.aclose())


def using(card, idle=(), **mib_by_pod):
    """An agent's samples of a card such as `a-0`. The pods that are not idle keep it 10% busy each."""
    samples = {
        (f"default/{name}", "main"): Sample(mib << 20, 0.1 * (name not in idle), 600 * (name in idle))
        for name, mib in mib_by_pod.items()
    }
    whole = Sample(sum(mib_by_pod.values()) << 20, sum(each.busy for each in samples.values()))
    return {f"GPU-{card}": samples | {("", ""): whole}}


def test_it_follows_a_cluster_from_the_leader_and_from_a_standby(make_rig, start_scheduler, proxy, page, monkeypatch):
    monkeypatch.setattr(native, "SANDBOX_AGENT_PORT", "example.com/unread")  # so the agent is found by its pod alone
    rig, pod_ip = make_rig(), f"127.{random.randrange(1, 255)}.{random.randrange(256)}.1"
    rig.host.address = f"{pod_ip}:{native.AGENT_PORT}"
    rig.start_agent("--recovery-seconds=2", "--idle-seconds=3")
    rig.start_kubelet()
    cluster, (first, second) = rig.cluster, (f"127.0.0.1:{port}" for port in free_ports(2))
    cluster.start_agent_pod("agent", on="gpu", address=pod_ip)
    cluster.define(queue_definition())
    cluster.request("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority_class("urgent", 50), allow=[409])
    cluster.create(queue("lab", 2), queue("default", 1, parent="lab"))
    leader = start_scheduler(cluster, f"--dashboard-address={first}")
    standby = start_scheduler(proxy, f"--dashboard-address={second}", "--lease-seconds=5", role=None)
    page.goto(f"http://{first}/")
    expect(page.locator(".card")).to_have_count(2)

    cluster.create(pod("chat", working(takes=6000, busy=40, gpu=1, mem=12000)))
    cluster.create(pod("notebook", working(takes=500, gpu=1, mem=8000)))
    cluster.grants("notebook")  # so that the next pod's condition counts both
    cluster.create(pod("huge", gpu=1, mem=90000))
    chat = page.locator(".slice", has_text="chat")
    expect(chat).to_have_attribute("title", re.compile("12,000 MiB granted, 6,000 used"))
    widths = chat.evaluate("slice => [slice.parentNode, slice, slice.firstChild].map((each) => each.offsetWidth)")
    assert [width / widths[0] for width in widths] == pytest.approx([1, 12 / 16, 6 / 16], abs=0.01)
    expect(page.locator(".slice", has_text="idle")).to_have_text(["notebookidle"])
    queues = ["labholds 1.25 · quota 2", "defaultholds 1.25 · quota 1"]
    expect(page.locator("#queues li")).to_contain_text(queues)
    expect(page.locator("#waiting")).to_contain_text("needs 90000 MiB on one card; the most free is 8000 MiB")
    page.select_option("#show", "oversized")
    expect(page.locator(".details b")).to_have_text(["default/notebook (main) in default"])
    page.select_option("#show", "")

    standby.wait_until("standby")
    other = page.context.new_page()
    other.goto(f"http://{second}/")
    expect(other.locator(".slice", has_text="idle")).to_have_text(["notebookidle"])
    expect(other.locator("#queues li")).to_contain_text(queues)
    expect(other.locator("#evictions")).to_contain_text("stands by")
    cluster.delete_pod("notebook")
    for each in (page, other):
        expect(each.locator("#waiting")).to_contain_text("the most free is 16000 MiB")
    assert "the most free is 8000 MiB" in cluster.condition("huge")["message"]  # the standby had no other source

    outage = proxy.inject("", status=503, times=1_000_000)
    proxy.cut_watches()
    cluster.create(pod("urgent", gpu=2, mem=16000, spec={"priorityClassName": "urgent"}))
    expect(other.locator(".stale #status")).to_contain_text("to reach the API server; this is")
    page.click("#queues .name >> text=lab")
    expect(page.locator("#evictions")).to_contain_text("Evicted for default/urgent")
    outage.times = 0
    expect(other.locator(".slice")).to_have_text([re.compile("urgent")] * 2)
    expect(other.locator("#status")).to_have_text("Live")

    leader.child.stop()
    expect(page.locator("#status")).to_contain_text("No answer")
    rig.kill_agent()
    other.select_option("#show", "trouble")
    expect(other.locator("#evictions")).to_contain_text("None by this scheduler")
    expect(other.locator(".node .agent-silent")).to_be_visible()


def test_a_thousand_nodes_are_paged_and_searched(serve, page, tmp_path):
    nodes = [node(f"n{at}", *[16000] * 8) for at in range(1000)]
    pods = [granted(f"job-{at}-{card}", f"n{at}-{card}", 5000 + at) for at in range(1000) for card in range(4)]
    page.goto(serve([*nodes, *pods, *(pod(f"late-{at}", mem=90000) for at in range(300))]))
    expect(page.locator("#totals")).to_contain_text("4,000 of 8,000")
    expect(page.locator(".card")).to_have_count(240)
    expect(page.locator("#waiting")).to_contain_text("And 250 more")
    page.click("#next")
    page.click("#next")
    page.reload()
    expect(page.locator("#range")).to_have_text("61\N{EN DASH}90 of 1,000 nodes")
    page.go_back()
    expect(page.locator("#range")).to_have_text("31\N{EN DASH}60 of 1,000 nodes")
    page.select_option("#order", "granted")
    expect(page.locator(".node .name").first).to_have_text("n999")
    page.screenshot(path=tmp_path / "many.png")
    page.keyboard.press("/")
    page.keyboard.type("JOB-731-2")
    page.reload()  # the search is in the URL
    expect(page.locator(".node .name")).to_have_text(["n731"])
    expect(page.locator(".slice:not(.dimmed)")).to_have_text(["job-731-2"])
    page.click(".node .name")
    expect(page.locator(".slice:not(.dimmed)")).to_have_count(4)
    page.fill("#search", "late-299")
    expect(page.locator("#waiting .name")).to_have_text(["default/late-299"])


def test_marks_filters_and_clicks_find_what_they_name(serve, page):
    sleepers = [f"sleeper-{at}" for at in range(13)]
    objects = [
        *(node(f"node-{at}", 16000) for at in (1, 10, 11)),
        *(node("cordoned", 16000, unschedulable=True), node("unready", 16000, ready=False), node("mute", 16000)),
        *(queue("lab"), queue("vision", 1, parent="lab", idle={"after": "1m", "action": "WhenNeeded"}), queue("lab-2")),
        *(idle(running(name, "node-1-0", "vision", mib=1000), "2020-01-01T00:00:00Z") for name in sleepers),
        *(running("awake", "node-10-0", "lab-2", mib=1000), running("unheard", "mute-0", "lab-2", mib=1000)),
        *(asking("large", "vision", gpu=1, mem=90000), asking("larger", "lab-2", gpu=1, mem=91000)),
    ]
    evictions = [Evicted(0, f"default/gone-{name}", "preempt", "Evicted", name) for name in ("vision", "lab-2")]
    samples = {"node-1": using("node-1-0", sleepers, **dict.fromkeys(sleepers, 900))}
    page.goto(serve(objects, {"mute": "timed out"}, evictions, **samples, **{"node-10": using("node-10-0", awake=900)}))
    nodes, listed = page.locator(".node .name"), page.locator(".details b")
    all_sleepers = [f"default/{name} (main) in vision" for name in sorted(sleepers)]

    for show, names in {"free": ["node-11"], "trouble": ["cordoned", "mute", "unready"], "idle": ["node-1"]}.items():
        page.select_option("#show", show)
        expect(nodes).to_have_text(names)
    expect(listed).to_have_text(all_sleepers)
    expect(page.locator(".details li").first).to_contain_text("Idle for 10 min. Its queue's idle policy may evict it.")
    page.select_option("#show", "")
    page.locator("#search").press_sequentially("idle")
    expect(listed).to_have_text(all_sleepers)
    page.go_back()  # over the whole word
    expect(nodes).to_have_count(6)
    page.get_by_role("button", name="node-1", exact=True).click()
    expect(nodes).to_have_text(["node-1"])
    page.go_back()
    page.get_by_role("button", name="lab", exact=True).click()
    expect(listed).to_have_text(all_sleepers)
    expect(page.locator("aside .name")).to_have_text(["lab", "vision", "default/large", "default/gone-vision"])


def test_totals_and_waste_count_only_what_is_measured(serve, page):
    pods = [
        running("notebook", "a-0", "vision", mib=4096),
        running("train", "a-0", "vision", mib=2048),
        running("chat", "a-0", "serving", mib=8192),
        running("unseen", "b-0", "serving", mib=1024),
    ]
    objects = node("a", 20480), node("b", *[80000] * 40), queue("vision"), queue("serving"), *pods
    page.goto(serve(objects, a=using("a-0", ["notebook"], notebook=4096, train=1024, chat=2048)))
    for total in ("<1% of all memory granted", "Memory granted70%of 1 measured card", "Memory used35%of 1 measured"):
        expect(page.locator("#totals")).to_contain_text(total)

    page.click("#views >> text=Waste")
    expect(page.locator(".teams td")).to_have_text(
        ["servingqueue · 1 grant", "8", "2", "0", "6", "10%", "visionqueue · 2 grants", "6", "5", "4", "5", "5%"]
    )
    expect(page.locator("#waste")).to_contain_text("Left out as not measured: 1 grant")
    names = page.locator(".containers .name")
    expect(names).to_contain_text(["chat", "notebook", "train"])
    page.click(".containers th >> text=Used")
    expect(names).to_contain_text(["notebook", "chat", "train"])
    page.click(".containers th >> text=Used")
    page.reload()
    expect(names).to_contain_text(["train", "chat", "notebook"])
    page.click(".teams >> text=vision")
    expect(names).to_have_text(["default/train (main)", "default/notebook (main)"])


def test_shared_claims_other_vendors_and_quotas_by_model(serve, page):
    shared = dra_node("d", 1), [gpu_class(), allocated(claim("c"), "d", "gpu-0", to=["first", "second"])]
    sharers = [claiming(name, "c", on="d") for name in ("first", "second")]
    amd = amd_node("amd", 2, {"amd.com/gpu.product-name": "MI300X"}), on_amd("rocm", "q", on="amd")
    page.goto(serve([*shared[0], *shared[1], *sharers, *amd, queue("q", models={"MI300X": {"quota": 2}})]))
    expect(page.locator("#queues")).to_contain_text("MI300X: holds 1 · quota 2")
    page.fill("#search", "second")
    expect(page.locator(".details")).to_contain_text("Shares the claim c with default/first. Memory: 16,384 MiB")
    expect(page.locator(".slice:not(.dimmed)")).to_have_text(["firstshared"])
    page.fill("#search", "rocm")
    expect(page.locator(".details")).to_contain_text("Memory: the whole card, use not measured")


def test_neighbours_can_be_told_apart_and_the_focus_outlives_a_refresh(serve, page, tmp_path):
    names = [f"finetune-llama-seventy-billion-{run}-worker-of-the-gang-{at}" for run in "ab" for at in (0, 1)]
    teams = [running(f"p{at:02}", f"b-{at // 10}", f"team-{at % 12}", mib=1500) for at in range(30)]
    objects = [node("a", 16000), node("b", *[16000] * 3), *teams, *(granted(name, "a-0", 4000) for name in names)]
    page.goto(serve(objects))
    expect(page.locator(".slice")).to_have_count(34)
    colours = page.locator(".slice").evaluate_all("all => all.map((each) => each.style.getPropertyValue('--hue'))")[4:]
    assert all(one != other for one, other in pairwise(colours))
    assert colours[:18] == colours[12:]
    uncut = """all => all.map((label) => [...label.children]
        .filter((part) => part.scrollWidth <= part.clientWidth).map((part) => part.textContent).join(""))"""
    assert page.locator(".label").evaluate_all(uncut)[:4] == ["a-0", "a-1", "b-0", "b-1"]
    page.screenshot(path=tmp_path / "names.png")

    last = page.locator(f".slice[title^='default/{names[-1]}']")
    last.focus()
    serve([*objects[:-4], objects[-1]], a=using("a-0", **{names[-1]: 1000}))
    expect(last).to_have_attribute("title", re.compile("1,000 used"))
    expect(last).to_be_focused()


def test_every_view_is_one_tap_away_on_a_phone(serve, page):
    long = "a-name-that-is-far-too-long-for-one-line-of-a-phone-" * 2 + "end"
    objects = [*(node(f"n{at}", *[16000] * 8) for at in range(20)), node("a", 16000), queue(long)]
    objects += [running(long, "a-0", long, mib=9000), asking(f"{long}-2", long, gpu=1, mem=90000)]
    page.set_viewport_size({"width": 390, "height": 844})
    page.goto(serve(objects, None, [Evicted(0, long, "preempt", long)], a=using("a-0", **{long: 100})))
    for view in ("queues", "waiting", "evictions", "waste", "nodes"):
        page.click(f"#views >> text={'cards' if view == 'nodes' else view}")
        expect(page.locator(f"#{view} .name").first).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_card_out_of_service_shows_its_cause(serve, page):
    faulty = {"healthy": False, "cause": "Xid 95; the card needs a reset"}
    stale = {"healthy": False, "cause": "the CDI spec /etc/cdi/nvidia.yaml is stale: it is for the driver 575.57.08"}
    nodes = node("a", 16000, faulty), agent_says(node("b", stale), accepting=False)
    page.goto(serve([*nodes, granted("hit", "a-1", 9000)]))
    expect(page.locator(".cause")).to_have_text([faulty["cause"], stale["cause"]])
    expect(page.locator(".node", has_text="agent-not-ready").locator(".name")).to_have_text(["b"])
    page.goto(f"{page.url}#search=xid")
    page.reload()
    expect(page.locator(".node .name")).to_have_text(["a"])
    page.fill("#search", "")
    expect(page.locator(".cause")).to_have_count(2)


def test_what_is_borrowed_is_drawn_and_a_refusal_is_marked(serve, page):
    borrower = granted("borrower", "b-0", 4000)
    notes = borrower["metadata"]["annotations"]
    notes[GRANTS] = notes[GRANTS].replace('"memory_mib"', '"ceiling_mib": 14000, "memory_mib"')
    samples = {
        ("", ""): Sample(12002 << 20),
        ("default/borrower", "main"): Sample(12000 << 20, borrowed_bytes=8000 << 20),
        ("default/greedy", "main"): Sample(2 << 20, refusals=1),
    }
    objects = node("b", 16000), node("c", 16000), borrower, granted("greedy", "b-0", 4000)
    page.goto(serve(objects, b={"GPU-b-0": samples}))
    expect(page.locator("#totals")).to_contain_text("Memory borrowed7.8 GiB")
    expect(page.locator(".slice")).to_have_text(["borrower+", "greedy"])
    loan, bar = (page.locator(each).first.bounding_box()["width"] for each in (".loans .loan", ".bar"))
    assert loan / bar == pytest.approx(0.5, abs=0.01)
    page.select_option("#show", "refused")
    expect(page.locator(".details .flag")).to_have_text(["refused"])
    page.select_option("#show", "borrowed_mib")
    expect(page.locator(".node .name")).to_have_text(["b"])
    figures = "4,000 MiB granted, a ceiling of 14,000, 12,000 used, 8,000 of it borrowed"
    expect(page.locator(".details")).to_contain_text(figures)


def test_users_text_stays_text(serve, page):
    faulty = {"healthy": False, "cause": MARKUP}
    objects = [
        node("a", 16000, faulty, model=MARKUP),
        queue(MARKUP),
        granted(MARKUP, "a-0", 9000),
        pod("p", mem=MARKUP),
    ]
    url = serve(objects, {"a": MARKUP}, [Evicted(0, MARKUP, MARKUP, MARKUP)], a=using("a-0", **{MARKUP: 1}))
    page.goto(f"{url}/#search=img&show=constructor&order=constructor&page=-x")
    for place in (
        "#problem",
        ".silence",
        ".model",
        ".cause",
        ".slice",
        ".details",
        "#queues",
        "#waiting",
        "#evictions",
    ):
        expect(page.locator(place)).to_contain_text("<img src=x")
    page.click("#views >> text=Waste")
    expect(page.locator(".containers")).to_contain_text("<img src=x")
    assert (page.locator("img").count(), page.title()) == (0, "Aliquot")


def test_it_is_read_only_and_answers_no_other_sites_name(serve):
    address = serve([]).removeprefix("http://")

    def status(method, host):
        connection = http.client.HTTPConnection(address)
        connection.request(method, "/data", headers={"Host": host})
        return connection.getresponse().status

    hosts = ("localhost:8080", "[::1]:1", address, "example.com", "127.0.0.1.example.com")
    assert [status("GET", host) for host in hosts] == [200, 200, 200, 403, 403]
    assert status("POST", address) == 405
