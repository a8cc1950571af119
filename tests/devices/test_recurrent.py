"""Recurrent layers have a gradient on CUDA in evaluation mode, where cuDNN has none."""

import warnings

import pytest
import torch
from simulated_device import simulated
from torch import nn

import advgeom as ag
from advgeom.models.borrowing import borrowed
from advgeom.models.devices import placed


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer(2, 3, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0][:, -1]


@pytest.mark.filterwarnings("error::advgeom.AdvgeomWarning")
@pytest.mark.parametrize(("layer", "hidden"), [(nn.LSTM, False), (nn.GRU, True), (nn.RNN, False)])
def test_an_attack_on_cuda_equals_that_on_the_cpu(layer, hidden):
    model, x = Recurrent(layer), torch.rand(4, 3, 2)
    y, method = model(x).argmax(1), ag.attacks.PGD(0.2, steps=3, keep="strongest")
    expected = ag.attack(model, x, y, method)
    with simulated("cuda"):
        moved = placed(model, "auto", x)
        assert moved.layer.weight_hh_l0.is_cuda
        adv = ag.attack((lambda x: moved.forward(x)) if hidden else moved, x, y, method)
    torch.testing.assert_close(adv.examples, expected.examples)
    assert torch.backends.cudnn.enabled


def test_cudnn_is_off_only_for_models_that_need_it():
    x = torch.rand(2, 3, 2)
    with warnings.catch_warnings(action="ignore"):
        scripted = [torch.jit.script(model) for model in (Recurrent(nn.LSTM), nn.Conv1d(3, 3, 1))]
        exported = torch.export.export(Recurrent(nn.GRU), (x,)).module()
    with simulated("cuda"):
        for model, enabled in zip([*scripted, exported, nn.Conv1d(3, 3, 1)], [False, True] * 2, strict=True):
            with borrowed(model):
                assert torch.backends.cudnn.enabled == enabled
