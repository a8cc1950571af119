"""`DecisionBased` against closed forms and brute force, and the promises about its queries."""

import math

import mixed_tables
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_wine
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.tree import DecisionTreeClassifier
from toys import A, Then, problem, trained

import advgeom as ag

both_norms = pytest.mark.parametrize("norm", [2, math.inf])


class Counted:
    """A model's labels, with a record of the batches that it was given."""

    def __init__(self, model):
        self.model, self.batches = model, []

    def __call__(self, x):
        self.batches.append(torch.as_tensor(x).clone())
        return self.model(self.batches[-1]).argmax(1)

    @property
    def rows(self):
        return torch.cat(self.batches)


def plane(normal, x, gap):
    """Two classes, whose boundary has this normal and lies `gap` beyond the first input in L2."""
    normal = normal.flatten() / normal.norm()
    offset = x[0].flatten() @ normal + gap
    return lambda v: torch.stack([0 * v.flatten(1)[:, 0], v.flatten(1) @ normal - offset], 1)


@both_norms
def test_it_comes_near_the_closed_form_of_a_linear_model_without_bounds(norm):
    model, x, y = problem(shape=(10,), classes=2, n=8, hidden=0)
    normal = model[-1].weight.diff(dim=0).detach()
    truth = model(x).diff().abs()[:, 0] / normal.norm(p=2 if norm == 2 else 1)
    ratio = ag.attack(Counted(model), x, y, A.DecisionBased(norm), bounds=None).distance / truth
    assert ratio.min() > 0.999
    assert ratio.mean() < 1.03


@both_norms
def test_it_finds_the_nearest_leaf_of_a_tree(norm):
    x, y = load_wine(return_X_y=True)
    x = ((x - x.mean(0)) / x.std(0)).astype("float32")
    tree = DecisionTreeClassifier(max_depth=4, random_state=0).fit(x, y)
    nodes, inputs = tree.tree_, x[::15]

    def nearest_leaf(row, label, node, gaps):
        if nodes.children_left[node] < 0:
            return math.inf if nodes.value[node].argmax() == label else np.linalg.norm(gaps, norm)
        feature, beyond = nodes.feature[node], row[nodes.feature[node]] - nodes.threshold[node]
        left, right = (np.maximum(gaps, np.eye(13)[feature] * gap) for gap in (beyond, -beyond))
        return min(
            nearest_leaf(row, label, nodes.children_left[node], left),
            nearest_leaf(row, label, nodes.children_right[node], right),
        )

    labels = tree.predict(inputs)
    truth = [nearest_leaf(row, label, 0, np.zeros(13)) for row, label in zip(inputs, labels, strict=True)]
    found = ag.attack(tree, inputs, labels, A.DecisionBased(norm), bounds=None, reference=(x, y))
    assert found.distance.tolist() == pytest.approx(truth, rel=0.02)


@both_norms
def test_on_discrete_columns_it_sends_only_valid_rows_and_nears_brute_force(norm):
    model, x = mixed_tables.linear_model(0), mixed_tables.draw_rows(6, 0)
    y, counted = model(x).argmax(1), Counted(model)
    options = {"bounds": (mixed_tables.LOWER, mixed_tables.UPPER), "constraints": mixed_tables.RULES}
    found = ag.attack(counted, x, y, A.DecisionBased(norm), **options)
    truth = torch.tensor(
        [mixed_tables.brute_force(model, *one, norm) for one in zip(x, y.tolist(), strict=True)]
    )
    assert mixed_tables.is_valid(counted.rows)
    assert (found.distance / truth).min() > 0.999
    assert (found.distance / truth).mean() < 1.02


def test_it_finds_the_one_code_of_many_that_matters():
    def model(x):
        return ((x[:, 0] == 23) | (x[:, 1] > 5)).long()

    x, y = torch.tensor([[3.0, 0.0], [38.0, 1.0]]), torch.tensor([0, 0])
    bounds = torch.tensor([0, -9]), torch.tensor([40, 9])
    found = ag.attack(model, x, y, A.DecisionBased(), bounds=bounds, constraints={"categorical": [0]})
    assert found.examples.tolist() == [[23, 0], [23, 1]]


@pytest.mark.parametrize("fine_detail", [False, True])
def test_it_learns_which_frequencies_matter(fine_detail):
    """With white noise, 500 votes in 3,072 dimensions could not come within three times the truth."""
    x = 0.4 + 0.2 * torch.rand(1, 3, 32, 32)
    wave = torch.sin(math.pi * (torch.arange(32) + 0.5) / 32) * (1 - 2 * fine_detail * (torch.arange(32) % 2))
    model = plane((wave[:, None] * wave).expand(3, -1, -1), x, 0.1)
    assert ag.attack(Counted(model), x, [0], A.DecisionBased(queries=500)).distance < 0.25


def test_references_give_it_the_directions_in_which_the_data_vary():
    mixing = torch.randn(4, 600) / 2
    train, x = torch.randn(200, 4) @ mixing, torch.zeros(1, 600)
    model = plane(mixing[0], x, 1)
    alone, guided = (
        ag.attack(Counted(model), x, [0], A.DecisionBased(queries=300), bounds=None, reference=reference)
        for reference in (None, (train, model(train).argmax(1)))
    )
    assert guided.distance < 1.15
    assert alone.distance > 2


@pytest.mark.parametrize(("shape", "n", "cap"), [((24,), 1, 30), ((24,), 5, 150), ((1, 8, 8), 3, 100)])
def test_the_cap_and_the_count_hold_for_every_row_that_the_model_receives(shape, n, cap):
    model, x, y = problem(shape, n=n)
    y[1:2] = (y[1:2] + 1) % 4  # an input that needs no attack still pays its share of the opening
    counted = Counted(model)
    found = ag.attack(counted, x, y, A.DecisionBased(queries=cap))
    assert found.success.all()
    assert found.queries.sum() == len(counted.rows)
    assert found.queries.max() <= cap


def test_a_module_with_scores_is_counted_too_and_gives_the_same_examples():
    model, x, y = problem(n=1)
    by_labels = ag.attack(Counted(model), x, y, A.DecisionBased(queries=120))
    rows = []
    model.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    by_scores = ag.attack(model, x, y, A.DecisionBased(queries=120))
    assert sum(rows) == by_scores.queries <= 120
    assert torch.allclose(by_scores.examples, by_labels.examples, atol=1e-3)


def test_an_estimator_on_a_frame_is_counted_and_missing_values_stay_missing():
    rows = []

    class CountedBoosting(HistGradientBoostingClassifier):
        def predict(self, frame):
            rows.append(len(frame))
            return super().predict(frame)

    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(size=200), "kind": pd.Categorical(random.choice([*"xyz"], 200))})
    frame["b"] = np.where(np.arange(200) % 2, random.normal(size=200), np.nan)
    y = np.where(frame.a + (frame.kind == "x") > 0.3, "yes", "no")
    model = CountedBoosting(max_iter=5).fit(frame, y)
    found = ag.attack(model, frame[:4], y[:4], A.DecisionBased(queries=100), reference=(frame, y))
    assert sum(rows) == found.queries.sum() <= 400
    examples = found.schema.decode(found.examples)
    assert (model.predict(examples) != y[:4]).all()
    assert examples.b.isna().tolist() == [True, False, True, False]


@pytest.mark.filterwarnings("ignore::advgeom.AdvgeomWarning")  # The narrow mask leaves one row no example.
@pytest.mark.parametrize("shape", [(24,), (2, 70)])
def test_no_row_depends_on_the_others(shape):
    model, x, y = problem(shape, n=4, dtype=torch.float64)
    train = torch.rand(40, *shape, dtype=torch.float64)
    mask = torch.rand(x.shape) < torch.tensor([1, 0.8, 0.6, 0.05]).view(-1, *[1] * len(shape))

    def run(rows):
        options = {"reference": (train, model(train).argmax(1)), "constraints": {"mask": mask[rows]}}
        return ag.attack(Counted(model), x[rows], y[rows], A.DecisionBased(queries=150), **options).examples

    together = run([0, 1, 2, 3])
    assert (together == x)[~mask].all()
    assert torch.allclose(run([2, 0]), together[[2, 0]], atol=1e-9)


@pytest.mark.parametrize(("shape", "levels"), [((9, 9, 3), 256), ((1, 4, 4, 4), 256), ((1, 8, 8), 2)])
def test_targets_and_levels_hold_in_any_shape(shape, levels):
    model, x, _ = problem(shape, n=3)
    x, train = (x * (levels - 1)).round() / (levels - 1), torch.rand(60, *shape).round()
    y = model(x).argmax(1)
    options = {"target": (y + 1) % 4, "levels": levels, "reference": (train, model(train).argmax(1))}
    found = ag.attack(Counted(model), x, y, A.DecisionBased(queries=150), **options)
    assert torch.equal(model(found.examples).argmax(1), (y + 1) % 4)
    assert torch.allclose(found.examples * (levels - 1), (found.examples * (levels - 1)).round(), atol=1e-4)


@pytest.mark.parametrize("mask", [True, False])
def test_an_input_that_cannot_be_fooled_is_a_failure_with_a_warning(mask):
    counted = Counted(lambda v: torch.eye(2)[[0] * len(v)])
    with pytest.warns(ag.AdvgeomWarning, match="No input that meets the goal"):
        found = ag.attack(
            counted,
            torch.rand(2, 3),
            [0, 0],
            A.DecisionBased(queries=80),
            constraints={"mask": [mask, False, False]},
        )
    assert found.failed.all()
    assert found.queries.sum() == len(counted.rows) <= 160


def test_examples_of_a_noisy_model_hold_and_its_draws_count():
    model, x, y = trained()
    noisy = Then(model, before=lambda v: v + 0.02 * torch.randn_like(v))
    rows = []
    noisy.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    found = ag.attack(ag.Classifier(noisy, eot_samples=4), x[:4], y[:4], A.DecisionBased(queries=1600))
    assert found.success.all()
    assert found.queries.sum() == sum(rows) <= 4 * 1600
    assert (noisy(found.examples.repeat(50, 1)).argmax(1) != y[:4].repeat(50)).float().mean() > 0.6


def test_a_narrow_region_is_followed_to_its_tip():
    """Probes of the usual width all miss a cone of this angle."""
    axis = torch.randn(1, 1, 12, 12)

    def cone(v):
        return (torch.cosine_similarity((v - 0.2 * axis).flatten(1), axis.flatten(1)) > 0.97).long()

    start = axis + 0.1 * torch.randn_like(axis)
    found = ag.attack(cone, 0 * axis, [0], A.DecisionBased(queries=400), bounds=None, reference=(start, [1]))
    assert found.distance < 0.4 * axis.norm()


def test_bad_options_are_refused():
    model, x, y = problem()
    with pytest.raises(ag.AdvgeomError, match="draws of this stochastic model"):
        ag.attack(Then(model, lambda z: z + torch.randn_like(z)), x, y, A.DecisionBased())
    with pytest.raises(ag.AdvgeomError, match="norm is 1"):
        A.DecisionBased(norm=1)
    with pytest.raises(ag.AdvgeomError, match=r"queries is 5.*at least"):
        ag.attack(model, x, y, A.DecisionBased(queries=5))
