import copy
import json
import math
from dataclasses import replace

import pandas as pd
import pytest
import torch
from fragile import BUDGET, QUICK, Awkward, fragile_data, fragile_model, worker
from processes import finish
from safetensors.torch import load_file, save_file
from simulated_device import simulated
from sklearn.dummy import DummyClassifier
from torch import nn

import advgeom as ag
from advgeom.cli import main
from advgeom.training import adversary, checkpoints, selection
from advgeom.workflows import harden

pytestmark = pytest.mark.filterwarnings("ignore::advgeom.AdvgeomWarning")


def exact_robust_accuracy(linear, norm=math.inf, budget=BUDGET):
    *_, x, y = fragile_data()
    weight, bias = (part[-1] - part[:-1].sum(0) for part in (linear.weight, linear.bias))
    dual = {math.inf: 1, 2: 2, 1: math.inf}[norm]
    return ((2 * y - 1) * (x @ weight + bias) > budget * weight.norm(dual)).float().mean()


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("method", "norm", "budget", "outputs"),
    [("pgd", math.inf, BUDGET, 2), ("trades", math.inf, BUDGET, 1), ("pgd", 2, 0.28, 1)],
)
def test_a_fragile_linear_model_becomes_exactly_robust(method, norm, budget, outputs):
    model = fragile_model(outputs)
    better = harden(model, fragile_data(), budget=budget, norm=norm, method=method, epochs=10)
    assert exact_robust_accuracy(model, norm, budget) < 0.1
    assert exact_robust_accuracy(better, norm, budget) > 0.95


def test_the_model_is_untouched_and_its_own_class_loads_the_weights(tmp_path):
    model = Awkward()
    original, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        better = harden(
            nn.DataParallel(model), fragile_data(), mean=0.5, std=0.2, out=tmp_path, samples=0, **QUICK
        )
    assert_same(model.state_dict(), original)
    assert_same(torch.get_rng_state(), random_state)
    assert model.training and all(weight.grad is None for weight in model.parameters())

    assert type(better) is Awkward and not better.training
    assert better.first.weight is better.second.weight
    assert [w.requires_grad for w in better.parameters()] == [w.requires_grad for w in model.parameters()]
    assert_same(better.stem.state_dict(), model.stem.state_dict())
    assert not torch.equal(better.body[1].running_mean, model.body[1].running_mean)
    fresh = Awkward().eval()
    fresh.load_state_dict(load_file(tmp_path / "hardened.safetensors"), strict=True)
    assert_same(fresh.state_dict(), better.state_dict())
    *_, x, y = fragile_data()
    assert (fresh((x - 0.5) / 0.2).argmax(1) == y).all()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hardened.safetensors", "training.json"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_wholly_frozen_model_learns_and_keeps_its_type(dtype):
    model = fragile_model().to(dtype).requires_grad_(False)
    better = harden(model, fragile_data(), budget=BUDGET, epochs=10)
    assert better.weight.dtype == dtype and not better.weight.requires_grad
    assert exact_robust_accuracy(better.float()) > 0.95


def test_a_scripted_model_learns_to_trust_only_what_the_mask_protects():
    rules = ag.Constraints(mask=torch.arange(16) == 0)
    x, y, *_ = data = fragile_data()
    model = torch.jit.script(nn.Linear(16, 2))
    better = harden(model, data, budget=1, constraints=rules, epochs=10)
    swapped = torch.cat([(1 - y[:, None]).float(), x[:, 1:]], 1)
    assert (better(swapped).argmax(1) == y).all() and better.weight.is_leaf
    with pytest.raises(ag.AdvgeomError, match="one for all"):
        harden(model, data, constraints=ag.Constraints(mask=x > 0.5), **QUICK)


def test_the_test_data_has_no_say_and_held_out_inputs_are_not_trained_on(monkeypatch):
    x, y, x_test, y_test = fragile_data()
    trained_on, perturb = [], adversary.PGDAdversary.perturb

    def watch(self, network, batch):
        trained_on.extend(batch.x[:, 0].tolist() if batch.done < 1 else [])
        return perturb(self, network, batch)

    monkeypatch.setattr(adversary.PGDAdversary, "perturb", watch)
    first = harden(fragile_model(), (x, y, x_test, y_test), held_out=40, **QUICK)
    second = harden(fragile_model(), (x, y, x_test.flip(1), 1 - y_test), held_out=40, **QUICK)
    assert_same(first.state_dict(), second.state_dict())
    assert len(set(trained_on)) == len(x) - 40


def test_the_best_review_wins_although_it_is_not_the_last(monkeypatch):
    scores, weights, measure = iter([0, 0.5, 0.9, 0.7]), [], selection.Selector.measure

    def scripted(self, done):
        weights.append(copy.deepcopy(self.network.model.state_dict()))
        return replace(measure(self, done), robust_accuracy=next(scores))

    monkeypatch.setattr(selection.Selector, "measure", scripted)
    assert_same(harden(fragile_model(), fragile_data(), **QUICK).state_dict(), weights[2])
    assert not torch.equal(weights[2]["weight"], weights[3]["weight"])


def test_an_attack_that_is_too_weak_is_caught_and_gets_more_steps(tmp_path, monkeypatch):
    ascend = adversary.ascend  # Here fewer than four steps find nothing, as after catastrophic overfitting.
    monkeypatch.setattr(adversary, "ascend", lambda *given: ascend(*given) * (given[-1] >= 4))
    with pytest.warns(ag.AdvgeomWarning, match="Catastrophic overfitting.*with 4 steps"):
        better = harden(
            fragile_model(), fragile_data(), budget=BUDGET, epochs=20, step_size=0.03, out=tmp_path, samples=0
        )
    reviews = json.loads((tmp_path / "training.json").read_text())["reviews"]
    assert [(review["steps"], review["overfitted"]) for review in reviews[:2]] == [(2, True), (4, False)]
    assert exact_robust_accuracy(better) > 0.95


def test_a_budget_that_leaves_one_class_is_called_out():
    x, _, _, _ = fragile_data()
    y = (torch.arange(len(x)) % 4 == 1).long()
    with pytest.warns(ag.AdvgeomWarning, match="same class"):
        harden(nn.Linear(16, 2), (x, y, x, y), budget=1, epochs=6, held_out=40)


def test_a_killed_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SAVE_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "SAVE_RATIO", 0)
    model, seen, perturb = Awkward(), [], adversary.PGDAdversary.perturb
    whole = harden(model, fragile_data(), **QUICK)

    def interrupted(self, network, batch):
        seen.extend([batch.done] if batch.done < 1 else [])
        if len(seen) == 7 and batch.done < 1:
            raise KeyboardInterrupt
        return perturb(self, network, batch)

    monkeypatch.setattr(adversary.PGDAdversary, "perturb", interrupted)
    with pytest.raises(KeyboardInterrupt):
        harden(model, fragile_data(), out=tmp_path, samples=0, **QUICK)
    resumed = harden(model, fragile_data(), out=tmp_path, samples=0, **QUICK)
    assert len(seen) == 8 + 1
    assert_same(resumed.state_dict(), whole.state_dict())


def test_two_workers_end_with_the_weights_of_one(tmp_path):
    assert finish((worker, 0, tmp_path), (worker, 1, tmp_path)) == [0, 0]
    # Four steps take a linear model's attack to its corner from any start, so only rounding can differ.
    alone = harden(fragile_model(), fragile_data(161), **QUICK | {"steps": 4}).state_dict()
    for rank in range(2):
        torch.testing.assert_close(load_file(tmp_path / f"linear{rank}"), dict(alone), atol=1e-3, rtol=0)
        written = load_file(tmp_path / "out" / "hardened.safetensors")
        assert_same(dict(torch.load(tmp_path / f"awkward{rank}")), written)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_devices_rules_are_kept(kind):
    with simulated(kind):
        better = harden(fragile_model(), fragile_data(40), device=kind, **QUICK)
        assert better.weight.device.type == "cpu"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda x: x[:, :2], {}, "nn.Module, but the model is a function"),
        (DummyClassifier().fit([[0], [1]], [0, 1]), {}, "fitted again"),
        (nn.Identity(), {}, "no parameters"),
        (fragile_model(), {"norm": 0}, "train in L1"),
        (fragile_model(), {"budget": 0}, "budget"),
        (fragile_model(), {"beta": 1}, "TRADES"),
        (fragile_model(), {"method": "mart"}, "pgd"),
        (fragile_model(), {"held_out": 160}, "too few"),
    ],
)
def test_what_cannot_be_trained_is_refused(model, options, message):
    with pytest.raises(ag.AdvgeomError, match=message):
        harden(model, fragile_data(), **QUICK | options)


def test_the_command_compares_and_never_replaces_the_weights_that_it_starts_from(
    tmp_path, monkeypatch, capsys, short_side_stages, short_square_searches
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("advgeom.workflows.Comparison.page", lambda result: "")  # slow, and tested on its own
    x, y, *_ = fragile_data()
    pd.DataFrame(x.numpy()).add_prefix("f").assign(label=y.numpy()).to_csv("t.csv", index=False)
    (tmp_path / "m.py").write_text("import torch\ndef net():\n    return torch.nn.Linear(16, 2)")
    save_file(fragile_model().state_dict(), "w.safetensors")

    def run(*more):
        quick = "--budget 1/10 --epochs 10 --samples 4 --effort 0.1 --references 0 --no-default-rules --out o"
        with pytest.raises(SystemExit) as end:
            main(["harden", "m.py:net", "t.csv", *quick.split(), *more])
        return end.value.code, *capsys.readouterr()

    assert "--units" in run("--weights", "w.safetensors")[2]
    code, printed, _ = run("--weights", "w.safetensors", "--units", "raw", "--json")
    assert code == 0 and json.loads(printed)["training"]["chosen"]["robust_accuracy"] == 1
    assert ag.load("o/results.safetensors").differences["after"]["linf"].value > 1.5
    written = (tmp_path / "o" / "hardened.safetensors").read_bytes()
    assert "already holds" in run("--weights", "w.safetensors", "--units", "raw")[2]
    assert "is kept" in run("--weights", "o/hardened.safetensors", "--units", "raw", "--overwrite")[2]
    assert (tmp_path / "o" / "hardened.safetensors").read_bytes() == written
