"""The simulated devices refuse what real ones refuse. Otherwise the tests that use them could not fail."""

import numpy as np
import pytest
import torch
from simulated_device import simulated
from torch import nn

ACCEPTED = {
    "a CPU scalar": lambda here, there: there * here[0],
    "CPU indices": lambda here, there: there[here > 0],
    "a copy": lambda here, there: there.copy_(here),
    "a view": lambda here, there: there.view(1, 3).T,
    "a move": lambda here, there: here.to(there),
    "a new tensor": lambda here, there: there.new_zeros(2) + torch.tensor([1, 2], device=there.device),
    "a module": lambda here, there: nn.Linear(3, 2).to(there.device)(there),
    "a gradient": lambda here, there: torch.autograd.grad(there.requires_grad_().sum(), there)[0],
    "its generator": lambda here, there: there.normal_(generator=torch.Generator(there.device)),
}
REFUSED = {
    "mixing": (lambda here, there: there + here, "same device"),
    "a module elsewhere": (lambda here, there: nn.Linear(3, 2)(there), "same device"),
    "stacking scalars": (lambda here, there: torch.stack([here[0], there[0]]), "same device"),
    "device indices": (lambda here, there: here[there > 0], "indices"),
    "scattering": (lambda here, there: there.__setitem__(here > 0, here), "same device"),
    "numpy": (lambda here, there: there.numpy(), "numpy"),
    "asarray": (lambda here, there: np.asarray(there), "numpy"),
    "a CPU generator": (lambda here, there: there.normal_(generator=torch.Generator()), "generator"),
    "drawing on the CPU": (lambda here, there: torch.rand(2, generator=torch.Generator(there.device)), "gen"),
}


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_rules_of_every_device(kind):
    with simulated(kind):
        for name, operation in ACCEPTED.items():
            here = torch.ones(3)
            result = operation(here, here.to(kind))
            assert (result.device.type, result.cpu().device.type, here.device.type) == (kind, "cpu", "cpu"), (
                name
            )
        for operation, message in REFUSED.values():
            with pytest.raises((RuntimeError, TypeError), match=message):
                operation(torch.ones(3), torch.ones(3, device=kind))
        state = torch.get_rng_state()
        assert not torch.equal(torch.rand(3, device=kind), torch.rand(3, device=kind))
        assert torch.equal(torch.get_rng_state(), state)
    assert result.is_cpu


def test_mps_has_no_float64():
    with simulated("mps"):
        there = torch.ones(3, device="mps")
        assert there.cpu().double().dtype == there.to("cpu", torch.float64).dtype == torch.float64
        for widen in (
            there.double,
            lambda: there.sum(dtype=torch.float64),
            lambda: there.cpu().double().to("mps"),
        ):
            with pytest.raises(TypeError, match="float64"):
                widen()


def test_a_custom_backward_pass_follows_the_rules_too():
    class Careless(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x + 1

        @staticmethod
        def backward(context, gradient):
            return gradient * torch.ones(3)

    with simulated("cuda"), pytest.raises(RuntimeError, match="same device"):
        Careless.apply(torch.ones(3, device="cuda").requires_grad_()).sum().backward()


def test_cudnn_has_no_backward_pass_in_evaluation_mode():
    with simulated("cuda"):
        layer, x = nn.GRU(2, 2).cuda(), torch.ones(3, 1, 2).cuda()
        layer(x)[0].sum().backward()
        with pytest.raises(RuntimeError, match="training mode"):
            layer.eval()(x)[0].sum().backward()
