import copy
import math

import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from simulated_device import simulated
from torch import nn

import advgeom as ag
from advgeom.attacks.result import Adversarial, Status
from advgeom.manifold.grouping import fitting_groups
from advgeom.manifold.measures import MEASURES
from advgeom.manifold.noise import scramble
from advgeom.models.classifier import Classifier, open_classifier
from advgeom.threat import ThreatModel
from advgeom.threat.norms import NORMS, size

K = 6


@pytest.fixture
def case():
    """A conv net in training mode, references that it labels itself, and examples with some wrong labels."""
    model = nn.Sequential(
        *(nn.Conv2d(2, 5, 3), nn.BatchNorm2d(5), nn.ReLU(inplace=True), nn.Dropout(), nn.Flatten()),
        nn.Linear(45, 3),
    ).double()
    x = torch.rand(260, 2, 5, 5).double()
    with torch.no_grad():
        model[-1].bias -= model.eval()(x).mean(0)
        y = model(x).argmax(1)
    labels = (y[240:] + torch.arange(20) % 3) % 3
    return model.train(), (x[:240], y[:240]), x[240:], labels


def run(case, **options):
    model, reference, examples, labels = case
    return ag.trace(model, examples, **{"reference": reference, "labels": labels, "k": K, **options})


def attacked(examples, labels, status=None):
    zeros = torch.zeros(len(examples), dtype=torch.int64)
    return Adversarial(
        inputs=examples.flip(-1),
        examples=examples,
        labels=labels,
        targets=None,
        norm=2,
        predicted=zeros,
        confidence=zeros,
        queries=zeros,
        status=zeros if status is None else status,
    )


def assert_same(a, b, rows=slice(None), columns=slice(None)):
    for name in (*MEASURES, "neighbours"):
        torch.testing.assert_close(getattr(a, name), getattr(b, name)[rows][:, columns], equal_nan=True)


def nearest(point, table, allowed):
    return (table - point).norm(dim=1).where(allowed, math.inf).argsort()[:K]


def hull(point, vertices):
    u = nnls(np.vstack([(vertices - point).T, np.ones(K)]), np.r_[np.zeros(len(point)), 1])[0]
    weights = torch.from_numpy(u / u.sum())
    return float((weights @ vertices - point).norm()), weights


def test_agrees_with_the_method_spelt_out(case):
    model, (x, y), examples, labels = case
    path = run(case, images=None)
    assert path.layers == ["input", "0", "1", "2", "3", "4", "5"]
    assert torch.equal(path.traced, torch.arange(20) % 3 > 0)
    assert path.ratio[~path.traced].isnan().all() and path.distance_original[~path.traced].isnan().all()
    assert sorted(path.image_rows.tolist()) == path.traced.nonzero()[:, 0].tolist()
    model.eval().requires_grad_(False)
    inputs = x.flatten(1)
    for column in range(7):
        table, points = (model[:column](t).flatten(1) for t in (x, examples))
        for row, images in zip(path.image_rows, path.images, strict=True):
            original, predicted = y == labels[row], y == model(examples[row, None]).argmax()
            around = nearest(points[row], table, y >= 0)
            assert torch.equal(path.neighbours[row, column], around)
            distance, weights = hull(points[row], table[around])
            image = weights @ inputs[around]
            expected = {
                "ratio": original[nearest(points[row], table, original | predicted)].double().mean(),
                "share_predicted": predicted[around].double().mean(),
                "distance_hull": distance,
            }
            if distance > 1e-9:  # inside a hull the weights are not unique
                torch.testing.assert_close(images[column].flatten(), image)
            image = images[column].flatten()
            for name, members in (("distance_original", original), ("distance_predicted", predicted)):
                expected[name] = hull(image, inputs[nearest(image, inputs, members)])[0]
            for name, value in expected.items():
                assert getattr(path, name)[row, column] == pytest.approx(float(value), abs=1e-7)


@pytest.mark.parametrize(
    "options",
    [{"memory": 8_400}, {"memory": 30_000}, {"memory": 110_000}, {"batch_size": 1}, {"batch_size": 7}],
)
def test_memory_and_batch_size_change_nothing(case, options):
    assert_same(run(case, **options), run(case))


def test_layers_and_rows_do_not_depend_on_each_other(case):
    model, reference, examples, labels = case
    whole = run(case)
    part = run((model, reference, examples[1:2], labels[1:2]), layers=["4", "0"])
    assert part.layers == ["0", "4"]
    assert_same(part, whole, slice(1, 2), [1, 5])
    for rows in (0, 1):  # no inputs; none misclassified
        empty = run((model, reference, examples[:rows], labels[:rows]), clean=examples[:rows])
        assert empty.ratio.shape == (rows, 7) and empty.summary()["traced"] == 0
        assert empty.curve().mean.isnan().all() and empty.images.shape == (0, 7, 2, 5, 5)


def test_sets_share_passes_and_match_single_runs(case):
    model, reference, examples, labels = case
    failed = torch.arange(20) % 2 * Status.NOT_FOUND
    sets = {"a": attacked(examples, labels), "junk": attacked(examples.flip(0), None, failed)}
    seen = []
    model[0].register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    paths = ag.trace(model, sets, reference=reference, k=K, controls=None)
    together = sum(seen)
    for name, adv in sets.items():
        assert_same(paths[name], ag.trace(model, adv, reference=reference, k=K))
    assert sum(seen) - together > together + 240
    junk = paths["junk"]
    assert torch.equal(junk.traced, failed == 0) and not junk.controls and not junk.pairs()
    assert junk.ratio.isnan().all() and junk.distance_original.isnan().all()
    bare = ag.trace(model, examples.flip(0)[::2], rubbish=True, reference=reference, k=K)
    assert bare.distance_predicted.isfinite().all()
    assert_same(bare, junk, slice(None, None, 2))


@pytest.mark.parametrize("memory", [None, 30_000])
def test_hulls_for_some_rows_leave_the_neighbours_of_all(case, memory):
    options = {"clean": case[2].flip(0), "controls": 8, "memory": memory}
    whole, part = run(case, **options), run(case, hulls=4, **options)
    projected = part.distance_hull[:, 0].isfinite()
    assert projected.sum() == 4 and sorted(part.image_rows.tolist()) == projected.nonzero()[:, 0].tolist()
    for a, b in zip(*((path, *path.controls.values()) for path in (part, whole)), strict=True):
        assert_same(a[projected], b[projected])
        assert torch.equal(a.neighbours, b.neighbours) and torch.equal(a.crossing, b.crossing)
        assert a.distance_original[~projected].isnan().all() and a.curve("distance_hull").examples == 4
    torch.testing.assert_close(part.curve("distance_hull").mean, whole.distance_hull[projected].mean(0))
    assert run(case, hulls=0, **options).distance_predicted.isnan().all()


def test_controls(case):
    path = run(case, clean=case[2], controls=5)
    assert set(path.controls) == {"clean", "noise"} and not run(case).controls
    for control in path.controls.values():  # with no perturbation, both equal the examples
        assert control.traced.sum() == 5 and (control.traced <= path.traced).all()
        assert torch.equal(control.ratio[control.traced], path.ratio[control.traced])
    moved = run(case, clean=case[2].flip(0), controls=None)
    distances = [t.distance_hull[path.traced] for t in (moved, *moved.controls.values())]
    assert (distances[0] != distances[1])[:, 0].all() and (distances[1] != distances[2])[:, 0].all()


@pytest.mark.parametrize("controls", [None, 10])
def test_a_crossing_counts_only_against_the_clean_control(controls):
    """Feature 0 holds the class. Feature 1 dominates the input, where it misleads for the first 12 rows."""
    model = nn.Sequential(nn.Linear(2, 1, bias=False))
    model[0].weight.data = torch.tensor([[1.0, 0]])
    y = torch.arange(40) % 2
    x = (2 * y[:, None] - 1) * torch.tensor([1, 100]) + 0.1 * torch.randn(40, 2)
    clean = torch.tensor([[-1.0, 100]] * 12 + [[-1, -100]] * 6 + [[1, 100]] * 2)  # the last two are wrong
    examples = clean.index_fill(1, torch.tensor(0), 1)
    options = {"labels": torch.zeros(20).long(), "reference": (x, y), "k": 5}
    path = ag.trace(model, examples, clean=clean, controls=controls, **options)
    assert path.ratio[:, 0].tolist() == [0] * 12 + [1] * 6 + [0] * 2
    assert path.crossing.tolist() == [1] * 18 + [-1] * 2
    assert path.crossed().tolist() == [0, 0.9] and path.summary()["crossing_layer"] == "0"
    assert [int(path[row].crossing) for row in range(20)] == path.crossing.tolist()

    examples[12:18, 1] = 100  # now the attack itself takes these across at the input
    options["labels"] = torch.zeros(6).long()
    moved = ag.trace(model, examples[12:18], clean=clean[12:18], controls=2, **options)
    assert moved.crossing.tolist() == [0] * 6


@pytest.mark.parametrize("index", [4, -1, slice(3, 9), [7, 1, 1], [], torch.arange(20) % 2 == 0])
def test_indexing_selects_inputs_with_their_images_and_controls(case, index):
    path = run(case, clean=case[2].flip(0), images=None, controls=5)
    rows, part = torch.arange(20)[index].view(-1), path[index]
    assert_same(part, path, rows)
    assert_same(part.controls["noise"], path.controls["noise"], rows)
    assert torch.equal(part.crossing, path.crossing[rows]) and len(part.images) == part.traced.sum()
    for row, image in zip(part.image_rows, part.images, strict=True):
        assert torch.equal(image, path.images[path.image_rows == rows[row]][0])


def test_a_classifier_is_accepted_and_its_returned_output_decides(case):
    class Rejecting(nn.Sequential):
        def forward(self, x):
            return {"scores": super().forward(x).softmax(1) * torch.tensor([1, 1, 0]), "other": x}

    model, reference, examples, labels = case
    classifier = Classifier(Rejecting(*model), output="scores")
    path = run((classifier, reference, examples, labels))
    assert torch.equal(path.predicted, classifier.predict(examples)) and path.predicted.max() == 1
    with open_classifier(classifier, examples) as opened:
        assert_same(run((opened, reference, examples, labels)), path)


def test_the_model_takes_over_where_its_optimised_copy_raises(case):
    class Flatten(nn.Module):
        def forward(self, x):  # only a large batch is viewed, which fails with the channels last
            return x.view(len(x), -1) if len(x) > 4 else x.flatten(1)

    model, (x, y), examples, labels = case
    single = model.float(), (x.float(), y), examples.float(), labels
    expected = run(single)
    model[4] = Flatten()
    torch.testing.assert_close(run(single).ratio, expected.ratio, equal_nan=True)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_model_and_data_may_be_on_a_gpu(case, device):
    model, (x, y), examples, labels = case
    model, x, examples = model.float(), x.float(), examples.float()
    options = {"memory": 10_000, "layers": ["input", "2"]}
    expected = run((model, (x, y), examples, labels), clean=examples.flip(0), **options)
    with simulated(device):
        model, x, y, examples, labels = (part.to(device) for part in (model, x, y, examples, labels))
        path = run((model, (x, y), examples, labels), clean=examples.flip(0), **options)
        distances, indices = ag.manifold.neighbours(examples, x.cpu().double(), 3)
        assert distances.device == ag.manifold.project(examples, x[indices])[1].device == x.device
        assert path[labels > 0].crossing.is_cpu
    assert_same(path, expected)


@pytest.mark.parametrize("channel_axis", [1, 3])
def test_noise_keeps_all_norms_and_the_range(channel_axis):
    clean = (torch.rand(9, 3, 6, 6) < 0.3).double()
    examples = (clean - 0.9 * torch.rand_like(clean) * (torch.rand(9, 1, 6, 6) < 0.4)).abs()
    laid_out = clean.movedim(1, channel_axis), examples.movedim(1, channel_axis)
    threat = ThreatModel.of(laid_out[0], bounds=None)
    noisy = scramble(*laid_out, threat, torch.Generator().manual_seed(0)).movedim(channel_axis, 1)
    assert noisy.min() >= 0 and noisy.max() <= 1 and not torch.equal(noisy != clean, examples != clean)
    for norm in NORMS.values():
        torch.testing.assert_close(*(size((x - clean).flatten(1), norm, 3) for x in (noisy, examples)))


def test_nothing_of_the_users_changes(case):
    model, (x, _), examples, _ = case
    model[1].eval()
    before = copy.deepcopy((model.state_dict(), x, examples, torch.get_rng_state()))
    strides = [p.stride() for p in model.parameters()]
    with torch.inference_mode():
        path = run(case, clean=examples.flip(0))
    torch.testing.assert_close(
        (model.state_dict(), x, examples, torch.get_rng_state()), before, rtol=0, atol=0
    )
    assert [m.training for m in model] == [True, False, True, True, True, True]
    assert strides == [p.stride() for p in model.parameters()]
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    model.eval()
    assert_same(path.controls["noise"], run(case, clean=examples.flip(0)).controls["noise"])


def test_a_model_that_flattens_by_view_writes_to_its_input_and_returns_a_dict(case):
    class Awkward(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.features, self.head = inner[:3], inner[-1]

        def forward(self, x):
            logits = self.head(self.features(x).view(len(x), -1))
            x.zero_()
            return {"logits": logits.softmax(1)}

    assert_same(run((Awkward(case[0]), *case[1:])), run(case), columns=[0, 1, 2, 3, 6])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(24,), (2, 12), (1, 2, 3, 4)])
def test_any_shape_and_precision(dtype, shape):
    model = nn.Sequential(nn.Flatten(), nn.Linear(24, 1, bias=False)).to(dtype)
    x = torch.randn(*reversed(shape), 200).permute(*range(len(shape), -1, -1))
    y = (model(x.to(dtype))[:, 0] > 0).long()
    path = ag.trace(model, x[:9], labels=1 - y[:9], reference=(x, y), k=1)
    assert path.traced.all() and not path.ratio[:, :2].any() and not path.distance_predicted[:, :2].any()
    assert torch.equal(path.images[:, 0], x[path.image_rows])


def test_saves_and_loads(case, tmp_path):
    path = run(case, clean=case[2].flip(0))
    loaded = ag.load(path.save(tmp_path / "trace.safetensors"))
    assert_same(loaded.controls["noise"], path.controls["noise"])
    assert loaded.summary() == path.summary() and len(loaded.rows()) == 20 * 7


def test_groups_are_the_longest_runs_that_fit():
    indices = torch.rand(60, 20).argsort(1)[:, :15] + 20 * (torch.arange(60) // 20)[:, None]
    assert [group.tolist() for group in fitting_groups(indices, 45)] == torch.arange(60).view(3, 20).tolist()


def test_bad_input_is_refused(case):
    model, (x, y), examples, labels = case
    for options, message in [
        ({"k": 200}, r"class \d has only \d+ references"),
        ({"k": 241}, "only 240 references"),
        ({"k": None}, "whole number"),
        ({"reference": (x[y > 0], y[y > 0])}, "class 0 has only 0"),
        ({"reference": x}, "must be a pair"),
        ({"reference": (x, y + 1)}, "classes 0 to 2"),
        ({"reference": ((x * 255).byte(), y)}, "floating point"),
        ({"labels": None}, "rubbish=True"),
        ({"labels": labels[1:]}, "one class index per input"),
        ({"clean": examples[1:]}, "one for each"),
        ({"clean": examples[:, :1]}, "as the model takes them"),
        ({"layers": ["inptu"]}, "Did you mean 'input'"),
        ({"memory": 1000}, "need memory=8400"),
        ({"controls": -1}, "at least 0"),
    ]:
        with pytest.raises(ag.AdvgeomError, match=message):
            run(case, **options)
    with pytest.raises(ag.AdvgeomError, match="holds its labels"):
        run((model, (x, y), attacked(examples, labels), labels))
    with pytest.warns(ag.AdvgeomWarning, match="near chance"):
        run(case, reference=(x, y.roll(1)))
    x[101] = 1e308
    model[0].weight.data *= 1e3
    with pytest.raises(ag.AdvgeomError, match="Layer '0' has NaN or infinite"):
        run(case, layers="0", k=1)
    assert model.training and not model[0]._forward_hooks


def test_neighbours_index_the_references_as_they_were_passed():
    x = torch.randint(0, 3, (60, 2)).float()  # many ties
    y = (x[:, 1] > x[:, 0]).long()
    clean, examples = torch.tensor([[2.0, 0], [0, 2]]), torch.tensor([[1.0, 2], [0, 2]])
    shuffled = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 7, shuffle=True)
    model = nn.Sequential(nn.Identity())
    path = ag.trace(model, examples, labels=[0, 1], clean=clean, reference=shuffled, k=12, neighbours=9)
    for traced, point in ((path, examples[0]), (path.controls["clean"], clean[0])):
        expected = (x - point).square().sum(1).argsort(stable=True)[:9]
        assert torch.equal(traced.neighbours[0, 0], expected) and (traced.neighbours[1] == -1).all()
    moved = path.renumbered(torch.arange(60) + 100)
    assert torch.equal(moved.controls["clean"][0].neighbours, path.controls["clean"].neighbours[:1] + 100)
    assert (moved.neighbours[1] == -1).all()
