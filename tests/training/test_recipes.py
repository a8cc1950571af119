import math

import pytest
import torch
from simulated_device import simulated

import advgeom as ag
from advgeom.training import classifiers


def test_trains_saves_and_never_overwrites_unasked(tmp_path):
    out = tmp_path / "new" / "fc.safetensors"
    ag.train("fc", "digits", out=out, epochs=3)
    digits, loaded = ag.data.load("digits"), ag.networks.load(out)
    accuracy = float((loaded(digits.x_test).argmax(1) == digits.y_test).double().mean())
    assert ag.networks.describe(loaded)["accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.85
    assert list(out.parent.iterdir()) == [out]
    with pytest.raises(ag.AdvgeomError, match="--overwrite"):
        ag.train("fc", "digits", out=out)


def test_adversarial_training_gives_up_fragile_features():
    y = torch.arange(600) % 2
    sign = 2.0 * y[:, None] - 1
    x = torch.cat([0.5 + 0.3 * sign, 0.5 + 0.05 * sign + 0.02 * torch.randn(600, 100)], 1)

    def median(**options):
        model = ag.train("fc", (x, y, x, y), epochs=30, batch_size=50, step_size=0.02, **options)
        return ag.attack(model, x[:20], y[:20], ag.attacks.Minimal(norm=math.inf)).distance.median()

    assert median(budget=0.15, steps=3) > 1.5 * median()


def tiny_set():
    x, y = torch.rand(32, 1, 4, 4, dtype=torch.float64), torch.arange(32) % 2
    return x, y, x, y


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize(
    ("network", "options", "measure"),
    [
        ("fc", {"epochs": 1, "flip": True}, "accuracy"),
        ("lca2", {"epochs": 1, "neurons": 4, "batches": 2, "lca_steps": 3}, "accuracy"),
        ("dictionary", {"neurons": 4, "batches": 2, "lca_steps": 3}, "energy"),
        ("divisive-ae", {"epochs": 1, "neurons": 4}, "unexplained"),
    ],
)
def test_training_keeps_a_devices_rules_to_the_end(kind, network, options, measure, tmp_path):
    with simulated(kind):
        model = ag.train(network, tiny_set(), out=tmp_path / "net", device=kind, **options)
        assert all(weight.device.type == "cpu" for weight in model.parameters())
    assert math.isfinite(ag.networks.describe(ag.networks.load(tmp_path / "net"))[measure])


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
def test_a_fault_in_measuring_loses_no_training(fault, tmp_path, monkeypatch):
    def fail(*arguments):
        raise fault

    data, out = tiny_set(), tmp_path / "net"
    whole = ag.train("fc", data, epochs=2)
    with monkeypatch.context() as patch, pytest.raises(fault):
        patch.setattr(classifiers, "_accuracy", fail)
        ag.train("fc", data, epochs=2, out=out)
    if fault is KeyboardInterrupt:
        monkeypatch.setattr(torch.optim.SGD, "step", pytest.fail)
        ag.train("fc", data, epochs=2, out=out)
    torch.testing.assert_close(ag.networks.load(out).state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("network", ["conv", "lca2", "linear-ae"])
def test_a_network_that_trains_on_a_gpu_comes_back_on_the_cpu(network):
    options = {} if network == "conv" else {"neurons": 32}
    model = ag.train(network, "digits", epochs=4, device="cuda", **options)
    record = ag.networks.describe(model)
    assert all(weight.is_cpu for weight in model.parameters())
    assert record["unexplained"] < 0.9 if network == "linear-ae" else record["accuracy"] > 0.6
