"""Models and data as users bring them, through every entry point that runs a classifier."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from toys import OPENINGS, A, Then, name, problem

import advgeom as ag

ENTRIES = {
    "attack": lambda model, x, y, **k: ag.attack(model, x, y, A.Minimal(2, effort=0.3), **k).distance,
    "rubbish": lambda model, x, y, **k: ag.rubbish(model, like=x, n=3, steps=20, **k).examples,
    "check": lambda model, x, y, **k: torch.tensor(
        [f["value"] for f in ag.check(model, x, y, samples=2, effort=0.3, **k).findings]
    ),
    "calibrate": lambda model, x, y, **k: torch.tensor(ag.calibrate(model, x, y, **k).temperature),
}
every_entry = pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)


def convolutional():
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Conv2d(4, 4, 3),
        nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 3),
    )  # fmt: skip
    x = torch.rand(4, 1, 8, 8)
    model(x)
    model[5].eval()
    model[0].bias.requires_grad_(False)
    return model, x, copy.deepcopy(model).eval()(x).argmax(1)


def snapshot(model, x):
    weights = [
        (w.tolist(), w.stride(), w.requires_grad, w.grad) for w in (*model.parameters(), *model.buffers(), x)
    ]
    parts = [(part.training, len(part._forward_hooks), sorted(vars(part))) for part in model.modules()]
    return weights, parts, torch.get_rng_state().tolist(), torch.get_num_threads()


@every_entry
def test_a_training_model_is_run_in_eval_mode_and_left_as_it_was(entry):
    model, x, y = convolutional()
    before = snapshot(model, x)
    result = entry(model, x, y)
    entry(lambda v: model(v), x, y)
    assert snapshot(model, x) == before
    with torch.inference_mode():
        assert torch.equal(result, entry(model, x.clone(), y.clone()))
    with torch.no_grad():
        assert torch.equal(result, entry(copy.deepcopy(model).eval(), x, y))


@every_entry
def test_flags_are_restored_after_an_exception(entry):
    inner, x, y = convolutional()
    calls = [0] * 2
    model = Then(inner, lambda z: z + calls.pop())
    before = snapshot(model, x)
    with pytest.raises(IndexError):
        entry(model, x, y)
    assert snapshot(model, x) == before


def test_a_model_may_write_to_its_input():
    model, x, y = problem()
    kept = x.clone()
    adv = ag.attack(Then(model, before=lambda v: v.sub_(0.5).add_(0.5)), x, y, A.Minimal(2))
    assert torch.equal(x, kept)
    assert (model(adv.examples).argmax(1) != y).all()


@every_entry
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: (x * 255).byte(), "torch.uint8 with values from"),
        (lambda x: x.index_fill(0, torch.tensor(2), math.nan), "first in row 2"),
        (lambda x: x[0], "batch axis"),
        (lambda x: x[:, :5], "fails on inputs of shape"),
        (lambda x: "images", "not an array"),
    ],
)
def test_bad_inputs_are_named(entry, spoil, message):
    model, x, y = problem()
    with pytest.raises(ag.AdvgeomError, match=message):
        entry(model, spoil(x), y)


@pytest.mark.parametrize("entry", ["attack", "rubbish", "check"])
def test_inputs_outside_the_bounds_are_never_clamped(entry):
    model, x, y = problem()
    x[0, :2] = torch.tensor([0, 1])
    with pytest.raises(ag.AdvgeomError, match=r"range from 0 to 255.*bounds"):
        ENTRIES[entry](model, 255 * x, y)


@pytest.mark.parametrize("entry", ["attack", "check", "calibrate"])
def test_bad_labels_are_named(entry):
    model, x, y = problem(n=40)
    for labels, message in [(y + 4, "classes 0 to 3"), (y[1:], r"needs \(40,\)"), (y + 0.5, "fractional")]:
        with pytest.raises(ag.AdvgeomError, match=message):
            ENTRIES[entry](model, x, labels)
    with pytest.warns(ag.AdvgeomWarning, match="near chance"):
        ENTRIES[entry](model, x, (y + 1) % 4)


@pytest.mark.parametrize(
    "call",
    [
        lambda: A.Minimal(3),
        lambda: A.Minimal(2, effort=0),
        lambda: A.PGD(-1),
        lambda: A.PGD(0.1, steps=0),
        lambda: A.PGD(0.1, keep="best"),
        lambda: A.Square(math.nan),
        lambda: A.Sweep(A.Minimal(2), [0.1]),
        lambda: ag.attack(*problem(), A.Minimal),
        lambda: ag.attack(*problem(), A.Minimal(2), seed=None),
        lambda: ag.attack(*problem(), A.Minimal(0), channel_axis=1),
        lambda: ag.attack(*problem(), A.Minimal(2), reference=problem((5,))[1:]),
        lambda: ag.Classifier(problem()[0], eot_samples=0),
        lambda: ag.attack(*problem(), A.Minimal(2), confidence=95),
        lambda: ag.attack(*problem(), A.Minimal(2), target=9),
        lambda: ag.attack(*problem(), A.Minimal(2), bounds=(1, 0)),
        lambda: ag.attack(*problem(), A.Minimal(2), bounds=None, levels=256),
        lambda: ag.attack({}, *problem()[1:], A.Minimal(2)),
        lambda: ag.rubbish(*problem()[:2], start="normal"),
    ],
)
def test_bad_options_are_refused(call):
    with pytest.raises(ag.AdvgeomError):
        call()


@pytest.mark.parametrize("method", [*OPENINGS, A.CarliniWagner(), A.ElasticNet()], ids=name)
def test_saturation_does_not_change_the_distances(method):
    model, x, y = problem()
    expected = ag.attack(model, x, y, method).distance
    forms = [lambda z: z.softmax(1), lambda z: z.log_softmax(1), lambda z: z * 1000, lambda z: z / 1000]
    for form in [*forms, lambda z: (1000 * z).softmax(1), lambda z: z.exp() / z.exp().sum(1, keepdim=True)]:
        torch.testing.assert_close(
            ag.attack(Then(model, form), x, y, method).distance, expected, rtol=0.02, atol=1e-4
        )


@pytest.mark.parametrize(
    ("form", "output"),
    [
        (lambda z: (z, z.sum()), None),
        (lambda z: {"features": -z, "logits": z}, None),
        (lambda z: SimpleNamespace(logits=z), None),
        (lambda z: z[..., None, None], None),
        (lambda z: (-z, z), 1),
        (lambda z: {"a": -z, "b": z}, "b"),
        (lambda z: -z, torch.neg),
        (lambda z: z[:, 1:] - z[:, :1], None),
        (lambda z: 1 / (1 + (z[:, 0] - z[:, 1]).exp()), None),
        (lambda z: (3 * z).sigmoid(), None),
        (lambda z: (100 * z).softmax(1).log(), None),
        (lambda z: nn.functional.pad(z, (0, 1), value=-1e9), None),
        (lambda z: nn.functional.pad(z, (0, 2), value=-math.inf), None),
        (lambda z: (z[:, 1] - z[:, 0]).squeeze(), None),
        (lambda z: (z[:, 1:] - z[:, :1]).sigmoid().squeeze(1), None),
    ],
)
def test_output_forms(form, output):
    model, x, y = problem(classes=2)
    found = ag.attack(Then(model, form), x, y, A.Minimal(2), output=output).distance
    torch.testing.assert_close(found, ag.attack(model, x, y, A.Minimal(2)).distance, rtol=0.01, atol=1e-4)


@every_entry
def test_an_ambiguous_output_asks_for_a_selector(entry):
    model, x, y = problem()
    with pytest.raises(ag.AdvgeomError, match="output="):
        entry(Then(model, lambda z: (z, -z)), x, y)
    assert torch.equal(entry(Then(model, lambda z: (z, -z)), x, y, output=0), entry(model, x, y))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_and_arrays():
    model, x, y = problem()
    scripted = torch.jit.script(nn.Sequential(model, nn.Softmax(1)))
    found = ag.attack(scripted, x.numpy(), y.tolist(), A.Minimal(2)).distance
    torch.testing.assert_close(found, ag.attack(model, x, y, A.Minimal(2)).distance, rtol=0.03, atol=1e-4)


def test_a_model_may_use_autocast():
    inner, x, y = convolutional()

    class Mixed(Then):
        def forward(self, x):
            with torch.autocast("cpu"):
                return self.model(x)

    assert ag.attack(
        Mixed(nn.Sequential(inner[0], nn.Flatten(), nn.Linear(144, 3))), x, y, A.Minimal(2)
    ).success.all()
