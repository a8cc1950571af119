"""An answer early: the partial page, the estimate, and audits that fit a time. The clock is a fake one."""

import json
import re

import pytest
from prototypes import exact_distance, prototype_problem
from short_audits import short_audit  # noqa: F401

import advgeom as ag
from advgeom.attacks import run
from advgeom.report import words
from advgeom.runtime import folder, stages
from advgeom.workflows.audit import partial
from advgeom.workflows.audit.attacking import Attacker

BRIEF = {"attacks": "linf", "effort": 0.1, "rubbish": 0, "references": 0, "certify": 0, "boundary": False}


class Clock:
    """Time that passes only while a model runs."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def charging(self, model, per_row, per_call=0.0):
        def slow(x):
            self.now += per_call + per_row * len(x)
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
