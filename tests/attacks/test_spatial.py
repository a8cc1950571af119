"""The worst rotation and translation, against SciPy's transformations."""

import math

import pytest
import torch
from matplotlib.figure import Figure
from scipy import ndimage
from simulated_device import simulated
from toys import Then, problem

import advgeom as ag
from advgeom.attacks.spatial import Spatial, Transformed, transform

SMALL = Spatial(20, 2, angles=5, shifts=3)


def moved_by_scipy(image, angle, shift, black=0.0):
    """Turn a (channels, height, width) image anticlockwise and shift it, with one interpolation."""
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    back = torch.tensor([[cos, sin], [-sin, cos]])  # in (row, column)
    centre = (torch.tensor(image.shape[1:]) - 1) / 2
    offset = centre - back @ (centre + torch.as_tensor(shift).flip(0))
    options = {"order": 1, "mode": "grid-constant", "cval": black}
    planes = [ndimage.affine_transform(plane, back, offset.numpy(), **options) for plane in image.numpy()]
    return torch.stack([torch.from_numpy(plane) for plane in planes])


def assert_examples_are_the_stated_transformations(adv, to_image=lambda x: x, black=0.0):
    found = adv[adv.status == ag.Status.FOUND]
    assert len(found)
    for x, example, angle, shift in zip(found.inputs, found.examples, found.angle, found.shift, strict=True):
        assert abs(angle) <= adv.settings["degrees"] and shift.abs().max() <= adv.settings["pixels"]
        assert torch.allclose(to_image(example), moved_by_scipy(to_image(x), angle, shift, black), atol=1e-4)


def test_angles_turn_anticlockwise_and_shifts_go_right_and_down():
    x = torch.rand(1, 2, 7, 7)
    turned = transform(x, torch.tensor([[90.0]]), torch.zeros(1, 2))
    assert torch.allclose(turned, x.rot90(1, (2, 3)), atol=1e-5)
    shifted = transform(x, torch.zeros(1, 1), torch.tensor([[2.0, 1.0]]))
    assert torch.allclose(shifted[..., 1:, 2:], x[..., :-1, :-2], atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "to_image"),
    [((2, 7, 12), lambda x: x), ((12, 7, 3), lambda x: x.movedim(2, 0)), ((7, 12), lambda x: x[None])],
)
def test_examples_are_the_stated_transformations_in_any_layout(shape, to_image):
    model, x, y = problem(shape)
    adv = ag.attack(model, x, y, SMALL)
    assert_examples_are_the_stated_transformations(adv, to_image)
    assert torch.equal(model(adv.examples).argmax(1) != y, adv.success)


def test_the_frame_is_filled_with_the_lower_bound():
    model, x, y = problem((1, 8, 8))
    adv = ag.attack(Then(model, before=lambda v: v / 2 + 0.5), 2 * x - 1, y, SMALL, bounds=(-1, 1))
    assert_examples_are_the_stated_transformations(adv, black=-1.0)


@pytest.mark.parametrize(("angle", "shift"), [(6.25, (0.5, -1.25)), (-16.25, (-1.5, 0.25))])
def test_the_refinement_finds_a_worst_transformation_between_the_points_of_the_grid(angle, shift):
    x = torch.nn.functional.interpolate(torch.rand(1, 1, 4, 5), (16, 20), mode="bilinear")
    worst = moved_by_scipy(x[0], angle, shift)
    adv = ag.attack(lambda v: 0.01 - (v - worst).square().sum((1, 2, 3)), x, [0], SMALL)
    assert adv.angle.tolist() == [angle] and adv.shift.tolist() == [list(shift)]


def test_a_model_that_no_transformation_fools_is_left_unfooled():
    """Brightening would fool it at once, so a search that left the family would succeed."""
    x, y = 0.4 * torch.rand(3, 1, 8, 8), torch.zeros(3, dtype=torch.long)
    adv = ag.attack(lambda v: v.amax((1, 2, 3)) - 0.41, x, y, SMALL)
    assert not adv.success.any() and not adv.failed.any() and adv.accuracy() == 1
    assert torch.equal(adv.examples, x) and adv.angle.isnan().all() and adv.shift.isnan().all()


def test_a_retry_stays_within_the_family():
    """The model's answer moves with the size of its batch, so the judge asks for another attempt."""
    model, x, y = problem((1, 8, 8))
    unsteady = Then(model, lambda z: z + 0.02 * (len(z) % 3) * torch.arange(4))
    adv = ag.attack(unsteady, x, y, SMALL, batch_size=5)
    assert_examples_are_the_stated_transformations(adv)


def test_no_gradient_is_taken_and_every_pass_is_counted():
    model, x, y = problem((1, 8, 8), n=2)
    passes = []

    def through_numpy(images):
        assert not images.requires_grad
        passes.append(len(images))
        return model(images).detach().numpy()

    adv = ag.attack(through_numpy, x, y, SMALL)
    assert adv.success.all() and 2 * 125 < adv.queries.sum() <= sum(passes) < adv.queries.sum() + 100


def test_rows_do_not_depend_on_their_batch_and_limits_of_zero_hold():
    model, x, y = problem((1, 8, 8), dtype=torch.float64)
    whole, alone = ag.attack(model, x, y, SMALL), ag.attack(model, x[2:3], y[2:3], SMALL, batch_size=3)
    assert torch.equal(whole[2].examples, alone.examples) and torch.equal(whole[2].shift, alone.shift)
    assert not ag.attack(model, x, y, Spatial(0, 0)).success.any()
    turned = ag.attack(model, x, y, Spatial(30, 0), levels=256)
    assert turned.success.any() and not turned.shift[turned.success].any()
    assert torch.allclose(turned.examples * 255, (turned.examples * 255).round())


def test_the_result_is_stored_and_is_not_read_as_a_distance(tmp_path):
    model, x, y = problem((1, 8, 8))
    y[0] = (y[0] + 1) % 4
    adv = ag.load(ag.attack(model, x, y, SMALL).save(tmp_path / "adv.safetensors"))
    assert isinstance(adv, Transformed) and adv.angle[0] == 0 and adv.status[0] == ag.Status.ALREADY_MET
    assert adv.rows()[1]["angle"] == adv.angle[1] and not {"distance", "l2"} & set(adv.rows()[1])
    assert "median_distance" not in adv.summary() and adv.summary()["accuracy"] == adv.accuracy()
    axes = Figure().subplots()
    adv.plot(ax=axes)
    assert sum(bar.get_height() for bar in axes.patches) == adv.success.sum() - 1
    for misuse in (lambda: adv.accuracy(0.5), lambda: ag.attacks.strengthen(model, adv)):
        with pytest.raises(ag.AdvgeomError, match="no budget in a norm"):
            misuse()


@pytest.mark.parametrize("shape", [(24,), (2, 24), (1, 4, 4, 4)])
@pytest.mark.parametrize("all_wrong", [False, True])
def test_inputs_that_are_no_images_are_refused(shape, all_wrong):
    model, x, y = problem(shape)
    with pytest.raises(ag.AdvgeomError, match="Spatial needs images"):
        ag.attack(model, x, (y + all_wrong) % 4, SMALL)


@pytest.mark.parametrize("options", [{"degrees": -1}, {"pixels": math.nan}, {"angles": 1}, {"shifts": 2.5}])
def test_bad_options_are_named(options):
    with pytest.raises(ag.AdvgeomError, match=next(iter(options))):
        Spatial(**options)


def test_constraints_are_refused():
    model, x, y = problem((1, 8, 8))
    with pytest.raises(ag.AdvgeomError, match="constraints"):
        ag.attack(model, x, y, SMALL, constraints=ag.Constraints(mask=torch.eye(8) > 0))


def test_inputs_on_a_gpu_give_the_same_transformations():
    model, x, y = problem((1, 8, 8), n=2)
    usual = ag.attack(model, x, y, SMALL)
    with simulated("mps") as gpu:
        device = gpu.device
        moved = ag.attack(model.to(device), x.to(device), y.to(device), SMALL)
        assert moved.angle.tolist() == usual.angle.tolist() and moved.accuracy() == usual.accuracy()
