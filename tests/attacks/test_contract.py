"""What every attack promises about its result."""

import math
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from toys import BOUNDED, METHODS, MINIMAL, OPENINGS, UNBOUNDED, A, Then, name, problem, with_gradient

import advgeom as ag

every_method = pytest.mark.parametrize("method", METHODS, ids=name)


@every_method
@pytest.mark.parametrize("goal", [{}, {"target": "random", "confidence": 0.6}], ids=["any", "targeted"])
def test_results_hold_on_the_returned_tensor(method, goal):
    model, x, y = problem((3, 4, 4))
    adv = ag.attack(model, x, y, method, **goal)
    assert adv.success.all() if method in MINIMAL else adv.success.any()
    assert adv.examples.min() >= 0
    assert adv.examples.max() <= 1
    assert torch.equal(adv.examples[~adv.success], x[~adv.success])
    change = adv.examples - x
    sizes = {f"l{p}": change.flatten(1).norm(p=p, dim=1) for p in (1, 2, math.inf)}
    for norm, size in {**sizes, "l0": change.ne(0).any(1).sum((1, 2)).float()}.items():
        torch.testing.assert_close(adv.distances[norm], size.where(adv.success, math.inf))
    assert (adv.distance[adv.success] <= method.limit).all()
    alone = torch.cat([model(row[None]) for row in adv.examples]).softmax(1)
    assert torch.equal(alone.argmax(1), adv.predicted)
    assert (adv.predicted != y)[adv.success].all()
    if goal:
        assert (adv.predicted == adv.targets)[adv.success].all()
        assert (alone.amax(1) >= 0.6)[adv.success].all()


@every_method
def test_rows_do_not_depend_on_their_batch(method):
    model, x, y = problem(n=5, dtype=torch.float64)
    x[2] *= 50
    y, options = model(x).argmax(1), {"bounds": (0, 50)}
    whole = ag.attack(model, x, y, method, batch_size=7, **options)
    split = ag.attack(model, x, y, method, batch_size=3, **options)
    alone = ag.attack(model, x[3:4], y[3:4], method, batch_size=1, **options)
    torch.testing.assert_close(split.examples, whole.examples, atol=1e-6, rtol=0)
    torch.testing.assert_close(alone.examples, whole.examples[3:4], atol=1e-6, rtol=0)
    assert torch.equal(split.queries, whole.queries)
    assert ag.attack(model, x[:0], y[:0], method).distance.shape == (0,)


@every_method
def test_examples_survive_a_png(method, tmp_path):
    model, x, y = problem((3, 4, 4), n=4)
    adv = ag.attack(model, x, y, method, levels=256)
    assert adv.success.all() if method in UNBOUNDED else adv.success.any()
    assert (adv.distance[adv.success] <= method.limit + 1e-6).all()
    strip = (adv.examples * 255).round().byte().permute(0, 2, 3, 1).flatten(0, 1)
    Image.fromarray(strip.numpy()).save(tmp_path / "strip.png")
    back = (
        torch.from_numpy(np.array(Image.open(tmp_path / "strip.png"))).view(4, 4, 4, 3).permute(0, 3, 1, 2)
        / 255
    )
    assert torch.equal(back, adv.examples)
    assert torch.equal(model(back).argmax(1) != y, adv.success)


def test_a_budget_of_eight_levels_is_used_in_full():
    model, x, y = problem(n=30)
    adv = ag.attack(model, x, y, A.PGD(8 / 255, keep="strongest"), levels=256)
    assert adv.success.any()
    assert ((adv.distance[adv.success] * 255).round() == 8).all()


@every_method
@pytest.mark.filterwarnings("ignore::advgeom.AdvgeomWarning")
def test_a_constant_model_is_never_called_robust_or_fooled(method):
    x, y = torch.rand(2, 6), torch.tensor([0, 1])
    adv = ag.attack(lambda v: torch.tensor([1.0, 0.0]).expand(len(v), 2), x, y, method)
    failed = ag.Status.NOT_FOUND if isinstance(method, A.Square) else ag.Status.NO_GRADIENT
    assert adv.status.tolist() == [failed, ag.Status.ALREADY_MET]
    assert adv.distance.tolist() == [math.inf, 0]
    assert torch.equal(adv.examples, x)
    assert adv.summary()["median_distance"] == math.inf


@pytest.mark.parametrize("kind", [A.PGD, A.APGD, A.Square, A.Standard])
@pytest.mark.parametrize("norm", [2, math.inf])
def test_a_budget_of_zero_changes_nothing(kind, norm):
    model, x, y = problem()
    adv = ag.attack(model, x, y, kind(0, norm=norm, **({} if kind is A.Standard else {"steps": 3})))
    assert not adv.success.any()
    assert torch.equal(adv.examples, x)


def test_a_target_equal_to_the_label_is_already_met():
    model, x, y = problem()
    adv = ag.attack(model, x, y, A.Minimal(2), target=y)
    assert (adv.status == ag.Status.ALREADY_MET).all()
    assert not adv.distance.any()


@pytest.mark.parametrize("method", [*OPENINGS, A.GreedyPixel(), A.Square(0.4, steps=60)], ids=name)
@pytest.mark.parametrize("shape", [(2, 9), (2, 2, 3, 2)])
def test_inputs_need_not_be_images(method, shape):
    model, x, y = problem(shape, n=4)
    x = x.transpose(0, -1).contiguous().transpose(0, -1)
    lower, upper = x.amin(0) - torch.rand(shape), x.amax(0) + torch.rand(shape)
    adv = ag.attack(model, x, y, method, bounds=(lower, upper))
    assert adv.success.any()
    assert ((adv.examples >= lower) & (adv.examples <= upper)).all()
    assert torch.equal(
        adv.distances["l0"][adv.success], (adv.examples != x).flatten(1).sum(1)[adv.success].float()
    )


@pytest.mark.parametrize("method", UNBOUNDED[:-1], ids=name)
def test_no_bounds_and_any_scale(method):
    model, x, y = problem(hidden=0)
    plain = ag.attack(model, x, y, method, bounds=None)
    large = ag.attack(Then(model, before=lambda v: v / 1000), 1000 * x, y, method, bounds=None)
    assert plain.success.all()
    torch.testing.assert_close(
        large.distance, plain.distance * (1000 if method.norm else 1), rtol=0.02, atol=0
    )


@every_method
@pytest.mark.filterwarnings("ignore::advgeom.AdvgeomWarning")
def test_a_nan_gradient_or_logit_spoils_only_its_own_row(method):
    model, x, y = problem(n=4, dtype=torch.float64)
    x[:, 0] = torch.tensor([0.0, 0.5, 1, 1])  # the first feature is held by the bounds below
    y = model(x).argmax(1)
    bounds = torch.zeros(24), torch.ones(24)

    def faulty(v):
        z = model(v) + 0 * (v[:, 1:2] - x[0, 1]).abs().sqrt()
        return z.masked_fill((v - x[1]).norm(dim=1, keepdim=True) < 0.7, math.nan)

    adv, sound = (ag.attack(m, x, y, method, bounds=bounds) for m in (faulty, model))
    assert adv.examples.isfinite().all()
    assert not faulty(adv.examples)[adv.success].isnan().any()
    assert adv.status[1] != ag.Status.ALREADY_MET
    torch.testing.assert_close(adv.distance[2:], sound.distance[2:])


@pytest.mark.parametrize("method", [*OPENINGS, *BOUNDED[:2]], ids=name)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(method, dtype):
    model, x, _ = problem(n=4)
    model.to(dtype)
    for inputs in (x, x.to(dtype)):
        y = model(inputs.to(dtype)).argmax(1)
        adv = ag.attack(model, inputs, y, method)
        assert adv.examples.dtype == inputs.dtype
        assert adv.success.all()
        assert (model(adv.examples.to(dtype)).argmax(1) != y).all()
        assert (adv.distance <= method.limit).all()


def test_queries_count_the_rows_that_the_model_saw():
    model, x, y = problem()
    seen = []
    model.register_forward_hook(lambda module, args, output: seen.append(len(output)))
    adv = ag.attack(model, x, y, A.Minimal(2))
    assert 0 <= sum(seen) - adv.queries.sum() <= 4 * 40  # the tests of the model, on four inputs


def test_a_thousand_classes_cost_no_more_than_ten():
    few, many = (ag.attack(*problem(classes=classes), A.Minimal(2)) for classes in (10, 1000))
    assert many.success.all()
    assert many.queries.sum() < 2 * few.queries.sum()


def test_the_seed_decides_the_random_start():
    model, x, y = problem()
    first, same, other = (ag.attack(model, x, y, A.PGD(0.3), seed=seed).examples for seed in (1, 1, 2))
    assert torch.equal(first, same)
    assert not torch.equal(first, other)


def test_a_missing_gradient_is_called_out_and_still_gives_examples():
    model, x, y = problem()
    with pytest.warns(ag.AdvgeomWarning, match="unreliable"):
        adv = ag.attack(Then(model, with_gradient(0)), x, y, A.Minimal(math.inf))
    assert adv.success.all()
    with warnings.catch_warnings(action="error"):
        ag.attack(model, x, y, A.Minimal(math.inf))


@pytest.mark.parametrize("start", ["uniform", "pixels"])
def test_rubbish_reaches_each_class_in_turn(start):
    model, x, _ = problem((3, 4, 4), n=20)
    model = Then(model, lambda z: 3 * z)
    junk = ag.rubbish(model, like=x, n=8, start=start)
    assert junk.success.all()
    assert junk.labels is None
    assert (model(junk.examples).softmax(1)[range(8), [0, 1, 2, 3] * 2] >= 0.95).all()
    from_data = (junk.inputs[:, None] == x).all(2).any(1)  # whole pixels, each from its own place
    assert from_data.all() if start == "pixels" else not from_data.any()
    free = ag.rubbish(model, like=x, n=8, start=start, targeted=False, bounds=None)
    assert (model(free.examples).softmax(1).amax(1) >= 0.95).all()


def test_levels_leave_untouched_pixels_alone_in_double_precision():
    model, x, y = problem()
    single = ag.attack(model, x, y, A.Minimal(0), levels=256).distance
    assert (
        ag.attack(model.double(), x.double(), y, A.Minimal(0), levels=256).distance.sum() <= single.sum() + 2
    )
    with pytest.warns(ag.AdvgeomWarning, match="not on the 256 levels"):
        ag.attack(model, x * 0.9, y, A.PGD(0.1), levels=256)
