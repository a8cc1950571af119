"""Float32 that means float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

FULL = "ieee", "none"


@contextmanager
def full_precision() -> Iterator[None]:
    """No TF32, bfloat16 or autocast, whatever the caller has allowed. A model's own autocast still holds."""
    backends: Any = torch.backends
    gpu = torch.cuda.is_initialized()
    operations = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn, backends.cuda.matmul]
    operations += [backends.cudnn.conv, backends.cudnn.rnn] if gpu else []
    with ExitStack() as stack:
        if any(operation.fp32_precision not in FULL for operation in operations):
            for operation in operations:
                stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
            # Torch has two older switches. Reading one raises unless it agrees with the newer ones.
            with suppress(RuntimeError):
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            with suppress(RuntimeError):
                if gpu and backends.cudnn.allow_tf32:
                    stack.callback(setattr, backends.cudnn, "allow_tf32", True)
                    backends.cudnn.allow_tf32 = False
            for operation in operations:
                operation.fp32_precision = "ieee"
        for kind in ("cpu", "cuda") if gpu else ("cpu",):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
