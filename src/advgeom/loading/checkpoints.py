"""Weights as people save them. No code in a checkpoint ever runs."""

import copy
import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError

State = dict[str, Tensor]
PREFERRED = ("state_dict", "model", "model_state_dict", "net")  # over an average or a teacher beside them
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")  # data parallelism and torch.compile
# What training scripts save beside their weights: options, paths and scores.
BYSTANDERS = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    *(f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)


class _Ignored:
    """Stands in for a bystander while a checkpoint is read, and does nothing."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def read_checkpoint(path: Path) -> Any:
    """The content of a safetensors file or of `torch.save`, on the CPU."""
    if not path.is_file():
        raise AdvgeomError(f"There is no file {path}. Check the path of --weights.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([(_Ignored, name) for name in BYSTANDERS]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (
        safetensors.SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
    ) as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise AdvgeomError(
            f"{path} is damaged, or holds more than tensors{f' ({culprit[1]})' if culprit else ''} and could "
            "run code when opened. Save model.state_dict() with safetensors or torch.save."
        ) from error


def state_for(model: nn.Module, content: Any, path: Path) -> State:
    """The state dict in a checkpoint that has most of the model's keys, under the model's own names."""
    own = {WRAPPERS.sub("", key): key for key in model.state_dict()}
    found = dict(_states(content, ()))
    options = [(place, form) for place, state in found.items() for form in _forms(state, own)]
    if not options:
        raise AdvgeomError(f"{path} holds no state dict. Save model.state_dict(), alone or in a dict.")
    keys = set(own.values())
    ranks = [(len(keys & set(state)), not place or place[-1] in PREFERRED) for place, state in options]
    best = [option for option, rank in zip(options, ranks, strict=True) if rank == max(ranks)]
    if len(places := dict(best[::-1])) > 1 and max(ranks)[0]:
        raise AdvgeomError(
            f"{path} holds several sets of weights for this model, under "
            f"{' and '.join(sorted('/'.join(place) for place in places))}. Save the one to use on its own."
        )
    place, state = best[0]
    return _with_versions(state, found[place])


def fill(model: nn.Module, state: State, path: Path) -> None:
    """Load a state dict. Missing, unexpected and misshapen keys are an error."""
    own = model.state_dict(keep_vars=True)
    tied = {id(own[key]): value for key, value in state.items() if key in own}  # safetensors keeps one name
    whole = copy.copy(state)
    whole.update(
        {key: tied[id(value)] for key, value in own.items() if id(value) in tied and key not in state}
    )
    try:
        model.load_state_dict(whole)
    except (RuntimeError, TypeError, ValueError) as error:
        causes = [line.strip().rstrip(". ") for line in str(error).splitlines()]
        cause = "; ".join(line if len(line) < 160 else f"{line[:160]}..." for line in causes[1:3] or causes)
        raise AdvgeomError(
            f"{path} does not fit the model ({cause}). Give that model's state dict."
        ) from error


def _with_versions(state: State, saved: Any) -> State:
    """Carry over the version that torch records for each module, by which some modules read their weights."""
    versions, result = getattr(saved, "_metadata", None) or {}, OrderedDict(state)
    carried = vars(result)["_metadata"] = {}
    for old, new in zip(map(str, saved), state, strict=True):
        while new:
            old, new = old.rpartition(".")[0], new.rpartition(".")[0]
            carried.setdefault(new, dict(versions.get(old, {})))
    return result


def _states(content: Any, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(content, Mapping) and len(place) <= 2:
        if any(isinstance(value, Tensor) for value in content.values()):
            yield place, content
        for key, value in content.items():
            yield from _states(value, (*place, str(key)))


def _forms(state: State, own: dict[str, str]) -> Iterator[State]:
    """The state as it is, and then without each prefix that all its keys share, such as Lightning's."""
    yield (state := {str(key): value for key, value in state.items()})
    while len(bare := {WRAPPERS.sub("", key): value for key, value in state.items()}) == len(state):
        yield {own.get(key, key): value for key, value in bare.items()}
        if len({key.partition(".")[:2] for key in bare}) > 1 or "." not in next(iter(bare)):
            return
        state = {key.partition(".")[2]: value for key, value in bare.items()}
