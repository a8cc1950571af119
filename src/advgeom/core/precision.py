"""Float32 that means float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """No TF32, bfloat16 or autocast, whatever the caller has allowed. A model's own autocast still holds."""
    backends: Any = torch.backends
    kinds, operations = ["cpu"], [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    if torch.cuda.is_initialized():
        kinds.append("cuda")
        operations += [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    with ExitStack() as stack:
        reduced = {o: o.fp32_precision for o in operations if o.fp32_precision not in ("ieee", "none")}
        for operation, precision in reduced.items():
            stack.callback(setattr, operation, "fp32_precision", precision)
        # `cudnn.flags` raises unless this older switch agrees with the newer ones, and so does reading it.
        with suppress(RuntimeError):
            if "cuda" in kinds and backends.cudnn.allow_tf32:
                stack.callback(setattr, backends.cudnn, "allow_tf32", True)
                backends.cudnn.allow_tf32 = False
        for operation in reduced:
            operation.fp32_precision = "ieee"
        for kind in kinds:
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
