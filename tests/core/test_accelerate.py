import pytest
import torch
from torch import nn

from advgeom.core.accelerate import accelerated
from advgeom.core.classifier import classifier


class Net(nn.Module):
    """A convolution and a batch norm, wired by `join`, and flattened as much user code does it."""

    def __init__(self, join, channels, **options):
        super().__init__()
        self.conv, self.norm, self.join = nn.Conv2d(channels, 6, **options), nn.BatchNorm2d(6), join
        self.head = nn.LazyLinear(3)

    def forward(self, x):
        return self.head(self.join(self.norm, self.conv(x)).view(len(x), -1))


@pytest.mark.parametrize(
    "join",
    [
        lambda norm, h: norm(h).relu(),
        lambda norm, h: norm(h) + h,
        lambda norm, h: norm(h.relu_()),
        lambda norm, h: norm(norm(h)),
    ],
)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 8, 12), {"kernel_size": (3, 5), "padding": (1, 0)}),
        ((1, 7, 8), {"kernel_size": 3}),
        ((3, 8, 8), {"kernel_size": 3, "stride": 2, "bias": False}),
    ],
)
def test_the_stand_in_has_the_same_logits_and_gradients(join, shape, options):
    model, x = Net(join, shape[0], **options), torch.rand(9, *shape)
    model(x)
    with classifier(model, x) as original:
        fast = accelerated(original)
        assert fast is not original
        results = [net.gradient(x, lambda z: z[:, 0]) for net in (fast, original)]
    torch.testing.assert_close(*results)
