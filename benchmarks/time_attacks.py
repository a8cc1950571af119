"""Attacks beside adv-lib, Foolbox, ART and AutoAttack. One judge measures the examples of both sides."""

import math
from functools import partial

import peer_attacks as peers
import published
import subjects
import torch
from harness import Row, beside_passes, case, fastest, timed
from matplotlib.figure import Figure
from torch import nn

import advgeom as ag
from advgeom.threat.norms import NORMS

EFFORTS = 0.1, 0.2, 0.3, 0.6, 1, 3
TUNED = {"mnist-fc": [128], "mnist": [128], "robust": [128], "resnet": [32]}


def judge(examples, model, x, y, norm):
    """Each distance, or inf where the model is not fooled. L0 counts features."""
    examples = torch.as_tensor(examples).detach()
    fooled = (model(examples).argmax(1) != y) & ((examples >= 0) & (examples <= 1)).flatten(1).all(1)
    return (examples - x).flatten(1).norm(p=norm, dim=1).where(fooled, math.inf)


def run(attack, model, x, y, norm):
    seconds, examples = timed(attack)
    return seconds, judge(examples, model, x, y, norm)


def ours(method, model, x, y):
    """The time and the distances. sigma-zero counts features, so L0 sees the channels as one gray image."""
    if method.measure == 0 and x.ndim == 4 and x.shape[1] > 1:
        model, x = nn.Sequential(nn.Flatten(), nn.Unflatten(1, x.shape[1:]), model), x.flatten(1, 2)[:, None]
    return run(lambda: ag.attack(model, x, y, method).examples, model, x, y, method.measure)


def relative(mine, theirs):
    """Our mean distance over theirs, on the inputs that they solved."""
    return float(mine[theirs.isfinite()].mean() / theirs[theirs.isfinite()].mean())


def verdict(mine, theirs):
    unsolved = int(theirs.isinf().sum())
    return f"distance {relative(mine, theirs):.3f}" + f", {unsolved} unsolved by it" * bool(unsolved)


def minimal(norm, name, n, rivals=2):
    """The default effort against 1,000 steps, and the least effort that gets as near as they do."""
    subject, method = subjects.classified(name, n), partial(ag.attacks.Minimal, NORMS[norm])
    ag.attack(*subject, method(effort=0.1))
    seconds, mine = ours(method(), *subject)
    for peer, attack in list(peers.MINIMAL[norm].items())[:rivals]:
        spent, theirs = run(partial(attack, *subject, 1000), *subject, NORMS[norm])
        runs = ((e, *(ours(method(effort=e), *subject) if e != 1 else (seconds, mine))) for e in EFFORTS)
        equal = (
            f"; as near {spent / t:.0f}x sooner at effort {e}" for e, t, d in runs if relative(d, theirs) <= 1
        )
        yield Row(f"{n} inputs", seconds, peer, spent, verdict(mine, theirs) + next(equal, "") * (n > 4))


for norm in NORMS:
    quick = {"tiny": [4, 1], "mnist": [128, 1], "fashion": [64, 1], "table": [256, 1], "transformer": [8, 1]}
    long = {name: sizes for name, sizes in TUNED.items() if name not in quick}
    case(f"Minimal-{norm}", quick, long, norm)(minimal)


@case("Minimal-curves", long={"all": []})
def curves(_):
    """Mean distance against time at several lengths, drawn in minimal.png."""
    names, figure = TUNED | {"fashion": [128]}, Figure((12, 11), layout="constrained")
    for (name, [n]), panels in zip(names.items(), figure.subplots(len(names), len(NORMS)), strict=True):
        subject = subjects.classified(name, n)
        for (key, norm), axes in zip(NORMS.items(), panels, strict=True):
            lines = {"Minimal": [ours(ag.attacks.Minimal(norm, effort=e), *subject) for e in EFFORTS]}
            for peer, attack in peers.MINIMAL[key].items():
                lines[peer] = [
                    run(partial(attack, *subject, s), *subject, norm) for s in (30, 100, 300, 1000)
                ]
                for spent, theirs in lines[peer]:
                    seconds, mine = max(lines["Minimal"], key=lambda r, t=spent: r[0] * (r[0] <= t))
                    yield Row(f"{name}, {key}", seconds, peer, spent, verdict(mine, theirs))
            for label, runs in lines.items():
                axes.plot([t for t, _ in runs], [d[d.isfinite()].mean() for _, d in runs], "o-", label=label)
            least = float(lines["Minimal"][-1][1].mean())
            axes.set(
                xscale="log", ylim=(0.9 * least, min(2 * least, axes.get_ylim()[1])), title=f"{name}, {key}"
            )
            axes.legend(frameon=False)
    figure.savefig("minimal.png", dpi=90)


@case("Minimal-optimum", long={"linear": [500]})
def optimum(_, n):
    """On a linear MNIST classifier, the exact answer is the nearest of nine planes."""
    data = subjects.load_data("mnist")
    model = subjects.trained(nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), data, 60_000, 100, 0.003)
    x, weight = data.x_test[:n], model.requires_grad_(False)[1].weight.double()
    y, flat = model(x).argmax(1), x.flatten(1).double()
    logits, rivals = flat @ weight.T + model[1].bias, (y[:, None] + torch.arange(1, 10)) % 10
    normals = (weight[rivals] - weight[y, None]).flatten(0, 1)
    gaps = (logits.gather(1, y[:, None]) - logits.gather(1, rivals)).flatten()
    for key, norm in NORMS.items():
        best = to_plane(normals, gaps, flat.repeat_interleave(9, 0), norm).view(-1, 9).amin(1)
        seconds, mine = ours(ag.attacks.Minimal(norm), model, x, y)
        yield Row(
            f"{n} inputs, {key}", seconds, note=f"at most {(mine / best - 1).max():.3%} above the optimum"
        )


def to_plane(normal, gap, x, norm):
    """The least norm of a perturbation in [0, 1] that gains `gap` along `normal`, for each row's plane."""
    room, slope = torch.where(normal > 0, 1 - x, x), normal.abs()
    if norm == 0:
        return ((slope * room).sort(descending=True).values.cumsum(1) < gap[:, None]).sum(1) + 1.0
    if norm == 1:  # fill the steepest features first
        slope, order = slope.sort(descending=True)
        gains = slope * room.gather(1, order)
        return ((gap[:, None] - gains.cumsum(1) + gains).clamp(min=0).minimum(gains) / slope).nansum(1)
    direction, low, high = slope if norm == 2 else slope.sign(), 0 * gap, 0 * gap + 1e6
    for _ in range(80):
        perturbation = ((middle := (low + high) / 2)[:, None] * direction).minimum(room)
        enough = (slope * perturbation).sum(1) >= gap
        low, high = low.where(enough, middle), middle.where(enough, high)
    return perturbation.norm(p=norm, dim=1)


def penalty(kind, name, n, settings=1):
    subject, method = subjects.classified(name, n), getattr(ag.attacks, kind)()
    ag.attack(subject[0], subject[1][:2], subject[2][:2], method)
    seconds, mine = ours(method, *subject)
    for peer, attack in list(peers.penalties(kind, *subject).items())[:settings]:
        spent, theirs = run(attack, *subject, method.norm)
        yield Row(f"{n} inputs", seconds, peer, spent, verdict(mine, theirs))


for kind in ("CarliniWagner", "ElasticNet"):
    case(kind, {"tiny": [4], "fashion": [128]}, {"mnist": [128, None], "resnet": [32, None]}, kind)(penalty)


@case(
    "PGD",
    {
        "tiny": [4, 0.1],
        "fashion": [128, 0.03],
        "table": [1000, 0.05],
        "transformer": [64, 0.02],
        "resnet": [32, 0.004],
    },
    {"mnist": [128, 0.1], "vgg": [128, 0.004]},
)
def pgd(name, n, budget):
    """All of 40 steps, against the fastest of three libraries."""
    subject = subjects.classified(name, n)
    ag.attack(*subject, ag.attacks.PGD(budget, steps=1))
    seconds, mine = ours(ag.attacks.PGD(budget, keep="strongest"), *subject)
    peer, spent, examples = fastest(peers.pgd(*subject, budget))
    fooled = [int(d.isfinite().sum()) for d in (mine, judge(examples, *subject, math.inf))]
    yield Row(f"{n:,} inputs", seconds, peer, spent, "{} fooled, by it {}".format(*fooled))


@case(
    "Standard",
    {
        "tiny": [4, 0.05, math.inf],
        "fashion": [48, 0.6, 2],
        "cnn-a-adv": [100, 0.3, math.inf],
        "lpd-0.3": [300, 0.3, math.inf],
    },
    {
        "mnist": [200, 0.1, math.inf],
        "robust": [200, 0.22, math.inf],
        "robust:l2": [200, 2, 2],
        "resnet": [32, 1 / 255, math.inf],
        "trades": [32, 0.3, math.inf],
    },
)
def standard(name, n, budget, norm):
    if name in published.NAMES:
        subject = published.on_test_images(name, slice(n))
    else:
        subject = subjects.classified(name.partition(":")[0], n)
    ag.attack(subject[0], subject[1][:2], subject[2][:2], ag.attacks.Minimal(effort=0.1))
    runs = (
        ours(ag.attacks.Standard(budget, norm=norm), *subject),
        run(peers.auto_attack(*subject, budget, norm), *subject, norm),
    )
    robust = (int((distance > budget * (1 + 1e-5)).sum()) for _, distance in runs)
    yield Row(f"{n} inputs", runs[0][0], "AutoAttack", runs[1][0], "{} robust, under it {}".format(*robust))


def attacking(method):
    return lambda model, x, y, adv: ag.attack(model, x, y, method)


JOBS = {  # those without a peer: the job, and the large input with its size
    "APGD": (attacking(ag.attacks.APGD(0.02)), "transformer", 32),
    "Square": (attacking(ag.attacks.Square(0.05, steps=300)), "fashion", 128),
    "GreedyPixel": (attacking(ag.attacks.GreedyPixel()), "fashion", 256),
    "Spatial": (attacking(ag.attacks.Spatial()), "fashion", 128),
    "corruptions": (lambda m, x, y, adv: ag.attacks.corruptions(m, x, y), "fashion", 1000),
    "SignDescent": (attacking(ag.attacks.SignDescent()), "table", 4000),
    "Sweep": (attacking(ag.attacks.Sweep(ag.attacks.PGD(0), (0.01, 0.02, 0.04))), "transformer", 64),
    "worst_case": (
        lambda m, x, y, adv: ag.attacks.worst_case(m, x, y, ag.attacks.PGD(0.1, steps=7)),
        "fashion",
        128,
    ),
    "check": (lambda m, x, y, adv: ag.check(m, x, y), "fashion", 256),
    "calibrate": (lambda m, x, y, adv: ag.calibrate(m, x, y), "transformer", 4000),
    "rubbish": (lambda m, x, y, adv: ag.rubbish(m, x, n=len(x)), "fashion", 200),
    "strengthen": (lambda m, x, y, adv: ag.attacks.strengthen(m, adv, steps=300), "table", 1000),
    "transfer": (lambda m, x, y, adv: ag.attacks.transfer(m, adv, adv), "fashion", 1000),
    "boundary_curvature": (lambda m, x, y, adv: ag.response.boundary_curvature(m, adv), "transformer", 32),
}


def alone(job, name, n):
    model, x, y = subjects.classified(name, n)
    adv = ag.attack(model, x[:1000], y[:1000], ag.attacks.Minimal(effort=0.1))
    yield beside_passes(f"{n:,} inputs", partial(job, model, x, y, adv))


for title, (job, name, n) in JOBS.items():
    case(title, {"tiny": [4], name: [n]}, None, job)(alone)
