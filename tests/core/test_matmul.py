import pytest
import torch
from torch.autograd import forward_ad

from advgeom.core import matmul
from advgeom.core.matmul import linear


@pytest.fixture(autouse=True)
def by_onednn(monkeypatch):
    """Force the product that only large matrices on AVX-512 get by themselves."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(matmul, "AVAILABLE", True)
    monkeypatch.setattr(matmul, "WORK", 1)


@pytest.mark.parametrize(
    "lay_out", [lambda t: t, lambda t: t.T.contiguous().T, lambda t: t.repeat(2, 2)[: len(t), : t.shape[1]]]
)
@pytest.mark.parametrize("n, inputs, outputs", [(1, 1, 1), (5, 33, 1), (70, 40, 65)])
@pytest.mark.parametrize("learning", [False, True])
def test_values_and_gradients_are_those_of_double_precision(lay_out, n, inputs, outputs, learning):
    given = (
        lay_out(torch.randn(n, inputs)),
        lay_out(torch.randn(outputs, inputs)),
        torch.randn(2 * outputs)[::2],
    )
    results = []
    for function, dtype in ((linear, torch.float32), (torch.nn.functional.linear, torch.float64)):
        parts = [t.detach().to(dtype).requires_grad_(learning or t is given[0]) for t in given]
        value = function(*parts)
        slopes = torch.autograd.grad(value.square().sum(), parts if learning else parts[:1])
        results.append([t.float() for t in (value, *slopes)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


def test_transforms_see_through_it():
    x, weight = torch.randn(2, 3, 8), torch.randn(5, 8)
    torch.testing.assert_close(torch.vmap(lambda row: linear(row, weight))(x), x @ weight.T)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(linear(forward_ad.make_dual(x, x), weight)).tangent
    torch.testing.assert_close(tangent, x @ weight.T)


@pytest.mark.parametrize("offered", [True, False])
def test_onednn_multiplies_if_torch_offers_it(offered, monkeypatch):
    if not offered:
        monkeypatch.setattr(torch.ops, "mkldnn", object())
    x, weight = torch.randn(3, 8), torch.randn(5, 8)
    with torch.profiler.profile() as run:
        torch.testing.assert_close(linear(x, weight), x @ weight.T)
    assert any("_linear_pointwise" in event.name for event in run.events()) == offered
