"""Attacks under constraints, against closed forms and brute force."""

import math

import mixed_tables as tables
import pytest
import torch
from torch import nn

import advgeom as ag
from advgeom.attacks import APGD, PGD, CarliniWagner, ElasticNet, GreedyPixel, Minimal, Square, Standard

pytestmark = pytest.mark.filterwarnings("ignore::advgeom.AdvgeomWarning")
NORMS = [0, 1, 2, math.inf]


def true_distances(model, x, norm, fixed=(), increasing=()):
    low, high = tables.LOWER.repeat(len(x), 1).to(x), tables.UPPER.repeat(len(x), 1).to(x)
    low[:, [*fixed, *increasing]] = x[:, [*fixed, *increasing]]
    high[:, list(fixed)] = x[:, list(fixed)]
    rows = zip(x, model(x).argmax(1).tolist(), low, high, strict=True)
    return torch.tensor([tables.brute_force(model, row, y, norm, *limits) for row, y, *limits in rows]).to(x)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("classes", "dtype", "rules"),
    [
        (3, torch.float32, {}),
        (2, torch.float64, {"fixed": [0, 1, 2]}),
        (2, torch.float32, {"fixed": [0, 6], "increasing": [1, 4, 8]}),
    ],
)
def test_distances_on_a_linear_model_are_those_of_brute_force(norm, classes, dtype, rules):
    model, x = tables.linear_model(classes, classes, dtype), tables.draw_rows(10, 0, dtype)
    found = tables.attack(model, x, Minimal(norm, effort=0.1), **rules)
    assert tables.is_valid(found.examples)
    torch.testing.assert_close(found.distance, true_distances(model, x, norm, **rules), rtol=0.005, atol=0)
    by_hand = torch.linalg.vector_norm((found.examples - x) / tables.SCALE, norm, dim=1)
    torch.testing.assert_close(found.distance[found.success], by_hand[found.success])


@pytest.mark.parametrize(
    "method",
    [
        PGD(0.6, steps=5),
        PGD(0.9, norm=2, steps=5, keep="strongest"),
        APGD(0.6, steps=5),
        Standard(0.6, effort=0.1),
    ],
)
def test_a_budget_fools_exactly_the_inputs_that_brute_force_does(method, short_square_searches):
    model, x = tables.linear_model(1, 3, torch.float32), tables.draw_rows(16, 1, torch.float32)
    found = tables.attack(model, x, method, fixed=[0, 1])
    expected = true_distances(model, x, method.measure, fixed=[0, 1]) <= method.budget
    assert 2 < expected.sum() < 14
    assert found.success.tolist() == expected.tolist()
    assert tables.is_valid(found.examples)
    assert (found.distance[found.success] <= method.budget).all()


@pytest.mark.parametrize(
    "method",
    [
        CarliniWagner(searches=2),
        ElasticNet(searches=2),
        GreedyPixel(),
        Square(1.0, steps=60),
        Square(2.0, norm=2, steps=60),
    ],
)
def test_every_method_obeys_every_rule(method):
    model, x = tables.linear_model(2, 3), tables.draw_rows(8, 2)
    mask = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) < 0.7
    found = tables.attack(model, x, method, mask=mask, increasing=[0, 4], decreasing=[2])
    change = found.examples - x
    assert found.success.sum() >= 3
    assert tables.is_valid(found.examples)
    assert not change[~mask].any()
    assert (change[:, [0, 4]] >= 0).all()
    assert (change[:, 2] <= 0).all()


def test_a_network_is_attacked_as_well_as_by_trying_every_category():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 2)).double().requires_grad_(False)
    groups = torch.eye(4).double()
    x = torch.cat([torch.rand(12, 2).double(), groups[torch.arange(12) % 4]], 1)
    model[2].bias[0] += model(x).diff().median() + 0.01
    y, scale = model(x).argmax(1), torch.tensor([1, 1, 4, 5, 6, 7.0]).double()
    found = ag.attack(model, x, y, Minimal(), constraints=ag.Constraints(scale=scale, one_hot=[[2, 3, 4, 5]]))
    starts = torch.cat([x[:, :2].repeat(4, 1), groups.repeat_interleave(12, 0)], 1)
    rest = ag.attack(model, starts, y.repeat(4), Minimal(), constraints=ag.Constraints(fixed=[2, 3, 4, 5]))
    least = rest.distance.view(4, 12).hypot(((starts.view(4, 12, 6) - x) / scale).norm(dim=2)).amin(0)
    assert (found.examples[:, 2:] != x[:, 2:]).any(1).sum() >= 3
    torch.testing.assert_close(found.distance, least, rtol=0.01, atol=0)


class Embedding(nn.Module):
    """Code 7 alone flips the class, and no gradient shows it."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(
            torch.linspace(0, -0.5, 9).index_fill(0, torch.tensor(7), 9)[:, None]
        )

    def forward(self, x):
        return self.table(x[:, 0].long())[:, 0] + 0.1 * x[:, 1] - 1


@pytest.mark.parametrize(("kind", "expected"), [("categorical", [0.5, 0.5]), ("integer", [3.5, 1.5])])
def test_a_code_that_the_model_embeds_is_tried_at_every_value(kind, expected):
    x, rules = torch.tensor([[0.0, 0.0], [4.0, 1.0]]), ag.Constraints(scale=[2, 1], **{kind: [0]})
    options = {"bounds": (0, [8, 20]), "constraints": rules}
    found = ag.attack(Embedding(), x, [0, 0], Minimal(), **options)
    torch.testing.assert_close(found.examples, torch.tensor([[7.0, 0], [7, 1]]), atol=1e-3, rtol=0)
    assert found.distance.tolist() == expected
    assert ag.attack(Embedding(), x, [0, 0], PGD(expected[0], steps=2), **options).success.all()


def test_a_whole_number_with_many_values_takes_the_least_step_that_works():
    x = torch.tensor([[40_000.0], [10.0]], dtype=torch.float64)
    rules = ag.Constraints(integer=[0], scale=9000)
    found = ag.attack(
        lambda v: (v - 51_234.5) / 1e3, x, [0, 0], Minimal(1), bounds=(0, 1e6), constraints=rules
    )
    assert found.examples.flatten().tolist() == [51_235, 51_235]


@pytest.mark.parametrize("shape", [(3, 5, 5), (5, 5, 3)])
@pytest.mark.parametrize(("norm", "dual"), [(2, 2), (math.inf, 1)])
def test_each_image_has_its_own_patch_and_the_closed_form_distance(shape, norm, dual):
    generator = torch.Generator().manual_seed(0)
    weight, scale = torch.randn(shape, generator=generator), 0.5 + torch.rand(shape, generator=generator)
    x = torch.randn(6, *shape, generator=generator)
    mask = (torch.rand(6, *shape, generator=generator) < 0.3).numpy()

    def model(v):
        return (v * weight).flatten(1).sum(1)

    rules = ag.Constraints(mask, scale)
    found = ag.attack(model, x, model(x) > 0, Minimal(norm), bounds=None, constraints=rules, batch_size=4)
    steepness = torch.linalg.vector_norm((weight * scale * rules.mask).flatten(1), dual, dim=1)
    torch.testing.assert_close(found.distance, model(x).abs() / steepness, rtol=0.002, atol=0)
    assert torch.equal(found.examples[~rules.mask], x[~rules.mask])


def test_a_patch_on_eight_bit_levels_changes_nothing_else():
    x = torch.arange(32.0).view(2, 1, 4, 4) / 255
    mask = torch.zeros(4, 4).index_fill(0, torch.tensor(1), 1)
    found = ag.attack(
        lambda v: v.flatten(1).sum(1) - 3, x, [0, 0], Minimal(2), levels=256, constraints=ag.Constraints(mask)
    )
    assert found.success.all()
    assert not ((found.examples - x) * (1 - mask)).any()
    torch.testing.assert_close(255 * found.examples, (255 * found.examples).round())


def test_rules_that_differ_by_input_follow_their_rows_through_indexing_and_files(tmp_path):
    x = torch.tensor([[0.9, 0.1], [0.2, 0.1], [0.8, 0.2], [0.7, 0.3]])
    upper = torch.tensor([[1, 1], [1, 1], [1, 0.3], [1, 0.4]])
    mask = torch.tensor([[0, 1], [1, 1], [1, 1], [0, 1]])
    rules = ag.Constraints(mask, scale=0.5)
    found = ag.attack(lambda v: v, x, [0, 1, 0, 0], Minimal(math.inf), bounds=(0, upper), constraints=rules)
    assert found.distance.tolist() == pytest.approx([1.6, 0, 1.0, math.inf], rel=1e-3)
    loaded = ag.load(found[[3, 2]].save(tmp_path / "attack.safetensors"))
    assert torch.equal(loaded.distance, found.distance[[3, 2]])
    assert loaded.constraints.mask.tolist() == [[False, True], [True, True]]
    assert torch.equal(loaded.threat.upper, upper[[3, 2]])


@pytest.mark.parametrize("start", ["uniform", "pixels"])
def test_rubbish_is_valid_too(start):
    model, like = tables.linear_model(0), tables.draw_rows(30, 0)
    options = {"bounds": (tables.LOWER, tables.UPPER), "constraints": ag.Constraints(**tables.RULES)}
    grown = ag.rubbish(model, like, n=20, start=start, confidence=0.6, steps=3, **options)
    assert tables.is_valid(grown.inputs)
    assert tables.is_valid(grown.examples)
    assert grown.success.all()


def test_a_missing_value_stays_missing():
    x = torch.tensor([[math.nan, 0.2, 1, 0], [0.1, 0.2, math.nan, math.nan]])
    rules = ag.Constraints(one_hot=[[2, 3]], missing=True)

    def model(v):
        return v.nan_to_num(0) @ torch.tensor([1, 1, 0, 0.1]) - 0.8

    found = ag.attack(model, x, [0, 0], Minimal(1), constraints=rules)
    assert torch.equal(found.examples.isnan(), x.isnan())
    assert found.distance.tolist() == pytest.approx([0.6, 0.5], rel=1e-3)


def test_a_large_offset_and_a_small_unit_stay_within_the_budget():
    x = 2000 + torch.rand(20, 3, generator=torch.Generator().manual_seed(0))
    rules = ag.Constraints(scale=[0.3, 0.07, 1.1])
    for method in (PGD(2.0, steps=5), PGD(2.0, norm=2, steps=5)):
        found = ag.attack(
            lambda v: (v - 2000).sum(1) - 3, x, [0] * 20, method, bounds=None, constraints=rules
        )
        reach = torch.linalg.vector_norm(rules.scale, 1 if method.norm == math.inf else 2)
        assert torch.equal(found.success, (3 - (x - 2000).sum(1)) / reach < 2)
        assert (found.distance[found.success] <= 2).all()


@pytest.mark.parametrize(
    ("rules", "bounds", "message"),
    [
        ({"increasing": ["age"], "decreasing": [0]}, (0, 9), "column 'age' may only rise and only fall"),
        ({"one_hot": [[2, 3], [3, 1]]}, (0, 9), "column 'blue' is listed twice"),
        ({"fixed": ["agee"]}, (0, 9), "unknown column 'agee'. Did you mean 'age'"),
        ({"integer": [4]}, (0, 9), "name column 4, but the inputs have 4"),
        ({"integer": ["dose"]}, (0, 9), "Input 1 has 0.5 in column 'dose'"),
        ({"one_hot": [["red", "blue"]]}, (0, 9), "Input 1 has 0 ones .* column 'red', column 'blue'"),
        ({"at_most_one": [[0, 2]]}, (0, 9), "Input 0 has 3 in column 'age'.* 0 or 1"),
        ({"one_hot": [2, 3]}, (0, 9), "one list of columns per category"),
        ({"integer": [True, False]}, (0, 9), "must list columns"),
        ({"categorical": [0]}, None, "which codes the categorical column 'age'"),
        ({"scale": [1, -1, 1, 1]}, (0, 9), "scale is -1.0 for feature 1"),
        ({"scale": [1, 2]}, (0, 9), r"scale has shape \(2,\)"),
        ({"mask": [0.5, 1, 1, 1]}, (0, 9), "other than 0 and 1"),
        ({"mask": torch.ones(3, 4)}, (0, 9), r"mask has shape \(3, 4\)"),
        ({}, (0, [4, 9, 9, 9]), "input 1 has 5 in column 'age'"),
        ({}, ([0, 2, 0, 0], [9, 1, 9, 9]), "above its upper bound in column 'dose'"),
    ],
)
def test_an_error_names_the_rule_and_the_column(rules, bounds, message):
    x = torch.tensor([[3, 1, 1, 0], [5, 0.5, 0, 0]])
    with pytest.raises(ag.AdvgeomError, match=message):
        constraints = ag.Constraints(**rules, names=["age", "dose", "red", "blue"])
        ag.attack(lambda v: v, x, [0, 0], Minimal(), bounds=bounds, constraints=constraints)


def test_merging_results_keeps_the_rules_and_units_of_the_first():
    x, y, method = torch.tensor([[0.8, 0.2]]), torch.tensor([0]), Minimal(effort=0.1)

    def attack(**rules):
        return ag.attack(lambda v: v, x, y, method, constraints=ag.Constraints(**rules))

    assert attack(fixed=[0]).nearest(attack()).distance.item() == pytest.approx(0.6, rel=1e-3)
    scaled = attack(scale=[0.1, 0.01])
    assert scaled.nearest(attack()).distance.item() == scaled.distance.item()


def test_the_size_of_a_fixed_feature_does_not_change_a_search_without_bounds():
    x = torch.tensor([[0.8, 0.2, 1e12]])
    method, rules = ag.attacks.DecisionBased(queries=80), ag.Constraints(fixed=[2])
    adv = ag.attack(lambda v: v[:, :2], x, [0], method, bounds=None, constraints=rules)
    assert adv.distance.item() == pytest.approx(0.6 / math.sqrt(2), rel=0.1)
