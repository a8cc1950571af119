import copy

import pytest
import torch
from torch import nn

from advgeom import AdvgeomError
from advgeom.training import Schedule, checkpoints, fit
from advgeom.training.loop import cross_entropy
from advgeom.training.muon import orthogonalised


def problem():
    x = torch.rand(96, 1, 6, 6)
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Flatten(), nn.Linear(64, 2)
    return nn.Sequential(*layers), x, (x[:, 0, :3].sum((1, 2)) > x[:, 0, 3:].sum((1, 2))).long()


@pytest.mark.parametrize("optimiser", ["sgd", "adam", "muon"])
def test_a_resumed_run_ends_with_the_same_weights(optimiser, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SAVE_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "SAVE_RATIO", 0)
    start, x, y = problem()
    whole, broken, resumed = (copy.deepcopy(start) for _ in range(3))
    schedule = Schedule(epochs=3, step_size=0.01, batch_size=32, optimiser=optimiser)
    seen = []

    def interrupt(network, batch):
        seen.append(batch.done)
        if len(seen) == 5:
            raise KeyboardInterrupt
        return cross_entropy(network, batch)

    fit(whole, x, y, schedule)
    with pytest.raises(KeyboardInterrupt):
        fit(broken, x, y, schedule, loss=interrupt, checkpoint=tmp_path / "state")
    fit(resumed, x, y, schedule, loss=interrupt, checkpoint=tmp_path / "state")
    assert len(seen) == 9 + 1
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)

    (tmp_path / "state").write_bytes(b"damaged")
    fit(start, x, y, schedule, checkpoint=tmp_path / "state")
    torch.testing.assert_close(start.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_learns_and_leaves_the_random_stream_alone():
    network, x, y = problem()
    before = torch.get_rng_state()
    with torch.no_grad():
        fit(network, x, y, Schedule(epochs=20, step_size=0.05, batch_size=32))
    assert torch.equal(torch.get_rng_state(), before)
    assert not network.training
    assert (network(x).argmax(1) == y).float().mean() > 0.9


def test_divergence_raises():
    _, x, y = problem()
    network = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.Linear(8, 2))
    with pytest.raises(AdvgeomError, match="diverged"):
        fit(network, x, y, Schedule(epochs=20, step_size=1e12))


def test_flip_mirrors_about_half_of_the_images():
    network, x, y = problem()
    x, seen = x[:1].expand_as(x), []

    def watch(network, batch):
        seen.append(batch.x)
        return cross_entropy(network, batch)

    fit(network, x, y, Schedule(epochs=1, step_size=0.01, flip=True), loss=watch)
    same, mirrored = ((seen[0] == image).flatten(1).all(1) for image in (x, x.flip(-1)))
    assert (same ^ mirrored).all()
    assert 30 < mirrored.sum() < 66
    with pytest.raises(AdvgeomError, match="flip needs images"):
        fit(network, x.flatten(1), y, Schedule(epochs=1, step_size=0.01, flip=True))


@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_muon_keeps_the_singular_vectors_and_levels_the_values(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left * torch.tensor([30, 10, 3, 1]) @ right
    values = left.T @ orthogonalised(matrix) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-4, rtol=0)
    assert ((values.diag() - 1).abs() < 0.35).all()
