"""Hashes that identify a model, so that saved work is never taken for that of another."""

import warnings
from collections.abc import Callable

from torch import Tensor

from advgeom.core.private_api import run_eagerly
from advgeom.core.seeding import seeded
from advgeom.models.borrowing import Model, borrowed, placement
from advgeom.runtime.hashing import Inventory, digest, own_weights

# How many inputs the model is run on. Two are the fewest that a layer with batch statistics accepts.
PROBE_INPUTS = 2


def fingerprint_model(
    model: Model, sample: Tensor, bind: Callable[[Model], Model] = lambda model: model
) -> str:
    """Hash a model's weights, attributes and source, and its outputs on a few inputs.

    Weights and attributes are those of every module and tensor that the model holds, or that a function
    takes from its closure or globals. A variable that changes with every pass, such as a count of calls,
    is left out. The source is the user's files that define the model, and the user's files that they import.

    No hash can see everything that a model depends on, such as a file that it reads. That is why a saved
    chunk is also replayed before it counts; see `Job.replay`.

    Parameters
    ----------
    model
        A module or a function. It is run twice, and left as it was.
    sample
        A batch of inputs, of which the first two are used.
    bind
        Gives the model any further inputs that belong to those two.

    Returns
    -------
    str
        A SHA-256 hash that is the same in every process with the same arithmetic.
    """
    x = sample[:PROBE_INPUTS].to(*placement(model, sample))
    # A compiled model would be compiled anew for this batch size.
    with borrowed(model), seeded(0), run_eagerly(), warnings.catch_warnings(action="ignore"):
        bind(model)(x.clone())  # This pass fills whatever the model caches.
        before = Inventory(model)
        output = bind(model)(x.clone())
        after = Inventory(model, before)
    steady = sorted(set(before.variables) & set(after.variables))
    return digest(steady, after.sources(), output, x.device)


def weights_hash(model: Model) -> str:
    """Hash a model's parameters and buffers, so that a report can say which weights it describes.

    Parameters
    ----------
    model
        A module, or a function. A function's weights are those of the modules that it takes from its
        closure or globals, or if there are none, the tensors that it takes from there. For a model without
        tensors, such as an estimator, the hash is that of all its state.

    Returns
    -------
    str
        A SHA-256 hash, which does not depend on the device.

    Examples
    --------
    >>> import torch
    >>> network = torch.nn.Linear(3, 2)
    >>> weights_hash(network) == weights_hash(torch.nn.Sequential(network))
    True
    """
    inventory = Inventory(model)
    weights = [weight for module in inventory.modules for weight in own_weights(module).values()]
    return digest(weights or inventory.tensors or inventory.variables)
