"""References that stay on disk, come in blocks, or were computed before."""

from pathlib import Path

import pytest
import torch
from simulated_device import simulated
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import advgeom as ag
from advgeom.core.rows import Rows
from advgeom.manifold import activations, memory_plan, neighbour_lists, reference
from advgeom.manifold.activation_cache import ActivationFile
from advgeom.manifold.buffers import Buffers
from advgeom.manifold.measures import MEASURES
from advgeom.manifold.neighbour_lists import Lists
from advgeom.manifold.neighbour_search import new_search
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
        return [path.images, path.neighbours, *(getattr(path, name) for name in MEASURES)]

    return model, x[:600], y[:600], trace


def test_blocks_merge_into_the_exact_neighbours_whoever_searched_them():
    points, labels = torch.randint(3, (400, 4)).float(), torch.arange(400) % 3  # many ties
    queries, pairs = points[:30], torch.tensor([[0, 2]]).expand(30, 2)
    whole, *workers = (new_search(queries, 7, 400, Buffers(), pairs) for _ in range(3))
    whole.add(points, labels)
    shares = []
    for worker, rows in zip((0, 1, 0, 1), torch.randperm(400).chunk(4), strict=True):
        workers[worker].add(points[rows], labels[rows], rows)
        shares.append(workers[worker].among(rows)[0])
    torch.testing.assert_close(Lists.joined(shares).nearest(7), whole.finish(), rtol=0, atol=0)


@pytest.fixture
def passes(monkeypatch):
    """The number of references that the model ran on, in each of its passes."""
    counts, run = [], activations.Activations._run

    def counting(self, x, span, layers, store):
        if store.__name__ == "store_and_write" and any(layer.name != "input" for layer in layers):
            counts.append(span.stop - span.start)
        run(self, x, span, layers, store)

    monkeypatch.setattr(activations.Activations, "_run", counting)
    return counts


def test_all_layers_share_one_pass_over_references_that_do_not_fit(case, passes):
    usual = case[3]()
    passes.clear()
    streamed = case[3](memory=100_000, hulls=0)
    assert sum(passes) == 600 and torch.equal(streamed[1], usual[1])
    torch.testing.assert_close(case[3](memory=100_000), usual)
    assert sum(passes) <= 2 * 600 + 2 * 10 * 5  # At most each hull's vertices run again, for two layers.


@pytest.mark.parametrize("risk, searches", [(neighbour_lists.GUESS_RISK, 1), (0.5, 2), (1, 2)])
def test_a_wrong_guess_costs_a_second_search_and_no_neighbour(case, passes, risk, searches, monkeypatch):
    usual = case[3](k=40, hulls=0)
    passes.clear()
    monkeypatch.setattr(neighbour_lists, "GUESS_RISK", risk)
    torch.testing.assert_close(case[3](k=40, hulls=0, memory=100_000), usual, equal_nan=True)
    assert sum(passes) == 600 * searches


@pytest.mark.parametrize("memory", [None, 50_000])
def test_no_activation_leaves_a_gpu_for_the_search(case, memory, monkeypatch):
    model, x, y, _ = case
    model, x = model.float(), x.float()
    options = {"labels": 1 - y[:10], "reference": (x, y), "k": 40, "hulls": 0, "memory": memory}
    expected = ag.trace(model, x[:10] + 0.01, **options)
    monkeypatch.setattr(neighbour_lists, "GUESS_GROWTH", 3)
    with simulated("cuda") as device:
        fetched, move = [], device.move

        def counting(name, tensor, *arguments):
            moved = move(name, tensor, *arguments)
            if device.holds(tensor) and not device.holds(moved) and tensor.dtype == torch.float32:
                fetched.append(tensor.numel())
            return moved

        monkeypatch.setattr(device, "move", counting)
        path = ag.trace(model.cuda(), x[:10] + 0.01, **options)
    assert torch.equal(path.neighbours, expected.neighbours)
    assert sum(fetched) < 600 * 2  # Some logits are judged, but not even the narrowest layer is fetched.


def test_references_on_disk_are_read_a_few_at_a_time(case, monkeypatch):
    _, x, y, trace = case
    usual, reads = trace(), []
    monkeypatch.setattr(reference, "HELD_BYTES", 4 * 12 * 20)
    lazy = Rows(lambda rows: reads.append(len(rows)) or x[rows], torch.arange(600), x[:0])
    torch.testing.assert_close(trace(reference=(lazy, y), memory=40_000), usual)
    assert reads[:2] == [32, 200] and max(reads[2:]) <= 20  # after samples for the model and its accuracy
    torch.testing.assert_close(trace(reference=DataLoader(TensorDataset(x, y), 50, shuffle=True)), usual)


@pytest.mark.parametrize("memory", [None, 40_000])
def test_costly_activations_serve_other_examples_but_no_other_model_or_data(
    case, passes, memory, tmp_path, monkeypatch
):
    model, x, _, trace = case
    monkeypatch.setenv("ADVGEOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ADVGEOM_CACHE_GB", "1")
    monkeypatch.setattr(activations, "COSTLY_PASS", 0)
    monkeypatch.setattr(activations, "COSTLY_VALUE", 2)

    def references_computed(start):
        expected = trace(slice(start, 620), memory=memory)
        passes.clear()
        with ag.resumable(tmp_path / "out"):
            torch.testing.assert_close(trace(slice(start, 620), memory=memory), expected)
        return sum(passes)

    assert references_computed(610) >= 600 and references_computed(611) == 0
    with next(tmp_path.glob("cache/*/*.rows")).open("r+b") as file:
        file.write(b"damage")
    assert 0 < references_computed(612) <= 16  # the damaged row's batch
    x[300, 0] += 1e-9
    assert references_computed(612) >= 600
    model[0].bias[0] += 1e-9
    assert references_computed(612) >= 600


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
    usual, allocate = case[3](), memory_plan.allocate

    def stingy(size, *options):
        if size > 9000:
            raise MemoryError
        return allocate(size, *options)

    monkeypatch.setattr(memory_plan, "allocate", stingy)
    torch.testing.assert_close(case[3](), usual)


def test_stored_activations_still_open():
    file = ActivationFile(Path(__file__).parents[1] / "stored/activations-1.rows", 2, torch.float32)
    assert file.read(torch.tensor([0, 2])).tolist() == [[1, 2], [3, 4]]
    assert file.read(torch.tensor([0, 1])) is None and file.read(torch.tensor([3])) is None
