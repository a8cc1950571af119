import io
import pickle
from dataclasses import replace
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from scipy import stats

import advgeom as ag

RESULTS = {
    "audit": lambda: stored("audit"),
    "attack": lambda: stored("audit").attacks["l2"],
    "trace": lambda: stored("audit").traces["l2"],
    "check": lambda: stored("audit").check,
    "calibration": lambda: stored("audit").calibration,
    "boundary": lambda: stored("audit").boundaries["l2"],
    "comparison": lambda: stored("comparison"),
    "neurons": lambda: stored("neurons"),
    "curvature": lambda: stored("neurons").curvature,
    "selectivity": lambda: stored("neurons").selectivity,
    "principal": lambda: stored("principal"),
}


@cache
def stored(kind):
    return ag.load(Path(__file__).parents[1] / "stored" / f"{kind}-1.safetensors")


def as_pdf(figure):
    file = io.BytesIO()
    figure.savefig(file, format="pdf")
    return file.getvalue()


@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_draws_into_the_users_axes_and_no_other(kind):
    figure = Figure()
    other, axes = figure.subplots(1, 2)
    assert RESULTS[kind]().plot(ax=axes) is figure
    assert (axes.has_data() or axes.texts) and not other.has_data() and len(figure.axes) == 2


def test_panels_fill_several_axes_or_are_chosen_by_number():
    path = RESULTS["trace"]()
    axes = Figure().subplots(2, 2)
    path.plot(ax=axes)
    assert [one.get_title() for one in axes.flat] == ["Neighbours", "Distances", "", ""]
    assert [one.get_title("left") for one in path.plot(panel=1).axes] == ["Distances"]
    with pytest.raises(ag.AdvgeomError, match="0: Neighbours; 1: Distances"):
        path.plot(panel=2)
    with pytest.raises(ag.AdvgeomError, match="ax is a Figure"):
        path.plot(ax=Figure())


@pytest.mark.parametrize("layout", ["ours", None, "constrained"])
def test_a_pdf_has_truetype_fonts_and_a_legend_clear_of_the_data(layout):
    path = RESULTS["trace"]()
    path = replace(path, layers=[r"$\frac{$", *path.layers[1:]])
    settings = dict(matplotlib.rcParams.items())
    figure = path.plot(panel=0, ax=None if layout == "ours" else Figure((3.4, 3), layout=layout).subplots())
    pdf = as_pdf(pickle.loads(pickle.dumps(figure)))
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert dict(matplotlib.rcParams.items()) == settings
    figure.draw_without_rendering()
    (axes,) = figure.axes
    legend = axes.get_legend().get_window_extent()
    assert -1 < legend.y0 < legend.y1 <= axes.xaxis.get_tightbbox().y0 + 1
    assert 0 <= legend.x0 < legend.x1 <= figure.bbox.x1


def test_a_file_of_several_pages_keeps_text_and_fonts_of_one_kind():
    figure = RESULTS["attack"]().plot()
    files = io.BytesIO(), io.BytesIO()
    with PdfPages(files[0], metadata={"CreationDate": None}) as pages:
        pages.savefig(figure)
    with PdfPages(files[1], metadata={"CreationDate": None}) as pages:
        Figure.savefig(figure, pages, format="pdf")
    assert len(files[0].getvalue()) == pytest.approx(len(files[1].getvalue()), abs=8)


def test_two_curves_share_an_axes_each_with_its_exact_band():
    adv = RESULTS["attack"]()
    axes = Figure().subplots()
    adv.plot(ax=axes, label="all")
    position = axes.get_position().bounds
    adv[:5].plot(ax=axes, label="five", color="black")
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["all", "five"]
    assert axes.get_position().bounds == pytest.approx(position, abs=0.01)
    corners = axes.collections[-1].get_paths()[0].vertices
    budget, standing = (values[100] for values in axes.lines[-1].get_data())
    expected = stats.binomtest(round(5 * standing), 5).proportion_ci()
    np.testing.assert_allclose(np.unique(corners[corners[:, 0] == budget, 1]), expected, atol=1e-9)
