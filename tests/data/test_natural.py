import math

import numpy as np
import pytest
import torch
from PIL import Image

import advgeom as ag
from advgeom.data import natural


def test_whitening_scales_a_grating_by_the_papers_gain():
    grating = torch.cos(2 * math.pi * 8 * torch.arange(64) / 64).expand(48, 64)
    gain = 0.25 * math.exp(-0.5 * (0.25 / 0.7) ** 2)
    assert torch.allclose(natural.whiten(3 + grating), gain * grating, atol=1e-5)


def test_reads_van_hateren_files(tmp_path):
    pixels = np.full((1024, 1536), 300, ">u2")
    pixels[:, :2], pixels[5, 7], pixels[6, 7] = 65535, 3000, 0
    pixels.tofile(tmp_path / "a.imc")
    image = natural.log_luminance(tmp_path / "a.imc")
    assert image.shape == (1024, 1532)
    assert image[[0, 5, 6], 5].exp().tolist() == pytest.approx([1.01, 10.01, 0.01], rel=1e-3)
    (tmp_path / "b.iml").write_bytes(b"short")
    with pytest.raises(ag.AdvgeomError, match="has 5 bytes"):
        natural.log_luminance(tmp_path / "b.iml")


def test_held_out_patches_come_from_other_images(tmp_path):
    stripes = np.random.default_rng(0).integers(1, 60000, (60, 1)).repeat(60, 1).astype(np.uint16)
    for i in range(4):
        Image.fromarray(stripes).save(tmp_path / f"{i}.png")
    Image.fromarray((stripes.T >> 8).astype(np.uint8)).convert("RGB").save(tmp_path / "4.png")
    train, test = (ag.data.natural_patches(tmp_path, n=50, size=8, held_out=side) for side in (False, True))
    assert train.shape == test.shape == (50, 1, 8, 8)
    assert train.std(3).max() < 1e-3 < test.std(3).min()
    assert train.flatten(1).norm(dim=1).mean() == pytest.approx(31.773 / 2, rel=1e-3)
    assert torch.equal(train, ag.data.natural_patches(tmp_path, n=50, size=8))


def test_refusals(tmp_path):
    with pytest.raises(ag.AdvgeomError, match="no natural images"):
        ag.data.natural_patches(tmp_path)
    Image.new("L", (64, 64), 9).save(tmp_path / "flat.png")
    for options, message in (({}, "blank"), ({"size": 60}, "too small"), ({"n": 10**9}, "fewer")):
        with pytest.raises(ag.AdvgeomError, match=message):
            ag.data.natural_patches(tmp_path, **{"n": 9, **options})


def test_gray_is_luma_rounded_down():
    x, y = torch.eye(3).view(3, 3, 1, 1), torch.arange(3)
    gray = natural.gray(ag.data.Data.from_arrays(x, y, x, y, name="cifar10"))
    assert (gray.name, gray.shape) == ("gray-cifar10", (1, 1, 1))
    assert (255 * gray.x_test).flatten().tolist() == pytest.approx([76, 149, 29])
