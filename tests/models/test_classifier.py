"""`Classifier` as a user meets it, and the results that come from one."""

import math

import pytest
import torch
from torch import nn
from toys import A, Then, problem

import advgeom as ag

pytestmark = pytest.mark.filterwarnings("ignore::advgeom.AdvgeomWarning")

QUICK = A.PGD(0.5, steps=3)


@pytest.mark.parametrize(
    ("form", "classes"),
    [
        (lambda x: x, [1, 0, 0, -1]),
        (lambda x: x.softmax(1)[:, [1, 0]], [0, 1, 0, -1]),
        (lambda x: x.softmax(1) * torch.tensor([0.01, 1]), [1, 1, 1, -1]),
        (lambda x: x[:, 1] - x[:, 0], [1, 0, 0, -1]),
        (lambda x: (x[:, 1:] - x[:, :1]).sigmoid(), [1, 0, 0, -1]),
        (lambda x: 1 - (x[:, 1:] - x[:, :1]).sigmoid(), [0, 1, 0, -1]),
        (lambda x: x.numpy(), [1, 0, 0, -1]),
    ],
)
def test_predict_follows_the_returned_scores(form, classes):
    x = torch.tensor([[0.2, 0.9], [0.7, 0.1], [0.5, 0.5], [2, 2]])
    classifier = ag.Classifier(lambda v: form(v.masked_fill(v == 2, math.nan)))
    assert classifier.predict(x).tolist() == classes
    assert classifier.predict(x.numpy()).tolist() == classes
    assert classifier.predict(x[:0]).tolist() == []


def test_predict_uses_evaluation_mode_and_gives_the_model_back():
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()), torch.rand(3000, 3)
    assert torch.equal(ag.Classifier(model).predict(x), x.argmax(1))
    assert model.training
    assert model[0].num_batches_tracked == 0


def test_predict_gives_the_commonest_answer_of_a_stochastic_model():
    x = torch.rand(50, 2)
    classifier = ag.Classifier(lambda v: v * (1 - 2 * (torch.rand(len(v), 1) < 0.2)), eot_samples=51)
    assert torch.equal(classifier.predict(x), x.argmax(1))


def attacked(model, x, y):
    return ag.attack(model, x, y, QUICK)


# Each returns a tensor that depends on the model's scores.
FUNCTIONS = {
    "attack": lambda model, x, y: attacked(model, x, y).examples,
    "calibrate": lambda model, x, y: ag.calibrate(model, x, y).temperature,
    "check": lambda model, x, y: [f["value"] for f in ag.check(model, x, y, samples=2, effort=0.1).findings],
    "rubbish": lambda model, x, y: ag.rubbish(model, x, n=2, steps=3).examples,
    "strengthen": lambda model, x, y: A.strengthen(model, attacked(model, x, y), steps=5).examples,
    "transfer": lambda model, x, y: A.transfer(model, attacked(model, x, y), attacked(model, x, y)).examples,
    "worst_case": lambda model, x, y: A.worst_case(model, x, y, QUICK),
    "certify": lambda model, x, y: ag.certify(model, x[:2], y[:2], budget=0.01, attack=False).radius,
    "margins": lambda model, x, y: ag.response.margins(model)(x),
    "at_layer": lambda model, x, y: ag.response.at_layer(model, "model.1")(x),
    "classifier_attack": lambda model, x, y: ag.response.classifier_attack(model, x, 1 - y, steps=2),
    "boundary_curvature": lambda model, x, y: ag.response.boundary_curvature(
        model, attacked(model, x, y), samples=2
    ).summary(),
    "trace": lambda model, x, y: ag.trace(
        model, attacked(model, x, y), reference=(x, y), k=2, controls=2
    ).summary(),
    "load_model": lambda model, x, y: attacked(ag.load_model(model, mean=0.1, std=0.9), x, y).examples,
    "layers": lambda model, x, y: ag.workflows.layers(model, shape=(6,)),
    "neurons": lambda model, x, y: ag.neurons(model, (x, y), layer="model.1", neurons=2, planes=1).preferred,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_every_function_takes_a_classifier_and_obeys_its_options(function):
    model, x, y = problem((6,), classes=2, n=16, hidden=4)
    ambiguous = ag.Classifier(Then(model, lambda z: (-z, z)), output=1)
    assert repr(function(ambiguous, x, y)) == repr(function(Then(model), x, y))


def test_audit_and_compare_take_a_classifier_and_obey_its_options(short_side_stages):
    model, x, y = problem((6,), classes=2, n=16, hidden=0)
    classifier = ag.Classifier(Then(model, lambda z: (-z, z)), output=1)
    options = {"effort": 0.1, "samples": 2, "references": 0}
    assert ag.audit(classifier, (x, y), attacks=[QUICK], rubbish=0, **options).accuracy == 1
    summary = ag.compare({"plain": model, "wrapped": classifier}, (x, y), **options).summary()
    differences = summary["differences"]["wrapped"]
    assert (differences["accuracy"]["value"], differences["l2"]["value"]) == (0, 1)


@pytest.mark.parametrize(
    "index", [2, -1, slice(1, 4), [4, 0, 0], [], torch.arange(7) % 2 == 0, torch.tensor([5, 1])], ids=str
)
def test_a_result_is_indexed_like_a_tensor(index):
    result = ag.attack(*problem(), A.PGD(0.05, steps=3), target="random")
    rows = torch.arange(7)[index].reshape(-1)
    assert result.distance.isfinite().any()
    part = result[index]
    assert len(part) == len(rows)
    assert part.settings == result.settings
    for column in ("inputs", "examples", "labels", "targets", "predicted", "success", "distance", "rejected"):
        assert torch.equal(getattr(part, column), getattr(result, column)[rows])
