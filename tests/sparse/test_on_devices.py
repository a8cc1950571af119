"""The tensor code under the rules of a GPU, against the CPU's kernels."""

import pytest
import torch
from simulated_device import simulated

import advgeom as ag


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("steps", [9, None])
@pytest.mark.parametrize("kernel_size", [None, 2])
def test_codes_and_gradients_are_those_of_the_cpu(device, steps, kernel_size):
    lca = ag.ConvLCA(1, 2, 2, stride=2, steps=steps) if kernel_size else ag.LCA(16, 6, steps=steps)
    x = torch.randn(3, 1, 4, 4)

    def results(x):
        code = lca(x.requires_grad_())
        by_input = torch.autograd.grad(code.sum(), x, retain_graph=True)
        return [code, lca.infer(x).energy, *by_input, *torch.autograd.grad(code.sum(), lca.weight)]

    expected = results(x.clone())
    with simulated(device):
        lca.to(device)
        found = [part.cpu() for part in results(x.to(device))]
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("device, kernel_size", [("cuda", None), ("mps", 2)])
def test_learning_stays_on_the_device_and_resumes(device, kernel_size, tmp_path, monkeypatch):
    monkeypatch.setattr("advgeom.sparse.learning.REVIEW_EVERY", 1)
    options = {"kernel_size": kernel_size, "batches": 3, "batch_size": 8, "checkpoint": tmp_path / "state"}
    with simulated(device):
        x = torch.rand(20, 1, 3, 3).to(device)
        first, resumed = (ag.learn_dictionary(x, 5, **options).weight for _ in range(2))
        assert first.device == x.device and torch.equal(first, resumed)
