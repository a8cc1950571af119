import inspect
import json
import math
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

import advgeom as ag
from advgeom.cli import main
from advgeom.papers import Reproduction, workspace
from advgeom.papers.paiton2020 import claims as selectivity_claims
from advgeom.papers.paiton2020 import experiments as selectivity
from advgeom.papers.paiton2020 import figures
from advgeom.papers.pocos2022 import claims as proximity_claims
from advgeom.papers.pocos2022 import experiments
from advgeom.papers.result import exceeds
from advgeom.report import canvas
from advgeom.runtime.chunks import ChunkStore
from advgeom.workflows.compare import stages
from advgeom.workflows.evaluation.plan import Plan


@pytest.fixture(scope="module", autouse=True)
def fewer_steps():
    """Rubbish goes as far as usual, in longer steps. Attacks and the check have tests of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inspect.getmodule(ag.rubbish), "STEPS_PER_RANGE", 25)
        patch.setattr(experiments, "rubbish", partial(ag.rubbish, steps=50))
        for method in (ag.attacks.CarliniWagner, ag.attacks.ElasticNet):
            patch.setattr(experiments, method.__name__, partial(method, steps=10, searches=2))
        patch.setattr(experiments, "LARGEST_BUDGET", dict.fromkeys(experiments.LARGEST_BUDGET, 3))
        patch.setattr(stages, "SignDescent", partial(ag.attacks.SignDescent, steps=150))
        patch.setattr(Plan, "of", lambda *_: Plan(checked=4, check_effort=0.1, gradient_free_steps=100))
        yield


@pytest.fixture(scope="module", params=["proximity", "selectivity"])
def run(request, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param)
    return out, ag.reproduce(request.param, size="smoke", out=out)


def test_the_report_shows_every_claim_and_table(run):
    out, result = run
    page, summary = (out / "report.html").read_text("utf-8"), json.loads((out / "summary.json").read_text())
    assert "smoke run" in page
    assert all(f'id="{name}"' in page and summary["claims"][name]["cases"] for name in result.claims)
    assert page.count("<table>") == len(result.tables)
    assert len(result.plot().axes) >= 3
    assert ag.load(out / "results.safetensors").rows() == result.rows()


def test_a_finished_folder_holds_no_work_and_any_version_reports_it_again(run, tmp_path, monkeypatch, capsys):
    out, result = shutil.copytree(run[0], tmp_path / "copy"), run[1]
    assert [path.name for path in out.iterdir() if path.is_dir()] == ["networks"]
    recipe = json.loads((out / "recipe.json").read_text())
    (out / "recipe.json").write_text(json.dumps(recipe | {"version": "0.0.1"}))
    (out / "report.html").unlink()
    monkeypatch.setattr(workspace.Workspace, "network", None)
    monkeypatch.setattr(type(result), "page", lambda result: "a page")
    with pytest.raises(SystemExit) as end:
        main(["reproduce", result.paper, "--size", "smoke", "--out", str(out)])
    assert end.value.code == 0
    assert "say nothing about the paper" in capsys.readouterr().out
    assert (out / "report.html").exists()
    assert ag.load(out / "results.safetensors").rows() == result.rows()


@pytest.mark.parametrize("run", ["proximity"], indirect=True)
def test_an_interrupted_run_trains_and_computes_nothing_twice(run, tmp_path, monkeypatch):
    out = shutil.copytree(run[0], tmp_path / "copy", ignore=shutil.ignore_patterns("results.*"))
    saved, save = [], ChunkStore.save

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(
        ChunkStore, "save", lambda store, chunk: (saved.append(chunk.name), save(store, chunk))
    )
    monkeypatch.setattr(workspace, "train", None)
    monkeypatch.setattr(experiments._Study, "_trace", interrupt)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            ag.reproduce("proximity", size="smoke", out=out)
    assert len(saved) == len(set(saved)) >= 4


@pytest.mark.parametrize("run", ["selectivity"], indirect=True)
def test_further_seeds_of_one_part_are_added_to_a_finished_folder(run, tmp_path, monkeypatch):
    out, before = shutil.copytree(run[0], tmp_path / "copy"), run[1]
    measured = []

    def measure(part, workspace, sources, size, seed):
        measured.append((part, seed))
        return before.measurements[part][0]

    monkeypatch.setattr(selectivity, "measure", measure)
    monkeypatch.setattr(type(before), "page", lambda result: "a page")
    after = ag.reproduce("selectivity", size="smoke", only="labels, corruptions", seeds=3, out=out)
    assert measured == [("labels", 1), ("labels", 2), ("corruptions", 1), ("corruptions", 2)]
    assert after.claims == before.claims
    assert [name for name in after.claims if after.settled(name)] == ["labels", "corruptions"]
    assert [case["seed"] for case in after.cases["labels"]] == [0, 1, 2]

    replace(after, settings=after.settings | {"version": "0.0.1"}).save(out / "results.safetensors")
    with pytest.raises(ag.AdvgeomError, match="cannot mix versions"):
        ag.reproduce("selectivity", size="smoke", only=["meaningful"], seeds=2, out=out)


@pytest.mark.parametrize("run", ["selectivity"], indirect=True)
@pytest.mark.parametrize("part", selectivity.DATA)
def test_any_one_part_lays_out_only_its_own_claims_and_tables(run, part, monkeypatch):
    (found,) = run[1].measurements[part]
    monkeypatch.setattr(canvas, "panel", lambda title, *_, size: title)
    blocks = [block for section in figures.sections({part: [found]}).values() for block in section]
    assert {block.claim for block in blocks} - {None} == selectivity_claims.cases(part, found).keys()
    assert {block.table for block in blocks} - {None} == selectivity_claims.tables(part, found).keys()
    assert figures.headline({part: [found]})
    assert any(figures.CIFAR_CAVEAT in block.text for block in blocks) == (part == "cifar10")


@pytest.mark.parametrize("run", ["selectivity"], indirect=True)
def test_each_point_of_a_learning_curve_is_a_network_of_that_length(run):
    out, result = run
    for row, epochs in zip(result.tables["curves"], (1, 2), strict=True):
        file = out / "networks" / f"gray-cifar10-mlp2-1568-{epochs}epochs-seed0.safetensors"
        record = ag.networks.describe(ag.networks.load(file))
        assert record["training"]["epochs"] == row["control's epochs"] == epochs
        assert row["test accuracy %"] == 100 * record["accuracy"]


@pytest.mark.parametrize(("short", "long", "holds"), [(3.0, 1.0, True), (1.0, 3.0, False)])
def test_the_control_that_trained_longest_decides_the_claim(short, long, holds):
    spread = torch.linspace(1, 1.1, 20)
    curve = {1500: long, 10: short, "with LCA": 2.0}
    found = {("gray-cifar10", 2, 1568): {name: {"squared": size * spread} for name, size in curve.items()}}
    (case,) = selectivity_claims.cases("curves", found)["trained"]
    assert case.holds == holds and case.name.endswith("1,500 epochs")


@pytest.mark.parametrize(
    ("outcomes", "conclusion"),
    [
        ({"fc": [True] * 3, "conv": [True] * 3}, "holds (settled)"),
        ({"fc": [True] * 3, "conv": [False] * 3}, "holds in part (settled)"),
        ({"fc": [True] * 3, "vgg": [True]}, "holds (not settled: too few training seeds)"),
        ({"fc": [False] * 2}, "does not hold (not settled: too few training seeds)"),
        ({"fc": [True, False, True]}, "holds in part (not settled: it depends on the training seed)"),
    ],
)
def test_a_claim_is_settled_only_if_three_seeds_agree_on_every_case(outcomes, conclusion):
    cases = [{"name": name, "holds": holds} for name, held in outcomes.items() for holds in held]
    rest = {"tables": {}, "measurements": {}, "seconds": {}, "settings": {}}
    result = Reproduction(paper="proximity", size="paper", claims={"a": "A"}, cases={"a": cases}, **rest)
    assert result.conclusion("a") == conclusion
    assert result.summary()["claims"]["a"]["settled"] == conclusion.endswith("(settled)")


def test_another_seed_cannot_use_the_folder(run):
    with pytest.raises(ag.AdvgeomError, match="another paper, size, seed"):
        ag.reproduce(run[1].paper, size="smoke", out=run[0], seed=1)


def test_a_folder_with_another_report_is_left_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(ag.AdvgeomError, match=r"already holds report\.html"):
        ag.reproduce("proximity", size="smoke", out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize("wrong", [{"paper": "other"}, {"size": "huge"}, {"only": "fc,labels"}, {"only": []}])
def test_unknown_names_list_the_known(wrong, tmp_path):
    with pytest.raises(ag.AdvgeomError, match="Choose from"):
        ag.reproduce(**{"paper": "proximity", "size": "smoke"} | wrong, out=tmp_path)


def test_exceeds_agrees_with_welchs_test():
    from scipy.stats import ttest_ind

    generator, outcomes = torch.Generator().manual_seed(0), set()
    for shift in torch.linspace(-0.2, 0.5, 30):
        a, b = torch.randn(900, generator=generator) + shift, 2 * torch.randn(500, generator=generator)
        expected = bool(ttest_ind(a, b, equal_var=False).statistic > 1.96)
        assert exceeds(torch.cat([a, torch.tensor([math.nan, math.inf])]), b) == expected
        outcomes.add(expected)
    assert outcomes == {True, False}
    assert not exceeds(torch.tensor([9.0]), 0)


def test_a_claim_about_order_fails_when_the_order_is_reversed():
    def path(share):
        ratio = share + 0.01 * torch.randn(50, 3, generator=torch.Generator().manual_seed(0))
        return type("Path", (), {"ratio": ratio, "layers": ["input", "relu1", "logits"]})

    paths = {"l2": path(0.8), "linf": path(0.2)}
    assert proximity_claims._ahead("net", paths, ["l2"], ["linf"]).holds
    assert not proximity_claims._ahead("net", paths, ["linf"], ["l2"]).holds

    paths["l2"].ratio[:20], paths["linf"].ratio[20:] = 0.1, math.nan  # Linf fools only the easy inputs.
    case = proximity_claims._ahead("net", paths, ["l2"], ["linf"])
    assert not case.holds
    assert "L2 10%" in case.evidence
