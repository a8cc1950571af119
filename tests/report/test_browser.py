"""The pages in a real browser. All tests share one launch of Chromium."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from prototypes import prototype_problem

import advgeom as ag
from advgeom import report
from advgeom.attacks.result import Status
from advgeom.report import words
from advgeom.threat.norms import NORMS
from advgeom.workflows.audit.explorer import listing

STORED = Path(__file__).parents[1] / "stored"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "</script><img src=x onerror=alert(1)><!--"
CLASSES = [MARKUP, 'a "cat" & 猫', "dog"]
PHONE, DESKTOP = {"width": 360, "height": 740}, {"width": 1300, "height": 900}
ROWS = "#input-table tbody tr"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if BROWSER is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=BROWSER)


@pytest.fixture(scope="module")
def tab(browser):
    """One tab for all tests, as opening a new one costs more than most of them."""
    page = browser.new_page()
    page.complaints = []
    page.on("pageerror", lambda error: page.complaints.append(error))
    page.on("console", lambda message: page.complaints.append(message.text))
    page.on("request", lambda sent: sent.url.startswith(("file:", "data:")) or page.complaints.append(sent))
    return page


@pytest.fixture
def show(tab, tmp_path):
    """Open a page. The test fails if a script raises, or if the page tries to fetch anything."""

    def opened(html, viewport=DESKTOP):
        (tmp_path / "report.html").write_text(html, encoding="utf-8")
        tab.set_viewport_size(viewport)
        tab.goto((tmp_path / "report.html").as_uri())
        return tab

    tab.complaints.clear()
    yield opened
    assert tab.complaints == []


@pytest.fixture(scope="module")
def audit(browser):
    """An audit on 256 levels, where many distances lie just beside k/255, with maps made of random places."""
    model, data = prototype_problem((3, 4, 5), names=CLASSES, layer=MARKUP)
    for weights in model.parameters():
        weights /= 20  # Saturated logits would fail the check, and start a long search without gradients.
    data = replace(data, x_test=(255 * data.x_test).round() / 255)
    options = {"attacks": "l2,linf", "budget": 16 / 255, "levels": 256, "show_training": True}
    result = ag.audit(model, data, samples=40, rubbish=0, effort=0.05, **options)
    places = torch.rand(len(result.entanglement.member), len(result.entanglement.layers), 2)
    return replace(
        result,
        sources=[f"{MARKUP}/{position}.png" for position in range(len(result))],
        entanglement=replace(result.entanglement, coordinates=places),
    )


@pytest.fixture(scope="module")
def html(audit):
    return audit.page()


def listed(page):
    """Return the positions in the table of inputs, over all of its pages."""
    return page.evaluate("inputTable.sorted().map(row => row.input.position)")


def click_point(page, canvas, dataset):
    """Click the first point of a chart's dataset, and return the position of its input, if it has one."""
    page.locator(f"#{canvas}").scroll_into_view_if_needed()
    x, y, position = page.evaluate(
        """([canvas, dataset]) => {
          const chart = Chart.getChart(canvas), {x, y} = chart.getDatasetMeta(dataset).data[0];
          return [x, y, chart.data.datasets[dataset].data[0].input?.position];
        }""",
        [canvas, dataset],
    )
    page.locator(f"#{canvas}").click(position={"x": x, "y": y})
    page.evaluate("new Promise(requestAnimationFrame)")  # Chart.js handles events in the next frame.
    return position


def slide_over_all(page, norm):
    """Return for each stop of the slider its label, the accuracy, the proven count and the classes' cells."""
    page.select_option("#budget-form [name=norm]", norm)
    return page.evaluate(
        """() => Array.from({length: Number(stopChoice.max) + 1}, (_, stop) => {
          stopChoice.value = stop;
          stopChoice.dispatchEvent(new Event("input", {bubbles: true}));
          const text = name => document.querySelector(`[data-text=${name}]`)?.textContent;
          const cells = [...document.querySelectorAll("#class-table td:has(.meter)")];
          return [text("label"), text("accuracy"), text("proven"), cells.map(cell => cell.textContent)];
        })"""
    )


def as_budget(label):
    above, _, below = label.partition("/")
    return float(above) / float(below or 1)


@pytest.fixture(scope="module", params=["audit", "comparison", "neurons", "proximity", "selectivity"])
def stored(request):
    """A run that an earlier release wrote, and its report."""
    result = ag.load(STORED / f"{request.param}-1.safetensors")
    return result, report.page(result)


def test_a_stored_run_still_gives_its_report(stored):
    """This needs no browser. It stands here because the reports are slow to draw a second time."""
    result, html = stored
    assert result.versions["advgeom"] == "0.1.0"
    assert result.rows()
    assert "advgeom 0.1.0" in html


def test_every_stored_report_fits_a_phone_and_a_desktop_and_shows_its_pictures(show, stored):
    page = show(stored[1], PHONE)
    assert_whole(page)
    page.set_viewport_size(DESKTOP)
    assert_whole(page)


def assert_whole(page):
    assert page.evaluate(
        """async () => {
          await Promise.all([...document.images].map(image => image.decode()));
          return {
            overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
            pictured: document.images.length > 0,
            collapsed: [...document.images].filter(image => !image.width).length,
            lost: [...document.links].filter(link => !document.getElementById(link.hash.slice(1))).length,
          };
        }"""
    ) == {"overflow": 0, "pictured": True, "collapsed": 0, "lost": 0}


def test_the_slider_agrees_with_the_library_at_every_stop(show, audit, html):
    page = show(html)
    assert page.inner_text(".readout b") == words.percent(audit.summary()["budget"]["robust_accuracy"])
    stops = slide_over_all(page, "linf")
    assert {"0", "16/255"} < {label for label, *_ in stops}
    for label, accuracy, proven, by_class in stops:
        left = audit.unfooled(as_budget(label), math.inf).double()
        assert accuracy == words.percent(float(left.mean()))
        assert int(proven) == round(len(audit) * audit.certified_accuracy(as_budget(label)))
        expected = [100 * float(left[audit.labels == label].mean()) for label in range(3)]
        assert [float(cell[:-1]) for cell in by_class] == pytest.approx(expected, abs=0.051)
    # Without the tolerance for levels, some stop would have shown another accuracy.
    nearest = audit.audited.distances["linf"]
    plain = [words.percent(float((nearest > as_budget(label)).double().mean())) for label, *_ in stops]
    assert plain != [accuracy for _, accuracy, *_ in stops]


def test_a_failed_attack_is_not_shown_as_robustness(show, audit):
    failed = {
        name: replace(adv, status=torch.full_like(adv.status, Status.NOT_FOUND), examples=adv.inputs)
        for name, adv in audit.attacks.items()
    }
    without = dict.fromkeys(("standard", "confident", "certificate", "entanglement"))
    page = show(replace(audit, attacks=failed, traces={}, boundaries={}, **without).page())
    assert f"For {int(audit.attacked.sum())} of them" in page.inner_text("#unknown")
    assert page.is_visible("#unknown") and "at most" in page.inner_text(".readout")
    page.select_option("#filters [name=outcome]", "unfooled")
    assert "none found" in page.inner_text(ROWS) and "no evidence" in page.inner_text("#clean")
    assert page.locator("#classes, #layers, #boundary, #rubbish, #features, #beyond").count() == 0


def test_the_table_sorts_and_filters(show, audit, html):
    page = show(html)
    distances = [audit[position].distances["linf"] for position in listed(page)]
    assert len(distances) == len(audit) and distances == sorted(distances)
    page.click("#input-table [data-key=name] button")
    assert listed(page) == list(range(len(audit)))
    page.click("#input-table [data-key=name] button")
    page.click("#input-table [data-turn='1']")
    assert page.get_attribute(ROWS, "data-position") == str(len(audit) - 13)

    layer = audit.traces["confident"].crossing.max().item()
    label = next(one.label for one in audit if crossing(one) == layer)
    for name, value in {"label": label, "attack": "confident", "crossing": layer}.items():
        page.select_option(f"#filters [name={name}]", str(value))
    assert set(listed(page)) == {
        at for at, one in enumerate(audit) if (one.label, crossing(one)) == (label, layer)
    }
    page.click("#clear")
    page.fill("#filters [name=search]", "/17.PNG")
    assert listed(page) == [17] and page.inner_text("#clean h3") == audit.names[17]
    page.fill("#filters [name=search]", "no such file")
    assert listed(page) == [] and page.is_hidden("#detail")


def crossing(one):
    return one.examples["confident"].crossing if "confident" in one.examples else None


def test_a_click_on_a_cell_a_class_or_a_point_filters_the_table(show, audit, html):
    page = show(html)
    cell = page.locator(".matrix td a").first
    attack, label, predicted = (
        cell.get_attribute(f"data-{name}") for name in ("attack", "label", "predicted")
    )
    cell.click()
    pairs = [(row["label"], row[f"{attack}_predicted"]) for row in audit.rows()]
    assert set(listed(page)) == {at for at, pair in enumerate(pairs) if pair == (int(label), int(predicted))}
    assert len(listed(page)) == int(cell.inner_text())

    page.click("#class-table a[data-label='2']")
    assert sorted(listed(page)) == (audit.labels == 2).nonzero()[:, 0].tolist()
    for canvas, dataset in ("budget-chart", 1), ("map-chart", 0):
        position = click_point(page, canvas, dataset)
        assert position in listed(page) and len(listed(page)) < len(audit) / 2


def test_the_chosen_input_shows_what_python_gives(show, audit, html):
    page = show(html, PHONE)
    assert_whole(page)
    page.click(f"{ROWS}:last-child button")
    one = audit[int(page.get_attribute(f"{ROWS}:last-child", "data-position"))]
    assert page.evaluate("document.activeElement.id") == "detail" and page.inner_text("#clean h3") == one.name
    cards = page.locator("#examples > li").all()
    for card, (name, example) in zip(cards, one.examples.items(), strict=True):
        assert words.title(name) in card.inner_text() and CLASSES[example.predicted] in card.inner_text()
        shown = [float(text.split()[1]) for text in card.locator(".sizes span").all_inner_texts()]
        assert shown == pytest.approx([example.distances[norm] for norm in NORMS], rel=5e-3)
        assert card.locator("img").count() == 2
    page.select_option("#path-form [name=attack]", "l2")
    neighbours = [neighbour for step in one.examples["l2"].path for neighbour in step.neighbours[:3]]
    assert page.locator("#neighbours td small").all_inner_texts() == [item.name for item in neighbours]
    assert page.locator("#neighbours td b").all_inner_texts() == [CLASSES[item.label] for item in neighbours]
    assert page.locator("#neighbours img").count() == len(neighbours)


def test_the_keyboard_is_enough(show, html):
    page = show(html)
    page.focus("#budget-form [name=stop]")
    page.keyboard.press("Home")
    assert page.inner_text("[data-text=label]") == "0"
    page.keyboard.press("Tab")
    while page.evaluate("document.activeElement.tagName") != "A":
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.input_value("#filters [name=label]") == "0"
    for _ in range(30):
        page.keyboard.press("Tab")
        if page.evaluate(f"document.activeElement.matches('{ROWS}:nth-child(5) button')"):
            break
    page.keyboard.press("Enter")
    assert page.get_attribute(f"{ROWS}:nth-child(5)", "aria-current") == "true"


def test_the_policy_refuses_other_scripts_and_requests(show, html):
    page = show(html.replace("</body>", "<script>window.ran = true</script></body>"))
    assert page.evaluate("window.ran") is None
    assert page.evaluate("fetch('data:,x').then(() => 'fetched', () => 'refused')") == "refused"
    assert any("Content Security Policy" in complaint for complaint in page.complaints)
    page.complaints.clear()


def test_it_reads_without_scripts(browser, audit, html):
    page = browser.new_page(java_script_enabled=False, viewport=PHONE)
    page.set_content(html)
    assert sorted(page.locator(f"{ROWS} th").all_inner_texts()) == sorted(audit.names)
    assert page.inner_text(".readout b") == words.percent(audit.summary()["budget"]["robust_accuracy"])
    assert page.locator("#class-table tbody th").all_inner_texts() == CLASSES
    assert page.locator("select:visible, input:visible, button:visible, canvas:visible").count() == 0
    assert page.locator("[data-unscripted] img:visible").count() == 3


def test_a_large_audit_lists_some_inputs_and_counts_all(show, audit, monkeypatch):
    for name, value in {"MOST_INPUTS": 12, "WEAKEST": 8, "MOST_MISCLASSIFIED": 1}.items():
        monkeypatch.setattr(listing, name, value)
    page = show(replace(audit, traces={}, boundaries={}, entanglement=None).page())
    weakest = [
        at for at in audit.audited.distances["linf"].argsort(stable=True).tolist() if audit.attacked[at]
    ]
    assert len(listed(page)) == 12 and set(weakest[:7]) < set(listed(page))
    assert "it lists 12 of the 40 audited inputs" in page.inner_text("#inputs")
    for label, accuracy, *_ in slide_over_all(page, "l2"):
        assert accuracy == words.percent(float(audit.unfooled(as_budget(label), 2).double().mean()))


def test_a_table_shows_its_changes_in_its_own_words(show):
    jobs = ["<b>cook</b>", "vet"] * 30
    frame = pd.DataFrame({MARKUP[:20]: 1000.0 * torch.randn(60).numpy(), "job": jobs})

    def model(rows):
        return ((rows["job"] == "vet") & (rows[MARKUP[:20]] > -3000)).to_numpy().astype(int)

    result = ag.audit(model, (frame, model(frame)), samples=6, attacks="l2", effort=0.05)
    page = show(result.page(), PHONE)
    assert_whole(page)
    assert "job: <b>cook</b> → vet" in page.inner_text("#attacks") and MARKUP[:20] in page.inner_text(
        "#clean"
    )
    assert "standard deviations" in page.inner_text("#features") and "job" in page.inner_text(
        "#features table"
    )
    assert "looser" in page.inner_text("#trust") and "%" not in page.inner_text("#examples")
