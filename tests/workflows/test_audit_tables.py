"""Audits of tables: valid examples, named units, and models without gradients."""

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from short_audits import checked, short_audit  # noqa: F401
from torch import nn

import advgeom as ag
from advgeom.cli import main
from advgeom.cli.audit_output import show

QUICK = {"samples": 3, "attacks": "l2", "effort": 0.1, "rubbish": 0, "references": 0, "certify": 0}
WEIGHTS = {"age": 0.1, "income, net": 0.0002, "job_cook": 0.0, "job_vet": 1.5, "site": 1.0}
BIAS = -16.0


def linear():
    model = nn.Linear(len(WEIGHTS), 1).requires_grad_(False)
    model.weight.copy_(torch.tensor([list(WEIGHTS.values())]))
    model.bias.fill_(BIAS)
    return model


def scores(frame):
    return frame[list(WEIGHTS)].to_numpy(float) @ list(WEIGHTS.values()) + BIAS


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    job = random.integers(0, 2, 100)
    columns = [random.integers(20, 70, 100), random.normal(50_000, 9000, 100).round(1), 1 - job, job, 1]
    table = pd.DataFrame(dict(zip(WEIGHTS, columns, strict=True)))
    return table.assign(label=(scores(table) > 0).astype(int))


@pytest.fixture
def table(frame, tmp_path):
    frame.to_csv(tmp_path / "people.csv", index=False)
    return tmp_path / "people.csv"


def brute_force(row, unit, income):
    """The L2 distance over every age and job, with the income that then reaches the boundary."""
    best = math.inf
    for age, vet in itertools.product(range(20, 70), (0, 1)):
        needed = -(BIAS + 1 + 0.1 * age + 1.5 * vet) / 0.0002
        is_across = (row[1] > needed) != (row @ list(WEIGHTS.values()) + BIAS > 0)
        if is_across or income[0] <= needed <= income[1]:
            example = np.array([age, row[1] if is_across else needed, 1 - vet, vet, 1])
            best = min(best, np.linalg.norm((example - row) / unit))
    return best


@pytest.mark.usefixtures("checked")
def test_a_table_gets_valid_examples_in_standard_deviations_through_every_stage(frame, table, tmp_path):
    model, seen = linear(), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().clone()))
    options = {
        "samples": 6,
        "attacks": "l2",
        "effort": 0.3,
        "rubbish": 2,
        "certify": 0,
        "out": tmp_path / "out",
    }
    result = ag.audit(model, table, **options)
    unit, income = result.schema.scale.numpy(), result.schema.entries[1]
    assert unit[1] == pytest.approx(frame["income, net"].std(), rel=0.1)
    exact = [brute_force(row, unit, (income.low, income.high)) for row in result.inputs.double().numpy()]
    assert result.distance("l2").tolist() == pytest.approx(exact, rel=0.02)
    for adv in (result.confident, *result.rubbish.values()):
        assert not adv.examples[:, 0].frac().any() and (adv.examples[:, 2:4].sum(1) == 1).all()
    assert (torch.cat(seen)[:, 4] == 1).float().mean() > 0.99  # but for the probes of the model's kind

    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["format"], summary["units"]) == (2, "std")
    assert summary["rules"]["columns"] == {
        "integer": ["age"],
        "fixed": ["site"],
        "one_hot": [["job_cook", "job_vet"]],
    }
    features = pd.read_csv(tmp_path / "out/features.csv")
    sizes = (result.attacks["l2"].examples - result.inputs).abs()[:, :3] / torch.tensor(unit[:3])
    sizes[:, 2] *= math.sqrt(2)  # a change of job moves two columns
    shares = dict(
        zip(["age", "income, net", "job"], (sizes / sizes.sum(1, True)).mean(0).tolist(), strict=True)
    )
    assert dict(zip(features.feature, features.share, strict=True)) == pytest.approx(shares | {"site": 0})
    assert summary["exploited"][0]["feature"] == features.feature[0] == max(shares, key=shares.get)

    saved = pd.read_csv(tmp_path / "out/examples.csv")
    assert ((scores(saved) > 0) != saved.advgeom_label).all() and len(saved) >= 6
    samples = pd.read_csv(tmp_path / "out/samples.csv")
    lines = samples.name.str.extract(r"line (\d+)")[0].astype(int)
    assert frame.age[lines - 2].tolist() == result.inputs[:, 0].tolist()
    assert f"income, net: {float(result.inputs[0, 1]):g} -> " in samples.l2_changes[0]
    assert ag.load(tmp_path / "out/results.safetensors").files() == result.files()


@pytest.mark.parametrize(
    "options",
    [{"budget": 0.5}, {"fail_under": {"l2": 0.5}}, {"attacks": [ag.attacks.PGD(0.5)]}, {"levels": 256}],
)
def test_an_old_budget_or_threshold_is_refused_with_both_cures(table, options):
    with pytest.raises(ag.AdvgeomError, match=r"--units std.*--units raw --no-default-rules"):
        ag.audit(linear(), table, **options)


def test_the_terminal_states_the_rules_the_features_and_the_changes(table, capsys):
    result = ag.audit(linear(), table, constraints=ag.ColumnRules(fixed=["age", "job"]), **QUICK)
    show(result)
    printed = " ".join(capsys.readouterr().out.split())
    for words in (
        "in standard deviations",
        "Fixed, as asked: 'age'",
        "income, net 100% 100%",
        "people.csv, line",
    ):
        assert words in printed
    assert f"income, net: {float(result.inputs[0, 1]):g} ->" in printed


def test_a_later_threshold_needs_units_too_but_an_accuracy_does_not(table):
    result = ag.audit(linear(), table, fail_under={"accuracy": 1.1}, **QUICK)
    assert result.shortfalls()[-1].startswith("accuracy is 1,")
    with pytest.raises(ag.AdvgeomError, match="threshold on l2 needs its units"):
        result.shortfalls(l2=0.5)
    named = replace(result, rules=replace(result.rules, implied=False))
    assert named.shortfalls(accuracy=0, l2=50)[-1].startswith("l2 is")


def test_raw_units_without_rules_mean_what_plain_arrays_mean(frame, table):
    options = QUICK | {"effort": 0.2}
    result = ag.audit(linear(), table, units="raw", constraints=ag.ColumnRules(defaults=False), **options)
    data = ag.data.load(table)
    arrays = ag.audit(linear(), (data.x_train, data.y_train, data.x_test, data.y_test), **options)
    exact = abs(scores(result.schema.decode(result.inputs))) / np.linalg.norm(list(WEIGHTS.values()))
    assert result.distance("l2").tolist() == pytest.approx(exact, rel=0.01)
    assert torch.equal(result.distance("l2"), arrays.distance("l2")) and not arrays.rules.sentences
    assert result.settings["rules_hash"] == arrays.settings["rules_hash"]


CONFIG = """
units = "std"
fixed = ["income, net"]
increasing = "age"
one-hot = [["job_cook", "job_vet"]]
bounds = { age = [18, inf] }
scale = { age = 5 }
"""


@pytest.mark.parametrize("config", [CONFIG, ""])
def test_columns_go_by_name_in_a_config_file_and_on_the_command_line(config, tmp_path, monkeypatch):
    given = {}

    def workflow(*arguments, **keywords):
        given.update(keywords)
        raise ag.AdvgeomError("Seen.")

    monkeypatch.setattr(ag, "audit", workflow)
    (tmp_path / "c.toml").write_text(config)
    words = "--units std --increasing age --one-hot job_cook,job_vet --bounds age=18:inf --scale age=5"
    typed = [] if config else [*words.split(), "--fixed", '"income, net"']
    with pytest.raises(SystemExit):
        main(["audit", "m", "--data", "d", "--config", str(tmp_path / "c.toml"), *typed])
    assert (given["units"], given["bounds"]) == ("std", "auto")
    assert given["constraints"] == ag.ColumnRules(
        fixed=["income, net"],
        increasing=["age"],
        one_hot=[["job_cook", "job_vet"]],
        bounds={"age": (18, math.inf)},
        scale={"age": 5},
    )


def test_a_file_of_the_users_own_is_never_replaced_and_an_earlier_audits_is(table, tmp_path):
    out = tmp_path / "out"
    ag.audit(linear(), table, out=out, **QUICK)
    x, y = torch.tensor([[0.8, 0.2], [0.2, 0.8]]), torch.tensor([0, 1])
    (out / "features.csv").write_text("mine")
    with pytest.raises(ag.AdvgeomError, match="no audit wrote"):
        ag.audit(linear(), table, out=out, overwrite=True)
    ag.audit(lambda v: v, (x, y, x, y), out=out, overwrite=True, **QUICK)
    assert (out / "features.csv").read_text() == "mine" and not (out / "examples.csv").exists()


class Rule:
    """An estimator that takes text and missing values, and gives only labels."""

    classes_ = np.array(["no", "yes"])

    def fit(self, frame, labels):
        return self

    def predict(self, frame):
        return np.where((frame.age >= 50) & (frame.job == "vet"), "yes", "no")


@pytest.fixture
def people():
    table = pd.DataFrame(
        {"age": np.arange(30, 70), "job": ["cook", "vet"] * 20, "note": [1.5, None, 2, 3] * 10}
    )
    return table, Rule().predict(table)


@pytest.mark.usefixtures("checked")
def test_an_estimator_with_only_labels_gets_exact_distances_on_a_rule(people, tmp_path):
    options = {"units": "raw", "budget": 3, "effort": 0.1, "out": tmp_path}
    result = ag.audit(Rule(), people, **options)
    clean = result.schema.decode(result.inputs)
    is_yes = Rule().predict(clean) == "yes"
    exact = np.where(is_yes, 1, np.maximum(50 - clean.age, clean.job == "cook"))
    assert result.distance("linf").tolist() == exact.tolist()
    assert result.robust.tolist() == (exact > 3).tolist() and list(result.attacks) == ["l2", "linf"]
    assert (result.access, result.calibration, result.traces, result.rubbish) == ("labels", None, {}, {})
    assert any("looser" in note for note in result.notes) and not result.shortfalls(linf=1)
    saved = pd.read_csv(tmp_path / "examples.csv")
    assert (Rule().predict(saved) != saved.advgeom_label).all()
    assert saved.note.isna().tolist() == clean.note.isna()[saved.advgeom_index].tolist()


def test_a_gate_fails_where_the_search_without_gradients_finds_nothing(people):
    rules = ag.ColumnRules(fixed=["age", "job"])
    result = ag.audit(
        Rule(), people, units="std", constraints=rules, budget=1, effort=0.1, attacks="l2", samples=2
    )
    assert result.robust.all() and any("failed on" in one for one in result.shortfalls(robust_accuracy=0.5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": "l0"}, "l0 needs gradients"),
        ({"attacks": "paper"}, "needs gradients"),
        ({"budget": 1, "norm": 1, "units": "std"}, "budget in l1 needs gradients"),
        ({"confidence": 0.9}, "only labels"),
        ({"layers": "hidden"}, "no layers"),
        ({"units": "cm"}, "units is 'cm'"),
        ({"constraints": ag.ColumnRules(fixed=["agee"])}, "'agee'"),
    ],
)
def test_what_a_model_or_table_cannot_give_is_refused(people, options, message):
    with pytest.raises(ag.AdvgeomError, match=message):
        ag.audit(Rule(), people, **options)
