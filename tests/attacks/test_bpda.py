"""Automatic BPDA against straight-through gradients that are written by hand."""

import copy
import gc
import io
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import median_filter
from torch import nn
from torch.nn import functional

from advgeom.attacks.bpda import run_with_bpda
from advgeom.models.outputs import OutputReader
from advgeom.sparse.layers import LCA

ROUNDING = "rounding"
THRESHOLD = "a threshold"
CAST = "an integer cast"
NUMPY = "NumPy or Pillow"
LEVELS = torch.linspace(0, 1, 9)
ROWS = torch.tensor([True, False, True, False])
FLAGS = ROWS[:, None, None, None]


@pytest.fixture
def x():
    """Smooth images that each span [0, 1], so that a threshold's slope is 1."""
    images = functional.interpolate(torch.rand(4, 3, 4, 4), size=12, mode="bilinear")
    images = images - images.amin((1, 2, 3), keepdim=True)
    return images / images.amax((1, 2, 3), keepdim=True)


@pytest.fixture
def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(100, 5))


def gradient(output, leaf):
    weights = torch.linspace(-1, 2, output.numel()).view(output.shape)
    return torch.autograd.grad((output * weights).sum(), leaf)[0]


def check(model, reference, x, cuts):
    """The values are those of a plain call, and the gradient is that of the reference."""
    leaf = x.clone().requires_grad_()
    torch.manual_seed(1)
    output, bridged = run_with_bpda(model, leaf.clone())
    next_draw = torch.rand(1)
    torch.manual_seed(1)
    assert torch.equal(output, model(x.clone()))
    assert torch.rand(1) == next_draw
    assert bridged == cuts
    torch.manual_seed(1)
    expected = gradient(reference(leaf.clone()), leaf)
    assert expected.any()
    torch.testing.assert_close(gradient(output, leaf), expected, rtol=1e-3, atol=1e-5)


def straight_through(step, slope=1):
    return lambda x: step(x.detach().clone()) + slope * (x - x.detach())


def jpeg(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=75)
    return np.array(Image.open(file))


def jpeg_each(x):
    images = [jpeg((image * 255).byte().permute(1, 2, 0).numpy()) for image in x]
    return torch.stack([torch.from_numpy(image).permute(2, 0, 1) for image in images]) / 255


def jpeg_batch(x):
    pixels = (x.detach().cpu().numpy().transpose(0, 2, 3, 1) * 255).astype(np.uint8)
    return torch.stack([torch.tensor(jpeg(image) / 255).float() for image in pixels]).permute(0, 3, 1, 2)


def jpeg_stacked(x):
    images = [jpeg(np.uint8(image.numpy().transpose(1, 2, 0) * 255)) for image in x]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).float().div(255)


def median(x):
    return torch.from_numpy(median_filter(x.numpy(), (1, 1, 3, 3)))


def binarise_in_place(x):
    x[x > 0.5] = 1
    x[x <= 0.5] = 0
    return x


def binarise_into_zeros(x):
    result = torch.zeros_like(x)
    result[x > 0.5] = 1
    return result


def integer_operators(x):
    pixels = (x * 255).int()
    pixels >>= 2
    pixels //= 2
    pixels[:, 0] += 1
    pixels *= 8
    return pixels.float() / 255


def integer_buffer(x):
    pixels = torch.zeros(x.shape, dtype=torch.uint8)
    for row, image in enumerate(x):
        pixels[row] = image * 255
    return pixels / 255


def purify_some_rows(x):
    x[ROWS] = median(x[ROWS])
    return x


def round_a_view(x):
    x[:2].mul_(8).round_().div_(8)
    return x


@torch.no_grad()
def overwrite_each(x):
    for row, image in enumerate(x):
        x[row] = median(image[None])[0]
    return x


def one_hot_thermometer(x):
    code = functional.one_hot((x * 7 + 1).long(), 10).cumsum(-1)
    return -code.float().sum(-1) / 7


def descend(x):
    z = x.detach().clone().requires_grad_()
    for _ in range(2):
        z.diff().square().sum().backward()
        with torch.no_grad():
            z -= 0.01 * z.grad
    return z.detach()


STEPS = {
    "round": (lambda x: torch.round(x * 8) / 8, {ROUNDING}),
    "decimals": (lambda x: x.round(decimals=1), {ROUNDING}),
    "floor in place": (lambda x: x.mul_(8).floor_().div_(8), {ROUNDING}),
    "after a relu": (lambda x: (x + 1).relu().round_() - 1, {ROUNDING}),
    "a view": (round_a_view, {ROUNDING}),
    "floor division": (lambda x: x // 0.125 / 8, {ROUNDING}),
    "rounding mode": (lambda x: torch.div(x, 0.125, rounding_mode="trunc") / 8, {ROUNDING}),
    "remainder": (lambda x: x - x % 0.125, {ROUNDING}),
    "bucketize": (lambda x: LEVELS[torch.bucketize(x, LEVELS)], {ROUNDING}),
    "noise": (lambda x: (8 * x + torch.rand_like(x)).floor() / 8, {ROUNDING}),
    "fake": (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255), {ROUNDING}),
    "quantize": (lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.quint8).dequantize(), {ROUNDING}),
    "rounded rows": (lambda x: torch.where(FLAGS, x.round(), x), {ROUNDING}),
    "if": (
        lambda x: torch.stack([a.round() if a[0, 0, 0] > x[0, 0, 0, 0] - 1e-3 else a for a in x]),
        {ROUNDING},
    ),
    "compare": (lambda x: (x > 0.5).float(), {THRESHOLD}),
    "compare in place": (lambda x: x.ge_(0.5), {THRESHOLD}),
    "negated": (lambda x: ~(x < 0.5) * 1.0, {THRESHOLD}),
    "sign": (lambda x: (x - 0.5).sign() / 2, {THRESHOLD}),
    "heaviside": (lambda x: torch.heaviside(x - 0.5, torch.zeros(1)), {THRESHOLD}),
    "where": (lambda x: torch.where(x < 0.5, 0.0, 1.0), {THRESHOLD}),
    "assign": (binarise_in_place, {THRESHOLD}),
    "assign to zeros": (binarise_into_zeros, {THRESHOLD}),
    "masked_fill": (lambda x: x.masked_fill(x < 0.5, 0), {THRESHOLD}),
    "hard threshold": (lambda x: x * (x > 0.5), {THRESHOLD}),
    "nn.Threshold": (nn.Threshold(0.5, 0), {THRESHOLD}),
    "as_tensor": (lambda x: torch.as_tensor(x * 8, dtype=torch.long) / 8, {CAST}),
    "uint8": (lambda x: (x * 255).to(torch.uint8).float() / 255, {CAST}),
    "shifts": (lambda x: ((x * 255).byte().flatten(1) >> 4 << 4).view_as(x) / 255, {CAST}),
    "bit mask": (lambda x: ((x * 255).long() & 0xF0).type_as(x) / 255, {CAST}),
    "operators": (integer_operators, {CAST, ROUNDING}),
    "buffer": (integer_buffer, {CAST}),
    "detach": (lambda x: x.detach(), {"detach"}),
    "data": (lambda x: x.data, {"detach"}),
    "tensor": (torch.tensor, {"detach"}),
    "deepcopy": (lambda x: copy.deepcopy(x.detach()), {"detach"}),
    "detached rows": (lambda x: torch.where(FLAGS, x.detach(), x), {"detach"}),
    "own estimator": (lambda x: x + (x.round() - x).detach(), {"detach", ROUNDING}),
    "descent": (descend, {"detach"}),
    "no_grad": (torch.no_grad()(lambda x: x.round()), {"no_grad", ROUNDING}),
    "asarray": (lambda x: torch.as_tensor(np.round(np.asarray(x) * 8) / 8), {NUMPY}),
    "ufunc": (lambda x: np.floor(x * 8) / 8, {NUMPY}),
    "tolist": (lambda x: torch.tensor(x.tolist()), {NUMPY}),
    "legacy constructor": (lambda x: torch.FloatTensor(x.numpy().round(1).astype(float)), {NUMPY}),
    "median": (median, {NUMPY}),
    "median rows": (purify_some_rows, {NUMPY}),
    "overwrite each": (overwrite_each, {"no_grad", NUMPY}),
    "one-hot": (one_hot_thermometer, {CAST}),
    "out": (lambda x: torch.round(x, out=torch.empty_like(x)), {ROUNDING}),
    "jpeg each": (jpeg_each, {CAST, NUMPY}),
    "jpeg batch": (jpeg_batch, {"detach", NUMPY}),
    "jpeg stacked": (jpeg_stacked, {NUMPY}),
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", STEPS)
def test_an_input_transformation_gets_the_identity(name, x, network):
    step, cuts = STEPS[name]
    check(lambda x: network(step(x)), lambda x: network(straight_through(step)(x)), x, cuts)


@pytest.mark.parametrize("step", [jpeg_each, jpeg_batch, jpeg_stacked])
def test_nearly_equal_rows_keep_their_own_gradients(step, x):
    cuts = next(cuts for known, cuts in STEPS.values() if known is step)
    check(step, straight_through(step), x[:1] * (1 - 1e-3 * torch.rand_like(x)), cuts)


def test_a_trip_keeps_its_scale(x):
    check(lambda x: torch.from_numpy((x.numpy() - 0.5) * 4), lambda x: 4 * x, x, {NUMPY})


def test_each_level_of_a_thermometer_code_has_the_same_slope(x):
    def model(x):
        return (x[..., None] > LEVELS).float()

    check(model, lambda x: x[..., None].expand(*x.shape, 9) / 2, x, {THRESHOLD})


@pytest.mark.parametrize("step", [lambda h: (h * 4).round() / 4, lambda h: (h * 4).long() / 4])
def test_cuts_in_the_middle_and_at_the_end(step, x, network):
    def around(step):
        return lambda x: step(network[2:](step(network[:2](x))))

    cuts = run_with_bpda(step, x.clone().requires_grad_()).bridged
    assert len(cuts) == 1
    check(around(step), around(straight_through(step)), x, cuts)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_whole_pass_without_gradients_may_write_in_place(context, x, network):
    model = context()(lambda x: network(x).sigmoid().mul_(2))
    check(model, lambda x: network(x).sigmoid() * 2, x, {"no_grad"})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_opaque_layers_get_a_gradient_after_a_cut_and_under_no_grad(x, network):
    for layer in LCA(432, 16, steps=5), torch.jit.trace(network, x):
        check(torch.no_grad()(layer.forward), layer, x, {"no_grad"})
        check(lambda x, layer=layer: layer(x.detach()), layer, x, {"detach"})


def stable_softmax(h):
    powers = (h - h.amax(-1, keepdim=True).detach()).exp()
    return powers / powers.sum(-1, keepdim=True)


def logging(h):
    assert ((h >= -9) & (h <= 9)).all()
    with torch.no_grad():
        h.round().mean().item()
    h.detach().numpy().mean()
    return h + torch.from_numpy(np.random.default_rng(0).random(h.shape, np.float32))


def transformer():
    layer = nn.TransformerEncoderLayer(12, 2, 16, batch_first=True)
    positions = nn.Embedding(37, 12)

    def model(x):
        tokens = x.flatten(1, 2)
        present = tokens.abs().sum(-1) > 0
        return layer(tokens + positions(present.long().cumsum(1)), src_key_padding_mask=~present)

    return model


def rounded_weights():
    weight = nn.Parameter(3 * torch.randn(12, 12))
    return lambda x: x @ weight.round() + weight.detach().sum()


ORDINARY = {
    "gate": lambda: lambda h: h * (h > 0),
    "float gates": lambda: lambda h: h * (h > 0).float() + 0.1 * h * (1 - (h > 0).to(h)),
    "leaky": lambda: lambda h: torch.where(h > 0, h, 0.1 * h),
    "relu": lambda: lambda h: torch.where(h > 0, h, torch.zeros_like(h)).masked_fill(h > 0.2, 0.2),
    "shrink": lambda: lambda h: h.sign() * (h.abs() - 0.1).relu(),
    "wrap": lambda: lambda h: h % 0.3,
    "softmax": lambda: stable_softmax,
    "additive mask": lambda: lambda h: (h + (1 - (h > -0.4).float()) * -1e9).softmax(-1),
    "logging": lambda: logging,
    "layers": lambda: nn.Sequential(nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.LayerNorm(6), nn.Dropout()),
    "transformer": transformer,
    "rounded weights": rounded_weights,
    "LCA": lambda: LCA(432, 16, steps=5),
    "LCA at rest": lambda: LCA(432, 16, steps=None),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_network_is_left_alone(name, x):
    model = ORDINARY[name]()
    check(model, model, x - 0.5, set())


def test_only_cuts_before_a_floating_point_output_are_named(x):
    def model(x):
        return SimpleNamespace(logits={"scores": x.detach()}, classes=x.long())

    output, bridged = run_with_bpda(model, x.requires_grad_().clone())
    assert bridged == {"detach"}
    assert output.logits["scores"].requires_grad


def test_what_the_model_stores_keeps_no_graph(x):
    stored = SimpleNamespace(total=torch.zeros(()))

    def model(x):
        stored.features = x.detach() * 2
        stored.total += x.detach().sum()
        return (x * stored.total).round()

    leaf = x.clone().requires_grad_()
    alive = weakref.ref(leaf)
    gc.disable()
    try:
        gradient(run_with_bpda(model, leaf.clone()).output, leaf)
        del leaf
        assert alive() is None
    finally:
        gc.enable()
    assert not stored.features.requires_grad
    assert not stored.total.requires_grad


def test_the_logits_before_a_softmax_are_read_through_a_bridge(x, network):
    model = torch.no_grad()(lambda x: network(x).softmax(1))
    reader = OutputReader(model, x, None)
    leaf = x.requires_grad_()
    logits = reader(lambda x: run_with_bpda(model, x).output, leaf.clone()).logits
    torch.testing.assert_close(gradient(logits, leaf), gradient(network(leaf), leaf))
