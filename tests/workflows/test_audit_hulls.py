"""The audit of a costly model projects only a sample of its examples onto hulls."""

import torch
from prototypes import prototype_problem
from short_audits import short_audit  # noqa: F401

import advgeom as ag
from advgeom.workflows.evaluation import tracing


def test_the_sample_is_announced_and_a_second_trace_gives_every_row(monkeypatch):
    monkeypatch.setattr(tracing, "COSTLY_BYTES", 0)
    monkeypatch.setattr(tracing, "HULLS_IF_COSTLY", 3)
    model, data = prototype_problem(per_class=20)
    audit = ag.audit(model, data, samples=9, attacks="l2", effort=0.1, rubbish=0, k=3, certify=0)
    path = audit.traces["l2"]
    assert any("measured on 3 random examples" in note for note in audit.notes)
    assert (path.curve("ratio").examples, path.curve("distance_original").examples) == (9, 3)
    whole = ag.trace(
        model, audit.attacks["l2"], reference=(data.x_train, data.y_train), layers=path.layers, k=3
    )
    assert torch.equal(whole.neighbours, path.neighbours) and whole.distance_hull.isfinite().all()
    sampled = path.distance_hull.isfinite()
    torch.testing.assert_close(path.distance_hull[sampled], whole.distance_hull[sampled])
