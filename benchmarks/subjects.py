"""The models and data that the cases run on. A model is trained on first use, and kept in `FOLDER`.

Nothing in advgeom was tuned to "fashion", "table" or "transformer". "tiny" shows the fixed costs.
"""

from functools import cache

import torch
from resnet20 import resnet20
from safetensors.torch import load_file, save_file
from torch import nn

import advgeom as ag

FOLDER = ag.data.home() / "benchmarks"
RECIPES = {  # the file's name, and the arguments of `train`
    "tiny": ("digits-fc", "fc", "digits", {}),
    "mnist-fc": ("mnist-fc", "fc", "mnist", {}),
    "mnist": ("mnist-conv", "conv", "mnist", {}),
    "robust": ("mnist-conv-robust", "conv", "mnist", {"budget": 0.2, "epochs": 3}),
    "fashion": ("fashion-conv", "conv", "fashion-mnist", {}),
    "table": ("table-fc", "fc", "table", {"epochs": 3}),
    "vgg": ("cifar-vgg", "vgg", "cifar10", {}),
    "scenes-768": ("vanhateren-768", "dictionary", "vanhateren", {}),
    "scenes-2560": ("vanhateren-2560", "dictionary", "vanhateren", {"neurons": 2560, "batches": 400}),
    "mnist-768": ("mnist-768", "dictionary", "mnist", {}),
    "mnist-1568": ("mnist-1568", "dictionary", "mnist", {"neurons": 1568, "threshold": 0.3, "batches": 400}),
    "divisive": ("vanhateren-divisive-ae", "divisive-ae", "vanhateren", {}),
    "resnet": ("resnet20", None, "cifar10", {}),  # resnet20.py says where its weights are
    "transformer": ("fashion-transformer", None, "fashion-mnist", {}),
}


class Transformer(nn.Module):
    """A vision transformer of three blocks on 16 patches."""

    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Linear(49, 64), nn.Parameter(0.1 * torch.randn(16, 64))
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128, **options) for _ in range(3)))
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        patches = x.unfold(2, 7, 7).unfold(3, 7, 7).reshape(len(x), 16, 49)
        return self.head(self.blocks(self.embed(patches) + self.position).mean(1))


@cache
def load_data(name):
    """A data set of `advgeom.data`; or "table", 50,000 rows of 100 features in ten overlapping classes."""
    if name != "table":
        return ag.data.load(name)
    random = torch.Generator().manual_seed(0)
    y, mixing = torch.arange(50_000) % 10, torch.randn(30, 100, generator=random) / 5
    hidden = 0.7 * torch.randn(10, 30, generator=random)[y] + torch.randn(len(y), 30, generator=random)
    x = (hidden @ mixing + 0.3 * torch.randn(len(y), 100, generator=random)).sigmoid()
    return ag.data.load((x[:40_000], y[:40_000], x[40_000:], y[40_000:]))


def data(name):
    return load_data(RECIPES[name][2])


def file(name):
    stem, network, source, options = RECIPES[name]
    if not (path := FOLDER / f"{stem}.safetensors").exists() and name != "resnet":
        FOLDER.mkdir(parents=True, exist_ok=True)
        if network:
            ag.train(network, data(name) if source == "table" else source, out=path, **options)
        else:
            save_file(trained(Transformer(), data(name), 20_000, 50, 0.002).state_dict(), path)
    return path


def trained(network, data, inputs, batch_size, step_size):
    optimiser = torch.optim.Adam(network.parameters(), step_size)
    for rows in torch.arange(inputs).split(batch_size):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(data.x_train[rows]), data.y_train[rows]).backward()
        optimiser.step()
    return network


def model(name):
    if name == "transformer":
        (network := Transformer()).load_state_dict(load_file(file(name)))
    else:
        network = resnet20(file(name)) if name == "resnet" else ag.networks.load(file(name))
    return network.eval().requires_grad_(False)


def classified(name, n):
    """The model, and the first n test inputs that it gets right, with their labels."""
    network, x, y = model(name), data(name).x_test[: 2 * n + 8], data(name).y_test[: 2 * n + 8]
    right = network(x).argmax(1) == y
    return network, x[right][:n], y[right][:n]


@cache
def held_out(source, n):
    return (
        ag.data.natural_patches(n=n, held_out=True)
        if source == "vanhateren"
        else load_data(source).x_test[:n]
    )


def dictionary(name):
    """An LCA layer and 1,000 held-out inputs for it. The tiny one is random, of 32 neurons."""
    if name == "tiny":
        return ag.LCA(16, 32, threshold=0.25, step_size=1 / 30).requires_grad_(False), torch.randn(1000, 16)
    network = model(name)
    return network.lca, network[:-1](held_out(RECIPES[name][2], 1000))
