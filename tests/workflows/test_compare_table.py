import csv
import json
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from prototypes import exact_distance, prototype_problem
from scipy import stats
from toys import Then

import advgeom as ag
from advgeom.cli import main
from advgeom.cli.compare import _budgets
from advgeom.report.latex import escape
from advgeom.workflows.compare import stages
from advgeom.workflows.compare.robustness import Evidence, Robustness
from advgeom.workflows.evaluation.plan import Plan

QUICK = {"samples": 30, "effort": 0.1, "references": 0}
BUDGETS = {"linf": [0.06, 0.09], 2: 0.18}
DUALS = {"linf": 1, "l2": 2}
ODD_NAME = '=[*a_b] & 100% #1 $x^{2}$ \\input{x} ~ <β> --"é猫"'
OLD_AUDIT = Path(__file__).parents[1] / "stored" / "audit-1.safetensors"


@pytest.fixture(scope="module", autouse=True)
def short_checks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Plan, "of", lambda *_: Plan(checked=4, check_effort=0.1, boundaries=2, rubbish=0))
        patch.setattr(stages, "SignDescent", partial(ag.attacks.SignDescent, steps=5))
        for search in ("SHORT_SQUARE", "LONG_SQUARE", "CONTENDER_SQUARE"):
            patch.setattr(f"advgeom.attacks.standard.method.{search}", 10)
        yield


@pytest.fixture(scope="module")
def problem():
    model, data = prototype_problem()
    shifted = prototype_problem()[0]
    shifted.head.bias[0] += 5
    return {"plain": model, ODD_NAME: shifted}, data


@pytest.fixture(scope="module")
def run(problem, tmp_path_factory):
    out = tmp_path_factory.mktemp("compared")
    return ag.compare(*problem, budget=BUDGETS, out=out, **QUICK), out


@pytest.fixture(scope="module")
def audits(problem):
    models, data = problem
    return [
        ag.audit(model, data, name=name, attacks="l2,linf", budget=0.09, **QUICK)
        for name, model in models.items()
    ]


def exact_share(problem, result, name, norm, budget):
    models, data = problem
    distance = exact_distance(models[name], data.x_test[result.indices], result.labels, DUALS[norm])
    return float((distance > budget).double().mean())


def test_the_table_holds_the_exact_accuracies_with_their_intervals(problem, run):
    result, out = run
    rows = result.table()
    assert [(row["norm"], row["budget"]) for row in rows] == [
        ("linf", 0.06),
        ("linf", 0.09),
        ("l2", 0.18),
    ] * 2
    for row in rows:
        exact = exact_share(problem, result, row["model"], row["norm"], row["budget"])
        assert 0 < exact == row["robust_accuracy"] == row["certified_accuracy"]
        interval = stats.binomtest(round(30 * exact), 30).proportion_ci()
        assert (row["robust_accuracy_low"], row["robust_accuracy_high"]) == pytest.approx(interval)
        broken = sum(share for column, share in row.items() if column.startswith("broken_by_"))
        assert broken == pytest.approx(row["clean_accuracy"] - exact)
        assert f"{100 * exact:.1f} & {{\\scriptsize [{100 * interval.low:.1f}," in result.latex()
    assert rows[1]["robust_accuracy"] < rows[0]["robust_accuracy"]
    written = list(csv.DictReader((out / "table.csv").read_text("utf-8").splitlines()))
    assert [float(row["robust_accuracy"]) for row in written] == [row["robust_accuracy"] for row in rows]
    assert written[-1]["model"] == f"'{ODD_NAME}"
    assert ag.load(out / "results.safetensors").files() == result.files()
    assert "<β>" not in (out / "report.html").read_text("utf-8")


def test_the_methods_give_every_setting(run):
    result, out = run
    digest = result.settings["models"]["plain"]["weights"]["sha256"][:12]
    for fact in ("30 test inputs", "seed 0", "[0, 1]", "effort 0.1", "budgets 0.06, 0.09", "L2 0.18", digest):
        assert fact in result.methods()
    assert json.loads((out / "summary.json").read_text())["methods"] == result.methods()


def test_names_stay_text_in_latex():
    assert (
        escape(r"a_b & \x{1} 5% -- é β 猫")
        == r"a\_b \& \textbackslash{}x\{1\} 5\% -{}- \'{e} $\beta$ [U+732B]"
    )


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs pdflatex")
def test_the_table_and_the_methods_compile_with_booktabs_alone(run, tmp_path):
    out = shutil.copytree(run[1], tmp_path / "copy")
    (out / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{methods}"
        r"\begin{table}\input{table}\end{table}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper"], cwd=out, check=True)
    assert "Missing character" not in (out / "paper.log").read_text(errors="replace")


def test_an_example_from_any_attack_counts_and_caps_the_certified_accuracy(run):
    result = run[0]
    correct = result.predicted["plain"] == result.labels
    standard, certificate = result.standard["plain"], result.certificates["plain"]["linf"]
    blind = replace(
        standard["linf"], examples=standard["linf"].inputs, status=standard["linf"].status * 0 + 2
    )
    boastful = replace(certificate, radius=certificate.radius + 1, distance=certificate.distance + 1)
    evidence = [Evidence(correct, standard["l2"], "other"), Evidence(correct, blind)]
    outcome = Robustness.of(correct, evidence, boastful, "linf", 0.18)
    assert outcome.broken == {"other": pytest.approx(int(standard["l2"].success.sum()) / 30)}
    assert outcome.certified == outcome.robust and outcome.robust.value < outcome.clean.value
    assert set(Robustness.of(correct, evidence[1:], certificate, "linf", 0.09).broken) == {"verifier"}


def test_lost_robust_accuracy_is_no_draw_and_fails_the_gate(run):
    result = run[0]
    same = {
        field: dict.fromkeys("ab", getattr(result, field)["plain"])
        for field in ("predicted", "tested", "attacks", "checks")
    }
    before = result.robustness["plain"][0]
    after = replace(before, broken_by=["APGD"] * 30)
    worse = replace(result, **same, robustness={"a": [before], "b": [after]})
    assert worse.verdict("b") == "less robust"
    assert worse.shortfalls() == [
        f"The robust accuracy of b at L∞ 0.06 is {100 * before.robust.value:.1f} points below that of a."
    ]


@pytest.mark.filterwarnings("ignore:Glyph")
def test_saved_audits_give_their_own_figures_without_running(problem, audits, tmp_path, capsys):
    result = ag.compare(audits)
    for audit, row in zip(audits, result.table(), strict=True):
        budget = audit.summary()["budget"]
        assert (row["model"], row["robust_accuracy"]) == (audit.model, budget["robust_accuracy"])
        assert row["certified_accuracy"] == budget["certified_accuracy"]
    assert result.measures == ["l2", "linf"] and not result.caveats and len(result.plot().axes) == 3

    audits[0].save(tmp_path / "first" / "results.safetensors")
    files = [str(tmp_path / "first"), str(audits[1].save(tmp_path / "second.safetensors"))]
    with pytest.raises(SystemExit, match="0"):
        main(["compare", *files, "--budget", "l2=0.18", "--out", str(tmp_path / "out")])
    assert "did not run at L2 0.18" in capsys.readouterr().out
    for row in ag.load(tmp_path / "out" / "results.safetensors").table():
        assert row["robust_accuracy"] == exact_share(problem, result, row["model"], "l2", 0.18)
        assert row["certified_accuracy"] is None


def test_an_audit_with_less_effort_can_lose_but_neither_win_nor_pass(audits):
    def variant(effort, factor):
        def changed(adv):
            examples = adv.inputs + factor * (adv.examples - adv.inputs)
            return replace(adv, examples=examples, settings=adv.settings | {"effort": effort})

        attacks = {name: changed(adv) for name, adv in audits[0].attacks.items()}
        return replace(audits[0], attacks=attacks, standard=None, confident=None, certificate=None)

    def compared(*efforts_and_factors):
        return ag.compare(dict(zip("ab", (variant(*one) for one in efforts_and_factors), strict=True)))

    assert compared((1, 1), (1, 2)).verdict("b") == compared((0.1, 1), (1, 2)).verdict("b") == "more robust"
    assert compared((1, 2), (0.1, 1)).verdict("b") == "less robust"
    hasty = compared((1, 1), (0.1, 2))
    assert hasty.verdict("b") == "unequal" and "1 for “a” and 0.1 for “b”" in hasty.caveats[0]
    assert hasty.shortfalls() == [
        "b was attacked with an effort of 0.1 in place of 1, so a loss against a may not show."
    ]


def test_audits_of_an_earlier_release_compare():
    result = ag.compare({"a": OLD_AUDIT, "b": OLD_AUDIT})
    assert result.table()[0]["robust_accuracy"] == ag.load(OLD_AUDIT).summary()["budget"]["robust_accuracy"]
    assert "Methods" in result.page()


def test_audits_that_differ_are_refused_with_the_difference(problem, audits):
    first, second = audits
    brighter = {name: replace(adv, inputs=adv.inputs + 0.01) for name, adv in second.attacks.items()}
    unbounded = {
        name: replace(adv, settings=adv.settings | {"bounds": None}) for name, adv in second.attacks.items()
    }
    for changes, message in [
        ({"indices": second.indices + 1}, "drew other inputs"),
        ({"labels": second.labels + (torch.arange(30) < 3)}, "the labels of 3 inputs differ"),
        ({"attacks": brighter}, f"the values of {int(second.attacked.sum())} inputs differ"),
        ({"attacks": unbounded}, r"bounds are \(0.0, 1.0\) and \(-inf, inf\)"),
        ({"rules": replace(second.rules, units="std")}, "own units and in standard deviations"),
        ({"settings": second.settings | {"rules_hash": "other"}}, "masks, scales or bounds differ"),
        ({"settings": second.settings | {"target": 1}}, "has a target"),
    ]:
        with pytest.raises(ag.AdvgeomError, match=message):
            ag.compare([first, replace(second, **changes)])
    for models, options, message in [
        ([first, OLD_AUDIT], {}, "30 and 6 inputs"),
        ([first, problem[0]["plain"]], {}, "Only 1 of the 2"),
        (audits, {"budget": {"l1": 1}}, "no attack in l1"),
        (audits, {"budget": {"l3": 1}}, "does not exist"),
        (audits, {"effort": 2}, "effort can have no effect"),
        (audits, {"units": "std"}, "the audits measured in"),
        (problem[0], {}, "Pass --data"),
    ]:
        with pytest.raises(ag.AdvgeomError, match=message):
            ag.compare(models, **options)


def test_a_users_own_table_is_not_replaced(audits, tmp_path):
    (tmp_path / "table.tex").write_text("mine")
    with pytest.raises(ag.AdvgeomError, match=r"already holds table\.tex"):
        ag.compare(audits, out=tmp_path)
    assert (tmp_path / "table.tex").read_text() == "mine"


def test_a_model_with_less_access_cannot_win_and_the_table_says_so():
    model, data = prototype_problem()
    labels_only = Then(model, lambda scores: scores.argmax(1))
    result = ag.compare({"open": model, "closed": labels_only}, data, budget=0.09, **QUICK | {"samples": 12})
    checked = replace(result, checks=dict.fromkeys(result.models, result.checks["open"]))
    assert checked.verdict("closed") == "unequal" and "gives only labels" in checked.shortfalls()[0]
    assert result.table()[0]["robust_accuracy"] == result.table()[1]["robust_accuracy"]
    for text in (result.latex(), result.methods(), result.page()):
        assert "The comparison is unequal" in text


def test_a_table_needs_its_units_named_and_keeps_its_rules():
    frame = pd.DataFrame({"dose": 100 * torch.randn(60).numpy(), "age": 20 + 60 * torch.rand(60).numpy()})
    y = (frame["dose"] > 0).astype(int)
    models = {"a": lambda x: x[:, :1] / 100, "b": lambda x: (x[:, :1] + 0.01 * (x[:, 1:] - 50)) / 100}
    options = QUICK | {"samples": 12, "budget": 0.5, "constraints": ag.ColumnRules(fixed=["age"])}
    with pytest.raises(ag.AdvgeomError, match="needs its units named"):
        ag.compare(models, (frame, y, frame, y), **options)
    result = ag.compare(models, (frame, y, frame, y), units="std", **options)
    dose = frame["dose"].abs() / frame["dose"].std(ddof=0)
    assert result.table()[0]["robust_accuracy"] == (dose[result.indices.tolist()] > 0.5).mean()
    for adv in (*result.attacks["b"].values(), result.standard["b"]["linf"]):
        assert torch.equal(adv.examples[:, 1], adv.inputs[:, 1])
    assert "standard deviations" in result.latex() and "age" in result.methods()


def test_budgets_on_the_command_line_follow_their_norms():
    parsed = _budgets(["0.1,l2=1,2", "l1=3:4", "1/4"], "linf")
    assert parsed == {"linf": [0.1, 0.25], "l2": [1, 2], "l1": [3, 4]}
