import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import advgeom as ag
from advgeom.cli import app
from advgeom.training import sparse_coding as coding


@pytest.fixture(scope="module")
def data():
    y = torch.arange(600) % 3
    x = (0.15 * torch.rand(600, 1, 6, 6)).scatter_(2, 2 * y.view(-1, 1, 1, 1).expand(-1, 1, 1, 6), 1)
    return ag.data.Data.from_arrays(x[:540], y[:540], x[540:], y[540:])


@pytest.mark.parametrize("network", ["lca2", "lca3", "mlp2", "mlp3"])
def test_the_classifiers_learn_and_load(network, data, tmp_path):
    options = {"batches": 10} if "lca" in network else {}
    model = ag.train(network, data, out=tmp_path / "net", neurons=12, batch_size=60, epochs=8, **options)
    loaded = ag.networks.load(tmp_path / "net")
    assert ag.networks.describe(loaded)["accuracy"] == 1
    assert torch.equal(loaded(data.x_test), model(data.x_test))
    assert sum(weight.ndim == 2 for weight in loaded.parameters()) == int(network[-1])
    assert list(tmp_path.iterdir()) == [tmp_path / "net"]


def test_a_stored_dictionary_is_used_and_attacked_through(data, tmp_path):
    stored = ag.train("dictionary", data, out=tmp_path / "atoms", neurons=12, batches=10, lca_steps=30)
    model = ag.train("lca2", data, dictionary=tmp_path / "atoms", batch_size=60)
    assert torch.equal(model[:2](data.x_test), stored(data.x_test))
    x, y = data.x_test[:6], data.y_test[:6]
    adv = ag.attack(model, x, y, ag.attacks.Minimal(norm=2))
    assert adv.success.all()
    assert "lca" in ag.trace(model, adv, reference=(data.x_train, data.y_train), k=5).layers
    with pytest.raises(ag.AdvgeomError, match="learned from such inputs"):
        ag.train("lca2", (x.flatten(1), y, x.flatten(1), y), dictionary=tmp_path / "atoms")
    with pytest.raises(ag.AdvgeomError, match="stored dictionary has no use for neurons"):
        ag.train("lca2", data, dictionary=tmp_path / "atoms", neurons=5)
    with pytest.raises(ag.AdvgeomError, match="no use for threshold"):
        ag.train("fc", data, threshold=0.1)


def test_gray_cifar_is_standardised_and_cropped_inside_the_network():
    x, y = torch.rand(40, 1, 32, 32), torch.arange(40) % 2
    model = ag.train(
        "dictionary", ag.data.Data.from_arrays(x, y, x, y, name="gray-cifar10"), neurons=4, batches=2
    )
    scored = (x - x.mean((2, 3), True)) / x.std((2, 3), correction=0, keepdim=True)
    assert torch.allclose(model.crop(x), scored[:, :, 2:30, 2:30], atol=1e-3)
    assert model(0 * x).isfinite().all()


def test_the_command_learns_from_photographs(tmp_path, monkeypatch):
    monkeypatch.setattr(coding, "PATCH_VALUES", 1 << 14)
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (90, 70), np.uint8)).save(tmp_path / "a.png")
    options = [
        "--data",
        str(tmp_path),
        "--out",
        str(tmp_path / "atoms"),
        "--patch-size",
        "5",
        "--batches",
        "3",
    ]
    result = CliRunner().invoke(app, ["train", "dictionary", "--neurons", "9", *options])
    assert "Held-out energy" in result.output
    assert ag.networks.load(tmp_path / "atoms")(torch.randn(2, 1, 5, 5)).shape == (2, 9)


def test_training_crops_are_windows_of_the_image_or_its_mirror():
    crop, x = ag.networks.selectivity.StandardisedCrop(3), torch.rand(1, 1, 4, 4)
    whole = ag.networks.selectivity.StandardisedCrop(4).eval()(x)[0, 0]
    corners = (0, 0), (0, 1), (1, 0), (1, 1)
    windows = torch.stack(
        [image[i : i + 3, j : j + 3] for image in (whole, whole.flip(1)) for i, j in corners]
    )
    matches = (crop(x.expand(300, -1, -1, -1)) == windows).flatten(2).all(2)
    assert matches.sum(1).eq(1).all()
    assert matches.sum(0).min() > 15


def test_views_of_gray_cifar_train_a_head_that_works_on_the_central_crop():
    y = torch.arange(60) % 2
    stripes = torch.arange(32).remainder(4).lt(2).float().expand(32, 32)
    x = 0.1 * torch.rand(60, 1, 32, 32) + 0.8 * torch.stack([stripes, stripes.T])[y, None]
    data = ag.data.Data.from_arrays(x, y, x, y, name="gray-cifar10")
    model = ag.train("lca2", data, neurons=16, batches=20, views=3, epochs=40)
    assert ag.networks.describe(model)["accuracy"] == 1
    with pytest.raises(ag.AdvgeomError, match="crops of gray-cifar10"):
        ag.train("lca2", (x, y, x, y), views=3)
