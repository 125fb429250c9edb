"""The HTML report, in a real browser with no network."""

import shutil
from itertools import pairwise

import pytest

from fixtures import runs
from fixtures.runs import NASTY, case, delegation, entry, finding, latency, model, parity, run
from pytest_npu.report import html
from pytest_npu.report.baseline import Baseline
from pytest_npu.report.output import write_report
from pytest_npu.text import printable

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser(lacking):
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        lacking(f"a browser on PATH: one of {', '.join(BROWSERS)}")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        lacking("the playwright package")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Open a record's report. It must ask for nothing else, log nothing and raise no dialog."""
    events, path = [], tmp_path / "report.html"

    def open_page(record, width=1200, **options):
        write_report(record, path)
        page = browser.new_page(offline=True, viewport={"width": width, "height": 900}, **options)
        page.set_default_timeout(120_000)
        page.on("request", lambda sent: sent.url == path.as_uri() or events.append(sent.url))
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(str(error)))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert events == []


def boxes(page, selector):
    script = "nodes => nodes.map(node => node.getBoundingClientRect().toJSON())"
    return page.eval_on_selector_all(selector, script)


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_a_graph_of_700_operators(show):
    placed = delegation(runs.TYPES * 140, cpu=range(4, 700, 5), partitions=140)
    page = show(run(entry("t", model(delegation=placed))))
    nodes, (frame,) = boxes(page, ".node"), boxes(page, "svg")
    assert (len(nodes), page.locator(".node.cpu").count()) == (700, 140)
    for node, following in pairwise(nodes):
        assert frame["left"] <= node["left"] < node["right"] <= frame["right"]
        assert frame["top"] <= node["top"] < node["bottom"] <= frame["bottom"]
        assert following["left"] >= node["right"] or following["top"] >= node["bottom"]
    assert frame["height"] < 700
    assert 5 <= nodes[3]["width"] < nodes[0]["width"] < nodes[1]["width"] < nodes[2]["width"]
    fill = "node => getComputedStyle(node).fill"
    assert page.eval_on_selector(".node.npu", fill) != page.eval_on_selector(".node.cpu", fill)
    assert "unsupported type" in page.locator(".node.cpu title").first.text_content()
    assert not overflows(page)


def test_1000_tests_can_be_filtered_and_opened(show):
    red = {"outcome": "failed", "findings": [finding()], "logs": {"kernel": "the log"}}
    tests = [
        entry(f"t::case_{n:04}", model(f"m{n % 40}"), **(red if n % 100 == 99 else {}))
        for n in range(1000)
    ]
    page = show(run(*tests))
    shown = page.locator(".test:not([hidden])")
    assert page.inner_text("h1") == "NPU tests: failed"
    assert (shown.count(), page.locator(".overview tr").count()) == (1000, 41)
    assert "case_0099" in shown.first.inner_text()
    page.check("#only-red")
    assert (shown.count(), page.inner_text("#shown")) == (10, "10 of 1000")
    page.fill("#search", "CASE_09 parity-mismatch")
    assert "the log" not in shown.inner_text()
    shown.locator("summary").click()
    assert "the log" in shown.inner_text()
    page.click("#findings a >> nth=0")
    assert page.is_visible("#test-0 pre")


def test_figures_are_drawn_against_the_baseline(show, tmp_path):
    path = tmp_path / "baseline.json"
    Baseline.load(path, missing_ok=True).update(run(entry("t")))
    worse = model(delegation=delegation(cpu=[3, 4]), parity=parity(0.8), latency=latency(30))
    page = show(Baseline.load(path).annotate(run(entry("t", worse)), is_gone=bool))
    tracks = boxes(page, ".overview .bar")
    bars, marks = boxes(page, ".overview .bar i:first-child"), boxes(page, ".overview i.mark")
    ratios = [
        bar["width"] / (mark["left"] + 1 - track["left"])
        for track, bar, mark in zip(tracks, bars, marks, strict=True)
    ]
    assert ratios == pytest.approx([3 / 4, 4, 3], rel=0.03)
    assert page.text_content(".node.moved title").startswith("FULLY_CONNECTED #3")


def test_markup_and_control_characters_stay_text(show):
    page = show(runs.nasty_run())
    assert (page.locator("img:not([src^=data])").count(), page.locator("script").count()) == (0, 1)
    for place in (
        ".overview a",
        ".node title",
        ".test summary",
        ".test pre",
        "#findings",
        "#caveats",
        "header",
        ".support",
    ):
        assert any(printable(NASTY) in text for text in page.locator(place).all_text_contents())
    assert page.text_content("body").replace("\n", "").isprintable()


def test_the_support_table_reads_on_a_phone_without_scripts(show):
    cases = [case("ADD", "npu-right"), case("ADD", "crash", "uint8", 1), case("MEAN", "cpu")]
    page = show(run(entry(), *cases), width=400, java_script_enabled=False)
    rows = [text.split("\t") for text in page.locator(".support tr").all_inner_texts()]
    assert [[cell.strip() for cell in row] for row in rows] == [
        ["Operator", "int8", "uint8"],
        ["ADD", "1 NPU and right", "1 crash"],
        ["MEAN", "1 CPU", ""],
    ]
    assert "SIMULATED" in page.inner_text("header")
    assert not overflows(page)


def test_the_logs_of_failures_come_before_the_size_limit(monkeypatch):
    monkeypatch.setattr(html, "MAX_LOG_CHARACTERS", 12)
    green = entry("t::a", logs={"output": "green log"})
    page = html.render(run(green, entry("t::b", logs={"output": "red log"}, outcome="failed")))
    assert "red log" in page
    assert "green log" not in page
    assert "left out for size" in page
