"""Telling the user's own code from installed libraries, and hashing the source files that it comes from."""

import ast
import hashlib
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

PACKAGE = Path(__file__).parents[1]
LIBRARY_FOLDERS = (PACKAGE, Path(sysconfig.get_path("stdlib")))
LIBRARY_FOLDER_NAMES = frozenset({"site-packages", "dist-packages"})


def is_users(code: ModuleType | FunctionType | type) -> bool:
    """Tell whether a module, function or class is the user's, and not Python's, a library's or ours.

    Code that was typed into a notebook or a terminal has no file, and is the user's.
    """
    if isinstance(code, FunctionType):
        namespace = code.__globals__
    elif isinstance(code, ModuleType):
        namespace = vars(code)
    elif code.__module__ in sys.modules:
        namespace = vars(sys.modules[code.__module__])
    else:
        namespace = {"__name__": code.__module__}
    if isinstance(namespace.get("__file__"), str):
        return _is_users_file(namespace["__file__"])
    package = str(namespace.get("__name__")).partition(".")[0]
    if package in sys.stdlib_module_names:
        return False
    package_file = getattr(sys.modules.get(package), "__file__", None)
    return package_file is None or _is_users_file(package_file)


@cache
def _is_users_file(file: str) -> bool:
    path = Path(file)
    if not path.is_absolute() and not path.exists():  # torch.ops and torch.classes make up a file name.
        return False
    installed = LIBRARY_FOLDER_NAMES.intersection(path.parts)
    return not installed and not any(path.is_relative_to(folder) for folder in LIBRARY_FOLDERS)


def source_hashes(namespaces: Iterable[Mapping[str, Any]]) -> list[str]:
    """Hash the files of some of the user's modules, and of every other one that those import.

    Each module is given by its global variables. Only the files' content counts, never their paths.
    """
    hashes = set()
    visited = set()
    pending = list(namespaces)
    while pending:
        namespace = pending.pop()
        if id(namespace) in visited:
            continue
        visited.add(id(namespace))
        # A loader may have taken a module out of sys.modules, so the variables are searched as well.
        imported: list[Any] = list(namespace.values()) if "__file__" in namespace else []
        with suppress(KeyError, TypeError, OSError):
            source = Path(namespace["__file__"]).read_bytes()
            hashes.add(hashlib.sha256(source).hexdigest())
            imported += map(sys.modules.get, _imported_names(source, namespace.get("__package__")))
        modules = [value for value in imported if issubclass(type(value), ModuleType)]
        pending += [vars(module) for module in modules if is_users(module)]
    return sorted(hashes)


@cache
def _imported_names(source: bytes, package: str | None) -> list[str]:
    """List the names that a file imports anywhere. Those that are not modules do no harm."""
    names = []
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    parent = resolve_name("." * node.level + (node.module or ""), package)
                    names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return names
