"""The chart shows the slice, and the page can be read on a phone."""

import pytest
from playwright.sync_api import sync_playwright

from tests.support.builders import incidents as i
from tests.support.in_process import run
from tests.support.programs import debian
from tests.support.programs.conda import installed

REFUSED = i.log(i.shim(), i.CUDA_OOM)
CARD, BOTH = i.card(20000), i.card(20000) + i.share(7, 8)


def report(folder, files, *flags):
    return run("diagnose", "ml/chat", "--evidence", i.write(folder, files), *flags).stdout


@pytest.mark.parametrize(
    ("files", "charts", "limits"),
    [
        (i.evidence(i.pod(mib=8192), REFUSED, BOTH), 2, ["slice 8 GiB"]),
        (i.evidence(i.pod(mib=8192), REFUSED, i.share(7, 8)), 1, ["slice 8 GiB"]),
        (i.evidence(i.pod(mib=8192), REFUSED, CARD), 1, ["slice 8 GiB"]),
        (i.evidence(i.pod(), i.log(i.hami(9, 8), i.CUDA_OOM), CARD), 1, ["slice 8 GiB"]),
        (i.evidence(i.pod(mib=8192, ceiling=32768), REFUSED, BOTH), 2, ["ceiling 32 GiB", "grant 8 GiB"]),
        (i.evidence(i.pod(mib=i.SIZE), i.log(i.CUDA_OOM), CARD), 1, []),
    ],
)
def test_the_chart_has_the_slice_whichever_series_there_are(tmp_path, files, charts, limits):
    text = report(tmp_path, files)
    labels = [" ".join(row.split()[-3:]) for row in text.splitlines() if "│" in row and row.endswith("GiB")]
    assert (text.count("└"), labels) == (charts, limits)


def test_the_page_can_be_read_on_a_phone(tmp_path):
    html = report(tmp_path, i.evidence(i.pod(mib=8192, ceiling=9216), REFUSED, BOTH), "-o", "html")
    quiet = ["--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=installed(debian.chromium), args=quiet)
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.set_content(html)
        labels, cells = (
            page.locator(tag).evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")
            for tag in ("text", "td")
        )
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert "grant 8 GiB" in page.locator("text").all_text_contents()
    assert min(cell["width"] for cell in cells) > 300
    assert all(box["height"] >= 12 and box["left"] >= 0 and box["right"] <= 390 for box in labels)
    for at, one in enumerate(labels):
        for other in labels[:at]:
            assert any(
                a[e] <= b[s] for a, b in ((one, other), (other, one)) for s, e in (("x", "right"), ("y", "bottom"))
            )
