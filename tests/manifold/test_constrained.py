import math

import pandas as pd
import pytest
import torch
from torch import nn

import advgeom as ag
from advgeom.manifold.measures import MEASURES
from advgeom.manifold.noise import scramble
from advgeom.threat import ThreatModel
from advgeom.threat.constraints import Constraints
from advgeom.threat.norms import NORMS


def noise(clean, examples, threat):
    return threat.flatten(scramble(clean, examples, threat, torch.Generator().manual_seed(0)))


def sizes(threat, clean, points):
    perturbation = threat.perturbation(threat.flatten(clean), threat.flatten(points.view_as(clean)))
    return torch.stack([threat.distance(perturbation, norm) for norm in NORMS.values()])


def test_noise_stays_inside_each_inputs_mask_and_keeps_its_size():
    clean = torch.rand(20, 3, 5, 5) / 2 + 0.25
    clean[0, 0, 0, :2] = torch.tensor([0.0, 1])
    mask = torch.rand(20, 1, 5, 5) < 0.4
    mask[0] = False
    examples = clean + 0.1 * torch.rand_like(clean) * mask * (torch.rand(20, 1, 5, 5) < 0.5)
    threat = ThreatModel.of(clean, constraints=Constraints(mask))
    noisy = noise(clean, examples, threat).view_as(clean)
    assert torch.equal(noisy * ~mask, clean * ~mask) and not torch.equal(noisy != clean, examples != clean)
    torch.testing.assert_close(sizes(threat, clean, noisy), sizes(threat, clean, examples))


def test_noise_on_a_table_is_valid_and_as_large_as_the_example():
    n = 200
    one_hot = [nn.functional.one_hot(torch.randint(3, (n,)), 3) for _ in range(2)]
    amounts = torch.rand(n, 3) * torch.tensor([1, 1000, 1])
    clean = torch.cat([amounts, torch.randint(2, 8, (n, 2)), torch.randint(4, (n, 1)), *one_hot], 1)
    clean[:2, 2] = torch.tensor([math.nan, 2000])
    rules = Constraints(
        scale=[1, 1000, *[1] * 10],
        integer=[3, 4],
        one_hot=[[6, 7, 8], [9, 10, 11]],
        categorical=[5],
        increasing=[1],
        fixed=[2],
        missing=True,
    )
    bounds = torch.tensor([-1.0, *[0] * 11]), torch.tensor([2.0, 2000, 2000, 9, 9, 3, *[1] * 6])
    threat = ThreatModel.of(clean, bounds=bounds, constraints=rules)
    examples = clean.clone()
    examples[:, 0] += 0.05
    examples[:, 3] += 1
    examples[:, 5] = (examples[:, 5] + 2) % 4
    examples[:, 6:9] = examples[:, 6:9].roll(1, 1)
    noisy = noise(clean, examples, threat)
    assert threat.contains(clean, noisy).all()
    torch.testing.assert_close(sizes(threat, clean, noisy), sizes(threat, clean, examples), atol=1e-4, rtol=0)
    changed = (noisy != clean)[1:].double().mean(0)
    assert changed[2] == 0 and (changed[[0, 1, 3, 4]] > 0.3).all() and (changed[6:] > 0.2).all()


class Divided(nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def forward(self, x):
        return x.nan_to_num() / self.by


def test_a_trace_in_the_users_units_equals_that_of_the_rescaled_inputs():
    scale = torch.tensor([1, 1024, 1 / 64], dtype=torch.float64)
    x = torch.randn(70, 3, dtype=torch.float64)
    y = x[:, :2].argmax(1)
    head = nn.Linear(3, 2, bias=False).double()
    head.weight.data = torch.eye(2, 3).double()

    def run(units, **options):
        model = nn.Sequential(Divided(units), head)
        reference, clean = (x[:60] * units, y[:60]), x[60:] * units
        examples = x[60:, [1, 0, 2]] * units
        return ag.trace(model, examples, labels=y[60:], clean=clean, reference=reference, k=5, **options)

    plain, scaled = run(torch.ones(3)), run(scale, constraints=Constraints(scale=scale))
    for name in (*MEASURES, "neighbours"):
        torch.testing.assert_close(getattr(scaled, name), getattr(plain, name))
    torch.testing.assert_close(scaled.images, plain.images * scale)


def test_input_neighbours_count_any_other_code_as_one_step_and_allow_missing_values():
    x = torch.cat([torch.randn(40, 2), torch.randint(9, (40, 1))], 1)
    x[::7, 1] = math.nan
    model = nn.Sequential(Divided(1), nn.Linear(3, 2, bias=False))
    model[1].weight.data = torch.tensor([[1.0, 0, 0], [-1, 0, 0]])
    y = (x[:, 0] < 0).long()
    rules = Constraints(scale=[1, 2, 0.5], categorical=[2], missing=True)
    path = ag.trace(model, x[:8], labels=1 - y[:8], reference=(x, y), k=5, constraints=rules)
    filled = x.where(~x.isnan(), x.nanmean(0))
    steps = filled[:8, None] - filled
    steps[..., 2] = steps[..., 2] != 0
    expected = (steps / rules.scale).norm(dim=2).argsort(stable=True)[:, :5]
    assert torch.equal(path.neighbours[:, 0], expected) and path.distance_original.isfinite().all()


def test_sets_in_different_units_are_refused():
    x = torch.rand(20, 2)
    model, y = nn.Sequential(nn.Identity()), x.argmax(1)
    method = ag.attacks.PGD(1, steps=2)
    sets = {s: ag.attack(model, x[:2], y[:2], method, constraints=Constraints(scale=s)) for s in (1, 2)}
    with pytest.raises(ag.AdvgeomError, match="different units"):
        ag.trace(model, sets, reference=(x, y), k=2)


def test_an_attack_on_a_dataframe_is_traced_among_a_dataframe():
    frame = pd.DataFrame({"dose": torch.randn(40).numpy(), "income": 1e4 * torch.randn(40).numpy()})
    y = (frame["dose"] > 0).astype(int)
    model = nn.Sequential(nn.Linear(2, 1, bias=False))
    model[0].weight.data = torch.tensor([[1.0, 0]])
    adv = ag.attack(model, frame[:3], y[:3], ag.attacks.Minimal(effort=0.1), reference=(frame, y))
    path = ag.trace(model, adv, reference=(frame, y), k=4)
    steps = (adv.examples[:, None] - torch.tensor(frame.to_numpy())) / torch.tensor(frame.std().to_numpy())
    assert path.traced.all() and torch.equal(path.neighbours[:, 0], steps.norm(dim=2).argsort()[:, :4])
