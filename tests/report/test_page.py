import json
import os
import re
import shutil
from dataclasses import replace

import pytest

from onward.errors import UsageError
from onward.report.page import write_page
from onward.runs.record import Parent, read_record
from tests.report.folders import event, make_run

MARKUP = "</script><img src=x onerror=alert(1)><b>&amp;</b><!-- /*include plotly*/ %{x}"
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def page_of(tmp_path, *runs):
    target = tmp_path / "page.html"
    write_page({paths.root: paths.root.name for paths in runs}, target)
    return target


def facts_in(page):
    return json.loads(re.search(r'application/json">(.*?)</script>', page.read_text())[1])


def test_a_long_and_troubled_run_stays_small_and_keeps_its_spikes(tmp_path):
    spikes = {1234: 50.0, 6001: -3.0, 6020: 20.0}
    rows = (
        {"step": s, "loss": spikes.get(s, s % 7 / 7), **{f"m{n}": s / 7e9 for n in range(30)}}
        for s in range(10_000)
    )
    events = [event("failure", step=s, cause="x", report="frame\n" * 1000) for s in range(1500)]
    page = page_of(tmp_path, make_run(tmp_path / "run", rows=rows, events=events))
    (run,) = facts_in(page)["runs"]
    points = run["curves"][0]["points"]
    assert spikes.items() <= dict(zip(points["x"], points["y"], strict=True)).items()
    assert len(points["x"]) < 5000
    assert len(run["incidents"]) + run["incidentsLeftOut"] == 1500
    assert page.stat().st_size < 10e6


def test_secrets_stay_out(tmp_path, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "hunter2hunter2")
    events = [event("failure", cause="bad hunter2hunter2", report="hunter2hunter2 \ud800")]
    run = make_run(tmp_path / "run", config={"token": "hunter2hunter2"}, events=events)
    assert "hunter2" not in page_of(tmp_path, run).read_text()


def test_only_an_html_file_is_overwritten(tmp_path):
    run = make_run(tmp_path / "run")
    with pytest.raises(UsageError, match=r"\.html"):
        write_page({run.root: "run"}, run.record)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert path, "Install Chromium, or name its program in CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of some runs. An error, a dialog or a request fails the test."""
    tab, trouble = browser.new_page(viewport={"width": 1200, "height": 900}), []
    tab.set_default_timeout(120_000)
    tab.on("pageerror", lambda error: trouble.append(error))
    tab.on("dialog", lambda dialog: trouble.append(dialog.message) or dialog.dismiss())
    tab.on("console", lambda line: line.type == "error" and trouble.append(line.text))
    tab.on("request", lambda r: r.is_navigation_request() or trouble.append(r.url))

    def show(*runs):
        tab.goto(page_of(tmp_path, *runs).as_uri())
        tab.wait_for_function("() => [...document.querySelectorAll('.chart')].every(c => c.layout)")
        return tab

    yield show
    tab.close()
    assert not trouble


def trained(folder, lr):
    rows = [{"step": s, "train/loss": 1 / (1 + lr * s), "train/lr": lr} for s in range(1000)]
    rows[500] |= {"train/loss": 7.25, "val/loss": 0.5}
    rows[600]["train/loss"] = None
    events = [
        event("failure", step=300, cause="KeyError: 'x'", report="Traceback: the frames"),
        event("restart", step=290, steps_lost=10, seconds_lost=0.25),
        event("redone", step=290, result="differed", at_step=293),
    ]
    seconds, config = {"training": 30, "data": 10}, {"lr": lr, "depth": 4}
    return make_run(folder, rows=rows, events=events, config=config, step=1000, seconds=seconds)


def pixel(tab, step, value):
    return tab.evaluate(
        """([step, value]) => {
            const chart = document.querySelector(".chart");
            const area = chart.querySelector(".nsewdrag").getBoundingClientRect();
            const share = (v, [low, high]) => (v - low) / (high - low);
            const { xaxis, yaxis } = chart.layout;
            const [x, y] = [share(step, xaxis.range), value ? share(value, yaxis.range) : 0.99];
            return [area.left + area.width * x, area.bottom - area.height * y];
        }""",
        [step, value],
    )


@pytest.mark.system
def test_curves_hover_zoom_and_lead_to_their_incidents(show, tmp_path):
    tab = show(trained(tmp_path / "fast", 0.1), trained(tmp_path / "slow", 0.01))
    legend = tab.locator(".chart").first.locator(".legendtext").all_text_contents()
    assert legend == ["fast train", "fast val", "slow train", "slow val"]
    differences = tab.locator("#config .card > .scroll td").all_inner_texts()
    assert differences == ["lr", "0.1", "0.01"]
    assert "waiting for data 10 s · 25.0%" in tab.inner_text("#time")

    tab.mouse.move(*pixel(tab, 500, 7.25))
    tab.locator(".hovertext", has_text="7.25 at step 500").wait_for()

    tab.mouse.move(*pixel(tab, 200, 3))
    tab.mouse.down()
    tab.mouse.move(*pixel(tab, 400, 3), steps=4)
    tab.mouse.up()
    ends = "[...document.querySelectorAll('.chart')].map(c => c.layout.xaxis.range[1])"
    tab.wait_for_function(f"() => {ends}.every(end => Math.abs(end - 400) < 10)")
    tab.mouse.dblclick(*pixel(tab, 250, 3))
    tab.wait_for_function(f"() => {ends}.every(end => end >= 1000)")

    tab.mouse.move(*pixel(tab, 300, None))
    tab.locator(".hovertext", has_text="KeyError").wait_for()
    tab.mouse.click(*pixel(tab, 300, None))
    chosen = tab.inner_text("tr.chosen")
    assert "the frames" in chosen and "10 steps, 0.25 s" in chosen
    assert "redone step 293 did not match" in chosen and "onward check" in tab.inner_text("#runs")


@pytest.mark.system
def test_themes_options_and_a_narrow_window(show, tmp_path):
    tab = show(trained(tmp_path / "run", 0.1))
    colours = """() => [getComputedStyle(document.body).backgroundColor,
                        document.querySelector(".chart").layout.font.color]"""
    light = tab.evaluate(colours)
    tab.emulate_media(color_scheme="dark")
    tab.wait_for_selector("html[data-theme=dark]")
    assert all(was != now for was, now in zip(light, tab.evaluate(colours), strict=True))
    tab.click("#theme")
    assert tab.evaluate(colours) == light
    tab.check("#log")
    assert tab.evaluate("document.querySelector('.chart').layout.yaxis.type") == "log"
    tab.set_viewport_size({"width": 380, "height": 800})
    tab.wait_for_function("() => document.documentElement.scrollWidth <= 380")


@pytest.mark.system
def test_what_users_wrote_stays_text(show, tmp_path):
    name = "<b>run&amp;"
    tab = show(
        make_run(
            tmp_path / name,
            rows=[{"step": 0, f"<i>/{MARKUP}": 1.0}],
            events=[event("failure", step=0, cause=MARKUP, report=MARKUP)],
            config={MARKUP: MARKUP},
        ),
        make_run(tmp_path / "empty"),
    )
    assert tab.inner_text("h1") == f"{name} vs empty"
    assert tab.inner_text("#charts h3") == tab.text_content("#incidents pre") == MARKUP
    assert tab.text_content(".legendtext") == f"{name} <i>"
    assert tab.inner_text("#config").count(MARKUP) == 2
    assert tab.locator("main img, main b, main i").count() == 0


@pytest.mark.system
def test_a_forks_curve_parts_from_its_parents_at_a_labelled_line(show, tmp_path):
    parent, fork = trained(tmp_path / "old", 0.1), trained(tmp_path / "new", 0.01)
    origin = Parent(str(parent.root), read_record(parent.record).created, 400)
    fork.record.write_bytes(replace(read_record(fork.record), parent=origin).render())

    tab = show(parent, fork)
    starts = tab.evaluate("document.querySelector('.chart').data.map(t => [t.name, t.x[0]])")
    assert ["old train", 0] in starts and ["new train", 399] in starts
    assert tab.locator(".annotation-text").first.text_content() == "new forks"
    assert "Forked from old at step 400" in tab.inner_text("#runs")

    tab = show(fork)
    assert tab.evaluate("document.querySelector('.chart').data[0].x[0]") == 0
    assert tab.locator(".annotation-text").first.text_content() == "forked from old"
