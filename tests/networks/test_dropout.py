import pytest
import torch
from torch import nn

from advgeom.networks.dropout import ByteDropout


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("p", [0.2, 0.5])
def test_every_byte_of_a_draw_drops_at_the_rate_and_the_mean_is_kept(p, dtype):
    torch.manual_seed(0)
    out = ByteDropout(p)(torch.ones(50_000, 8, dtype=dtype))
    assert out.dtype == dtype
    assert (out == 0).double().mean(0).tolist() == pytest.approx([p] * 8, abs=0.01)
    assert float(out.double().mean()) == pytest.approx(1, abs=0.005)
    assert (out.double().T.corrcoef() - torch.eye(8)).abs().max() < 0.02


def test_the_gradient_passes_through_the_same_mask_whatever_the_shape():
    x = torch.ones(7, 3, requires_grad=True)
    out = ByteDropout(0.5)(x.T)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0].T, out)


@pytest.mark.parametrize("p", [0, 1])
def test_the_ends_of_the_range_and_evaluation_are_those_of_torch(p):
    x = torch.randn(4, 5)
    assert torch.equal(ByteDropout(p)(x), nn.Dropout(p)(x))
    assert torch.equal(ByteDropout(0.5).eval()(x), x)
