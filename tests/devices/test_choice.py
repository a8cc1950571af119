"""Which device a workflow's model gets, and what counts as running out of memory there."""

import math
from types import SimpleNamespace

import pytest
import torch
from simulated_device import SimulatedDevice, simulated
from torch import nn

from advgeom import AdvgeomError, AdvgeomWarning
from advgeom.models.batches import Batches
from advgeom.models.classifier import Classifier
from advgeom.models.devices import as_device, placed

pytestmark = pytest.mark.filterwarnings("error::advgeom.AdvgeomWarning")
SAMPLE = torch.linspace(0, 1, 12).view(3, 4)


class Net(nn.Module):
    """A small network whose logits go through `after`."""

    def __init__(self, after=lambda logits: logits):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        self.after = after

    def forward(self, x):
        return self.after(self.body(x))


def on_gpu(change):
    return lambda logits: change(logits) if logits.is_cuda else logits


def without_backward(logits):
    def refuse(gradient):
        raise RuntimeError("no backward kernel")

    if logits.requires_grad:
        logits.register_hook(refuse)
    return logits


def saturated(logits):
    """Probabilities so near 1 that their gradient is mostly rounding, which differs between devices."""
    shifted = logits + torch.tensor([16.0, 0, 0], device=logits.device)
    return shifted.log_softmax(1).exp() if logits.is_cuda else shifted.softmax(1)


SOUND = {
    "plain": lambda logits: logits,
    "rounding": on_gpu(lambda logits: logits * (1 + 1e-5)),
    "a dict": lambda logits: {"logits": logits},
    "saturated": saturated,
    "a masked class": lambda logits: logits + torch.tensor([0, 0, -math.inf], device=logits.device),
    "stochastic": lambda logits: logits + torch.randn_like(logits),
    "no gradient": torch.Tensor.detach,
    "no backward pass anywhere": without_backward,
}
BROKEN = {
    "output differs": on_gpu(lambda logits: 1.01 * logits),
    "gradient differs": on_gpu(lambda logits: 2 * logits.detach() - logits),
    "gradient differs from the CPU's by 100": on_gpu(torch.Tensor.detach),
    "nan": on_gpu(lambda logits: logits * math.nan),
    "no backward kernel": on_gpu(without_backward),
    "same device": lambda logits: logits + torch.ones(3),
}


@pytest.mark.parametrize("kind", SOUND)
def test_auto_takes_a_gpu_that_agrees_with_the_cpu(kind):
    model, state = Net(SOUND[kind]), torch.get_rng_state()
    with simulated("cuda"), torch.inference_mode():
        moved = placed(model, "auto", SAMPLE)
        assert moved.body[0].weight.is_cuda and model.body[0].weight.is_cpu
        assert placed(moved, "auto", SAMPLE.cuda()) is moved
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("message", BROKEN)
def test_auto_leaves_a_model_on_the_cpu_if_the_gpu_disagrees(message):
    model = Net(BROKEN[message])
    with simulated("cuda"), pytest.warns(AdvgeomWarning, match=f"{message}.*stays on the CPU"):
        assert placed(model, "auto", SAMPLE) is model


def test_a_surrogate_moves_with_its_model_or_both_stay():
    with simulated("cuda"):
        for device in ("auto", "cuda"):
            moved = placed(Classifier(Net(), surrogate=Net(), eot_samples=3), device, SAMPLE)
            assert moved.model.body[0].weight.is_cuda and moved.surrogate.body[0].weight.is_cuda
            assert moved.eot_samples == 3
        with_function = Classifier(Net(), surrogate=lambda x: x[:, :3])
        assert placed(with_function, "auto", SAMPLE) is with_function
        with pytest.raises(AdvgeomError, match="function cannot be moved"):
            placed(with_function, "cuda", SAMPLE)


def test_a_function_gets_its_inputs_where_the_module_behind_it_is():
    with simulated("cuda"):
        module = Net().cuda()
        holder = SimpleNamespace(models={"a": module})
        forward = module.forward
        for function in (
            lambda x: module(x),
            lambda x, module=module: module(x),
            lambda x: forward(x),
            lambda x: holder.models["a"](x),
            lambda x: module(x.cuda()).cpu(),
        ):
            assert torch.equal(Classifier(function).predict(SAMPLE), module(SAMPLE.cuda()).argmax(1).cpu())


class WithoutKernels(SimulatedDevice):
    def run(self, func, name, args, kwargs):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")


class WithWrongGradients(SimulatedDevice):
    def differentiate(self, args, kwargs):
        return tuple(0 * one if self.holds(one) else one for one in super().differentiate(args, kwargs))


@pytest.mark.parametrize("gpu", [WithoutKernels, WithWrongGradients])
def test_auto_passes_over_a_gpu_that_does_not_work(gpu):
    with simulated("cuda", gpu), pytest.warns(AdvgeomWarning, match="GPU does not work"):
        assert as_device("auto") is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="auto would take the real GPU")
def test_mps_is_used_only_when_asked_for():
    model = Net()
    with simulated("mps"):
        assert placed(model, "auto", SAMPLE) is model
        assert placed(model, "mps", SAMPLE).body[0].weight.is_mps
        with pytest.raises(AdvgeomError, match=r"cannot be run on mps.*float64"):
            placed(model.double(), "mps", SAMPLE)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)"),
        RuntimeError("Invalid buffer size: 40.00 GB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("bad allocation"),
    ],
    ids=repr,
)
def test_every_system_s_out_of_memory_error_halves_the_batch(error):
    def run(rows):
        if rows.stop - rows.start > 2:
            raise error
        return rows.start

    assert list(Batches(8).map(run, 5)) == [0, 2, 4]


def test_only_a_failed_allocation_counts_as_out_of_memory():
    with pytest.raises(AdvgeomError, match="Even one input"):
        list(Batches(2).map(lambda rows: torch.empty(1 << 60, dtype=torch.uint8), 2))
    with pytest.raises(RuntimeError, match="size of tensor"):
        list(Batches(2).map(lambda rows: torch.ones(2) + torch.ones(3), 2))
