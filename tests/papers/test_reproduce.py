import inspect
import json
import math
import shutil
from functools import partial

import pytest
import torch

import advgeom as ag
from advgeom.cli import main
from advgeom.papers import workspace
from advgeom.papers.pocos2022 import claims as proximity_claims
from advgeom.papers.pocos2022 import experiments
from advgeom.papers.result import exceeds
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


def test_another_seed_cannot_use_the_folder(run):
    with pytest.raises(ag.AdvgeomError, match="another paper, size, seed"):
        ag.reproduce(run[1].paper, size="smoke", out=run[0], seed=1)


def test_a_folder_with_another_report_is_left_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(ag.AdvgeomError, match=r"already holds report\.html"):
        ag.reproduce("proximity", size="smoke", out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize(("paper", "size"), [("other", "smoke"), ("proximity", "huge")])
def test_unknown_names_list_the_known(paper, size, tmp_path):
    with pytest.raises(ag.AdvgeomError, match="Choose from"):
        ag.reproduce(paper, size=size, out=tmp_path)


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
