"""How an audit's model and data were named, so that its report can print commands that run."""

import shlex
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from advgeom.core.results import Result

Typed = str | list[str] | bool  # an option's text, one text for each time that it is repeated, or a flag


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Invocation(Result):
    """An audit's arguments as they are typed on the command line. No path in them is absolute.

    Attributes
    ----------
    model, data
        Their names, or None for what was passed as a Python object.
    options
        The options that say how to read both and which examples are valid, such as "weights", "label",
        "units" and "fixed", under their names on the command line.
    """

    model: str | None = None
    data: str | None = None
    options: dict[str, Typed] = field(default_factory=dict)

    def command(self, name: str, *, only: Collection[str] | None = None, **more: Typed | None) -> str:
        """Write a shell command for the same model and data. MODEL and DATA stand for Python objects.

        Parameters
        ----------
        name
            The command, such as "harden".
        only
            The names of those of `options` that the command takes. The default is all of them.
        **more
            Further options, which replace those of the same name. None leaves one out.

        Examples
        --------
        >>> Invocation(model="net.py:build", data="my photos").command("audit", budget="8/255", png=True)
        "advgeom audit net.py:build --data 'my photos' --budget 8/255 --png"
        """
        kept = {key: value for key, value in self.options.items() if only is None or key in only}
        words = ["advgeom", name, self.model or "MODEL", "--data", self.data or "DATA"]
        for key, value in (kept | {key.replace("_", "-"): value for key, value in more.items()}).items():
            if value is True:
                words.append(f"--{key}")
            elif value:
                for text in [value] if isinstance(value, str) else value:
                    words += [f"--{key}", text]
        return shlex.join(words)

    def summary(self) -> dict[str, Any]:
        """Return the command that audits the same model on the same data."""
        return {"command": self.command("audit")}
