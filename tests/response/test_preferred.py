import numpy as np
import pytest
import torch
from torch import nn

from advgeom import AdvgeomError
from advgeom.response import at_layer, margins, preferred_stimuli


def test_rectified_neurons_prefer_their_weights():
    model = nn.Sequential(nn.Linear(30, 6), nn.ReLU())
    model[0].bias.data[:] = torch.tensor([-0.2] * 5 + [-100])
    with torch.inference_mode():
        found = preferred_stimuli(model, range(6), torch.randn(10, 30), scale=4.0)
    assert torch.cosine_similarity(found, model[0].weight)[:5].min() > 0.9999
    assert not found[5].any() and model[0].weight.grad is None


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_a_numpy_quadratic_prefers_its_top_eigenvector(convert):
    form = np.diag([1.0, 2, 5, 3])
    found = preferred_stimuli(lambda s: np.sum(np.asarray(s) @ form * np.asarray(s), 1), [0], convert(form))
    assert abs(found[0, 2]) > 0.999


def test_a_neuron_that_only_long_stimuli_excite():
    w = nn.functional.normalize(torch.randn(1, 200))
    found = preferred_stimuli(lambda s: (s @ w.T - 0.9).relu(), [0], torch.randn(50, 200))
    assert float(found @ w.T) > 0.999


def test_centre_moves_the_sphere():
    peak = torch.tensor([3.0, 4])
    found = preferred_stimuli(lambda s: -(s - peak).norm(dim=1), [0], torch.ones(1, 2), centre=[3.0, 0])
    torch.testing.assert_close(found[0], torch.tensor([0.0, 1]), atol=2e-3, rtol=0)


def test_layer_positions():
    model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(45, 2))
    x = torch.randn(4, 1, 5, 7)
    maps = model[0](x)
    for position, expected in (
        ("centre", maps[..., 1, 2]),
        ("mean", maps.mean((2, 3))),
        ("all", maps.flatten(1)),
    ):
        torch.testing.assert_close(at_layer(model, "0", position=position)(x), expected)
    field = preferred_stimuli(at_layer(model, "0"), [2], x)[0, 0]
    assert torch.cosine_similarity(field[1:4, 2:5].flatten(), model[0].weight[2].flatten(), 0) > 0.999
    assert field[1:4, 2:5].norm() > 0.999


def test_channels_of_sequences():
    x, tokens, signal = (
        torch.randn(2, 5, 4),
        nn.Sequential(nn.Linear(4, 3)),
        nn.Sequential(nn.Conv1d(5, 3, 1)),
    )
    torch.testing.assert_close(at_layer(tokens, "0")(x), tokens(x)[:, 2])
    torch.testing.assert_close(at_layer(signal, "0")(x), signal(x)[..., 2])


def test_unclear_layers_are_refused():
    relu = nn.ReLU()
    model = nn.Sequential(relu, nn.Linear(2, 2), relu)
    with pytest.raises(AdvgeomError, match="'0#1', '0#2'"):
        at_layer(model, "0")(torch.ones(1, 2))
    with pytest.raises(AdvgeomError, match="Did you mean"):
        preferred_stimuli(at_layer(model, "11"), [0], torch.ones(1, 2))


def test_a_view_of_a_plain_function_runs_its_modules_in_evaluation_mode():
    model = nn.Sequential(nn.Linear(6, 2), nn.Dropout())
    found = preferred_stimuli(margins(lambda s: model(s)), [1], torch.ones(1, 6))
    assert torch.cosine_similarity(found, model[0].weight.diff(dim=0)) > 0.999 and model[1].training


def test_margins_see_through_a_softmax():
    assert margins(nn.Softmax(1))(torch.tensor([[1.0, 500, 3]])).tolist() == [[-499, 497, -497]]
