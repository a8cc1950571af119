"""Finding the model that a user names."""

import os
import pickle
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, util
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from zipfile import is_zipfile

import safetensors.torch
import torch
from torch import nn

from advgeom import networks
from advgeom.core.errors import AdvgeomError
from advgeom.core.model import Model
from advgeom.core.storage import PathLike


def load_model(model: Model | PathLike, *, weights: PathLike | None = None) -> Model:
    """A model from a file that `train` wrote, "file.py:factory" or "module:factory"; any other as it is.

    The factory is called without arguments. `weights` is its state dict, in a safetensors file or
    saved with `torch.save`, which is read without running any code.
    """
    if isinstance(model, str | os.PathLike) and not Path(model).is_file():
        built = _from_factory(os.fspath(model))
        if weights is not None:
            _fill(built, Path(weights))
        return built
    if isinstance(model, str | os.PathLike) and (Path(model).suffix == ".py" or is_zipfile(model)):
        raise AdvgeomError(
            f"{model} is not a whole model. Name the function that builds the model as file.py:factory, "
            "and its state dict with --weights."
        )
    if weights is not None:
        raise AdvgeomError("This model has its own weights. Leave out --weights, or name a file.py:factory.")
    return networks.load(model) if isinstance(model, str | os.PathLike) else model


def model_name(model: Model | PathLike) -> str:
    """A short name for titles."""
    if isinstance(model, str | os.PathLike):
        return Path(model).name.removesuffix(".safetensors")
    return getattr(model, "__name__", type(model).__name__)


def _from_factory(name: str) -> Model:
    source, _, factory = name.rpartition(":")
    in_file = source.endswith(".py")
    if not source or not factory or (in_file and not Path(source).is_file()):
        raise AdvgeomError(
            f"There is no file {source if in_file else name}. Name a file that `advgeom train` wrote, "
            "file.py:factory or module:factory."
        )
    with _users_code(name, Path(source).parent if in_file else Path()):
        make = attrgetter(factory)(_import_file(Path(source)) if in_file else import_module(source))
        model = make if isinstance(make, nn.Module) else make()
    if not callable(model):
        raise AdvgeomError(f"{name} returns a {type(model).__name__}. Make it return the model alone.")
    return model


def _import_file(path: Path) -> ModuleType:
    spec = util.spec_from_file_location(f"advgeom_model_{path.stem}", path)
    assert spec is not None and spec.loader is not None  # always so for a .py file
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _users_code(name: str, folder: Path) -> Iterator[None]:
    """Let the code import its neighbours in `folder`, and say in one line where it fails."""
    sys.path.insert(0, entry := str(folder.resolve()))
    try:
        yield
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        inside = frame.filename != __file__ and not frame.filename.startswith("<")
        place = f" at {frame.filename}:{frame.lineno}" if inside else ""
        raise AdvgeomError(
            f"Building {name} failed{place} ({type(error).__name__}: {error}). "
            "Name a function or class that takes no arguments and returns the model."
        ) from error
    finally:
        sys.path.remove(entry)


def _fill(model: Model, path: Path) -> None:
    if not isinstance(model, nn.Module):
        raise AdvgeomError("The factory returns no nn.Module to load the weights into. Leave out --weights.")
    if not path.is_file():
        raise AdvgeomError(f"There is no file {path}. Check the path of --weights.")
    try:
        if path.suffix == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except (
        safetensors.SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
    ) as error:
        raise AdvgeomError(
            f"{path} is damaged, or holds more than tensors and could run code when opened. "
            "Save model.state_dict() with safetensors or torch.save."
        ) from error
    try:
        model.load_state_dict(state)
    except (RuntimeError, TypeError) as error:
        causes = [line.strip().rstrip(". ") for line in str(error).splitlines()]
        cause = "; ".join(line if len(line) < 160 else f"{line[:160]}..." for line in causes[1:3] or causes)
        raise AdvgeomError(
            f"{path} does not fit the model ({cause}). Give that model's state dict."
        ) from error
