"""What all results share: settings, versions, saving, loading, rows, plots and notebook display."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.storage import PathLike, copied, read_tensors, write_tensors
from advgeom.core.version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PACKAGE = Path(__file__).parents[1]
_kinds: dict[str, type["Result"]] = {}


def versions() -> dict[str, str]:
    """Return the versions of the libraries that decide a result's numbers."""
    return {"advgeom": __version__, "torch": str(torch.__version__), "numpy": np.__version__}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result:
    """A frozen record whose fields are tensors, JSON values, other results, or containers of those.

    Subclasses are declared with the same `dataclass` options, and define `columns` and `summary`. A file
    holds the class's name and its fields, so a field that is added later needs a default.

    Attributes
    ----------
    settings
        The options and the seed with which the result was made.
    versions
        The versions of advgeom, torch and NumPy that made it.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=versions)

    def __init_subclass__(cls) -> None:
        _kinds[cls.__name__] = cls

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return the table behind `rows`, as one-dimensional columns of equal length."""
        raise NotImplementedError

    def summary(self) -> dict[str, Any]:
        """Return a few headline values, which summary.json and `repr` show."""
        raise NotImplementedError

    def rows(self) -> list[dict[str, Any]]:
        """Return one plain record per row, ready for `pandas.DataFrame`."""
        table = {name: c.tolist() if isinstance(c, Tensor) else c for name, c in self.columns().items()}
        return [dict(zip(table, values, strict=True)) for values in zip(*table.values(), strict=True)]

    def save(self, path: PathLike) -> Path:
        """Write the result to `path` as one pickle-free file that `advgeom.load` reads."""
        return write_value(path, self, "result")

    def plot(self, **options: Any) -> "Figure":
        """Draw the result's main figure.

        Parameters
        ----------
        **options
            `ax` is a Matplotlib `Axes`, or a list or array of them, to draw into. They get the figure's
            panels in order, as far as they reach. `panel` is the number of the one panel to draw, from 0.
            Each kind of result names any further options.

        Returns
        -------
        Figure
            The figure that holds the panels. Its `savefig` embeds TrueType fonts in a PDF.
        """
        # Subclasses import their figures inside this method, because matplotlib loads slowly.
        raise NotImplementedError

    def page(self) -> str:
        """Write the result's report as one self-contained HTML page."""
        raise AdvgeomError(f"There is no page for a {type(self).__name__}. Call its plot() instead.")

    def files(self) -> dict[str, str]:
        """Return the texts, by file name, that a run's folder holds besides its usual four files."""
        return {}

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={_brief(value)}" for name, value in self.summary().items())
        return f"{type(self).__name__}({values})"

    def _repr_html_(self) -> str:
        cells = "".join(
            f"<tr><th>{html.escape(name)}</th><td>{html.escape(_brief(value))}</td></tr>"
            for name, value in self.summary().items()
        )
        return f"<table><caption>{type(self).__name__}</caption>{cells}</table>"


class RowResult(Result):
    """A result whose tensors all have one row per input, so that it can be indexed like a tensor."""

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Self:
        """Select some inputs. A single index gives a result with one row."""
        rows = index if isinstance(index, slice) else torch.atleast_1d(torch.as_tensor(index))
        rows = rows.long() if isinstance(rows, Tensor) and not rows.numel() else rows
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        chosen: dict[str, Any] = {name: v[rows] for name, v in values.items() if isinstance(v, Tensor)}
        return replace(self, **chosen, settings=self._settings_of(rows))

    def _settings_of(self, rows: Tensor | slice) -> dict[str, Any]:
        """Return the settings for some inputs. A result overrides this if they can differ by input."""
        return self.settings


def load(path: PathLike) -> Any:
    """Read a result from its file. Nothing in the file is run or unpickled.

    Parameters
    ----------
    path
        A file that `Result.save` wrote, such as the results.safetensors of a run, in this or an earlier
        release.

    Returns
    -------
    Result
        The result, of the class that was saved, with its tensors on the CPU.

    Raises
    ------
    AdvgeomError
        If the file cannot be read, holds no result, or holds a kind that this version does not know.

    Examples
    --------
    >>> import tempfile, torch
    >>> import advgeom as ag
    >>> adv = ag.attack(lambda x: x, torch.tensor([[0.8, 0.2]]), [0], ag.attacks.PGD(0.4, steps=10))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     load(adv.save(Path(folder, "attack.safetensors"))).success
    tensor([True])
    """
    return read_value(path, "result")


def write_value(path: PathLike, value: Any, kind: str) -> Path:
    """Store anything that a result's field can hold. `kind` tells results from chunks and networks."""
    tensors: dict[str, Tensor] = {}
    return write_tensors(path, tensors, {"kind": kind, "value": _pack(value, tensors)})


def read_value(path: PathLike, kind: str) -> Any:
    """Read what `write_value` stored, and refuse a file of another kind."""
    tensors, header = read_tensors(path)
    if header["kind"] != kind:
        raise AdvgeomError(f"{path} holds a {header['kind']}, not a {kind}. For a network use networks.load.")
    return _unpack(header["value"], tensors)


def to_bytes(value: Any) -> bytes:
    """Encode anything that a result's field can hold as a message to another process."""
    tensors: dict[str, Tensor] = {}
    text = bytearray(json.dumps(_pack(value, tensors)).encode())
    return safetensors.torch.save(copied(tensors) | {"value": torch.frombuffer(text, dtype=torch.uint8)})


def from_bytes(message: bytes) -> Any:
    """Decode a message that `to_bytes` made."""
    tensors = safetensors.torch.load(message)
    return _unpack(json.loads(tensors["value"].numpy().tobytes()), tensors)


def _result_class(name: str) -> type[Result]:
    """Find the class of a stored result, importing one package after another until it is defined.

    Files hold only the class's name, so classes are free to move, and a new one needs no registration.
    """
    packages = (found.name for found in walk_packages([str(PACKAGE)], "advgeom.") if found.ispkg)
    while name not in _kinds:
        if (package := next(packages, None)) is None:
            raise AdvgeomError(f"This version does not know results of kind {name!r}. Upgrade advgeom.")
        import_module(package)
    return _kinds[name]


def _brief(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _pack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Convert a value to JSON. Its tensors move into `tensors`, each once however often it is used."""
    match value:
        case Tensor():
            name = next((name for name, known in tensors.items() if known is value), str(len(tensors)))
            tensors[name] = value
            return {"tensor": name}
        case Result():
            content = {f.name: _pack(getattr(value, f.name), tensors) for f in fields(value)}
            return {"result": type(value).__name__, "fields": content}
        case dict():
            return {"dict": [[_pack(key, tensors), _pack(item, tensors)] for key, item in value.items()]}
        case tuple():
            return {"tuple": [_pack(item, tensors) for item in value]}
        case list():
            return [_pack(item, tensors) for item in value]
        case np.generic():
            return value.item()
    return value


def _unpack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Rebuild a value from the JSON and the tensors of `_pack`."""
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"result": kind, "fields": content}:
            return _result_class(kind)(**{name: _unpack(item, tensors) for name, item in content.items()})
        case {"dict": items}:
            return {_unpack(key, tensors): _unpack(item, tensors) for key, item in items}
        case {"tuple": items}:
            return tuple(_unpack(item, tensors) for item in items)
        case list():
            return [_unpack(item, tensors) for item in value]
    return value
