import math
from dataclasses import replace

import pytest
import torch
from scipy import stats

from advgeom import AdvgeomError
from advgeom.manifold import Trace
from advgeom.manifold.measures import MEASURES

RATIO = torch.tensor([[1, 0.4, 0.1], [0.2, 0.9, 0.3], [0.9, 0.2, 0.5], [math.nan] * 3, [0.1, 0, 0]])
PATH = Trace(
    layers=["input", "hidden", "logits"],
    labels=torch.tensor([4, 4, 1, 7, 4]),
    predicted=torch.tensor([9, 9, 8, 7, 9]),
    traced=RATIO[:, 0].isfinite(),
    images=torch.empty(0, 3, 2),
    image_rows=torch.empty(0, dtype=torch.int64),
    **dict.fromkeys(MEASURES, RATIO),
)


def test_crossing_is_the_layer_from_which_an_example_stays_across():
    assert PATH.crossing.tolist() == [1, 2, -1, -1, 0]
    assert PATH.crossed().tolist() == [0.25, 0.5, 0.75]
    assert PATH.crossed((1, 8)).tolist() == [0, 0, 0]
    assert PATH.summary()["crossing_layer"] == "hidden"
    assert replace(PATH, labels=None, share_predicted=1 - RATIO).crossing.tolist() == [1, 2, -1, -1, 0]


def test_a_stored_trace_is_judged_against_its_clean_control():
    """Rows 0 and 1 have controls. Row 1 shows that being across at the input is no work of the attack."""
    clean = torch.tensor([[1, 1, 1], [0.2, 1, 1], *[[math.nan] * 3] * 3])
    path = replace(PATH, controls={"clean": replace(PATH, ratio=clean)})
    assert path.crossing.tolist() == [1, 2, -1, -1, 1]
    assert path[4].crossing.tolist() == [1]
    assert replace(PATH, controls={"clean": PATH}).crossing.tolist() == [-1] * 5


def test_pairs_come_commonest_first():
    assert list(PATH.pairs().items()) == [((4, 9), 3), ((1, 8), 1)]


def test_interval_is_students():
    values = RATIO[[0, 1, 4], 2].double().numpy()
    low, high = stats.t.interval(0.6, 2, values.mean(), stats.sem(values))
    curve = PATH.curve(pair=(4, 9), level=0.6)
    assert curve.examples == 3
    assert [float(part[2]) for part in curve[:3]] == pytest.approx([values.mean(), low, high])
    assert PATH.curve().high.max() == 1 < PATH.curve("distance_hull").high.max()
    assert PATH.curve(pair=(1, 8)).low.isnan().all()


def test_rows_are_per_input_and_layer():
    row = PATH.rows()[5]
    assert (row["row"], row["label"], row["layer"], row["crossing"]) == (1, 4, "logits", 2)
    assert row["ratio"] == pytest.approx(0.3)


def test_bad_requests_are_refused():
    for request in (lambda: PATH.curve("labels"), lambda: PATH.curve(level=95)):
        with pytest.raises(AdvgeomError):
            request()
