"""A CUDA or MPS device that exists only as rules, so that tests on a CPU find code that would fail on one.

Inside `with simulated("cuda") as device:`, moving a tensor to that device copies it and marks the copy's
storage. Marked tensors report the device, and operations on them give marked results. The numbers are the
CPU's. These rules are enforced, with the errors that torch raises on the real device:

- An operation takes tensors of one device, apart from CPU scalars, CPU indices and copies.
- A tensor on the device cannot be read as a NumPy array.
- A generator must be of the device on which it draws, and the device has a default generator of its own.
- MPS has no float64.
- On CUDA, a recurrent layer in evaluation mode has no backward pass unless cuDNN was off in the forward pass.

It does not know which operators a real device lacks, and it does not see inside TorchScript.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
RealGenerator = torch.Generator

# These copy between devices, or read no more than the shape of their other argument.
MAY_MIX = {"copy_", "expand_as", "view_as", "reshape_as", "is_same_size", "_has_compatible_shallow_copy_type"}
# These do not even take a CPU scalar beside a tensor on the device.
NO_SCALARS = {"cat", "concat", "stack", "hstack", "vstack", "clamp", "clamp_", "clip", "equal"}
INDEXING = {"__getitem__", "__setitem__"}
MOVES = {"to", "cpu", "cuda", "type_as"}
FROM_DATA = {"tensor", "as_tensor", "asarray"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
RANDOM = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "multinomial"),
    *("normal", "normal_", "uniform_", "bernoulli", "bernoulli_", "exponential_", "random_", "dropout"),
}


class Generator(RealGenerator):
    """A CPU generator that claims to be on any device."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.claimed = torch.device(device)
        return generator

    @property
    def device(self):
        return self.claimed


def tensors_in(value):
    """List the tensors in nested tuples and lists."""
    if isinstance(value, Tensor):
        return [value]
    tensors = []
    for item in value if isinstance(value, (tuple, list)) else ():
        if isinstance(item, Tensor):
            tensors.append(item)
        elif isinstance(item, (tuple, list)):
            tensors += tensors_in(item)
    return tensors


def storage_of(tensor):
    """Return the storage behind a tensor, or None for one that has none, such as a sparse tensor."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        inner = torch.func.debug_unwrap(tensor)  # inside vmap, grad or jvp
        return None if inner is tensor else storage_of(inner)


class SimulatedDevice(TorchFunctionMode):
    """Runs every torch function on the CPU, after checking that the device would accept it."""

    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)
        self.generator = Generator(self.device)
        self.kind = kind
        self.claims = {"device": self.device, "is_cpu": False, f"is_{kind}": True}
        self.memory = 8 << 30, 8 << 30  # the bytes that are free, and all of them
        self.operations = 0  # that ran on the device

    def holds(self, tensor):
        return getattr(storage_of(tensor), "simulated_device", None) == self.kind

    def mark(self, result, on_cpu=()):
        """Put the tensors of `result` on the device, except views of the tensors `on_cpu`."""
        for tensor in tensors_in(result):
            storage = storage_of(tensor)
            if storage is None or (on_cpu and any(storage is storage_of(other) for other in on_cpu)):
                continue
            if self.kind == "mps" and tensor.dtype in (torch.float64, torch.complex128):
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype, which MPS doesn't support.")
            storage.simulated_device = self.kind
        return result

    def is_this(self, device):
        device = torch.device(device)
        return device.type == self.kind and not device.index

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return self.read_attribute(func, args[0])
        if name in ("__set__", "_parse_to", "device", "backward"):
            return func(*args, **kwargs)
        if func is torch.autograd.grad:
            return self.differentiate(args, kwargs)
        if name in MOVES:
            return self.move(name, args[0], args[1:], kwargs)
        if kwargs.get("device") is not None or name in FROM_DATA:
            return self.create(func, name, args, kwargs)
        inputs = tensors_in([*args, *kwargs.values()])
        on_cpu = [tensor for tensor in inputs if not self.holds(tensor)]
        if len(on_cpu) == len(inputs):
            self.check_generator(kwargs, CPU)
            return func(*args, **kwargs)
        if name == "get_device":
            return 0
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu().")
        self.check_generator(kwargs, self.device)
        if on_cpu and name not in MAY_MIX:
            self.check_mixing(name, self.check_indices(*args) if name in INDEXING else inputs)
        result = self.run(func, name, args, kwargs)
        return result if name in MAY_MIX and not self.holds(args[0]) else self.mark(result, on_cpu)

    def read_attribute(self, getter, tensor):
        value = getter(tensor)
        attribute = getattr(getter.__self__, "__name__", None)
        if attribute == "grad" and self.holds(tensor):
            return self.mark(value)
        return self.claims[attribute] if attribute in self.claims and self.holds(tensor) else value

    def differentiate(self, args, kwargs):
        """Put each gradient on the device of the input that it belongs to."""
        gradients = []
        for tensor, gradient in zip(tensors_in(args[1]), torch.autograd.grad(*args, **kwargs), strict=True):
            there = gradient is not None and self.holds(tensor)
            gradients.append(self.mark(gradient.clone()) if there else gradient)
        return tuple(gradients)

    def move(self, name, tensor, args, kwargs):
        if name in ("cpu", "cuda"):
            args, kwargs = (name,), {}
        like = args[0] if args and isinstance(args[0], Tensor) else None
        if like is not None:
            args = (self.device if self.holds(like) else like.device, like.dtype, *args[1:])
        device = kwargs.pop("device", None)
        if args and (args[0] is None or isinstance(args[0], str | int | torch.device)):
            device, args = args[0], args[1:]
        there = self.holds(tensor) if device is None else self.is_this(device)
        moved = tensor.to(CPU if there or device is None else device, *args, **kwargs)
        if moved is tensor and there != self.holds(tensor):
            moved = tensor.clone()
        return self.mark(moved) if there else moved

    def create(self, func, name, args, kwargs):
        """Run a function that is told on which device to put its result."""
        source = args[0] if args and isinstance(args[0], Tensor) else None
        device = kwargs.get("device")
        was_there = source is not None and self.holds(source)
        there = was_there if device is None else self.is_this(device)
        self.check_generator(kwargs, self.device if there else CPU)
        result = self.run(func, name, args, kwargs | {"device": CPU}) if there else func(*args, **kwargs)
        if name in FROM_DATA and there != was_there:
            result = result.clone()  # it may share its memory with its source
        return self.mark(result) if there else result

    def check_mixing(self, name, inputs):
        if not any(map(self.holds, inputs)):
            return
        writes_to_cpu = name.endswith("_") and not name.endswith("__") and not self.holds(inputs[0])
        scalars_allowed = name not in NO_SCALARS and not writes_to_cpu
        if any(not self.holds(tensor) and (tensor.ndim or not scalars_allowed) for tensor in inputs):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} found {self.device} and cpu"
            )

    def check_indices(self, tensor, index, value=None):
        """Check the indices, and return the other tensors that must share a device."""
        indices = [part for part in tensors_in(index) if part.ndim or part.dtype == torch.bool]
        if not self.holds(tensor) and any(map(self.holds, indices)):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        return tensors_in([tensor, value]) if indices else []  # assigning to a slice is a copy

    def check_generator(self, kwargs, device):
        generator = kwargs.get("generator")
        if generator is not None and generator.device.type != device.type:
            raise RuntimeError(
                f"Expected a '{device.type}' device type for generator but found '{generator.device.type}'"
            )

    def run(self, func, name, args, kwargs):
        self.operations += 1
        if name in RANDOM and kwargs.get("generator") is None:
            with self.own_random_stream():
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if name in RECURRENT and self.kind == "cuda" and torch.backends.cudnn.enabled:
            packed = isinstance(args[3], list)
            training = args[7 if packed else 6]
            for output in result:
                if output.requires_grad and not training:
                    output.register_hook(refuse_backward_pass)
        return result

    @contextmanager
    def own_random_stream(self):
        state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(state)

    def backend(self):
        """Return the attributes of `torch.cuda` or `torch.mps` that make the device seem to exist."""
        shared = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "synchronize": lambda *_: None,
            "manual_seed": self.generator.manual_seed,
            "get_rng_state": lambda *_: self.generator.get_state(),
            "set_rng_state": lambda state, *_: self.generator.set_state(state),
        }
        cuda = {
            "is_initialized": lambda: True,
            "current_device": lambda: 0,
            "default_generators": (self.generator,),
            "manual_seed_all": self.generator.manual_seed,
            "is_bf16_supported": lambda *_, **__: False,
            "mem_get_info": lambda *_: self.memory,
            "memory_reserved": lambda *_: 0,
            "memory_allocated": lambda *_: 0,
            "is_current_stream_capturing": lambda: False,
        }
        return shared | cuda if self.kind == "cuda" else shared


def refuse_backward_pass(gradient):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


@contextmanager
def simulated(kind, mode=SimulatedDevice):
    """Make a device of this kind, "cuda" or "mps", exist for the duration. Yields its `SimulatedDevice`."""
    device = mode(kind)
    real_backward = BackwardCFunction.apply

    def checked_backward(context, *gradients):
        """Torch runs a custom function's backward pass outside the mode, so it is entered again."""
        if any(map(device.holds, tensors_in(context.saved_tensors))):
            gradients = device.mark([None if one is None else one.clone() for one in gradients])
        with device:
            return real_backward(context, *gradients)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(getattr(torch, kind), **device.backend()))
        stack.enter_context(mock.patch.object(torch, "Generator", Generator))
        stack.enter_context(mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: False))
        stack.enter_context(mock.patch.object(BackwardCFunction, "apply", checked_backward))
        yield stack.enter_context(device)
