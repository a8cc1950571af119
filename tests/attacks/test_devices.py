"""What a GPU needs of the attack loop, shown on the CPU; and on a GPU where there is one."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from simulated_device import simulated
from torch.utils._python_dispatch import TorchDispatchMode
from toys import METHODS, A, Then, name, problem

import advgeom as ag
from advgeom.attacks import crossing, method, penalty
from advgeom.attacks.minimal import linearised
from advgeom.attacks.run import AttackOptions, PlannedAttack
from advgeom.core import synchronisation
from advgeom.models.classifier import open_classifier
from advgeom.models.precision import full_precision

WAITING = {"_local_scalar_dense", "nonzero", "equal", "allclose", "is_nonzero", "masked_select", "_unique2"}
# Watching each operation is slow, and later steps run the same code as the first.
FEWER_STEPS = {
    A.Minimal: {"effort": 0.1},
    A.CarliniWagner: {"steps": 8, "searches": 3},
    A.ElasticNet: {"steps": 8, "searches": 3},
}
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


class Waits(TorchDispatchMode):
    """Counts the operations for which the host of a GPU would wait, inside steps and between them."""

    def __init__(self):
        super().__init__()
        self.counts, self.place = Counter(), "between"

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kind = func.overloadpacket.__name__
        masks = kind in ("index", "index_put", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if masks or kind in WAITING or func is torch.ops.aten.repeat_interleave.Tensor:
            self.counts[self.place] += 1
        return func(*args, **(kwargs or {}))


@pytest.fixture
def tf32():
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = True
    yield
    matmul.allow_tf32, matmul.fp32_precision = False, "none"


@pytest.fixture
def far(monkeypatch):
    """Makes the CPU take the paths of a GPU."""

    def switch():
        monkeypatch.setattr(synchronisation, "FREE_TO_READ", set())
        for module in (linearised, penalty):
            monkeypatch.setattr(module, "cross", crossing.cross_by_sections)

    return switch


@pytest.mark.parametrize("attack", METHODS, ids=name)
@pytest.mark.parametrize("options", [{}, {"levels": 256, "confidence": 0.6}], ids=["plain", "levels"])
def test_no_step_waits_for_the_device(attack, options, far, monkeypatch):
    model, x, y = problem(n=3)
    waits = Waits()

    def watch(owner, loop):
        def watched(*arguments):
            waits.counts["looks"] += 1
            with waits:
                return unseen(*arguments)

        unseen = getattr(owner, loop)
        monkeypatch.setattr(owner, loop, watched)

    far()
    watch(method, "_step_without_reading")
    watch(A.Task, "follow")
    monkeypatch.setattr(linearised, "cross", lambda base, direction, *rest: base + 0.1 * direction)  # quicker
    quick = replace(attack, **FEWER_STEPS.get(type(attack), {}))
    ag.attack(
        Then(model, lambda z: z.softmax(1)) if options else model, x, y, quick, fallback=False, **options
    )
    assert set(waits.counts) == {"looks"}


class Launches(TorchDispatchMode):
    """Counts the operations that a GPU would launch."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("norm", "most"), [(0, 250), (1, 210), (2, 190), (math.inf, 200)])
def test_a_step_of_minimal_takes_few_operations_and_no_transfer(norm, most, far):
    model, x, y = problem(n=3)
    far()
    step = linearised.Linearised(norm, (linearised.Phase(0.5),) * 2)
    with open_classifier(model, x) as classifier:
        task = PlannedAttack(classifier, x, y, A.Minimal(norm), AttackOptions()).task(torch.arange(3))
        state = step.start(task)
        step.step(task, state, 0)
        with Launches() as launches, Waits() as waits:
            step.step(task, state, 1)
    assert launches.count <= most and not waits.counts, launches.count


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is in the simulated one's way")
def test_batches_follow_from_the_cards_memory_and_passes_from_what_is_free():
    def sizes(free, total, **options):
        device.memory = free << 20, total << 20
        with open_classifier(model, x, **options) as classifier:
            return classifier.batch_size, classifier.batches.size

    with simulated("cuda") as device:
        model, x = torch.nn.Linear(4096, 3).to("cuda"), torch.rand(4, 4096)  # a row counts for 1 MB
        assert sizes(512, 512) == (64, 64)
        assert sizes(4096, 4096) == (512, 512)
        assert sizes(100, 4096) == (512, 32)
        assert sizes(100, 4096, batch_size=200) == (200, 200)


def test_a_long_run_looks_rarely(far):
    model, x, y = problem(n=3)
    attack = A.PGD(1e-6, steps=400)
    with Waits() as usual:
        ag.attack(model, x, y, attack)
    far()
    with Waits() as rare:
        assert (ag.attack(model, x, y, attack).queries > 400).all()
    assert rare.counts["between"] < 120 and usual.counts["between"] > 1200


@pytest.mark.parametrize("attack", METHODS, ids=name)
def test_looking_rarely_changes_no_result(attack, monkeypatch):
    model, x, y = problem(dtype=torch.float64)
    usual = ag.attack(model, x, y, attack)
    monkeypatch.setattr(synchronisation, "FREE_TO_READ", set())
    rare = ag.attack(model, x, y, attack)
    torch.testing.assert_close(rare.examples, usual.examples)
    assert torch.equal(rare.queries, usual.queries) and torch.equal(rare.status, usual.status)


def test_reduced_precision_around_a_call_changes_nothing():
    model, x, y = problem((64,), n=200, hidden=256)

    def both():
        adv = ag.attack(model, x[:16], y[:16], A.Minimal(2, effort=0.2))
        return adv.examples, ag.trace(model, adv, reference=(x, y), k=3, controls=0).distance_hull

    exact, matmul = both(), torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        with torch.autocast("cpu"):
            torch.testing.assert_close(both(), exact, rtol=0, atol=0, equal_nan=True)
            assert model(x).dtype == torch.bfloat16 and matmul.fp32_precision == "bf16"
    finally:
        matmul.fp32_precision = before


def test_tf32_is_off_inside_and_as_it_was_afterwards(tf32, monkeypatch):
    backends = torch.backends

    def switches():
        newer = [
            op.fp32_precision for op in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
        ]
        return newer, backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    before = switches()
    with full_precision():
        assert switches() == (["ieee"] * 3, False, False)
    assert switches() == before == (["tf32", "tf32", "none"], True, True)


def cramped(model, rows, error=torch.OutOfMemoryError):
    def check(x):
        if len(x) > rows:
            raise error("DefaultCPUAllocator: can't allocate memory")
        return x

    return Then(model, before=check)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError, MemoryError])
def test_batches_shrink_when_memory_runs_out(error):
    model, x, y = problem(n=60, dtype=torch.float64)

    def analyse(net):
        adv = ag.attack(net, x[:12], y[:12], A.Minimal(2, effort=0.2))
        path = ag.trace(net, adv, reference=(x, y), k=1, controls=0)
        units = torch.arange(8) % 4
        best = ag.response.preferred_stimuli(net, units, x, steps=3)
        bends = ag.curvature(net, units[:2], best[:2], x[:2]).attenuation
        return (
            adv.examples,
            path.distance_hull,
            best,
            bends,
            ag.response.boundary_curvature(net, adv).distance,
        )

    torch.testing.assert_close(analyse(cramped(model, 5, error)), analyse(Then(model)), equal_nan=True)


def test_memory_that_holds_no_input_is_reported():
    model, x, y = problem()
    tight = Then(model, before=lambda v: cramped(lambda v: v, 0 if v.requires_grad else 9)(v))
    with pytest.raises(ag.AdvgeomError, match="Even one input"):
        ag.attack(tight, x, y, A.PGD(0.1))


@cuda
@pytest.mark.parametrize("attack", METHODS, ids=name)
def test_on_a_gpu_no_step_waits_and_success_is_real(attack, tf32, monkeypatch):
    model, x, y = problem()
    unseen = method._step_without_reading

    def watched(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return unseen(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    model.cuda()
    ag.attack(model, x, y, attack)  # copies the tables of random numbers
    monkeypatch.setattr(method, "_step_without_reading", watched)
    with torch.autocast("cuda"):
        adv = ag.attack(model, x, y, attack)
    assert adv.success.any() and (model.cpu()(adv.examples).argmax(1) != y)[adv.success].all()


@cuda
def test_on_a_gpu_tf32_changes_no_neighbour(tf32):
    model, x, y = problem((64,), n=400, hidden=256)
    adv = ag.attack(model, x[:16], y[:16], A.Minimal(math.inf))
    usual = ag.trace(model, adv, reference=(x, y), k=3)
    path = ag.trace(model.cuda(), adv, reference=(x, y), k=3)
    torch.testing.assert_close(path.ratio, usual.ratio, equal_nan=True)
    torch.testing.assert_close(path.distance_hull, usual.distance_hull, rtol=1e-4, atol=1e-4, equal_nan=True)
