import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import quantizer
from quantizer.core.curve import Curve, CurvePoint
from support.builder import Builder

CHROMIUM = shutil.which("chromium")
REPORT = quantizer.Report.from_json(Path(__file__).with_name("report_v1.json").read_text())
MARKUP = '</script></title><img src=x onerror="document.title=1">&amp;'


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser):
    """Opens a report, and afterwards checks that it raised nothing and asked for nothing."""
    events, pages = [], []

    def opened(report, **options):
        page = browser.new_page(offline=True, **options)
        pages.append(page)
        for event in ("pageerror", "request", "console"):
            page.on(event, lambda what: events.append(what))
        page.set_content(report.to_html())
        return page

    yield opened
    for page in pages:
        page.close()
    assert events == []


def names(page):
    return page.locator("#layers tbody tr:visible code").all_inner_texts()


def test_three_thousand_layers_sort_filter_and_page(show):
    layers = [
        replace(
            REPORT.layers[0], name=f"block{n}", position=n, histogram=None, local_snr_db=50 - n / 100 if n else None
        )
        for n in range(3000)
    ]
    layers[70] = replace(layers[70], encoding="float16")
    page = show(replace(REPORT, layers=tuple(layers)))
    assert names(page) == [f"block{n}" for n in range(50)]
    assert page.locator("#depth circle.mark").count() <= 240
    page.locator("#depth circle.mark").last.dispatch_event("click")
    assert names(page) == ["block2999"]
    page.fill("#filter", "")
    page.get_by_role("button", name="Local dB").click()
    assert names(page)[:2] == ["block2999", "block2998"]
    page.get_by_role("button", name="Local dB").click()
    assert names(page)[:2] == ["block1", "block2"]
    page.click("#more")
    assert len(names(page)) == 550
    page.fill("#filter", "BLOCK299 fully")
    assert names(page) == ["block299", *(f"block299{n}" for n in range(10))]
    assert page.inner_text("#count") == "11 of 3,000"
    page.fill("#filter", "")
    page.select_option("#encoding", "float16")
    assert names(page) == ["block70"]


def test_names_stay_text(show):
    output = REPORT.outputs[0]
    report = replace(
        REPORT,
        layers=(replace(REPORT.layers[0], name=MARKUP, operator=MARKUP, reason=MARKUP, encoding=MARKUP),),
        outputs=(replace(output, name=MARKUP, worst_samples=(replace(output.worst_samples[0], name=MARKUP),)),),
        quantized_model=replace(REPORT.quantized_model, name="<img>"),
        curve=replace(REPORT.curve, measure=MARKUP),
        signature=MARKUP,
        warnings=(MARKUP,),
    )
    page = show(report)
    assert names(page) == [MARKUP] == page.locator(".warning").all_inner_texts()
    assert page.locator("img").count() == 0


def test_it_follows_the_systems_theme_until_told_otherwise(show):
    def is_dark(page):
        return page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 64")

    light, dark = show(REPORT, color_scheme="light"), show(REPORT, color_scheme="dark")
    assert (is_dark(light), is_dark(dark)) == (False, True)
    dark.click("#theme")
    assert not is_dark(dark)


def test_it_fits_a_phone(show):
    assert show(REPORT, viewport={"width": 380, "height": 700}).evaluate("document.documentElement.scrollWidth") == 380


def test_the_chosen_point_lies_inside_the_budget(show):
    page = show(REPORT)
    chosen, outside = (page.locator(f"#curve .{name}").bounding_box() for name in ("chosen", "outside"))
    assert chosen["y"] + chosen["height"] / 2 < outside["y"]


@pytest.mark.parametrize("values", [[], [30.0], [200.0, 200.0], [-200.0, 0.0, 0.0], [0.91, 0.9125]])
def test_any_curve_can_be_drawn(values):
    points = tuple(CurvePoint(1000, value, measured=True) for value in values)
    page = replace(REPORT, curve=Curve("mAP", points, max_bytes=1000)).to_html()
    assert ('id="curve"' in page) == bool(values)


def test_without_samples_it_shows_the_plan_and_claims_nothing():
    b = Builder()
    result = quantizer.quantize(b.build(b.dense(b.dense(b.input((1, 64)), 64), 2)), check=False)
    page = result.to_html()
    assert "<h1>Accuracy not measured</h1>" in page
    assert result.plan[1].reason
    assert result.plan[1].reason in page
    assert "Local dB" not in page
