"""Audits of images: masks, file names, training contents, and changes that no norm covers."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from prototypes import prototype_problem
from short_audits import checked, short_audit  # noqa: F401
from torch import nn

import advgeom as ag
from advgeom.workflows.evaluation.masks import read_mask

QUICK = {"samples": 5, "attacks": "linf", "effort": 0.2, "rubbish": 0, "certify": 0}
REGION = np.zeros((4, 6), bool)
REGION[1:3, 2:5] = True


def drawn(colour, ground):
    return Image.fromarray(np.where(REGION[..., None], colour, ground).astype(np.uint8))


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(REGION),
        Image.fromarray(REGION.astype(np.uint8)),
        Image.fromarray(REGION.astype(np.uint16) * 60_000),
        drawn((250, 0, 0), (9, 9, 9)),
        drawn((255, 255, 255), (0, 0, 0)).convert("P"),
        drawn((0, 0, 0, 255), (0, 0, 0, 0)),
        drawn((255, 255, 255, 255), (255, 255, 255, 0)),
    ],
)
def test_a_mask_is_read_however_it_was_drawn(image, tmp_path):
    image.save(tmp_path / "mask.png")
    assert np.array_equal(read_mask(tmp_path / "mask.png", (3, 4, 6), 9)[0, 0], REGION)


@pytest.mark.parametrize("shape", [(3, 4, 6), (4, 6, 3), (24,)])
@pytest.mark.parametrize("saved", [REGION, 255 * REGION[..., None], np.stack([1.0 * REGION] * 9)])
def test_a_mask_fits_the_layout_of_the_inputs(saved, shape, tmp_path):
    np.save(tmp_path / "mask.npy", saved)
    mask = read_mask(tmp_path / "mask.npy", shape, 9).expand(9, *shape)[5]
    gray = mask.view(4, 6) if len(shape) == 1 else mask.all(shape.index(3))
    assert np.array_equal(gray, REGION)


@pytest.mark.parametrize(
    ("saved", "message"),
    [(REGION.T, "has shape"), (0 * REGION, "nothing change"), (REGION / 2, "0 and 1"), ({}, "no array")],
)
def test_a_bad_mask_is_named(saved, message, tmp_path):
    np.save(tmp_path / "mask.npy", saved)
    with pytest.raises(ag.AdvgeomError, match=message):
        read_mask(tmp_path / "mask.npy", (3, 4, 6), 9)


@pytest.mark.usefixtures("checked")
def test_each_input_keeps_its_own_mask_through_attacks_and_proofs(tmp_path):
    model, data = prototype_problem((1, 4, 6), classes=2, per_class=20)
    masks = torch.rand(40, 4, 6) < 0.7
    np.save(tmp_path / "masks.npy", masks)
    options = QUICK | {
        "samples": 14,
        "mask": tmp_path / "masks.npy",
        "rubbish": 2,
        "budget": 0.1,
        "certify": None,
    }
    result = ag.audit(model, data, **options)
    assert not result.attacked.all() and "its own mask" in result.rules.sentences[0]
    own = masks[result.indices][:, None]
    for adv in result.examples.values():
        assert not ((adv.examples != adv.inputs) & ~own[result.attacked]).any()
    slope = (model.head.weight[1] - model.head.weight[0]).abs()
    exact = (model(result.inputs).diff().abs()[:, 0] / (own.flatten(1) * slope).sum(1))[result.attacked]
    torch.testing.assert_close(result.attacks["linf"].distance, exact, rtol=0.01, atol=0)
    radius = result.certificate.radius[result.attacked]
    assert (radius <= exact).all() and (radius > 0.9 * exact).all()


@pytest.fixture
def photos(tmp_path):
    model, data = prototype_problem((1, 4, 6), classes=2, per_class=6)
    for split, x in (("train", data.x_train), ("test", data.x_test)):
        for number, (image, label) in enumerate(zip(x, data.y_train.tolist(), strict=True)):
            file = tmp_path / "photos" / split / str(label) / f"secret {number}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * image[0]).round().byte().numpy()).save(file)
    return model, tmp_path / "photos"


def pixels(file):
    return torch.tensor(np.asarray(Image.open(file)))[None] / 255


def test_files_are_named_and_training_images_are_held_only_on_request(photos, tmp_path):
    model, folder = photos
    options = QUICK | {"references": 10, "k": 2}
    result = ag.audit(model, folder, png=True, out=tmp_path / "out", **options)
    assert all(
        torch.equal(pixels(folder / name), x) for name, x in zip(result.names, result.inputs, strict=True)
    )
    for listing in ("samples.csv", "png/examples.csv"):
        rows = csv.DictReader((tmp_path / "out" / listing).read_text().splitlines())
        assert [row["name"] for row in rows][:5] == result.names
    assert not len(result.neighbours.contents) and not any(len(one.images) for one in result.traces.values())
    for file in ("summary.json", "results.safetensors"):
        assert str(tmp_path).encode() not in (tmp_path / "out" / file).read_bytes()

    shown = ag.audit(model, folder, show_training=True, **QUICK | {"k": 2})
    nearest = shown.neighbours[shown.traces["linf"].neighbours[0, 0, 0]]
    example = shown.attacks["linf"].examples[0]
    assert folder / nearest.name == min(folder.glob("train/*/*"), key=lambda f: (pixels(f) - example).norm())
    assert torch.equal(nearest.content, pixels(folder / nearest.name))


def test_neighbours_are_rows_of_the_whole_training_set():
    model, data = prototype_problem(per_class=10)
    result = ag.audit(model, replace(data, published=True), references=20, k=2, **QUICK)
    rows = result.traces["linf"].neighbours[:, 0, :2]
    distances = (data.x_train[rows] - result.attacks["linf"].examples[:, None]).norm(dim=2)
    assert (distances[:, 0] <= distances[:, 1]).all() and result.neighbours.indices.max() >= 20
    assert torch.equal(result.neighbours[rows[0, 0]].content, data.x_train[rows[0, 0]])


def test_a_shift_that_no_small_perturbation_matches_fails_its_own_gate():
    x = torch.zeros(4, 1, 8, 8)
    y = torch.arange(4) % 2
    x[torch.arange(4), 0, 4, 3 + y] = 1
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2, bias=False).requires_grad_(False))
    model[1].weight.copy_(3 * x[:2].flatten(1))
    spatial = ag.attacks.Spatial(0, 1, shifts=3)
    result = ag.audit(model, (x, y, x, y), spatial=spatial, corruptions=True, references=0, **QUICK)
    summary = result.summary()
    assert summary["spatial"]["accuracy"] == 0 and summary["median_nearest"]["linf"] == pytest.approx(
        0.5, 0.01
    )
    assert result.shortfalls(spatial_accuracy=0.5) == ["spatial_accuracy is 0, below 0.5."]
    assert [row["spatial_shift_right"] for row in result.rows()] == [1, -1, 1, -1]
    assert {row["accuracy"] for row in summary["corruptions"] if row["corruption"] == "contrast"} == {1}


def test_a_rejected_example_does_not_fool_the_model():
    def model(x):  # class 2 declines between 0.4 and 0.6
        return torch.cat([0.5 - x[:, :1], x[:, :1] - 0.5, 0.1 + 0 * x[:, :1]], 1)

    x, y = torch.tensor([[0.2, 0.5], [0.8, 0.5], [0.45, 0.5]]), torch.tensor([0, 1, 0])
    result = ag.audit(model, (x, y, x, y), classes="a,b,unsure", reject="unsure", references=0, **QUICK)
    assert result.distance("linf").tolist() == pytest.approx([0.4, 0.4, 0], abs=0.005)
    assert any("declines to answer for 33.3%" in note for note in result.notes)


@pytest.mark.parametrize("certify", [0, 1])
def test_an_input_without_any_example_fails_the_gates_unless_that_is_proven(certify):
    x, y = torch.tensor([[0.9, 0.5], [0.1, 0.5], [0.55, 0.5]]), torch.tensor([1, 0, 1])
    model = nn.Linear(2, 1).requires_grad_(False)
    model.weight.copy_(torch.tensor([[10, 2]]))
    model.bias.fill_(-6)
    options = QUICK | {"certify": certify, "references": 0, "constraints": ag.Constraints(mask=[0, 1])}
    result = ag.audit(model, (x, y, x, y), **options)
    assert result.distance("linf").tolist() == pytest.approx([torch.inf, torch.inf, 0.25], abs=0.005)
    failures = [reason for reason in result.shortfalls(linf=0.2) if "attacks failed on 2" in reason]
    assert len(failures) == (0 if certify else 2)  # one in the verdict, and one in the threshold


def test_a_surrogate_lends_gradients_to_bare_labels_but_no_confidence():
    model, data = prototype_problem(per_class=10)
    options = QUICK | {"surrogate": model, "rubbish": 2, "attacks": "l1"}
    result = ag.audit(lambda x: model(x).argmax(1), data, **options)
    assert result.attacks["l1"].success.all() and result.access == "gradients"
    assert (result.calibration, result.confident, result.rubbish) == (None, None, {})


def test_scores_without_gradients_also_get_square_and_a_target_is_reached():
    model, data = prototype_problem((1, 4, 6), per_class=10)
    weight, bias = model.head.weight.numpy(), model.head.bias.numpy()

    def scores(x):
        return np.asarray(x).reshape(len(x), -1) @ weight.T + bias

    result = ag.audit(scores, data, **QUICK | {"budget": [0.01, 0.5], "target": 2, "samples": 8})
    adv = result.attacks["linf"]
    assert result.access == "scores" and adv.settings["strengthened"]
    assert (scores(adv.examples).argmax(1) == 2).all() and result.in_target_class.any()
    assert [entry["robust_accuracy"] for entry in result.summary()["budget"]["all"]] == [result.accuracy, 0]
