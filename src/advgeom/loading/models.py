"""Loading the model that a user names: from a file, a factory in their code, or a hub."""

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module, util
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any
from zipfile import is_zipfile

from torch import nn

from advgeom import networks
from advgeom.core.errors import AdvgeomError
from advgeom.core.prepared import Prepared
from advgeom.core.storage import PathLike
from advgeom.loading.checkpoints import read_checkpoint
from advgeom.loading.hubs import HUBS, from_hub
from advgeom.loading.state_dicts import ChosenWeights, choose_weights, load_weights
from advgeom.models.adapters import is_model
from advgeom.models.borrowing import Model
from advgeom.models.classifier import Classifier, unwrapped
from advgeom.models.converted import imported
from advgeom.models.fingerprint import weights_hash
from advgeom.models.preprocessing import preparation, root

Statistic = float | Sequence[float] | None
PICKLES = (".pkl", ".pickle", ".joblib", ".sav")  # as estimators are usually saved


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

    def provenance(self) -> dict[str, Any]:
        """Return the entries of a result's `settings` that say which weights ran, behind what scaling."""
        model = unwrapped(self.model)
        prepared = preparation(model)
        network = prepared.network if prepared else model
        return {
            "weights": {"source": self.weights, "sha256": weights_hash(network)},
            "normalisation": None if self.mean is None else {"mean": self.mean, "std": self.std},
        }


def load_model(
    model: Model | PathLike, *, weights: PathLike | None = None, mean: Statistic = None, std: Statistic = None
) -> Model:
    """Load a model by its name, and fold its normalisation into it.

    Parameters
    ----------
    model
        A file that `train` wrote; an .onnx file; "file.py:factory" or "module:factory", where the factory is
        called without arguments; or "hf:", "timm:" or "torchvision:" and a name there. A hub's model takes
        pixels in [0, 1]. A module, function, estimator or `Classifier` is taken as it is.
    weights
        A safetensors file or a checkpoint from `torch.save`, for a factory or a hub's architecture. It is
        read without running any code.
    mean, std
        The network is given (x - mean) / std. Each is one number, or one per channel or feature. They
        replace a hub's own, and apply to a `Classifier`'s surrogate too.

    Returns
    -------
    Model
        The model, which takes inputs in the data's own units.

    Raises
    ------
    AdvgeomError
        If the model cannot be found or built, or the weights or the normalisation do not fit it.

    Examples
    --------
    >>> import torch
    >>> model = load_model("torch.nn:Identity", mean=0.5, std=0.25)
    >>> model(torch.tensor([[0.0, 1.0]]))
    tensor([[-2.,  2.]])
    """
    return load_with_notes(model, weights=weights, mean=mean, std=std).model


def load_with_notes(
    model: Model | PathLike, *, weights: PathLike | None = None, mean: Statistic = None, std: Statistic = None
) -> LoadedModel:
    """Load a model, and record the choices that a report must name.

    Parameters
    ----------
    model, weights, mean, std
        As for `load_model`.

    Returns
    -------
    LoadedModel
        The model with its name, its weights' origin, its normalisation and notes.

    Raises
    ------
    AdvgeomError
        As for `load_model`.
    """
    normalise = mean is not None or std is not None
    loaded = _build(model, None if weights is None else Path(weights).expanduser(), normalise)
    loaded = replace(loaded, notes=(*loaded.notes, *imported(loaded.model).notes))
    if normalise:
        loaded = replace(loaded, model=_normalised(loaded.model, mean, std))
    prepared = unwrapped(loaded.model)
    if not isinstance(prepared, Prepared):
        return loaded
    return replace(loaded, mean=tuple(prepared.mean.tolist()), std=tuple(prepared.std.tolist()))


def model_name(model: Model | PathLike) -> str:
    """Make a short name for titles, from a model's file, function or class."""
    if isinstance(model, str | os.PathLike):
        return Path(model).name.removesuffix(".safetensors").removesuffix(".onnx")
    model = unwrapped(model)
    return getattr(model, "__name__", type(root(model) if isinstance(model, Prepared) else model).__name__)


def _build(model: Model | PathLike, weights: Path | None, normalised: bool) -> LoadedModel:
    name = model_name(model)
    if not isinstance(model, str | os.PathLike):
        _refuse_weights(weights)
        return LoadedModel(model, name)
    model = os.path.expanduser(model)  # noqa: PTH111 (a Path would rewrite the slashes of a hub's name)
    if Path(model).is_file():
        return LoadedModel(_from_file(Path(model), weights), name, weights=Path(model).name)
    hub, _, name_in_hub = os.fspath(model).partition(":")
    source = (
        partial(from_hub, hub, name_in_hub) if hub in HUBS and name_in_hub else partial(_from_code, model)
    )
    built, chosen = source(weights, normalised=normalised)
    if chosen is None:
        return LoadedModel(built, name)
    return LoadedModel(built, name, chosen.notes, chosen.description)


def _refuse_weights(weights: Path | None) -> None:
    if weights is not None:
        raise AdvgeomError("This model has its own weights. Leave out --weights, or name a file.py:factory.")


def _from_file(path: Path, weights: Path | None) -> Model:
    if path.suffix.lower() in PICKLES:
        raise AdvgeomError(
            f"{path} is a pickle, which can run any code as it is opened, so advgeom never opens one. If you "
            "trust it, load it in a function and name that as file.py:factory."
        )
    if path.suffix == ".py" or is_zipfile(path):
        raise AdvgeomError(
            f"{path} is not a whole model. Name the function that builds the model as file.py:factory, "
            "and its state dict with --weights."
        )
    _refuse_weights(weights)
    return _from_onnx(path) if path.suffix.lower() == ".onnx" else networks.load(path)


def _from_onnx(path: Path) -> Model:
    try:
        from advgeom.loading.onnx.files import load_onnx
    except ImportError as error:
        raise AdvgeomError(
            f"ONNX files need packages that cannot be imported ({error}). Run: pip install 'advgeom[onnx]'"
        ) from error
    return load_onnx(path)


def _from_code(
    name: PathLike, weights: Path | None, *, normalised: bool
) -> tuple[Model, ChosenWeights | None]:
    model = _call_factory(os.fspath(name))
    if weights is None:
        return model, None
    module = unwrapped(model)
    if not isinstance(module, nn.Module):
        raise AdvgeomError("The factory returns no nn.Module to load the weights into. Leave out --weights.")
    chosen = choose_weights(module, read_checkpoint(weights), weights, normalised=normalised)
    load_weights(module, chosen.state, weights)
    return model, chosen


def _normalised(model: Model, mean: Statistic, std: Statistic) -> Model:
    """Put a normalisation in front of the model, in place of any that advgeom has put there before."""
    if isinstance(model, Classifier):
        surrogate = model.surrogate
        # Beside a model with its own normalisation, a plain surrogate takes the data's units already.
        if isinstance(surrogate, Prepared) or not (surrogate is None or isinstance(model.model, Prepared)):
            surrogate = _normalised(surrogate, mean, std)
        return model.with_model(_normalised(model.model, mean, std), surrogate)
    if not isinstance(model, nn.Module):
        raise AdvgeomError("mean and std need an nn.Module. Normalise inside the function instead.")
    before = model if isinstance(model, Prepared) else Prepared(model, 0, 1)
    return Prepared(
        before.network,
        before.mean.tolist() if mean is None else mean,
        before.std.tolist() if std is None else std,
        order=before.order,
        shape=before.shape,
        framing=before.framing,
        classes=before.classes,
    )


def _call_factory(name: str) -> Model:
    source, _, factory = name.rpartition(":")
    in_file = source.endswith(".py")
    if not source or not factory or (in_file and not Path(source).is_file()):
        raise AdvgeomError(
            f"There is no file {source if in_file else name}. Name a file that `advgeom train` wrote, "
            "an .onnx file, file.py:factory, module:factory, or hf:, timm: or torchvision: and a name."
        )
    with _users_code(name, Path(source).parent if in_file else Path()):
        module = _import_file(Path(source)) if in_file else import_module(source)
        make = attrgetter(factory)(module)
        model = make if isinstance(make, nn.Module) else make()
    if not is_model(model):
        raise AdvgeomError(f"{name} returns a {type(model).__name__}. Make it return the model alone.")
    return model


def _import_file(path: Path) -> ModuleType:
    spec = util.spec_from_file_location(f"advgeom_model_{path.stem}", path)
    assert spec is not None and spec.loader is not None  # always so for a .py file
    module = util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses and pickle look a class's module up there
    spec.loader.exec_module(module)
    return module


@contextmanager
def _users_code(name: str, folder: Path) -> Iterator[None]:
    """Let the code import its neighbours in `folder`, and say in one line where it fails."""
    entry = str(folder.resolve())
    sys.path.insert(0, entry)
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
