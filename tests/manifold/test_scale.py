"""References that stay on disk, come in blocks, or were computed before."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import advgeom as ag
from advgeom.core.rows import Rows
from advgeom.manifold import activations, reference
from advgeom.manifold.activation_cache import ActivationFile
from advgeom.manifold.buffers import Buffers
from advgeom.manifold.measures import MEASURES
from advgeom.manifold.neighbour_search import Search
from advgeom.models.classifier import OpenClassifier


@pytest.fixture
def case():
    model = nn.Sequential(nn.Linear(12, 40), nn.ReLU(), nn.Linear(40, 2)).double().requires_grad_(False)
    x = torch.rand(620, 12).double()
    model[-1].bias -= model(x).mean(0)
    y = model(x).argmax(1)

    def trace(rows=slice(600, 610), **options):
        options = {"reference": (x[:600], y[:600]), "k": 5, "batch_size": 16, **options}
        path = ag.trace(model, x[rows], labels=1 - y[rows], layers=["input", "0", "1"], **options)
        return [path.images, *(getattr(path, name) for name in MEASURES)]

    return model, x[:600], y[:600], trace


def test_blocks_merge_into_the_exact_neighbours_whoever_searched_them():
    points, labels = torch.randint(3, (400, 4)).float(), torch.arange(400) % 3  # many ties
    queries, pairs = points[:30], torch.tensor([[0, 2]]).expand(30, 2)
    whole, merged, *workers = (Search(queries, 7, Buffers(), pairs) for _ in range(4))
    whole.add(points, labels)
    for worker, start in ((0, 300), (1, 0), (0, 100), (1, 200)):
        workers[worker].add(points[start : start + 100], labels[start : start + 100], start)
        merged.merge(*workers[worker].entries(range(start, start + 100)))
    torch.testing.assert_close(merged.finish(), whole.finish(), rtol=0, atol=0)


def test_references_on_disk_are_read_a_few_at_a_time(case, monkeypatch):
    _, x, y, trace = case
    usual, reads = trace(), []
    monkeypatch.setattr(reference, "HELD_BYTES", 4 * 12 * 20)
    lazy = Rows(lambda rows: reads.append(len(rows)) or x[rows], torch.arange(600), x[:0])
    torch.testing.assert_close(trace(reference=(lazy, y), memory=40_000), usual)
    assert reads[0] == 200 and max(reads[1:]) <= 20  # after a sample for the accuracy
    torch.testing.assert_close(trace(reference=DataLoader(TensorDataset(x, y), 50, shuffle=True)), usual)


@pytest.mark.parametrize("memory", [None, 40_000])
def test_costly_activations_serve_other_examples_but_no_other_model_or_data(
    case, memory, tmp_path, monkeypatch
):
    model, x, _, trace = case
    monkeypatch.setenv("ADVGEOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ADVGEOM_CACHE_GB", "1")
    monkeypatch.setattr(activations, "COSTLY_PASS", 0)
    monkeypatch.setattr(activations, "COSTLY_VALUE", 2)
    computed, fill = [], activations.Activations.fill

    def counting(self, take, rows, outs, *more):
        computed.append(len(rows) * bool(more) * any(layer.name != "input" for layer in outs))
        fill(self, take, rows, outs, *more)

    monkeypatch.setattr(activations.Activations, "fill", counting)

    def references_computed(start):
        expected = trace(slice(start, 620), memory=memory)
        computed.clear()
        with ag.resumable(tmp_path / "out"):
            torch.testing.assert_close(trace(slice(start, 620), memory=memory), expected)
        return sum(computed)

    assert [references_computed(start) for start in (610, 611)] == [600, 0]
    with next(tmp_path.glob("cache/*/*.rows")).open("r+b") as file:
        file.write(b"damage")
    assert references_computed(612) == 1
    x[300, 0] += 1e-9
    assert references_computed(612) == 600
    model[0].bias[0] += 1e-9
    assert references_computed(612) == 600


@pytest.mark.parametrize("memory", [None, 40_000])
@pytest.mark.parametrize("surviving", ["chunk", "rows"])
def test_saved_work_counts_only_if_the_model_still_gives_it(case, memory, surviving, tmp_path, monkeypatch):
    model, _, _, trace = case
    monkeypatch.setenv("ADVGEOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ADVGEOM_CACHE_GB", "1")
    monkeypatch.setattr(activations, "COSTLY_PASS", 0 if surviving == "rows" else 10**11)
    monkeypatch.setattr(activations, "COSTLY_VALUE", 2)
    monkeypatch.setattr(OpenClassifier, "fingerprint", "a hash that misses the change")
    with ag.resumable(tmp_path / "out"):
        before = trace(memory=memory)
    files = list(tmp_path.glob("cache/*/*.*"))
    assert any(file.suffix == f".{surviving}" for file in files)
    for file in files:
        if file.suffix != f".{surviving}":
            file.unlink()
    model[0].weight *= 2  # this leaves the classes as they are
    model[0].bias *= 2
    model[-1].bias *= 2
    with ag.resumable(tmp_path / "out"):
        after = trace(memory=memory)
    torch.testing.assert_close(after[-1][:, 1:], 2 * before[-1][:, 1:])


def test_an_arena_that_is_refused_shrinks(case, monkeypatch):
    usual, allocate = case[3](), Buffers.get

    def stingy(self, role, *shape, **options):
        if role == "arena" and shape[0] > 9000:
            raise MemoryError
        return allocate(self, role, *shape, **options)

    monkeypatch.setattr(Buffers, "get", stingy)
    torch.testing.assert_close(case[3](), usual)


def test_stored_activations_still_open():
    out, rows = torch.zeros(4, 2), torch.arange(4)
    missing = ActivationFile(Path(__file__).parents[1] / "stored/activations-1.rows").read(rows, out, rows)
    assert missing.tolist() == [False, True, False, True] and out[~missing].tolist() == [[1, 2], [3, 4]]
