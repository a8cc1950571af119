"""Energy models and learned normalisation, on data whose structure is known."""

import pytest
import torch

import advgeom as ag
from advgeom.networks import LearnedNormalisation


def sources_in_pairs(n=2000):
    """Three planes of six dimensions. The two sources of a plane share a heavy-tailed amplitude."""
    planes = torch.linalg.qr(torch.randn(6, 6)).Q.view(3, 2, 6)
    sources = torch.randn(n, 3, 2) * torch.randn(n, 3, 1).square()
    x = sources.flatten(1) @ planes.flatten(0, 1)
    return planes, (x, torch.zeros(n), x[:100], torch.zeros(100))


def test_energy_neurons_find_the_planes_and_ignore_phase():
    planes, data = sources_in_pairs()
    model = ag.train("energy-ae", data, neurons=3, epochs=60, step_size=0.03)
    angles = torch.linspace(0, 3, 7)
    for plane in planes:
        responses = model(torch.stack([angles.cos(), angles.sin()], 1) @ plane)
        assert responses.amax(1).tolist() == pytest.approx([1] * 7, abs=0.02)


def test_normalisation_has_its_closed_form_and_leaves_a_neuron_out_of_its_own_pool():
    layer = LearnedNormalisation(2)
    layer.log_weight.data = torch.tensor([[9, 0.5], [2, 9]]).log()
    layer.log_semisaturation.data = torch.tensor([2.0, 1]).log()
    assert layer(torch.tensor([[3.0, 2], [1, -2]])).flatten().tolist() == pytest.approx(
        [1.5, 4 / 19, 1 / 6, 0]
    )


def test_normalisation_learns_which_neurons_vary_together():
    drives = (torch.randn(4000, 3, 2) * torch.randn(4000, 3, 1).exp()).flatten(1)
    layer = LearnedNormalisation(6)
    optimiser = torch.optim.Adam(layer.parameters(), 0.1)
    for _ in range(80):
        optimiser.zero_grad()
        layer.surprise(drives).backward()
        optimiser.step()
    assert layer.log_weight.detach().fill_diagonal_(-99).argmax(1).tolist() == [1, 0, 3, 2, 5, 4]


def test_a_learned_normalisation_suits_any_scale_and_survives_its_file(tmp_path):
    _, (x, y, *_) = sources_in_pairs(500)
    small = ag.train("learned-divisive-ae", (x, y, x, y), neurons=8, epochs=10)
    ag.train("learned-divisive-ae", (64 * x, y, 64 * x, y), neurons=8, epochs=10, out=tmp_path / "n")
    assert small.code.log_weight.std() > 0.01
    torch.testing.assert_close(ag.networks.load(tmp_path / "n")(64 * x), small(x), rtol=1e-3, atol=1e-4)


def test_a_group_dictionary_keeps_its_groups_in_its_file(tmp_path):
    _, data = sources_in_pairs(100)
    model = ag.train("dictionary", data, neurons=6, group_size=2, batches=2, lca_steps=20, out=tmp_path / "n")
    loaded = ag.networks.load(tmp_path / "n")
    assert (loaded.lca.group_size, loaded.lca.signed) == (2, True)
    assert torch.equal(loaded(data[2]), model(data[2]))
