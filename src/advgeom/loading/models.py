"""Finding the model that a user names."""

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module, util
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from zipfile import is_zipfile

from torch import nn

from advgeom import networks
from advgeom.core.errors import AdvgeomError
from advgeom.core.storage import PathLike
from advgeom.loading.checkpoints import fill, read_checkpoint, state_for
from advgeom.loading.hubs import HUBS, from_hub
from advgeom.models.borrowing import Model
from advgeom.models.preprocessing import Prepared, root

Statistic = float | Sequence[float] | None


@dataclass(frozen=True)
class LoadedModel:
    """A model, with a record of every choice that was made to load it.

    Attributes
    ----------
    model
        The model, with its normalisation folded in.
    name
        A short name for titles.
    notes
        Whole sentences for the reader of a report, such as which of several sets of weights was used.
    weights
        The file of weights and the set in it that was used, or None if no file was read.
    mean, std
        The normalisation that advgeom applies in front of the network, or None if it applies none.
    """

    model: Model
    name: str
    notes: tuple[str, ...] = ()
    weights: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


def load_model(
    model: Model | PathLike, *, weights: PathLike | None = None, mean: Statistic = None, std: Statistic = None
) -> Model:
    """A model from its name; any other as it is."""
    return load_with_notes(model, weights=weights, mean=mean, std=std).model


def load_with_notes(
    model: Model | PathLike, *, weights: PathLike | None = None, mean: Statistic = None, std: Statistic = None
) -> LoadedModel:
    """Load a model as `load_model` does, and record how it was loaded."""
    built = _normalised(_build(model, None if weights is None else Path(weights).expanduser()), mean, std)
    loaded = LoadedModel(built, model_name(model), weights=None if weights is None else Path(weights).name)
    if isinstance(built, Prepared):
        return replace(loaded, mean=tuple(built.mean.tolist()), std=tuple(built.std.tolist()))
    return loaded


def _normalised(built: Model, mean: Statistic, std: Statistic) -> Model:
    if mean is None and std is None:
        return built
    if not isinstance(built, nn.Module):
        raise AdvgeomError("mean and std need an nn.Module. Normalise inside the function instead.")
    own = built if isinstance(built, Prepared) else Prepared(built, 0, 1)
    return Prepared(
        own.network,
        own.mean.tolist() if mean is None else mean,
        own.std.tolist() if std is None else std,
        order=own.order,
        shape=own.shape,
        framing=own.framing,
        classes=own.classes,
    )


def _build(model: Model | PathLike, weights: Path | None) -> Model:
    if isinstance(model, str | os.PathLike) and not Path(model).is_file():
        hub, _, name = os.fspath(model).partition(":")
        if hub in HUBS and name:
            return from_hub(hub, name, weights)
        built = _from_factory(os.fspath(model))
        if weights is not None:
            if not isinstance(built, nn.Module):
                raise AdvgeomError(
                    "The factory returns no nn.Module to load the weights into. Leave out --weights."
                )
            fill(built, state_for(built, read_checkpoint(weights), weights), weights)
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
    return getattr(model, "__name__", type(root(model) if isinstance(model, Prepared) else model).__name__)


def _from_factory(name: str) -> Model:
    source, _, factory = name.rpartition(":")
    in_file = source.endswith(".py")
    if not source or not factory or (in_file and not Path(source).is_file()):
        raise AdvgeomError(
            f"There is no file {source if in_file else name}. Name a file that `advgeom train` wrote, "
            "file.py:factory, module:factory, or hf:, timm: or torchvision: and a name."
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
