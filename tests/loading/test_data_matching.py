"""Audits of data as it comes."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from prototypes import exact_distance, prototype_problem
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import advgeom as ag
from advgeom.core.prepared import Prepared
from advgeom.loading.data_matching import match_data, match_twin, read_for, settle_limits
from advgeom.models.classifier import Classifier
from advgeom.workflows.evaluation import plan

QUICK = {"samples": 12, "attacks": "l2", "rubbish": 0, "effort": 0.5}


def test_a_table_in_its_own_units_has_the_exact_distances(tmp_path, blank_panels):
    model, data = prototype_problem()
    names, columns = ["z", "<b>$x$", "m"], [f"<i>f{i}" for i in range(6)]
    rows = [[names[y], *(x * 50 - 20).tolist()] for x, y in zip(data.x_train, data.y_train, strict=True)]
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["label", *columns], *rows])
    options = QUICK | {"mean": -20, "std": 50, "classes": names, "rubbish": 3, "units": "raw", "bounds": None}
    result = ag.audit(model, tmp_path / "t.csv", out=tmp_path / "out", **options)
    adv, page = result.attacks["l2"], (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert result.accuracy == 1 and result.check.reliable
    exact = 50 * exact_distance(model, (adv.inputs + 20) / 50, adv.labels, 2)
    torch.testing.assert_close(adv.distance, exact, rtol=0.01, atol=0)
    assert "&lt;i&gt;f" in page and "<i>f" not in page and "<b>$x$" not in page


def test_images_outside_the_unit_range_stay_an_error():
    y = torch.zeros(2)
    for x in (torch.randn(2, 3, 4, 4), torch.tensor([[0.0, 255], [3, 4]])):
        with pytest.raises(ag.AdvgeomError, match="outside the bounds"):
            settle_limits(ag.data.load((x, y, x, y)))


def test_loaders_give_the_audit_that_tensors_give(short_side_stages):
    model, data = prototype_problem()
    splits = (data.x_train, data.y_train), (data.x_test, data.y_test)
    loaders = [DataLoader(TensorDataset(*split), 7, shuffle=True) for split in splits]
    ours, theirs = (ag.audit(model, source, **QUICK) for source in (loaders, data))
    assert ours.rows() == theirs.rows()
    torch.testing.assert_close(ours.traces["l2"].distance_original, theirs.traces["l2"].distance_original)


def matched(model, source, **options):
    found = match_data([model], source, **options)
    return found.data, found.models[0], " ".join(found.data.notes)


def test_channels_are_moved_to_the_front_with_a_note():
    x, y = torch.rand(4, 3, 5, 6), torch.arange(4) % 2
    model = nn.Sequential(nn.Conv2d(3, 2, (5, 6)), nn.Flatten())
    data, _, notes = matched(model, (x.permute(0, 2, 3, 1), y) * 2)
    assert torch.equal(data.x_test, x) and torch.equal(data.x_train, x) and "moved to the front" in notes


def colour_model():
    """Its boundary is where the first pixel's channels sum to 1.5."""
    model = nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten())
    model[0].weight.data.zero_()[1, :, 0, 0] = 10
    model[0].bias.data = torch.tensor([0.0, -15])
    return model


def gray_images():
    y = torch.arange(10) % 2
    return (0.2 + 0.6 * y).view(-1, 1, 1, 1).repeat(1, 1, 4, 4), y


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: net.forward, lambda net: lambda x: net(x)])
@pytest.mark.parametrize("shape", [(1, 4, 4), (4, 4), (4, 4, 1)])
def test_gray_is_repeated_inside_the_model(wrap, shape):
    net = colour_model()
    x, y = gray_images()
    data, model, notes = matched(wrap(net), (x.view(-1, *shape), y) * 2)
    assert torch.equal(data.x_test, x) and "inside the model" in notes
    assert torch.equal(model(x), net(x.repeat(1, 3, 1, 1)))


def test_a_surrogate_and_a_twin_get_colour_as_the_model_does():
    net = colour_model()
    x, y = gray_images()
    given = Classifier(lambda images: (images, net(images)), output=1, surrogate=net)
    data, classifier, _ = matched(given, (x, y, x, y))
    assert torch.equal(classifier.predict(x), y)
    for model in (classifier.surrogate, match_twin(net, data)):
        assert torch.equal(model(x).argmax(1), y)
    twin = match_twin(Classifier(given.model, output=1, eot_samples=3), data)
    assert torch.equal(twin.predict(x), y) and twin.eot_samples == 3


def test_a_gray_folder_is_attacked_as_gray_whatever_shape_is_given(tmp_path, short_side_stages):
    for i, (x, y) in enumerate(zip(*gray_images(), strict=True)):
        save(tmp_path / f"{y}/{i}.png", x[0])
    result = ag.audit(colour_model(), tmp_path, shape=(3, 4, 4), layers=["0"], **QUICK)
    distance = result.attacks["l2"].distance  # With three separate channels it would be 0.52.
    torch.testing.assert_close(distance, torch.full_like(distance, 0.3), rtol=0.01, atol=0)


def test_changes_inside_a_prepared_model_are_named():
    model = Prepared(colour_model(), 0, 1, order=(2, 1, 0), shape=(3, 4, 4))
    _, _, notes = matched(model, (torch.rand(4, 1, 8, 8), torch.arange(4) % 2) * 2)
    assert "three channels" in notes and "from (8, 8) to (4, 4)" in notes


def save(file, pixels):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 255).round().byte().numpy()).save(file)


def class_folders(root, names):
    """Pixel i is lit in the images of `names[i]`, so that `lit_pixel` numbers the classes in that order."""
    for index, name in enumerate(names):
        for copy in range(3):
            save(root / name / f"{copy}.png", torch.eye(16)[index].view(4, 4))
    return root


def lit_pixel(outputs):
    return lambda x: x.flatten(1)[:, :outputs]


TWELVE = [str(number) for number in range(12)]


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (TWELVE, "by their own numbers"),
        (sorted(TWELVE), "in text order"),
        ([str(number) for number in range(1, 13)], "in numeric order"),
        (["1", "2", "3"], "in text order"),
        (["c1", "c2", "c10"], "in numeric order"),
        (["c1", "c10", "c2"], "in text order"),
        (["Zebra", "ant"], "in text order"),
        (["ant", "Zebra"], "in text order, ignoring case"),
    ],
)
def test_classes_take_the_order_that_fits_the_model(tmp_path, names, order):
    data, model, notes = matched(lit_pixel(len(names)), class_folders(tmp_path, names))
    assert data.classes == tuple(names) and f"numbered {order}:" in notes
    assert all(
        torch.equal(model(x).argmax(1), y)
        for x, y in [(data.x_test, data.y_test), (data.x_train, data.y_train)]
    )


def test_an_order_that_no_model_shows_is_refused_until_it_is_given(tmp_path):
    def constant(x):
        return 0 * lit_pixel(12)(x)

    folder = class_folders(tmp_path, sorted(TWELVE))
    with pytest.raises(ag.AdvgeomError, match=r"order of the classes .* is ambiguous"):
        matched(constant, folder)
    assert matched(constant, folder, classes=TWELVE)[0].classes == tuple(TWELVE)
    assert match_data([constant, lit_pixel(12)], folder).data.classes == tuple(sorted(TWELVE))


def test_letter_case_divides_classes_only_for_a_model_with_an_output_for_each(tmp_path):
    rows = [f"{i % 3 == 0:d},{i % 3 == 1:d},{i % 3 == 2:d},{['A', 'a', 'b'][i % 3]}" for i in range(12)]
    (tmp_path / "t.csv").write_text("\n".join(["p,q,r,label", *rows]))
    assert matched(lit_pixel(2), tmp_path / "t.csv")[0].classes == ("A", "b")
    data, _, notes = matched(lit_pixel(3), tmp_path / "t.csv")
    assert torch.equal(data.x_train.argmax(1), data.y_train) and "stay apart" in notes


def flat_bytes():
    """Values around 128, of which a tenth have the wrong label."""
    x = torch.tensor([[30, 255], [220, 255]], dtype=torch.uint8).repeat(50, 1)
    y = (torch.arange(100) + (torch.arange(100) < 10)) % 2
    return x, y, x, y


@pytest.mark.parametrize(
    ("logit", "largest", "said"),
    [
        (lambda x: 8 * (x[:, :1] - 0.5), 1, "right on 90% against 50%"),
        (lambda x: (x[:, :1] - 128) / 30, 255, "not divided"),
        (lambda x: 6 * x[:, :1] - 3 * x[:, 1:], 1, "cross-entropy"),
        (lambda x: (6 * x[:, :1] - 3 * x[:, 1:]) / 255, 255, "not divided"),
    ],
)
def test_flat_bytes_are_pixels_only_if_the_model_scores_better(logit, largest, said):
    def model(x):
        return torch.cat([0 * x[:, :1], logit(x)], 1)

    data, _, notes = matched(model, flat_bytes())
    assert float(data.x_test.max()) == float(read_for(model, flat_bytes(), None).x_test.max()) == largest
    assert said in notes and len(data.notes) == 1
    assert settle_limits(data).bounds == ((0, 1) if largest == 1 else None)


def test_a_subset_of_the_classes_is_traced_among_its_own(short_side_stages):
    model, data = prototype_problem(classes=8, per_class=20)
    kept = (data.y_train == 2) | (data.y_train == 5)
    x, y = data.x_train[kept], data.y_train[kept]
    result = ag.audit(model, (x, y, x, y), **QUICK)
    assert result.traces["confident"].traced.all()
    assert torch.equal(result.confident.predicted, 7 - result.confident.labels)
    alone = ag.audit(model, (x[y == 2], y[y == 2]), **QUICK)
    assert alone.attacks["l2"].success.all() and not alone.traces and "one class" in " ".join(alone.notes)


def test_a_large_model_gets_small_side_stages_and_an_estimate(monkeypatch, capsys):
    monkeypatch.setattr(plan, "LARGE_VALUES", 6)
    monkeypatch.setattr("advgeom.workflows.evaluation.costs.WORTH_TELLING", 0)
    result = ag.audit(*prototype_problem(), attacks="l1,l2", samples=4)
    assert (result.check.settings["samples"], len(result.rubbish["uniform"].examples)) == (1, 1)
    assert [len(boundary.examples) for boundary in result.boundaries.values()] == [1]
    assert "expect roughly" in capsys.readouterr().err


@pytest.mark.parametrize("channels", [1, 3])
def test_png_files_still_fool_the_model(tmp_path, channels, monkeypatch, short_side_stages):
    monkeypatch.setattr("advgeom.workflows.Audit.page", lambda result: "")
    model, data = prototype_problem(shape=(channels, 4, 5))
    for parameter in model.parameters():  # Saturated logits would start a long search without gradients.
        parameter /= 8
    data = replace(data, x_test=(data.x_test * 255).round() / 255)
    options = QUICK | {"attacks": "linf,l0", "references": 0, "out": tmp_path}
    result = ag.audit(model, data, png=True, **options)
    rows = list(csv.DictReader((tmp_path / "png/examples.csv").read_text().splitlines()))
    assert len(rows) == 2 * result.attacked.sum() == len(list(tmp_path.rglob("*.png")))
    for row in rows:
        x = torch.tensor(np.atleast_3d(Image.open(tmp_path / "png" / row["file"]))).permute(2, 0, 1) / 255
        assert model(x[None]).argmax() == int(row["predicted"]) != data.y_test[int(row["index"])]
        if row["attack"] == "linf":
            assert float(row["distance"]) == pytest.approx((x - data.x_test[int(row["index"])]).abs().max())
    (mine := tmp_path / "png/mine.png").touch()
    ag.audit(model, data, overwrite=True, **options | {"attacks": "l2"})
    assert list(tmp_path.rglob("*.png")) == [mine]


def test_png_is_refused_where_it_would_change_the_examples(tmp_path):
    for shape, options in (((6,), {}), ((1, 4, 4), {"levels": 16}), ((1, 4, 4), {"bounds": (-1, 1)})):
        with pytest.raises(ag.AdvgeomError, match="PNG files need"):
            ag.audit(*prototype_problem(shape=shape), png=True, out=tmp_path, **options)


def test_neurons_of_a_normalised_model_on_a_data_set():
    model, data = prototype_problem()
    options = {"layer": "head", "planes": 1, "scale": 0.1, "around": 1, "mean": 0, "std": 1}
    result = ag.neurons(model, TensorDataset(data.x_train, data.y_train), **options)
    torch.testing.assert_close(result.preferred, nn.functional.normalize(model.head.weight))
