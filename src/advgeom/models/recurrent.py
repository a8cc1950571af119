"""Making recurrent layers differentiable on CUDA in evaluation mode.

cuDNN has a backward pass for an RNN, LSTM or GRU only in training mode, which would also turn on the
dropout between its layers. Torch's own kernels have one in both modes, and a second derivative too.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

# The recurrent operators, as TorchScript and exported programs write them in their graphs.
RECURRENT_OPERATORS = re.compile(r"aten(::|\.)(lstm|gru|rnn_tanh|rnn_relu)\b")


@contextmanager
def differentiable_rnns(model: Callable[..., Any]) -> Iterator[None]:
    """Switch cuDNN off while a model with a recurrent layer is in use. Other models keep its speed.

    Parameters
    ----------
    model
        A module, or a function. A function hides its modules, so they are examined as it calls them.
    """
    is_recurrent = cache(_is_recurrent)

    def examine(module: nn.Module, inputs: Any = ()) -> None:
        if is_recurrent(module):
            torch.backends.cudnn.enabled = False

    with ExitStack() as stack:
        if torch.cuda.is_initialized():
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            if isinstance(model, nn.Module):
                examine(model)
            else:
                stack.enter_context(register_module_forward_pre_hook(examine))
        yield


def _is_recurrent(module: nn.Module) -> bool:
    """Say whether a module or any of its parts runs a recurrent layer."""
    return any(
        isinstance(part, nn.RNNBase) or RECURRENT_OPERATORS.search(_graph(part)) for part in module.modules()
    )


def _graph(module: nn.Module) -> str:
    """Return the text of a scripted or exported module's graph. An ordinary module has none."""
    if isinstance(module, torch.jit.ScriptModule):
        # Only a compiled `forward` has a graph, and that includes the graphs of all that it calls.
        return str(getattr(getattr(module, "forward", None), "inlined_graph", ""))
    graph = getattr(module, "graph", None)
    return str(graph) if isinstance(graph, torch.fx.Graph) else ""
