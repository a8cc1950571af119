"""What every function of the package does with a model: Classifiers, devices, errors and resuming."""

import pytest
import torch
from simulated_device import simulated
from torch import nn

import advgeom as ag
from advgeom import response as rs
from advgeom.runtime.chunks import ChunkStore
from advgeom.runtime.runner import Runner

X = torch.rand(6, 1, 4, 4, generator=torch.Generator().manual_seed(0))
UNITS = [0, 1]


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 2))


def boundary(model, x):
    labels = torch.zeros(2, dtype=torch.long, device=x.device)
    fields = {"targets": None, "confidence": labels + 0.5, "status": labels, "queries": labels, "norm": 2}
    found = ag.Adversarial(inputs=x[:2], examples=x[2:4], labels=labels, predicted=labels + 1, **fields)
    return rs.boundary_curvature(model, found).curvature


JOBS = {
    "curvature": lambda m, x: rs.curvature(m, UNITS, x[:2], x[2:4], points=6).high,
    "population": lambda m, x: rs.population_curvature(m, UNITS, x[:2], planes=2, points=6).high,
    "preferred": lambda m, x: rs.preferred_stimuli(m, UNITS, x, steps=2),
    "gratings": lambda m, x: rs.selectivity(m, UNITS, x[:2], centre=x[3]).tuning,
    "natural": lambda m, x: rs.selectivity(m, UNITS, x[:2], x).angle,
    "boundary": boundary,
}
CALLS = JOBS | {
    "principal": lambda m, x: rs.principal_curvatures(m, UNITS, x[:2]).curvatures,
    "neuron_attack": lambda m, x: rs.neuron_attack(m, UNITS, x[:2], step_size=0.1, steps=2, bounds=(0, 1)),
    "classifier_attack": lambda m, x: rs.classifier_attack(
        m, x[:2], UNITS, step_size=0.1, confidence=0.55, steps=9
    ),
    "paths": lambda m, x: (
        rs.project_paths(m, UNITS, x[:2], x[2:4], x.view(2, 3, 1, 4, 4), points=6).surface_angle
    ),
    "margins": lambda m, x: rs.margins(m)(x),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_classifier_stands_for_its_model(name):
    model = network()
    classifier = ag.Classifier(lambda x: {"scores": model(x), "pixels": x.flatten(1)}, output="scores")
    torch.testing.assert_close(CALLS[name](classifier, X), CALLS[name](model, X))


def test_layers_are_found_inside_a_classifier():
    model = network()
    torch.testing.assert_close(rs.at_layer(ag.Classifier(model), "2")(X), model[:3](X))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_inputs_may_be_on_the_device_already(name, kind):
    model = network()
    expected = CALLS[name](model, X)
    with simulated(kind):
        found = CALLS[name](model.to(kind), X.to(kind)).cpu()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", JOBS)
def test_saved_chunks_count_only_while_the_model_gives_the_same_outputs(name, tmp_path, capsys):
    """The model reads a file, which no fingerprint sees, and the first inputs keep their old outputs."""
    model, file = network(), tmp_path / "shift"

    def shifted(x):
        is_first = (x[:, None] == X[:2]).flatten(2).all(2).any(1, keepdim=True)
        return model(x + float(file.read_text()) * x.square()).where(~is_first, model(x))

    def resumed():
        with Runner(ChunkStore(tmp_path / "work")).as_current():
            return JOBS[name](shifted, X)

    (tmp_path / "work").mkdir()
    file.write_text("0")
    first = resumed()
    assert torch.equal(resumed(), first) and "Resuming" in capsys.readouterr().err
    file.write_text("-9")
    changed = resumed()
    assert not torch.equal(changed, first)
    torch.testing.assert_close(changed, JOBS[name](shifted, X))


def test_random_planes_are_the_same_after_a_partial_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(rs.fits, "CHUNK_POINTS", 2 * 36)
    model = network()
    with Runner(ChunkStore(tmp_path)).as_current():
        expected = JOBS["population"](model, X)
    files = sorted(
        (path for path in tmp_path.rglob("*") if path.is_file()), key=lambda p: p.stat().st_mtime_ns
    )
    files[0].unlink()
    with Runner(ChunkStore(tmp_path)).as_current():
        assert len(files) == 3 and torch.equal(JOBS["population"](model, X), expected)


@pytest.mark.parametrize("name", ["curvature", "preferred", "gratings", "paths"])
def test_a_model_that_checks_its_input_range_ends_in_a_message(name):
    model = network()

    def checking(x):
        if x.min() < 0 or x.max() > 1:
            raise AssertionError("out of range")
        return model(x)

    with pytest.raises(ag.AdvgeomError, match=r"\(out of range\).*not clipped"):
        CALLS[name](checking, X)


def test_results_can_be_indexed():
    model = network()
    paths = rs.project_paths(model, UNITS, X[:2], X[2:4], X.view(2, 3, 1, 4, 4), points=6)
    assert paths[1].planes.units.tolist() == [1] and torch.equal(paths[1].responses, paths.responses[1:])
    for result in (rs.selectivity(model, UNITS, X[:2], X), rs.principal_curvatures(model, UNITS, X[:2])):
        assert result[1].rows() == [pytest.approx(result.rows()[1], nan_ok=True)]
