"""Small classifiers for the attack tests."""

import math
from functools import cache

import torch
from torch import nn

import advgeom as ag

A = ag.attacks
NORMS = [0, 1, 2, math.inf]
MINIMAL = [A.Minimal(norm) for norm in NORMS]
OPENINGS = [A.Minimal(norm, effort=0.3) for norm in NORMS]  # for tests that the later rounds add nothing to
BOUNDED = [
    A.PGD(0.3, steps=10),
    A.PGD(1.0, steps=10, norm=2, restarts=2, keep="strongest"),
    A.APGD(0.3, steps=10),
    A.APGD(1.0, steps=10, norm=2, loss="dlr"),
    A.Square(0.3, steps=60),
    A.Square(1.0, steps=60, norm=2),
]
UNBOUNDED = [*MINIMAL, A.CarliniWagner(), A.ElasticNet(), A.GreedyPixel(), A.SignDescent(step_size=0.02)]
METHODS = [*UNBOUNDED, *BOUNDED, A.Sweep(A.PGD(0, steps=10), (0.3, 0.1))]


def name(method):
    return f"{type(method).__name__}-{method.measure}" if isinstance(method, A.Method) else None


class Then(nn.Module):
    """A model between two functions."""

    def __init__(self, model, after=lambda z: z, before=lambda x: x):
        super().__init__()
        self.model, self.after, self.before = model, after, before

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def with_gradient(factor):
    """The identity, with its gradient multiplied where nothing can see or repair that."""

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return factor * gradient

    return Scaled.apply


def problem(shape=(24,), classes=4, n=7, hidden=32, dtype=torch.float32):
    """A random net whose classes all occur inside the unit box, inputs, and its own labels for them."""
    features = math.prod(shape)
    middle = [nn.Linear(features, hidden), nn.ReLU()] if hidden else []
    model = nn.Sequential(nn.Flatten(), *middle, nn.Linear(hidden or features, classes)).to(dtype)
    x = (torch.randint(256, (n, *shape)) / 255).to(dtype)
    with torch.no_grad():
        model[-1].weight *= 10
        model[-1].bias -= model(torch.rand(64, *shape, dtype=dtype)).mean(0)
        return model, x, model(x).argmax(1)


@cache
def trained(winners=None):
    """A net fitted to noisy prototypes. With `winners`, only that many hidden units stay active."""

    def compete(h):
        return h.relu() if winners is None else h * (h >= h.topk(winners).values[:, -1:])

    with torch.random.fork_rng():
        torch.manual_seed(0)
        prototypes, y = 0.3 + 0.4 * torch.rand(5, 64), torch.arange(400) % 5
        x = (prototypes[y] + 0.1 * torch.randn(400, 64)).clamp(0, 1)
        model = nn.Sequential(Then(nn.Linear(64, 128), compete, lambda x: x - 0.5), nn.Linear(128, 5))
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(60):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimiser.step()
    return model, x, y
