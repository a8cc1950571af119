"""Switching off the reduced precision that torch may use for float32 tensors."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

FULL_PRECISION = ("ieee", "none")  # the values of `fp32_precision` that allow neither TF32 nor bfloat16


@contextmanager
def full_precision() -> Iterator[None]:
    """Compute float32 in float32, whatever TF32, bfloat16 or autocast the caller has allowed.

    A minimal adversarial example lies so near the boundary that the rounding of TF32 would decide its
    class. An autocast inside the model's own forward pass still holds. All switches are restored afterwards.
    """
    backends: Any = torch.backends
    cuda_in_use = torch.cuda.is_initialized()
    operations = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn, backends.cuda.matmul]
    autocasts = ["cpu"]
    if cuda_in_use:
        operations += [backends.cudnn.conv, backends.cudnn.rnn]
        autocasts.append("cuda")
    if torch.is_autocast_enabled("mps"):
        autocasts.append("mps")
    with ExitStack() as stack:
        if any(operation.fp32_precision not in FULL_PRECISION for operation in operations):
            stack.enter_context(_ieee_float32(operations, cuda_in_use))
        for device_type in autocasts:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def _ieee_float32(operations: Sequence[Any], cuda_in_use: bool) -> Iterator[None]:
    """Set each operation's `fp32_precision`, and torch's two older switches so that they agree with it."""
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        for operation in operations:
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # Reading an older switch raises if the caller has set only the newer ones. It is then left alone.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if cuda_in_use and cudnn.allow_tf32:
                stack.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        for operation in operations:
            operation.fp32_precision = "ieee"
        yield
