"""The graph equals the model for every supported operation, its bounds hold, and the rest is refused."""

import math
import pickle
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import advgeom as ag
from advgeom.core.prepared import Prepared
from advgeom.models.classifier import open_classifier
from advgeom.verification import UnsupportedModelError, crown
from advgeom.verification.crown import Crown
from advgeom.verification.reading import read_graph
from advgeom.verification.region import Region
from advgeom.verification.symbols import Symbol

SHAPE = (2, 5, 6)


def graph_of(model, x):
    with open_classifier(model, x) as classifier:
        return read_graph(classifier)


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def batch_norm(layer):
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    layer.weight.data.normal_()
    layer.bias.data.normal_()
    return layer.eval()


def in_place(x):
    y = x * 2
    y += x.flip(1)
    y.sub_(0.3).relu_()
    y = y - 0.1
    F.leaky_relu(y, 0.1, inplace=True)  # its result is dropped, and still counts
    y = y + 0
    y /= -3
    return y


OPERATIONS = {
    "strided convolution": lambda: nn.Conv2d(2, 4, (2, 3), stride=2, padding=(1, 0)),
    "grouped convolution": lambda: nn.Conv2d(2, 4, 2, dilation=2, groups=2, bias=False),
    "same padding": lambda: nn.Conv2d(2, 3, (2, 3), padding="same"),
    "circular padding": lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular"),
    "signal": lambda: nn.Sequential(
        nn.Flatten(2), nn.Conv1d(2, 3, 4, 3, 1), nn.MaxPool1d(3), nn.AvgPool1d(2)
    ),
    "linear on the last axis": lambda: nn.Linear(6, 4),
    "products": lambda: lambda x: torch.addmm(random(3), (x @ random(6)).flatten(1), random(10, 3)),
    "batch norm": lambda: batch_norm(nn.BatchNorm2d(2)),
    "flat batch norm": lambda: nn.Sequential(nn.Flatten(), batch_norm(nn.BatchNorm1d(60)), nn.Dropout()),
    "normalisation": lambda: Prepared(nn.Identity(), [0.1, 0.4], [0.3, 2], order=(1, 0)),
    "max pooling": lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "dilated max pooling": lambda: nn.MaxPool2d(2, 1, dilation=2),
    "adaptive max pooling": lambda: nn.AdaptiveMaxPool2d((2, 4)),
    "average pooling": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    "average without padding": lambda: nn.AvgPool2d(3, padding=1, count_include_pad=False),
    "adaptive average": lambda: nn.AdaptiveAvgPool2d((3, 4)),
    "reductions": lambda: lambda x: x.mean((2, 3)) + x.sum(-1).amax(2) - x.mean(1, keepdim=True)[:, :, 0, 0],
    "residual": lambda: lambda x: torch.add(x, F.conv2d(x.relu(), random(2, 2, 3, 3), padding=1), alpha=-0.5),
    "broadcast sum": lambda: lambda x: 1 - x - x.mean(1, keepdim=True) * random(6),
    "shortcut": lambda: lambda x: F.pad(x[:, :, ::2, ::2], (1, 0, 0, 0, 1, 1), value=0.3),
    "rearranging": lambda: lambda x: x.permute(0, 3, 1, 2).reshape(len(x), -1, 3).transpose(1, 2).roll(1, 2),
    "joining": lambda: lambda x: torch.stack([torch.cat([x, -x, torch.ones_like(x)], 2)] * 2, -1),
    "leaky": lambda: nn.Sequential(nn.LeakyReLU(0.2), nn.PReLU(2, -1.5)),
    "clamps": lambda: lambda x: F.relu6(20 * x) + F.hardtanh(3 * x) + x.clamp(max=0.1).abs(),
    "in place": lambda: in_place,
    "casts": lambda: lambda x: x.double().clone().to(torch.float32).contiguous(),
}


class Around(nn.Module):
    """An operation between two layers, so that its inputs and coefficients have both signs."""

    def __init__(self, operation):
        super().__init__()
        self.first = nn.Conv2d(2, 2, 1)
        self.first.bias.data = -self.first.weight.data.sum((1, 2, 3)) / 2
        self.operation = operation
        width = operation(torch.rand(2, *SHAPE))[0].numel()
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(width, 8), nn.ReLU(), nn.Linear(8, 3))

    def forward(self, x):
        return self.head(self.operation(self.first(x)))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", OPERATIONS)
def test_the_graph_equals_the_model_and_its_bounds_hold(name):
    torch.manual_seed(0)
    model = Around(OPERATIONS[name]()).eval().requires_grad_(False)
    x = torch.rand(8, *SHAPE)
    graph = graph_of(model, x)
    torch.testing.assert_close(graph.scores(x.flatten(1).double()).float(), model(x))
    clean = x[0].flatten().double()
    for norm, radius in ((math.inf, 1e-4), (math.inf, 0.1), (2, 0.5), (1, 1.5)):
        region = Region.of(norm, radius, -clean, 1 - clean)
        bounds = Crown(graph, clean, 0, region).margins
        points = clean + region.minimiser(torch.randn(64, 60).double())
        for _ in range(3):  # each step goes to the point where the linearised margin is least
            leaf = points.float().requires_grad_()
            logits = model(leaf.view(-1, *SHAPE))
            margins = logits[:, :1] - logits[:, 1:]
            assert (margins >= bounds).all()
            points = clean + region.minimiser(torch.autograd.grad(margins[:, 0].sum(), leaf)[0].double())
        if radius == 1e-4:
            assert margins[:, 0].min() - bounds[0] < 1e-4


@pytest.mark.parametrize("norm", [math.inf, 2, 1])
def test_bounds_from_receptive_fields_equal_those_from_whole_layers(norm, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, (3, 2), (2, 1), 1), batch_norm(nn.BatchNorm2d(4)), nn.ReLU()),
        *(nn.Conv2d(4, 4, 2, padding=(2, 1), dilation=2, groups=2), nn.ReLU()),
        *(nn.Conv2d(4, 3, (2, 3), 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3)),
    )
    x = torch.rand(2, *SHAPE)
    graph = graph_of(Prepared(model, [0.1, 0.4], [0.3, 2]), x)
    clean = x[0].flatten().double()
    arguments = graph, clean, 0, Region.of(norm, 0.3, -clean, 1 - clean)
    assert crown.receptive_fields(graph, len(graph.nodes) - 4) is not None
    windowed = Crown(*arguments)
    monkeypatch.setattr(crown, "receptive_fields", lambda graph, index: None)
    for one, other in zip(windowed.ranges, Crown(*arguments).ranges, strict=True):
        torch.testing.assert_close((one.lower, one.upper), (other.lower, other.upper), rtol=0, atol=1e-10)


def test_bounds_without_work_are_those_of_intervals_and_the_fingerprint_stays():
    torch.manual_seed(0)
    model, x = Around(nn.ReLU()), torch.rand(2, *SHAPE)
    graph = graph_of(model, x)
    clean = x[0].flatten().double()
    arguments = graph, clean, 0, Region.of(math.inf, 0.1, -clean, 1 - clean)
    full, limited = Crown(*arguments), Crown(*arguments, most_work=0)
    assert limited.work < full.work
    assert limited.margins.sum() < full.margins.sum()
    assert graph.fingerprint == graph_of(model, x).fingerprint


def test_a_hook_is_part_of_the_graph():
    model = nn.Sequential(nn.Identity(), nn.ReLU())
    model[0].register_forward_hook(lambda module, inputs, output: output.sub_(torch.tensor([0.4, 0])))
    model[1].register_forward_pre_hook(lambda module, inputs: 2 * inputs[0])
    proof = ag.certify(model, torch.tensor([[0.8, 0.2]]), torch.tensor([0]), attack=False)
    assert 0.099 < proof.radius.item() < 0.1


def test_a_model_in_training_mode_is_read_as_it_is_judged_and_given_back():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), batch_norm(nn.BatchNorm1d(4)), nn.Dropout(), nn.Linear(4, 2))
    x = torch.rand(5, 3)
    graph = graph_of(model.train(), x)
    assert model.training
    torch.testing.assert_close(graph.scores(x.double()).float(), model.eval()(x))


class Remembering(nn.Module):
    """Stores its input, and adds that to the next one."""

    def __init__(self):
        super().__init__()
        self.last = torch.zeros(1, 4)

    def forward(self, x):
        result = x + 1e-9 * self.last[:1]
        self.last = x.detach()
        return result


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + 1e-9 * self.calls


class CountingInABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1) * torch.eye(4)[0]


def overlapping(x):
    y = x + 1
    return y[:, 2::2].add_(y[:, :2:2]) - x


def stale_view(x):
    y = x + 1
    y.view(len(x), 2, 2).relu_()
    return y


def swallowing(x):
    try:
        return x.tanh()
    except ValueError:
        return x


def swallowing_an_error_of_a_rule(x):
    with suppress(Exception):
        x = x @ torch.eye(4).to_sparse()
    return x


def writing_through(alias):
    """A model that clamps its input in place, by way of a tensor that torch does not report."""

    def model(x):
        alias(x).clamp_(max=5)
        return x

    return model


def scripted_write():
    scripted = torch.jit.CompilationUnit("def bend(x):\n    x[:, 1] += (x[:, 1] - 5).relu()\n").bend
    return lambda x: scripted(x) or x


def hooked():
    layer = nn.ReLU()
    layer.register_forward_hook(lambda module, inputs, output: output.round())
    return layer


def scripted_inside():
    scripted = torch.jit.trace(lambda x: x.sin(), torch.rand(4, 4))
    return lambda x: x + 1e-9 * scripted(x)


def own_generator():
    generator = torch.Generator()
    return lambda x: x + 1e-9 * torch.rand(4, generator=generator)


REFUSED = {
    "gelu": lambda: nn.GELU(),
    "layer_norm": lambda: nn.LayerNorm(4),
    "round": hooked,
    "tanh": lambda: swallowing,
    "numpy": lambda: lambda x: torch.from_numpy(x.numpy()),
    "__setitem__": lambda: lambda x: x.__setitem__((slice(None), 0), 0) or x,
    "depends on the data": lambda: lambda x: -x if (x[:, 0] > 5).any() else x,
    "multiplies": lambda: lambda x: x * x,
    "after sigmoid": lambda: nn.Sequential(nn.Sigmoid(), nn.Linear(4, 2)),
    "after softmax": lambda: lambda x: x.softmax(1) * torch.tensor([1, 2, 1, 1.0]),
    "not that of the classes": lambda: lambda x: x.softmax(0),
    "to a single score": lambda: lambda x: x[:, :1].softmax(1),
    "statistics of the batch": lambda: lambda x: F.batch_norm(x, None, None, training=True),
    "across the inputs": lambda: lambda x: x - x.mean(0),
    "mixes the inputs": lambda: lambda x: x.flip(0),
    "treats them differently": lambda: lambda x: x + torch.arange(len(x))[:, None],
    "training mode": lambda: ag.Classifier(nn.Dropout(), dropout=True),
    "random numbers": lambda: lambda x: x + (torch.rand(()) < 1e-9),
    "changes from pass to pass": own_generator,
    "from pass to pass": Counting,
    "with the batch size": lambda: lambda x: x * len(x),
    "pass to pass|one pass for the next": Remembering,
    "another view": lambda: stale_view,
    "into a constant": lambda: lambda x: torch.zeros(len(x), 4).add_(x),
    "out=": lambda: lambda x: torch.add(x, 1, out=torch.empty(len(x), 4)),
    "bfloat16": lambda: nn.Linear(4, 2).bfloat16(),
    "torch.float16": lambda: lambda x: x.to(torch.float16).float(),
    "computes in": lambda: torch.autocast("cpu")(nn.Linear(4, 2).forward),
    "NaN or beyond": lambda: lambda x: x + torch.tensor([0, 0, 0, -math.inf]),
    "is compiled or TorchScript": lambda: torch.jit.trace(nn.ReLU(), torch.rand(4, 4)),
    "TorchScript|calls": scripted_inside,
    "such as TorchScript": scripted_write,
    "does not report": lambda: writing_through(lambda x: x.as_subclass(torch.Tensor)),
    "torch does not report": lambda: writing_through(lambda x: torch.autograd.Variable(x).data),
    "another branch": lambda: lambda x: x.clamp(max=5) if type(x) is torch.Tensor else x,
    "takes another branch": lambda: lambda x: x.clamp(max=5 if type(x) is torch.Tensor else 6),
    "branch on a real input": lambda: lambda x: x.clamp(max=torch.full((4,), 5 + (type(x) is torch.Tensor))),
    "in a form that is not supported": lambda: swallowing_an_error_of_a_rule,
    "calls view_as": lambda: lambda x: x + torch.ops.aten.view_as(self=x, other=x).clamp(min=5),
    "what it computes changes": CountingInABuffer,
    "the tensor that it changes": lambda: overlapping,
    "a constant that underflows": lambda: lambda x: torch.add(x, 2e-45, alpha=1e30),
    "4,096 classes": lambda: nn.Linear(4, 5000),
    "do not come from the input": lambda: lambda x: torch.ones(len(x), 2),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("cause", REFUSED)
def test_what_the_graph_cannot_express_is_refused_by_name(cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        ag.certify(REFUSED[cause](), torch.rand(4, 4), torch.zeros(4))


def test_rows_that_affect_each_other_are_noticed_for_a_single_input_unless_it_is_run_alone():
    arguments = (lambda x: x.flip(0)), torch.tensor([[0.8, 0.2]]), [0]
    with pytest.raises(UnsupportedModelError, match="mixes the inputs"):
        ag.certify(*arguments, attack=False)
    assert ag.certify(*arguments, attack=False, batch_size=1).radius.item() == pytest.approx(0.3, rel=0.01)


def test_a_model_that_acts_otherwise_on_real_batches_is_caught_by_its_scores():
    with pytest.raises(UnsupportedModelError, match="scores differ"):
        ag.certify(lambda x: x if len(x) < 6 else -x, torch.rand(6, 4), torch.zeros(6), attack=False)


def test_a_symbol_that_the_model_has_stored_acts_as_a_tensor_afterwards():
    seen, x = [], torch.rand(4, 4)
    graph_of(lambda batch: seen.append(batch) or batch, x)
    symbol = next(batch for batch in seen if isinstance(batch, Symbol))
    assert torch.equal(symbol + 0, x)
    assert torch.equal(pickle.loads(pickle.dumps(symbol)), x)
