import math

import pytest
import torch
from matplotlib.figure import Figure

import advgeom as ag

SIDE, WIDTH, FREQUENCY = 24, 3.0, 0.2
Y, X = torch.meshgrid(*[torch.arange(SIDE) - (SIDE - 1) / 2] * 2, indexing="ij")


def gabor(degrees=30, phase=0.0, width=WIDTH):
    across = X * math.sin(math.radians(degrees)) + Y * math.cos(math.radians(degrees))
    image = (2 * math.pi * FREQUENCY * across + phase).sin() * (-(X**2 + Y**2) / (2 * width**2)).exp()
    return image.flatten() / image.norm()


def drive(s, **shape):
    """The drive of a Gabor filter, scaled so that its own grating of amplitude one gives one."""
    return s @ gabor(**shape) / (shape.get("width", WIDTH) * math.sqrt(2 * math.pi))


def energy(s, **shape):
    return drive(s, **shape) ** 2 + drive(s, phase=math.pi / 2, **shape) ** 2


def battery(neuron):
    return ag.selectivity(neuron, [0], gabor()[None], battery=True).battery


def test_a_simple_cell():
    (row,) = battery(lambda s: drive(s).relu()).rows()
    half = math.sqrt(2 * math.log(2)) / (2 * math.pi * WIDTH)  # of the Gaussian spectrum, at half height
    assert row["best_frequency"] == pytest.approx(FREQUENCY, rel=0.02)
    octaves = math.log2((FREQUENCY + half) / (FREQUENCY - half))
    assert row["frequency_bandwidth"] == pytest.approx(octaves, rel=0.01)
    assert row["f1_f0"] == pytest.approx(math.pi / 2, rel=0.01)
    assert row["half_contrast"] == pytest.approx(2, rel=1e-3)
    # A disc of radius r holds 1 - exp(-r^2 / 2 width^2) of the envelope.
    assert row["best_size"] == pytest.approx(2 * WIDTH * math.sqrt(2 * math.log(20)), rel=0.1)
    assert [row["surround_suppression"], row["cross_suppression"]] == pytest.approx([0, 0], abs=0.005)


@pytest.mark.parametrize(
    ("neuron", "ratio"),
    [
        (energy, 0),
        (lambda s: drive(s).relu() ** 2, 16 / (3 * math.pi)),
        (lambda s: energy(s) + drive(s) / 2, 0.5),
    ],
)
def test_f1_over_f0(neuron, ratio):
    assert float(battery(neuron).f1_f0) == pytest.approx(ratio, abs=0.01)


def test_normalisation_saturates_and_is_suppressed_by_a_mask_unlike_its_control():
    (row,) = battery(lambda s: energy(s) / (0.25 + energy(s) + energy(s, degrees=120))).rows()
    highest = 16 / 16.25
    assert row["half_contrast"] == pytest.approx(math.sqrt(0.25 * highest / (2 - highest)), rel=0.01)
    assert row["cross_suppression"] == pytest.approx(1 - 1.25 / 2.25, abs=0.005)
    assert row["control_cross_suppression"] == pytest.approx(0, abs=0.005)


def test_a_ratio_of_gaussians_has_a_suppressive_surround():
    pool = (-(X**2 + Y**2) / (2 * 4**2)).exp().flatten()
    found = battery(lambda s: energy(s, width=2.0) ** 0.5 / (1 + 4 * s**2 @ pool / pool.sum()) ** 2)
    radii = torch.linspace(0, 20, 400)
    centre, surround = (1 - (-(radii**2) / (2 * width**2)).exp() for width in (2, 4))
    expected = centre / (1 + 2 * surround) ** 2
    assert float(found.surround_suppression) == pytest.approx(
        float(1 - expected[-1] / expected.max()), abs=0.03
    )
    assert float(found.control.surround_suppression) < 0.01


def test_a_silent_neuron_has_no_measures_and_results_are_indexed_saved_and_drawn(tmp_path):
    def pair(s):
        return torch.stack([0 * drive(s), drive(s).relu()], 1)

    found = ag.selectivity(pair, [0, 1], gabor().expand(2, -1), battery=True)
    found = ag.load(found.save(tmp_path / "found"))
    assert all(values.isnan().all() for values in found[0].battery.measures().values())
    assert found[1].battery.control.rows()[0]["f1_f0"] == pytest.approx(math.pi / 2, rel=0.01)
    assert [axes.has_data() for axes in found.battery.plot().axes] == [True] * 7


def test_a_dictionary_is_drawn_atom_by_atom():
    atoms = torch.randn(5, 3, 4, 6)
    axes = Figure().subplots()
    ag.response.plot_dictionary(atoms.flatten(1), (3, 4, 6), columns=2, ax=axes)
    picture = torch.tensor(axes.images[0].get_array().data)
    assert picture.shape == (3 * 5 + 1, 2 * 7 + 1, 3)
    expected = atoms[3].permute(1, 2, 0) / atoms[3].abs().max() / 2 + 0.5
    torch.testing.assert_close(picture[6:10, 8:14], expected)
    with pytest.raises(ag.AdvgeomError, match="shape="):
        ag.response.plot_dictionary(torch.ones(3, 7))
