"""Accuracy under common corruptions, against each corruption's definition."""

import io

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from scipy.stats import binomtest, norm
from simulated_device import simulated
from toys import Then, problem

import advgeom as ag
from advgeom.attacks.corruption import Corrupter, corruptions
from advgeom.core.rows import Rows


def corrupt(x, kind, strength, bounds=(0, 1), levels=None):
    return Corrupter.of(x, bounds, levels, "auto", 0)(x, kind, strength)


def test_blur_spreads_a_point_by_its_deviation_within_its_channel():
    x = torch.zeros(1, 3, 21, 31)
    x[0, 1, 10, 15] = 1
    blurred = corrupt(x, "blur", 2)[0]
    assert not blurred[[0, 2]].any()
    assert (blurred[1].sum(0) * (torch.arange(31) - 15) ** 2).sum() == pytest.approx(4, rel=0.01)


def test_contrast_keeps_each_channels_mean_and_scales_its_spread():
    x = torch.rand(2, 3, 8, 9)
    faint = corrupt(x, "contrast", 0.3)
    assert torch.allclose(faint.mean((2, 3)), x.mean((2, 3)))
    assert torch.allclose(faint.std((2, 3)), 0.3 * x.std((2, 3)))


@pytest.mark.parametrize("shape", [(16, 24, 3), (16, 24)])
def test_jpeg_gives_what_a_saved_file_holds(shape):
    pixels, file = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=40)
    compressed = corrupt(torch.tensor(pixels)[None].float(), "jpeg", 40, bounds=(0, 255))
    assert np.allclose(compressed[0], np.asarray(Image.open(file)), atol=1e-3)


def test_accuracy_under_noise_follows_the_normal_distribution():
    x, y = 0.5 + 1e-4 * torch.rand(2000, 1, 6, 6), torch.ones(2000)
    result = corruptions(lambda v: v[:, 0, 2, 2] - 0.45, x, y, kinds="noise")
    for row in result.rows():
        assert row["accuracy"] == pytest.approx(norm.cdf(0.05 / row["strength"]), abs=0.03)
        exact = binomtest(round(row["accuracy"] * 2000), 2000).proportion_ci()
        assert (row["low"], row["high"]) == pytest.approx(exact)


def test_corrupted_inputs_keep_the_bounds_and_levels():
    x = torch.randint(16, (4, 1, 8, 8)) / 15
    noisy = corrupt(x, "noise", 0.3, levels=16)
    assert noisy.aminmax() == (0, 1) and torch.allclose(noisy * 15, (noisy * 15).round(), atol=1e-5)


def test_only_the_seed_changes_the_result_and_not_the_batch_layout_range_or_storage():
    model, x, y = problem((3, 8, 10), n=60, dtype=torch.float64)
    x[0, 0, 0, :2] = torch.tensor([0, 1])
    y = model(x).argmax(1)
    usual = corruptions(model, x, y)
    assert 0 < usual.summary()["noise"] < usual.summary()["clean"] == 1
    for other in (
        corruptions(model, x, y, batch_size=7),
        corruptions(model, Rows(lambda rows: x[rows], torch.arange(len(x)), x[:0]), y),
        corruptions(Then(model, before=lambda v: v.movedim(3, 1)), x.movedim(1, 3), y),
        corruptions(Then(model, before=lambda v: v / 4), 4 * x, y, bounds=None),
    ):
        assert other.rows() == usual.rows()
    assert not torch.equal(corruptions(model, x, y, seed=1).correct["noise"], usual.correct["noise"])


def test_large_images_get_stronger_corruptions():
    model, x, y = problem((1, 65, 70), n=1, hidden=0)
    assert corruptions(model, x, y, kinds=["blur"]).strengths == {"blur": [1, 2, 3, 4, 6]}


def test_the_result_is_stored_and_drawn(tmp_path):
    model, x, y = problem((1, 8, 8), n=20)
    result = corruptions(model, x, y, kinds="jpeg, blur")
    loaded = ag.load(result.save(tmp_path / "corruptions.safetensors"))
    assert loaded.rows() == result.rows() and len(result.rows()) == 10
    axes = Figure().subplots()
    loaded.plot(ax=axes)
    assert list(axes.lines[1].get_ydata()) == [one.value for one in result.accuracy("blur")]
    assert len(axes.collections) == 2


def test_bad_input_is_named():
    model, x, y = problem((1, 8, 8))
    for message, inputs, options in [
        ("needs images", x.flatten(1), {}),
        ("some of: noise, blur", x, {"kinds": "fog"}),
        ("outside the bounds", 255 * x, {}),
        ("no inputs", x[:0], {}),
    ]:
        with pytest.raises(ag.AdvgeomError, match=message):
            corruptions(model, inputs, y, **options)


def test_inputs_on_a_gpu_give_the_same_result():
    model, x, y = problem((3, 8, 8))
    usual = corruptions(model, x, y)
    with simulated("mps") as gpu:
        device = gpu.device
        assert corruptions(model.to(device), x.to(device), y.to(device)).rows() == usual.rows()
