"""How near the attacks come to known answers, and to hand-written adaptive attacks on defences."""

import io
import math
from functools import partial

import numpy as np
import published
import subjects
import torch
from harness import Row, case, timed
from PIL import Image

import advgeom as ag
from advgeom.attacks import Minimal, Standard
from advgeom.threat.norms import NORMS

# On the first 32 test images: the mean over inputs of the best of six earlier runs for each.
BEST_KNOWN_ON_TRADES = {"l2": 1.279, "l1": 3.447, "l0": 6.09}
NOISE = 0.25
SHIFTS = [(down, right) for down in range(-2, 3) for right in range(-2, 3)]


def attacked(subject, method):
    seconds, adv = timed(lambda: ag.attack(*subject, method))
    return seconds, adv, f"{adv.queries.float().mean():.0f} passes per input"


@case("brackets", {"mlp-256x2": []})
def brackets(name):
    rows, broken = published.brackets()
    seconds, adv, passes = attacked(published.on_test_images(name, rows), Minimal(math.inf))
    above = int((adv.distance > broken).sum())
    yield Row(f"{len(rows)} inputs", seconds, note=f"{above} above the bracket; {passes}")


@case("exact-error", published.EXACT_ERRORS)
def exact_error(name, budget, error):
    for method in (Minimal(math.inf), Standard(budget)):
        seconds, adv, passes = attacked(published.on_test_images(name, slice(None)), method)
        short = 100 * (error - 1 + float(adv.accuracy(budget)))
        yield Row(
            f"10,000 inputs, {type(method).__name__}", seconds, note=f"{short:.2f} points short; {passes}"
        )


@case("best-known", {"trades": []})
def best_known(name):
    for norm, best in BEST_KNOWN_ON_TRADES.items():
        seconds, adv, passes = attacked(published.on_test_images(name, slice(32)), Minimal(NORMS[norm]))
        note = f"{adv.distance.mean() / best:.3f} of the best known; {passes}, at most {adv.queries.max()}"
        yield Row(f"32 inputs, {norm}", seconds, note=note)


@case("hard-inputs", {"cnn-a-adv": []})
def hard_inputs(name):
    for method in (Standard(0.3), Standard(0.3, effort=10)):
        seconds, adv, passes = attacked(published.on_test_images(name, published.HARD_INPUTS), method)
        size = f"20 inputs, {type(method).__name__} at effort {method.effort:g}"
        yield Row(size, seconds, note=f"{int(adv.fooled_within(0.3).sum())} fooled; {passes}")


def jpeg(x):
    images = []
    for pixels in (255 * x.detach().numpy()).round().astype(np.uint8):
        Image.fromarray(pixels[0]).save(file := io.BytesIO(), "jpeg", quality=75)
        images.append(torch.from_numpy(np.array(Image.open(file)))[None] / 255)
    return torch.stack(images)


def straight_through(defence, model, x, y):
    """Return the L2 distances of `Minimal` behind a hand-written identity gradient."""

    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs):
            return defence(inputs)

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    return ag.attack(lambda v: model(Identity.apply(v)), x, y, Minimal(2)).distance


def greedy_flips(defence, model, x, y):
    """Flip the pixel of best straight-through gain per squared cost, toward each wrong class in turn."""
    cost = ((x - 0.5).abs() + 1e-4).flatten(1)
    best = torch.full((len(x),), math.inf)
    for offset in range(1, 10):
        flipped = torch.zeros_like(cost)
        for _ in range(60):
            bits = (defence(x).flatten(1) - flipped).abs().requires_grad_()
            logits = model(bits.view_as(x))
            best = best.minimum((cost * flipped).norm(dim=1).where(logits.argmax(1) != y, math.inf))
            margin = logits.gather(1, (y[:, None] + offset) % 10) - logits.gather(1, y[:, None])
            gain = torch.autograd.grad(margin.sum(), bits)[0] * (1 - 2 * bits.detach()) * (1 - flipped)
            flipped.scatter_(1, (gain / cost**2).argmax(1, keepdim=True), 1)
    return best


def fixed_draws(draws, defence, model, x, y):
    """Attack the mean logits of fixed draws, and scale the result until it fools 55% of fresh passes."""

    def mean_logits(v):
        return model(torch.cat([draw(v) for draw in draws()])).view(-1, len(v), 10).mean(0)

    direction = ag.attack(mean_logits, x, y, Minimal(2, effort=0.3)).examples - x
    low, high = torch.zeros(len(x), 1, 1, 1), torch.full((len(x), 1, 1, 1), 2.0)
    for _ in range(7):
        middle = (low + high) / 2
        points = (x + middle * direction).clamp(0, 1)
        fooled = torch.stack([model(defence(points)).argmax(1) != y for _ in range(200)]).float().mean(0)
        enough = (fooled > 0.55).view_as(middle)
        low, high = low.where(enough, middle), middle.where(enough, high)
    return ((x + high * direction).clamp(0, 1) - x).flatten(1).norm(dim=1)


def noise_draws():
    noises = NOISE * torch.randn(24, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    return [partial(torch.add, other=noise) for noise in noises]


def shift_draws():
    return [partial(torch.roll, shifts=shift, dims=(2, 3)) for shift in SHIFTS]


DEFENCES = {  # the defence, and the hand-written attack on it
    "threshold": (lambda x: (x > 0.5).float(), greedy_flips),
    "8-levels": (lambda x: (7 * x).round() / 7, straight_through),
    "uint8": (lambda x: (255 * x).to(torch.uint8) / 255, straight_through),
    "numpy": (lambda x: torch.from_numpy(np.round(15 * x.detach().numpy()) / 15), straight_through),
    "jpeg": (jpeg, straight_through),
    "noise": (lambda x: x + NOISE * torch.randn_like(x), partial(fixed_draws, noise_draws)),
    "shift": (
        lambda x: x.roll(SHIFTS[torch.randint(len(SHIFTS), ())], (2, 3)),
        partial(fixed_draws, shift_draws),
    ),
}


@case("defence", DEFENCES)
def defended(_, defence, by_hand):
    """Attack the MNIST conv net behind a defence, on images that nothing was tuned to."""
    model, data = subjects.model("mnist"), subjects.data("mnist")
    x, y = data.x_test[5000:5024], data.y_test[5000:5024]
    seconds, adv, passes = attacked((lambda v: model(defence(v)), x, y), Minimal(2))
    rows = adv.status != ag.Status.ALREADY_MET
    spent, theirs = timed(partial(by_hand, defence, model, x[rows], y[rows]))
    note = f"distance {adv.distance[rows].mean() / theirs.mean():.3f}; {passes}"
    yield Row(f"{len(x)} inputs", seconds, "by hand", spent, note)
