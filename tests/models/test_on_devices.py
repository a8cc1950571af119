"""Other goals and models without gradients, with their inputs on a device that follows MPS's rules."""

import pytest
import torch
from simulated_device import simulated
from sklearn.linear_model import LogisticRegression
from toys import A, problem

import advgeom as ag

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is in the simulated one's way"),
    pytest.mark.filterwarnings("ignore::advgeom.AdvgeomWarning"),
]


def test_every_kind_of_model_takes_inputs_on_a_device():
    model, x, y = problem((6,), n=12, hidden=0)
    y = y.clamp_max(2)
    estimator, z = LogisticRegression().fit(x, y + 1), model(x).detach()
    with simulated("mps"):
        model, x = model.to("mps"), x.to("mps")
        cases = [
            (estimator, (y + 1).to("mps"), {}),
            (lambda v: model(v).argmax(1), y, {}),
            (lambda v: model(v).argmax(1).tolist(), y, {"target": "random"}),
            (lambda v: model(v).detach().cpu().double().numpy(), y, {}),
            (ag.Classifier(model, reject=3), y, {"target": "random"}),
            (ag.Classifier(model, multi_label=True, threshold=[0.1] * 4), z > 0.1, {"target": 1}),
            (lambda v, shift: model(v) + shift, y, {"extra_inputs": torch.zeros(12, 4).double()}),
            (model, z.double().numpy(), {"margin": lambda output, clean: output - clean - 0.5}),
        ]
        for classifier, labels, options in cases:
            adv = ag.attack(classifier, x, labels, A.Square(1, steps=6), **options)
            assert adv.examples.device == adv.predicted.device == x.device
            assert (adv.status == ag.Status.FOUND).any()
