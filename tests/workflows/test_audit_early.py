"""An answer early: the partial page, the estimate, and audits that fit a time. The clock is a fake one."""

import json
import re
from array import array
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
from prototypes import exact_distance, prototype_problem
from short_audits import short_audit  # noqa: F401

import advgeom as ag
from advgeom.attacks import run
from advgeom.report import words
from advgeom.runtime import folder, stages
from advgeom.workflows.audit import fitting, partial
from advgeom.workflows.audit.attacking import Attacker
from advgeom.workflows.audit.fitting import Fitter
from advgeom.workflows.audit.time_plan import as_seconds
from advgeom.workflows.evaluation import costs

BRIEF = {"attacks": "linf", "effort": 0.1, "rubbish": 0, "references": 0, "certify": 0, "boundary": False}


class Clock:
    """Time that passes only while a model runs."""

    def __init__(self):
        self.now = array("d", [0])  # A model's fingerprint cannot see into this, so its runs resume.

    def __call__(self):
        return self.now[0]

    def charging(self, model, per_row, per_call=0.0):
        def slow(x):
            self.now[0] += per_call + per_row * len(x)
            return model(x)

        return slow


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(stages, "clock", fake := Clock())
    return fake


@pytest.fixture
def pages(monkeypatch):
    """The text of every partial page that is written. Each batch has ten inputs or fewer."""
    monkeypatch.setattr(run, "chunk_rows", lambda classifier: 10)
    written, write = [], partial.write_atomically

    def record(file, page):
        written.append(" ".join(re.sub("<[^>]*>", " ", page.partition("<body>")[2]).split()))
        write(file, page)

    monkeypatch.setattr(partial, "write_atomically", record)
    return written


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_long_audit_shows_each_batch_and_counts_no_other_input(clock, pages, tmp_path, capsys):
    model, data = prototype_problem(per_class=10)
    right = model(data.x_test).argmax(1) == data.y_test
    first = exact_distance(model, data.x_test, data.y_test, 1)[right][::3]
    budget = float(first.sort().values[3:5].mean())
    ag.audit(clock.charging(model, 1), data, out=tmp_path, budget=budget, **BRIEF)

    assert "partial" in pages[0] and "check of the attacks has not run" in pages[0]
    assert f"L∞ 9 of 27 9 {words.size(float(first.median()))} " in pages[0]
    assert "Of the 9 inputs attacked in this norm so far, 4 were fooled" in pages[0]
    assert "at most 50.0%" in pages[0]  # five of the ten audited inputs that those nine stand for
    assert "18 of 27" in pages[1] and "27 of 27" in pages[-1] and "while certifying" in pages[-1]
    assert sorted(file.name for file in tmp_path.iterdir()) == sorted(folder.FILES)
    assert capsys.readouterr().err.count(str(tmp_path / "partial.html")) == 1


def test_a_short_audit_writes_no_page_and_can_skip_the_boundary(clock, pages, tmp_path):
    result = ag.audit(*prototype_problem(per_class=5), out=tmp_path, **BRIEF)
    assert not pages and not result.boundaries
    assert " --no-boundary" in result.call.changed(model="m", data="d").in_shell("audit")


def test_a_slow_page_is_refreshed_less_often(clock, pages, tmp_path, monkeypatch):
    monkeypatch.setattr(
        partial, "write_atomically", lambda _, page: pages.append(clock.charging(len, 1e6)(page))
    )
    monkeypatch.setattr(Attacker, "strengthen", interrupt)
    model, data = prototype_problem(per_class=20)
    with pytest.raises(KeyboardInterrupt):
        ag.audit(clock.charging(model, 1), data, out=tmp_path, **BRIEF)
    assert len(pages) == 3  # after the first of six batches, and as each of two stages began


def test_an_interrupted_audit_leaves_nothing_for_a_gate_and_resumes(clock, pages, tmp_path, monkeypatch):
    model, data = prototype_problem(per_class=5)
    slow = clock.charging(model, 1)
    earlier = ag.audit(model, data, out=tmp_path, **BRIEF)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Attacker, "strengthen", interrupt)
        ag.audit(slow, data, out=tmp_path, overwrite=True, samples=12, **BRIEF)

    assert (tmp_path / "partial.html").exists() and not (tmp_path / "summary.json").exists()
    assert "earlier run" in pages[-1] and len(ag.load(tmp_path / folder.RESULTS)) == len(earlier)
    with pytest.raises(ag.AdvgeomError, match="has not finished"):
        ag.compare({"old": earlier, "new": tmp_path})
    ag.audit(slow, data, out=tmp_path, overwrite=True, samples=12, **BRIEF)
    assert sorted(file.name for file in tmp_path.iterdir()) == sorted(folder.FILES)
    assert json.loads((tmp_path / "summary.json").read_text())["samples"] == 12


@pytest.mark.parametrize(("per_row", "per_call"), [(0.02, 0), (0.005, 0.05)])
def test_an_audit_fits_its_time_though_the_usual_prices_are_wrong(clock, monkeypatch, per_row, per_call):
    monkeypatch.setattr(costs, "OPENING_STEPS", 3 * costs.OPENING_STEPS)
    model, data = prototype_problem(per_class=1000)
    slow = clock.charging(model, per_row, per_call)
    result = ag.audit(slow, data, time="10m", attacks="l2", references=0, certify=0)
    assert 450 < clock() < 750 and result.plan.expected == pytest.approx(clock(), rel=0.2)
    assert 30 < len(result) == result.plan.samples < 3000 and result.settings["effort"] == 1


def test_one_rehearsal_shows_a_stage_that_usually_costs_nothing():
    counts = {"tested": 100, "effort": 1, "large": False, "attacks": 4, "budgets": 0, "proofs": False}
    one = costs.Workload(**counts, audited=1, attacked=1, traced=0, references=0, k=0, widths=[])
    usual = costs.Costs(row=0.001, call=0, values=10, chunk=1000, has_gradients=True, workers=1)
    stage = "Attacking without gradients"
    corrected = usual.corrected([costs.Timing(one, {stage: 20}, noise=0.5)])
    assert corrected.seconds(one)[stage] == pytest.approx(20, rel=0.2)
    assert corrected.seconds(replace(one, attacked=100))[stage] > 1000


def test_a_plan_is_followed_on_resuming_and_repeating_and_elsewhere(clock, tmp_path, monkeypatch, capsys):
    model, data = prototype_problem(per_class=100)
    slow, options = clock.charging(model, 0.1), BRIEF | {"rubbish": None, "time": 300, "out": tmp_path}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folder, "write", interrupt)
        ag.audit(slow, data, **options)
    announced = capsys.readouterr().err

    monkeypatch.setattr(Fitter, "fit", interrupt)
    resumed = ag.audit(slow, data, **options)
    assert resumed.plan.sizes.as_options() in announced and "Resuming" in capsys.readouterr().err
    assert (resumed.plan.effort, resumed.plan.references) == (0.1, 0) and "To fit" not in str(resumed.notes)
    assert sorted(file.name for file in tmp_path.iterdir()) == sorted(folder.FILES)
    repeated = ag.audit(slow, data, overwrite=True, **options)
    plan = json.loads((tmp_path / "summary.json").read_text())["plan"]
    assert plan == resumed.plan.summary() == ag.load(tmp_path / folder.RESULTS).plan.summary()
    elsewhere = ag.audit(model, data, **repeated.call.values)
    assert elsewhere.plan is None and torch.equal(elsewhere.distance("linf"), resumed.distance("linf"))
    with pytest.raises(KeyboardInterrupt):  # Another time needs another plan.
        ag.audit(slow, data, overwrite=True, **options | {"time": 400})


@pytest.fixture
def chooser(clock, monkeypatch):
    """Stop an audit before it is planned, and return a function from a time to the sizes for that."""
    model, data = prototype_problem(per_class=500)
    fitters, fit = [], Fitter.fit

    def stopped(**options):
        with pytest.raises(KeyboardInterrupt):
            ag.audit(clock.charging(model, 0.1), data, time=1, **options)
        return lambda seconds: fit(fitters[-1], seconds, stages.Stages())[0]

    monkeypatch.setattr(fitting, "REHEARSED", ())
    monkeypatch.setattr(Fitter, "fit", lambda fitter, *_: fitters.append(fitter) or interrupt())
    return stopped


def test_samples_and_references_are_cut_before_the_effort(chooser):
    sizes_for, chosen = chooser(), []
    for seconds in torch.logspace(2, 3.5, 30).tolist():
        with suppress(ag.AdvgeomError):
            chosen.append(sizes_for(seconds))
    weak = [one for one in chosen if one.effort < 1]
    assert weak and {(one.samples, one.references) for one in weak} == {(chosen[0].samples, 0)}
    assert chosen[0].samples < 6 and chosen[-1].samples > 15 and chosen[-1].references == 1500
    assert {one.effort for one in chosen[len(weak) :]} == {1}
    assert sizes_for(1e6)[::2] == (1500, 1500) and sizes_for(1e6).effort > 1


def test_given_options_are_kept_and_a_gate_keeps_its_effort(chooser):
    kept = chooser(samples=7, references=300, rubbish=1)(1e4)
    assert (kept.samples, kept.references, kept.rubbish) == (7, 300, 1) and kept.effort > 1
    with pytest.raises(ag.AdvgeomError, match="--effort 1 "):
        chooser(fail_under={"l2": 0.1})(10)


def test_a_gate_is_never_left_to_a_few_inputs(chooser):
    assert chooser()(640).samples < 30
    gated = chooser(fail_under={"l2": 0.1})
    with pytest.raises(ag.AdvgeomError, match="--samples 30 "):
        gated(640)
    assert gated(3000).samples >= 30
    assert chooser(fail_under={"l2": 0.1}, samples=5)(640).samples == 5


def test_a_time_that_cannot_be_met_is_refused_at_once(clock):
    model, data = prototype_problem(per_class=200)
    with pytest.raises(ag.AdvgeomError, match=r"cannot end in 10 min.*--samples 500 .* or lower --samples\."):
        ag.audit(clock.charging(model, 0.1), data, time="10m", samples=500)
    assert clock() < 120


def test_times_are_read_with_their_units():
    assert {as_seconds(time) for time in ("1.5m", "90s", "90", "1m 30s", 90, timedelta(minutes=1.5))} == {90}
    for time in ("", "soon", "10 days", "-1m", 0, float("nan"), [1]):
        with pytest.raises(ag.AdvgeomError, match="time is"):
            as_seconds(time)


def test_the_estimate_covers_every_stage(clock, monkeypatch, capsys):
    estimates, seconds = [], costs.Costs.seconds
    monkeypatch.setattr(
        costs.Costs, "seconds", lambda *given: estimates.append(seconds(*given)) or estimates[-1]
    )
    model, data = prototype_problem(per_class=10)
    result = ag.audit(clock.charging(model, 0.1), data, attacks="l2", rubbish=20)
    assert set(estimates[0]) == set(result.seconds) - {"Loading"} | {"Writing the report"}
    assert f"roughly {words.duration(sum(estimates[0].values()))} in all" in capsys.readouterr().err
    for stage in ("Classifying", "Attacking", "Growing rubbish", "Measuring the boundary", "Tracing"):
        assert result.seconds[stage] / 5 < estimates[0][stage] < 5 * result.seconds[stage], stage
