import warnings

import pytest
import torch
from torch import nn

from advgeom import AdvgeomError
from advgeom.models.layers import capture, list_layers


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.unused, self.relu = nn.Linear(4, 2), nn.Linear(4, 4), nn.ReLU(inplace=True)
        self.block = nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), nn.Dropout().eval()
        )

    def forward(self, x):
        out = self.relu(self.block(x))
        out = out.clone()
        out += x
        return self.head(self.relu(out))


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.lstm = nn.Embedding(3, 4), nn.LSTM(4, 6)
        self.attention = nn.MultiheadAttention(6, 2)
        self.by_step, self.by_input = nn.Tanh(), nn.Tanh()

    def forward(self, x):
        states = self.lstm((x + self.positions(torch.arange(3))).transpose(0, 1))[0]
        mixed = self.attention(states, states, states)[0]
        self.by_step(mixed.flatten(0, 1))
        return self.by_input(mixed.transpose(0, 1).flatten(0, 1)).view(len(x), -1)


def names(model, x, wanted=None):
    return [layer.name for layer in list_layers(model, x, wanted)]


def test_one_entry_per_call_in_execution_order():
    model, x = Residual(), torch.randn(1, 4)
    assert names(model, x) == ["input", "block.0", "block.1", "relu#1", "relu#2", "head"]
    assert names(model, x, ["output", "relu", "block"]) == ["block", "relu#1", "relu#2", "output"]
    assert names(model, x, "relu#2") == ["relu#2"]
    layers = list_layers(model, x)
    assert [layer.origin == layer.site for layer in layers] == [True, True, False, True, True, True]
    assert (layers[-1].kind, layers[-1].shape) == ("Linear", (2,))


def test_activations_are_copied_before_they_are_overwritten():
    model, x = Residual(), torch.randn(9, 4)
    linear = model.block(x)
    expected = [x, linear, linear, linear.relu(), (linear.relu() + x).relu(), model(x)]
    torch.testing.assert_close(capture(model, x, list_layers(model, x)), expected)


def test_the_pass_stops_early_and_keeps_gradients():
    model, x = Residual().double(), torch.randn(3, 4).double().requires_grad_()
    layers = list_layers(model, x.detach(), "relu#2")
    model.head.register_forward_pre_hook(lambda *_: pytest.fail("ran past the last layer"))
    assert torch.autograd.gradcheck(lambda x: capture(model, x, layers)[0], x)
    assert not any(part._forward_hooks for part in model.modules())


def test_tuple_outputs_and_other_batch_axes():
    model, x = Sequences(), torch.randn(3, 3, 4)
    layers = list_layers(model, x)
    assert [layer.name for layer in layers] == ["input", "lstm", "attention", "by_step", "by_input"]
    assert {layer.shape for layer in layers[1:]} == {(3, 6)}
    together, alone = capture(model, x, layers), capture(model, x[1:2], layers)
    torch.testing.assert_close([value[1:2] for value in together], alone)
    torch.testing.assert_close(together[-1], together[-2])


def test_models_without_visible_layers():
    linear, x = nn.Linear(4, 2), torch.randn(2, 4)
    assert names(linear, x) == ["input", "output"]
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(nn.Sequential(linear))
    for model in (scripted, lambda x: linear(x)):
        with pytest.raises(AdvgeomError, match="No layers can be seen"):
            list_layers(model, x)
        torch.testing.assert_close(capture(model, x, list_layers(model, x, "output"))[0], linear(x))


@pytest.mark.parametrize(
    "wanted, message",
    [("haed", "not in the model. Did you mean 'head'"), ("unused", "never runs"), ([], "empty")],
)
def test_bad_names_are_refused(wanted, message):
    with pytest.raises(AdvgeomError, match=message):
        list_layers(Residual(), torch.randn(2, 4), wanted)


def test_a_layer_that_is_skipped_for_some_inputs_is_refused():
    class Gated(nn.Sequential):
        def forward(self, x):
            return self[0](x) if x.sum() > 0 else x

    model, x = Gated(nn.Tanh()), torch.ones(2, 3)
    with pytest.raises(AdvgeomError, match="some inputs only"):
        capture(model, -x, list_layers(model, x))
