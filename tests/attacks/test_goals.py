"""Other goals than a change of class, against their closed forms on linear models."""

import math

import pytest
import torch
from scipy.optimize import minimize
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from toys import A, Then

import advgeom as ag
from advgeom.models.margins import label_set_indices, label_set_names

pytestmark = pytest.mark.filterwarnings("ignore::advgeom.AdvgeomWarning")

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(12, 6, generator=GENERATOR)
SIDE = torch.randn(12, 4, generator=GENERATOR)
# The rows differ in length, so that the score nearest to its threshold is often not the easiest to move.
W = torch.randn(4, 6, generator=GENERATOR) * torch.tensor([0.5, 1, 2, 3])[:, None]
Z = X @ W.T
LENGTH = W.norm(dim=1)


def linear(x):
    return x @ W.T


def class_distance(z):
    """The L2 distance to the nearest other class, for a model with these logits and the weights W."""
    y = z.argmax(1)
    gaps = z.amax(1, keepdim=True) - z
    return (gaps / (W[y, None] - W).norm(dim=2)).nan_to_num(math.inf).amin(1)


def distance_past_rejection():
    """Solve a quadratic programme for each wrong class, which must lead both the label and class 3."""
    w, z = W.double().numpy(), Z.double().numpy()

    def to_class(row, label, wrong):
        rivals = [label, 3]
        leads = {"type": "ineq", "fun": lambda d: (z[row] + w @ d)[wrong] - (z[row] + w @ d)[rivals]}
        return minimize(lambda d: (d @ d, 2 * d), 0 * w[0], jac=True, constraints=leads, tol=1e-12).fun ** 0.5

    labels = Z[:, :3].argmax(1).tolist()
    return torch.tensor([min(to_class(i, y, t) for t in range(3) if t != y) for i, y in enumerate(labels)])


CHOSEN = torch.arange(12) % 4
THRESHOLD = torch.tensor([0.2, 0.5, 0.7, 0.9])
TUNED = Z - THRESHOLD.logit()
SIDED = Z + 2 * SIDE
# Each has the model, y, the options of `attack`, and the true distances.
GOALS = {
    "any label": (ag.Classifier(linear, multi_label=True), Z > 0, {}, (Z.abs() / LENGTH).amin(1)),
    "chosen label": (
        ag.Classifier(lambda x: linear(x).sigmoid(), multi_label=True, threshold=THRESHOLD),
        (TUNED > 0).float(),
        {"target": CHOSEN},
        (TUNED.abs() / LENGTH)[range(12), CHOSEN],
    ),
    "reject": (ag.Classifier(linear, reject=3), Z[:, :3].argmax(1), {}, distance_past_rejection().float()),
    "extra input": (
        lambda x, side, *, gain: linear(x) + gain * side,
        SIDED.argmax(1),
        {"extra_inputs": {0: SIDE, "gain": torch.full((12, 1), 2.0)}},
        class_distance(SIDED),
    ),
    "regression": (
        lambda x, side: linear(x)[:, 0] + side,
        Z[:, 0],
        {"margin": lambda out, y: (out - y).abs() - 3, "extra_inputs": SIDE[:, 0]},
        (3 - SIDE[:, 0].abs()) / LENGTH[0],
    ),
    "several margins": (
        linear,
        Z,
        {"margin": lambda out, y: out - y - SIDE.new_tensor([1, 2, 3, 9])},
        (torch.tensor([1, 2, 3, 9]) / LENGTH).min().expand(12),
    ),
}


@pytest.mark.parametrize(("model", "y", "options", "truth"), GOALS.values(), ids=GOALS)
def test_minimal_finds_the_closed_form(model, y, options, truth):
    adv = ag.attack(model, X, y, A.Minimal(2, effort=0.3), bounds=None, batch_size=5, **options)
    torch.testing.assert_close(adv.distance, truth, rtol=0.01, atol=1e-4)


@pytest.mark.parametrize(("model", "y", "options", "truth"), GOALS.values(), ids=GOALS)
def test_bounded_attacks_break_what_lies_within_the_budget(model, y, options, truth):
    budget = 1.03 * float(truth.median())
    within, beyond = truth < 0.98 * budget, truth > budget
    pgd = ag.attack(model, X, y, A.PGD(budget, norm=2, steps=20), bounds=None, batch_size=5, **options)
    assert pgd.success[within].float().mean() >= 0.5  # Its one loss may lead to a further boundary.
    assert not pgd.success[beyond].any()
    # Inputs that withstand `Standard` make it slow, so its budget only just reaches the furthest.
    standard = A.Standard(1.02 * float(truth.max()), norm=2, effort=0.1)
    assert ag.attack(model, X, y, standard, bounds=None, **options).success.all()


def test_a_rejected_clean_input_is_neither_fooled_nor_correct():
    classifier, y = ag.Classifier(linear, reject=-1), Z[:, :3].argmax(1)
    rejected = Z.argmax(1) == 3
    adv = ag.attack(classifier, X, y, A.PGD(1e-6, steps=1), bounds=None)
    assert rejected.any() and not adv.success.any()
    assert torch.equal(adv.abstained, rejected)
    assert adv.accuracy(0) == (~rejected).double().mean()
    targets = ag.attack(classifier, X, y, A.PGD(0.1, steps=1), bounds=None, target="random").targets
    assert ((targets != 3) & (targets != y)).all()
    with pytest.raises(ag.AdvgeomError, match="reject class"):
        ag.attack(classifier, X, Z.argmax(1), A.Minimal(2), bounds=None)
    with pytest.raises(ag.AdvgeomError, match="different goals"):
        A.strengthen(linear, adv, steps=2)


def test_a_gradient_leads_through_a_region_that_a_rule_rejects():
    def abstains_in_doubt(x):
        p = x.softmax(1)
        sure = p.amax(1, keepdim=True) > 0.9
        return torch.cat([p * sure, ~sure], 1)

    x, classifier = torch.tensor([[3.0, 0], [0, 3]]), ag.Classifier(abstains_in_doubt, reject=2)
    needed = (3 + math.log(9)) / 2
    for budget, broken in ((0.98 * needed, 0), (1.02 * needed, 2)):
        assert ag.attack(classifier, x, [0, 1], A.PGD(budget), bounds=None).success.sum() == broken


@pytest.mark.parametrize("reject", [-1, 7])
def test_a_function_may_reject_with_a_label_of_its_own(reject):
    def labels(x):
        return torch.where(x[:, 0].abs() < 1, reject, x[:, 0] > 0)

    x, y = torch.tensor([[-2.0], [0.5], [3.0]]), [0, 1, 1]
    adv = ag.attack(ag.Classifier(labels, reject=reject), x, y, A.Minimal(2, effort=0.1), bounds=(-4, 4))
    torch.testing.assert_close(adv.distance, torch.tensor([3, 1.5, 4]), rtol=0.01, atol=0)
    assert adv.abstained.tolist() == [False, True, False]


class Conditioned(nn.Module):
    """A linear function of a rounded image and a code. Its convolution gets it an optimised copy."""

    def __init__(self):
        super().__init__()
        self.convolution, self.embedding = nn.Conv2d(2, 3, 2), nn.Embedding(12, 3)

    def forward(self, x, code):
        return self.convolution((x * 1000).round() / 1000).flatten(1) + 0.3 * self.embedding(code)


def test_extra_inputs_follow_their_rows_through_chunks_and_the_optimised_copy(monkeypatch):
    monkeypatch.setattr("advgeom.attacks.run.chunk_rows", lambda classifier: 5)
    model, x, code = Conditioned(), torch.rand(12, 2, 2, 2), torch.randperm(12)
    y = ag.Classifier(model).predict(x, code)
    assert torch.equal(y, model(x, code).argmax(1))
    y[:2] = (y[:2] + 1) % 3
    adv = ag.attack(model, x, y, A.Minimal(2, effort=0.1), bounds=None, batch_size=3, extra_inputs=code)
    z, w = model(x, code).detach(), model.convolution.weight.detach().flatten(1)
    truth = ((z[range(12), y, None] - z) / (w[y, None] - w).norm(dim=2)).nan_to_num(math.inf).amin(1)
    torch.testing.assert_close(adv.distance, truth.clamp_min(0), rtol=0.02, atol=0.004)
    assert (model(adv.examples, code).argmax(1) != y).all()
    with pytest.raises(ag.AdvgeomError, match="extra_inputs"):
        A.strengthen(model, adv)


def test_saved_work_is_not_taken_for_other_extra_inputs_or_margins(tmp_path):
    def distance(side, gap):
        options = {"extra_inputs": side, "margin": lambda output, _: output[:, 0] - gap, "bounds": None}
        with ag.resumable(tmp_path):
            return ag.attack(
                lambda x, s: linear(x) + s, X, None, A.Minimal(2, effort=0.1), **options
            ).distance

    other = torch.cat([SIDE[:6], -SIDE[6:]])
    for side, gap in ((SIDE, 9), (SIDE, 9), (other, 9), (other, 8)):
        torch.testing.assert_close(distance(side, gap), (gap - Z - side)[:, 0] / LENGTH[0], rtol=0.01, atol=0)


def test_a_noisy_model_and_a_surrogate_get_the_extra_inputs():
    def noisy(x, side):
        return (linear(x) + 2 * side + 0.01 * torch.randn(len(x), 4)).detach().numpy()

    classifier = ag.Classifier(noisy, surrogate=lambda x, side: linear(x) + 2 * side, eot_samples=2)
    adv = ag.attack(classifier, X, SIDED.argmax(1), A.PGD(6, norm=2, steps=4), bounds=None, extra_inputs=SIDE)
    assert adv.success.all()
    assert "EOT over 2 passes" in adv.adaptations


def test_a_multi_label_result_names_the_label_that_flipped():
    classifier, y = GOALS["any label"][0], Z > 0
    assert torch.equal(classifier.predict(X), y)
    adv = ag.attack(classifier, X, y, A.Minimal(2, effort=0.1), bounds=None)
    assert torch.equal(adv.predicted, (Z.abs() / LENGTH).argmin(1))
    assert (classifier.predict(adv.examples) != y)[range(12), adv.predicted].all()
    assert len(adv.rows()) == 12


def test_a_label_at_its_threshold_is_absent():
    classifier = ag.Classifier(lambda x: x, multi_label=True)
    adv = ag.attack(
        classifier, torch.tensor([[0.0, 1], [0, 1]]), [[0, 1], [1, 1]], A.PGD(0.1), bounds=(-1, 1)
    )
    assert adv.status.tolist() == [ag.attacks.Status.FOUND, ag.attacks.Status.ALREADY_MET]


def test_sets_of_labels_serve_as_classes_outside_attack():
    classifier = GOALS["any label"][0]
    sets = label_set_indices(Z > 0)
    assert label_set_names("abcd")[5] == "a + c" and label_set_indices([[1, 0, 1, 0]]) == 5
    with ag.models.classifier.open_classifier(classifier, X) as opened:
        assert torch.equal(opened.predict(X), sets)
        options = ag.attacks.run.AttackOptions(bounds=None)
        adv = ag.attacks.run.PlannedAttack(opened, X, sets, A.Minimal(2, effort=0.3), options).run()
    torch.testing.assert_close(adv.distance, GOALS["any label"][3], rtol=0.01, atol=1e-4)


def test_estimators_take_these_goals():
    x, search = X[:3], A.Minimal(2, effort=0.1)
    tree = DecisionTreeClassifier(random_state=0).fit(X, Z > 0)
    adv = ag.attack(ag.Classifier(tree, multi_label=True), x, Z[:3] > 0, search, bounds=None, target=1)
    assert (tree.predict(adv.examples)[:, 1] != (Z[:3, 1] > 0).numpy()).all()
    line = LinearRegression().fit(X, Z[:, 0])
    adv = ag.attack(line, x, Z[:3, 0], search, bounds=None, margin=lambda out, y: out > y + 1)
    assert (line.predict(adv.examples) > Z[:3, 0].numpy() + 1).all()


@pytest.mark.parametrize(
    ("model", "y", "options", "message"),
    [
        (GOALS["any label"][0], Z.argmax(1), {}, r"\(inputs, labels\)"),
        (GOALS["any label"][0], Z[:, :3] > 0, {}, "3 labels per input"),
        (GOALS["any label"][0], Z > 0, {"target": 4}, "0 to 3"),
        (GOALS["any label"][0], Z > 0, {"confidence": 0.9}, "confidence needs"),
        (
            ag.Classifier(Then(linear, torch.sigmoid), multi_label=True, threshold=2),
            Z > 0,
            {},
            "between 0 and 1",
        ),
        (ag.Classifier(linear, reject=4), Z.argmax(1), {}, "reject is 4"),
        (linear, Z.argmax(1), {"extra_inputs": SIDE[0]}, "one row for each"),
        (linear, None, {"margin": lambda out, y: out.mean()}, "one value or one row"),
        (linear, Z[:, 0], {"margin": lambda out, y: out[:, :1] - y - 1}, "broadcast"),
        (linear, None, {"margin": lambda out, y: out, "target": 1}, "whole goal"),
    ],
)
def test_a_goal_that_does_not_fit_is_named(model, y, options, message):
    with pytest.raises(ag.AdvgeomError, match=message):
        ag.attack(model, X, y, A.PGD(0.1, steps=2), bounds=None, **options)


@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_a_margin_around_the_models_own_output_is_left_on_its_nearer_side(norm):
    def growth(x):
        return (x @ W[1] / 4).exp()

    def off_by_a_tenth(output, y):
        return (output - y).abs() - 0.1 * y

    # Rising by a tenth takes 9.5% less than falling by one.
    truth = 4 * math.log(1.1) / float(W[1].norm({1: math.inf, 2: 2, math.inf: 1}[norm]))
    options = {"bounds": None, "margin": off_by_a_tenth}
    adv = ag.attack(growth, X, growth(X), A.Minimal(norm, effort=0.1), **options)
    assert adv.distance.tolist() == pytest.approx([truth] * len(X), rel=0.01)
    assert not adv.doubts
    if norm > 1:
        assert ag.attack(
            growth, X, growth(X), A.PGD(1.03 * truth, norm=norm, steps=5), **options
        ).success.all()
