"""Models and data for the tests of `harden`, in a module that its worker processes can import."""

import os

import torch
from safetensors.torch import save_file
from torch import distributed, nn

from advgeom.workflows import harden

BUDGET = 0.1
QUICK = {"budget": BUDGET, "epochs": 2, "batch_size": 32}


def fragile_data(n=160):
    """The first feature tells the class robustly. The other 15 tell it too, but by less than the budget."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(2 * n) % 2
    reach = torch.tensor([0.3, *[0.05] * 15])
    x = 0.5 + (2 * y[:, None] - 1) * reach + 0.01 * torch.randn(2 * n, 16, generator=generator)
    return x[:n], y[:n], x[n:], y[n:]


def fragile_model(outputs=2):
    """Return a linear model that is always right and never robust."""
    model = nn.Linear(16, outputs)
    signs = torch.tensor([-1.0, 1.0])[-outputs:]
    model.load_state_dict({"weight": 0.2 * signs[:, None].repeat(1, 16), "bias": -1.6 * signs})
    return model


class Awkward(nn.Module):
    """Has what users' models have: `view`, batch norm, dropout, frozen, tied and unused weights, and more."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2)).requires_grad_(False)
        self.body = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Dropout(0.1))
        self.first, self.second, self.head, self.auxiliary = (nn.Linear(32, n) for n in (32, 32, 2, 2))
        self.second.weight = self.first.weight

    def forward(self, x):
        hidden = self.body(self.stem(x.mul_(2).view(-1, 1, 4, 4))).view(len(x), -1)
        scores = self.head(self.second(self.first(hidden).relu())).softmax(1)
        return (scores, self.auxiliary(hidden)) if self.training else scores


def worker(rank, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    better = harden(fragile_model(), fragile_data(161), **QUICK | {"steps": 4})
    save_file(better.state_dict(), folder / f"linear{rank}")
    torch.manual_seed(0)
    better = harden(Awkward(), fragile_data(), method="trades", out=folder / "out", samples=0, **QUICK)
    torch.save(better.state_dict(), folder / f"awkward{rank}")
