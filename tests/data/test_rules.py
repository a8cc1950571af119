"""A table's default rules, rules by column name, and changes in the table's own words."""

import numpy as np
import pandas as pd
import pytest
import torch

import advgeom as ag
from advgeom import AdvgeomError, data
from advgeom.data import ColumnRules
from advgeom.data.survey import survey
from advgeom.loading.data_matching import settle_limits

N = 300
RANDOM = np.random.default_rng(0)


def dummies(levels, prefix=None, **options):
    return pd.get_dummies(pd.Series(RANDOM.choice(list(levels), N)), prefix=prefix, dtype=int, **options)


FRAME = pd.concat(
    [
        pd.DataFrame(
            {
                "age": RANDOM.integers(18, 80, N),
                "dose": RANDOM.normal(5, 2, N),
                "site": 7,
                "smoker": RANDOM.random(N) < 0.4,
                "job": RANDOM.choice(["cook", "vet", "nurse"], N),
                "stage": pd.Categorical(RANDOM.choice(["low", "high"], N), ["low", "high"], ordered=True),
                "rate": np.where(np.arange(N) % 9 == 1, np.nan, RANDOM.random(N)),
            }
        ),
        dummies(["a", "b", "a_b"], "blood_type"),
        dummies("nsw", "region", drop_first=True),
    ],
    axis=1,
)
FRAME.loc[N - 1, "dose"] = 40
TRAIN, TEST = FRAME[:200], FRAME[200:]
TABLE = data.load(((TRAIN, TRAIN.index % 2), (TEST, TEST.index % 2)))


def limits(rules=None, **options):
    return settle_limits(TABLE, constraints=rules, **options)


def groups(frame):
    schema, _ = survey([frame])
    return {
        frozenset(schema.names[place] for place in places): schema.entries[places[0]].may_be_empty
        for places in schema.features.values()
        if len(places) > 1
    }


def test_the_defaults_follow_from_the_training_rows():
    found = limits()
    rules, (lower, upper) = found.constraints, found.bounds
    assert (rules.integer, rules.categorical, rules.fixed, rules.missing) == ((0, 3), (4, 5), (2,), True)
    assert (rules.one_hot, rules.at_most_one) == (((7, 8, 9),), ((10, 11),))
    numbers = [0, 1, 3, 6, 7, 10]
    assert rules.scale[numbers].tolist() == pytest.approx(TRAIN.iloc[:, numbers].std(ddof=0).tolist())
    assert lower[:, 1].tolist() == pytest.approx(np.minimum(TRAIN["dose"].min(), TEST["dose"]).tolist())
    assert upper[-2:, 1].tolist() == pytest.approx([TRAIN["dose"].max(), 40])
    assert not lower.isnan().any() and torch.equal(limits(rows=torch.tensor([99])).bounds[1], upper[-1:])


def test_every_guess_is_named():
    notes = " ".join(limits().notes)
    for name in ("age", "site", "smoker", "job", "stage", "rate", "blood_type", "region"):
        assert repr(name) in notes
    assert "standard deviations of each column, from 200 training rows" in notes


def test_a_column_that_varies_only_in_the_test_rows_is_not_fixed():
    schema, _ = survey([pd.DataFrame({"a": [1, 1], "b": [0, 1]}), pd.DataFrame({"a": [3, 3], "b": [0.5, 1]})])
    assert [(one.kind, one.high, one.scale) for one in schema.entries] == [
        ("whole number", 3, 1),
        ("continuous", 1, 0.5),
    ]


def test_groups_are_found_without_names_in_any_order():
    first, second = dummies("abcd"), dummies("efg")
    frame = pd.concat([first, second, FRAME["smoker"]], axis=1).sample(frac=1, axis=1, random_state=0)
    assert groups(frame) == {frozenset(first): False, frozenset(second): False}


def test_dummies_without_a_first_level_or_a_prefix_are_found():
    frame = pd.concat([dummies("CQS", drop_first=True), dummies("xyz", drop_first=True)], axis=1)
    assert groups(frame) == {frozenset("QS"): True, frozenset("yz"): True}


def test_flags_that_only_happen_not_to_overlap_form_no_group():
    rows = np.arange(N)
    assert not groups(pd.DataFrame({"has_gout": rows < 9, "has_asthma": rows > N - 9}))
    for seed in range(20):
        flags = np.random.default_rng(seed).random((40, 12)) < np.linspace(0.03, 0.5, 12)
        assert not groups(pd.DataFrame(flags).add_prefix("has_"))


def test_rules_by_name_go_on_top_of_the_defaults():
    rules = ColumnRules(
        fixed=["blood_type", "Job"],
        increasing=["age", "stage"],
        continuous="age",
        integer="region_*",
        bounds={"dose": (-9, None), "site": (0, 9)},
        scale={"age": 10},
    )
    found = limits(rules)
    constraints, (lower, upper) = found.constraints, found.bounds
    assert (constraints.fixed, constraints.increasing) == ((4, 7, 8, 9), (0, 5))
    assert (constraints.integer, constraints.at_most_one) == ((2, 3, 5, 10, 11), ())
    assert (lower[0, 1], upper[-1, 1], upper[0, 2], constraints.scale[0]) == (-9, 40, 9, 10)
    assert "a distance of 1 is 10 of 'age'" in found.notes[0]
    assert "Fixed, as asked: 'job', 'blood_type'." in found.notes


def test_constraints_take_names_and_indices_and_a_mask_for_each_input():
    mask = torch.rand(len(TEST), FRAME.shape[1]) < 0.5
    found = limits(ag.Constraints(mask, 2.0, fixed=["age", 1], integer=[7]), rows=torch.tensor([4, 2]))
    assert found.constraints.fixed == (0, 1, 2) and found.constraints.one_hot == ((7, 8, 9),)
    assert torch.equal(found.constraints.mask, mask[[4, 2]])
    assert found.units == "given" and (found.schema.scale == 2).all()


def test_raw_units_and_open_bounds_leave_examples_valid():
    found = limits(units="raw", bounds=None)
    assert (found.constraints.scale == 1).all() and found.constraints.one_hot == ((7, 8, 9),)
    assert found.bounds[1][0, :5].tolist() == [np.inf, np.inf, np.inf, 1, 2]


def test_without_the_defaults_a_table_is_attacked_as_an_array_is():
    numbers = FRAME.drop(columns=["job", "stage", "rate"])
    found = settle_limits(
        data.load((numbers, FRAME.index % 2)), constraints=ColumnRules(defaults=False), units="raw"
    )
    assert found.constraints.settings().keys() == {"scale", "names"}
    assert (found.constraints.scale == 1).all() and all(side.isinf().all() for side in found.bounds)


FIRST_YOUNG = TEST.index[TEST["age"] < 30][0]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"fixed": "agee"}, "no feature 'agee'. Did you mean 'age'"),
        ({"fixed": [0]}, "by name"),
        ({"increasing": "age", "decreasing": "a*"}, "'age' is both increasing and decreasing"),
        ({"integer": "age", "continuous": "age"}, "'age' is both integer and continuous"),
        ({"increasing": "job"}, "'job' is increasing, but holds a category"),
        ({"continuous": "job"}, "'job' holds categories"),
        ({"bounds": {"job": (0, 1)}}, "'job' holds categories"),
        ({"bounds": {"age": (9, 1)}}, "lower bound of 'age'"),
        ({"scale": {"age": 0}}, "scale of 'age'"),
        ({"one_hot": ["smoker"]}, "only that column"),
        ({"one_hot": ["blood_*", ["smoker", "blood_type_a"]]}, "'blood_type_a' is in two"),
        ({"fixed": "*"}, "nothing can be attacked"),
        (
            {"bounds": {"age": (30, None)}},
            f"index {FIRST_YOUNG} has .* under 'age', outside its bounds of 30",
        ),
        ({"integer": "dose"}, "index 200 has .* under 'dose', which must hold whole"),
        ({"one_hot": "region_*"}, r"index 2\d\d has 0 ones in the one-hot group 'region'.*at_most_one"),
        ({"at_most_one": [["smoker", "region_s"]]}, r"index 2\d\d has 2 ones"),
    ],
)
def test_bad_rules_name_the_column_and_the_row(rules, message):
    with pytest.raises(AdvgeomError, match=message):
        limits(ColumnRules(**rules))


def test_rules_by_name_are_never_ignored_on_arrays():
    with pytest.raises(AdvgeomError, match="need a table"):
        settle_limits(data.load((torch.rand(9, 2), torch.arange(9) % 2)), constraints=ColumnRules(fixed="a"))


def test_changes_and_their_ranking_are_in_the_tables_words():
    schema = limits(ColumnRules(scale={"age": 2}), units="raw").schema
    row = {
        "age": 30,
        "job": "cook",
        "rate": np.nan,
        "smoker": False,
        "blood_type_a": 1,
        "blood_type_b": 0,
        "blood_type_a_b": 0,
    }
    before = FRAME[:1].assign(**row, region_s=0, region_w=1)
    after = before.assign(age=36, job="vet", blood_type_a=0, blood_type_a_b=1, region_w=0)
    clean, example, older = schema.encode(pd.concat([before, after, before.assign(age=31)]))
    changes = schema.changes(clean, example)
    assert changes == [
        ("age", "30", "36", 3),
        ("blood_type", "a", "a_b", pytest.approx(2**0.5)),
        ("job", "cook", "vet", 1),
        ("region", "w", "none of these", 1),
    ]
    assert schema.changes(clean, example, most=2) == changes[:2]
    assert schema.describe(clean).items() >= {"rate": "missing", "smoker": "False", "job": "cook"}.items()
    uses = schema.exploited(clean.expand(3, -1), torch.stack([example, older, clean]))
    assert uses[0] == ("age", 1, pytest.approx((3 / (5 + 2**0.5) + 1) / 2))
    assert [use[:2] for use in uses[1:]] == [("blood_type", 0.5), ("job", 0.5), ("region", 0.5)]


def test_a_tiny_change_is_written_with_enough_digits():
    schema, (x,) = survey([pd.DataFrame({"a": [1.5, 1.5000001]})])
    assert schema.changes(*x)[0][1:3] == ("1.5", "1.5000001")


def test_an_attack_on_a_frame_is_measured_in_the_training_rows_standard_deviations():
    train = pd.DataFrame(RANDOM.normal(size=(N, 3)) * [1, 100, 0], columns=["dose", "income", "site"])
    model, weights = torch.nn.Linear(3, 1, bias=False).double(), np.array([2, 0.01, 5])
    model.weight.data[:] = torch.tensor(weights)
    test = train[:5] / 4
    scores = test.to_numpy() @ weights
    adv = ag.attack(
        model, test, scores > 0, ag.attacks.Minimal(effort=0.2), reference=(train, train["dose"] > 0)
    )
    exact = np.abs(scores) / np.linalg.norm(weights * train.std(ddof=0))
    assert adv.distance.tolist() == pytest.approx(exact.tolist(), rel=1e-3)


def test_a_budget_on_a_frame_needs_its_units_and_means_what_they_say():
    frame = pd.DataFrame({"dose": np.linspace(0.5, 40.25, 40)})
    y = (frame["dose"] > 20).to_numpy()
    gaps = (frame["dose"] - 20).abs().to_numpy()

    def model(x):
        return x - 20

    method = ag.attacks.PGD(0.9, steps=3)
    with pytest.raises(ag.AdvgeomError, match="needs its units named"):
        ag.attack(model, frame, y, method)
    with pytest.raises(ag.AdvgeomError, match="needs its units named"):
        ag.certify(model, frame, y, budget=0.9)
    assert ag.attack(model, frame, y, method, units="raw").success.tolist() == (gaps < 0.9).tolist()
    in_std = ag.attack(model, frame, y, method, units="std")
    assert in_std.success.tolist() == (gaps < 0.9 * frame["dose"].std()).tolist()
