"""The Euler steps and their gradients, against the equations written out."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import advgeom as ag
from advgeom.sparse import cpu_dispatch, dynamics
from advgeom.sparse.dictionaries import Dictionary

RULES = [{}, {"signed": True}, {"hard": True}, {"signed": True, "hard": True}]


def atoms(*shape, dtype=torch.float64, offset=0.0):
    return functional.normalize(torch.randn(shape, dtype=dtype).flatten(1) + offset, dim=1).view(shape)


def definition(x, w, threshold, steps, step_size, signed=False, hard=False, u=None):
    def code(u):
        on = (u.abs() if signed else u) > threshold
        return on * (u if hard else u - threshold * u.sign())

    drive, lateral = x @ w.T, w @ w.T - torch.eye(len(w))
    u = torch.zeros_like(drive) if u is None else u
    for _ in range(steps):
        u = u + step_size * (drive - code(u) @ lateral - u)
    return code(u)


def assert_same_function(lca, theirs, x, tolerance):
    """Compare the codes, the input's gradient alone, and both gradients. `theirs` takes the weight too."""
    x = x.clone().requires_grad_()
    found, expected = lca(x).flatten(1), theirs(x, lca.weight)
    slopes = torch.randn_like(expected)
    pairs = [(found, expected)]
    for wanted in ([x], [x, lca.weight]):
        gradients = [
            torch.autograd.grad(code, wanted, slopes, retain_graph=True) for code in (found, expected)
        ]
        pairs += zip(*gradients, strict=True)
    for first, second in pairs:
        assert (first - second).abs().max() <= tolerance * max(1, second.abs().max())
    return expected


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("kernels", [True, False])
def test_follows_the_definition(rule, kernels, monkeypatch):
    if not kernels:
        monkeypatch.setattr(cpu_dispatch, "MAX_NEURONS", 0)
    w, settings = atoms(200, 60), {"threshold": 0.9, "steps": 43, "step_size": 0.08, **rule}
    lca, x = ag.LCA.from_weight(w, **settings), torch.randn(7, 60, dtype=torch.float64)
    code = assert_same_function(lca, lambda x, w: definition(x, w, **settings), x, 1e-10)
    assert 0.01 < code.ne(0).double().mean() < 0.4


@given(
    seed=st.integers(0, 999),
    inputs=st.sampled_from([1, 2, 5, 40, 130]),
    neurons=st.sampled_from([1, 3, 64, 150, 700]),
    threshold=st.sampled_from([0, 0.003, 0.1, 1, 1e6]),
    offset=st.sampled_from([0, 0.3, 30]),
    steps=st.sampled_from([1, 9, 150]),
    signed=st.booleans(),
)
def test_float32_misses_no_neuron(seed, inputs, neurons, threshold, offset, steps, signed):
    """Also with uneven, zero and nearly equal atoms, and with more neurons than the first table holds."""
    torch.manual_seed(seed)
    w = atoms(neurons, inputs, offset=offset) * (0.3 + 1.5 * torch.rand(neurons, 1))
    w[1::50], x = 0, torch.randn(3, inputs) * torch.tensor([[1], [0], [50]])
    step = 1 / max(2, float(torch.linalg.matrix_norm(w, 2)) ** 2)
    settings = {"threshold": threshold, "steps": steps, "step_size": step, "signed": signed}
    error = ag.LCA.from_weight(w.float(), **settings)(x) - definition(x.double(), w, **settings)
    assert (error.abs().amax(1) <= 2e-5 * x.norm(dim=1)).all()


def test_a_long_run_outlives_its_basis(monkeypatch):
    w, settings = atoms(300, 100), {"threshold": 0.02, "steps": 600, "step_size": 0.2}
    lca, x = ag.LCA.from_weight(w, **settings), torch.randn(2, 100, dtype=torch.float64)
    assert_same_function(lca, lambda x, w: definition(x, w, **settings), x, 1e-9)


@pytest.mark.parametrize(("threshold", "dense"), [(0.01, True), (1.5, False)])
def test_dense_codes_go_to_matrix_products(threshold, dense, monkeypatch):
    calls, run = [], dynamics.run
    monkeypatch.setattr(dynamics, "run", lambda *given, **named: calls.append(1) or run(*given, **named))
    w, settings = atoms(256, 200), {"threshold": threshold, "steps": 20, "step_size": 0.2, "signed": True}
    x = torch.randn(40, 200, dtype=torch.float64)
    assert_same_function(
        ag.LCA.from_weight(w, **settings), lambda x, w: definition(x, w, **settings), x, 1e-10
    )
    assert bool(calls) == dense


def test_orthonormal_atoms_charge_independently():
    w, x = torch.linalg.qr(torch.randn(9, 9))[0], torch.randn(4, 9)
    code = ag.LCA.from_weight(w, threshold=0.3, steps=10, step_size=0.1)(x)
    assert torch.allclose(code, ((1 - 0.9**10) * x @ w.T - 0.3).relu(), atol=1e-5)


@pytest.mark.parametrize("steps", [12, None])
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("convolutional", [False, True])
def test_gradcheck(steps, signed, convolutional):
    settings = {"threshold": 0.4, "steps": steps, "signed": signed}
    lca = ag.ConvLCA(1, 2, 2, stride=2, padding=1, **settings) if convolutional else ag.LCA(4, 6, **settings)
    x = torch.randn((2, 1, 3, 2) if convolutional else (2, 4), dtype=torch.float64, requires_grad=True)

    def code(x, weight):
        return torch.func.functional_call(lca, {"weight": weight}, x)

    arguments = x, lca.double().weight.detach().requires_grad_()
    assert code(*arguments).any()
    assert torch.autograd.gradcheck(code, arguments, fast_mode=True)
    assert torch.autograd.gradcheck(lambda x: code(x, arguments[1].detach()), x, fast_mode=True)
    assert torch.autograd.gradgradcheck(code, arguments, fast_mode=True)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("stride", "padding"), [(1, 0), ((2, 3), (1, 2))])
@pytest.mark.parametrize("kernels", [True, False])
def test_a_convolution_is_its_matrix(rule, stride, padding, kernels, monkeypatch):
    if not kernels:
        monkeypatch.setattr(cpu_dispatch, "MAX_FILTER_VALUES", 0)
    w, x = atoms(70 if padding else 5, 2, 3, 4), torch.randn(3, 2, 8, 11, dtype=torch.float64)
    pixels = torch.eye(176).view(-1, 2, 8, 11).double()
    settings = {"threshold": 0.5, "steps": 17, "step_size": 0.04, **rule}
    lca = ag.ConvLCA.from_weight(w, stride=stride, padding=padding, **settings)
    assert lca(x).shape == functional.conv2d(x, w, None, stride, padding).shape

    def theirs(x, w):
        matrix = functional.conv2d(pixels, w, None, stride, padding).flatten(1).T
        return definition(x.flatten(1), matrix, **settings)

    assert assert_same_function(lca, theirs, x, 1e-10).any()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("convolutional", [False, True])
def test_the_kernels_watch_the_same_energy(rule, convolutional):
    lca = (ag.ConvLCA(2, 5, 3, padding=1, **rule) if convolutional else ag.LCA(50, 70, **rule)).double()
    x, schedule = torch.randn(3, 2, 5, 5).double(), dynamics.Schedule(lca.rule(), 15, 0.1, True)
    arguments = lca.snapshots.get(lca.weight), schedule, lca.rows(x)[0], False
    assert torch.allclose(cpu_dispatch.run(*arguments, False).energies, dynamics.run(*arguments).energies)


def test_warm_start_and_time_courses():
    lca, x = ag.LCA(12, 30, steps=20, step_size=0.1).double(), torch.randn(2, 3, 12).double()
    whole = lca.infer(x, record=True)
    assert whole.potential_course.shape == (21, 2, 3, 30)
    assert torch.allclose(whole.code, lca(x))
    assert torch.allclose(whole.energy_course[0], x.square().sum(2) / 2)
    assert torch.allclose(whole.energy_course[-1], whole.energy)
    assert (whole.energy_course.diff(dim=0) <= 1e-12).all()
    lca.steps = 8
    assert torch.allclose(lca.infer(x, start=whole.potential_course[12]).potentials, whole.potentials)
    with pytest.raises(ag.AdvgeomError, match="shaped like the code"):
        lca.infer(x, start=x)


@pytest.mark.parametrize("convolutional", [False, True])
def test_the_default_step_cannot_diverge(convolutional):
    w = 3 * atoms(60, 1, 3, 3, dtype=torch.float32, offset=100)
    lca = ag.ConvLCA.from_weight(w[:8]) if convolutional else ag.LCA.from_weight(w.flatten(1))
    energy = lca.infer(
        torch.rand(2, 1, 40, 40) if convolutional else torch.rand(4, 9), record=True
    ).energy_course
    assert (energy.diff(dim=0) <= 1e-5 * energy[0]).all()
    assert (energy[-1] < energy[0]).all()


@pytest.mark.parametrize("way", ["kernel", "tensors", "convolution"])
@pytest.mark.parametrize(
    ("copies", "step_size", "rule"),
    [(20, 0.2, {}), (20, 0.9, {"hard": True}), (20, 0.5, {"signed": True}), (3000, 0.1, {}), (1, 2.5, {})],
)
def test_divergence_raises_even_while_finite(way, copies, step_size, rule):
    """Non-negative codes cannot blow up: they flicker, or fall silent for longer than the run."""
    w, x = torch.ones(copies, 4) / 2, torch.ones(2, 4)
    settings = {"steps": 30, "step_size": step_size, **rule}
    if way == "convolution":
        w, x = w.view(-1, 1, 2, 2), x.view(2, 1, 2, 2)
    lca = (ag.ConvLCA if way == "convolution" else ag.LCA).from_weight(w, **settings)
    with pytest.raises(ag.AdvgeomError, match="step_size of at most"):
        lca.infer(x) if way == "tensors" else lca(x)


def test_a_long_step_that_settles_is_allowed():
    w, x = torch.cat([torch.eye(3), -torch.ones(50, 3) / 3**0.5]), torch.rand(5, 3)
    lca = ag.LCA.from_weight(w, threshold=0.4, step_size=0.5)
    assert lca.stable_step() < 0.05
    assert torch.allclose(lca(x), definition(x, w, 0.4, 75, 0.5), atol=1e-6)


@pytest.mark.parametrize("kernels", [True, False])
def test_the_input_gradient_keeps_little(kernels, monkeypatch):
    if not kernels:
        monkeypatch.setattr(cpu_dispatch, "MAX_NEURONS", 0)
    lca, x, saved = ag.LCA(64, 256).requires_grad_(False), torch.randn(20, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        code = lca(x)
    assert 0 < sum(saved) < 75 * code.nbytes / 20


def test_the_tensor_loop_never_reads_a_value():
    """Meta tensors hold none, so whatever would make a GPU wait for the host fails on them."""
    x, schedule = torch.ones(3, 5, device="meta"), dynamics.Schedule(ag.LCA(1, 1).rule(), 3, 0.1, True)
    dictionary = Dictionary(torch.ones(7, 5, device="meta"))
    run = cpu_dispatch.run(dictionary, schedule, x, True, False)
    assert run.input_gradient(dictionary, schedule, run.code, x.shape[1:], *run.saved).shape == x.shape
