"""The public names: their docstrings, their examples, and what editors and installers see of them."""

import ast
import doctest
import inspect
import re
import runpy
import zipfile
from importlib import import_module
from pathlib import Path

import pytest

import advgeom as ag

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src" / "advgeom"
REFERENCE = runpy.run_path(str(ROOT / "docs" / "api.py"))
WITH_EXAMPLES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_doctests_pass(module, tmp_path, monkeypatch):
    """Not by `--doctest-modules`, whose imports put the subpackage `neurons` in the function's place."""
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(import_module(module))
    assert attempted and not failed


def undescribed(thing):
    """List the parameters that have no entry in a docstring, and are not named there in backticks."""
    bases = [base for base in getattr(thing, "__mro__", ()) if base.__name__ in REFERENCE["UNLISTED_BASES"]]
    docstring = "\n".join(inspect.cleandoc(one.__doc__) for one in (thing, *bases))
    entries = re.findall(r"^([\w*, ]+?)(?: : .*)?\n {4}\S", docstring, re.M)
    named = {*re.findall(r"\w+", " ".join(entries)), *re.findall(r"`\**(\w+)", docstring)}
    inherited = {"settings", "versions"} if inspect.isclass(thing) and issubclass(thing, ag.Result) else set()
    public = {name for name in inspect.signature(thing).parameters if not name.startswith("_")}
    return sorted(public - named - inherited)


def test_every_public_docstring_describes_every_parameter():
    public = {name: thing for _, name, thing in REFERENCE["public_names"]()}
    missing = {name: undescribed(one) for name, one in public.items() if REFERENCE["takes_arguments"](one)}
    assert {"audit", "Minimal", "Trace"} <= set(missing)
    assert {name: parameters for name, parameters in missing.items() if parameters} == {}


def test_a_parameter_that_is_only_a_word_in_a_sentence_is_undescribed():
    def shift(x, by, seed):
        """Move `x` by a step.

        Parameters
        ----------
        seed
            Decides the step.
        """

    assert undescribed(shift) == ["by"]


def test_the_stub_gives_editors_every_top_level_name():
    """In a stub, only `import name as name` exports a name."""
    imports = [
        alias for line in ast.parse((PACKAGE / "__init__.pyi").read_text()).body for alias in line.names
    ]
    assert sorted(alias.name for alias in imports if alias.asname == alias.name) == sorted(ag.__all__)
    for _, name, thing in REFERENCE["public_names"]():
        if inspect.isfunction(thing):
            assert set(thing.__annotations__) == {*inspect.signature(thing).parameters, "return"}, name


def test_the_workflows_are_functions_although_their_packages_are_loaded():
    for name in ("audit", "compare", "neurons"):
        import_module(f"advgeom.workflows.{name}.page")
        assert inspect.isfunction(getattr(ag, name)) and getattr(ag.workflows, name) is getattr(ag, name)


def test_the_wheel_holds_every_file_of_the_package(tmp_path, monkeypatch):
    """The stub is read on import, so without it nothing would work."""
    build = pytest.importorskip("hatchling.build", reason="The extra `dev` installs the build backend.")
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build.build_wheel(str(tmp_path))) as wheel:
        shipped = set(wheel.namelist())
    files = [path for path in PACKAGE.rglob("*.*") if "__pycache__" not in path.parts]
    wanted = {path.relative_to(PACKAGE.parent).as_posix() for path in files}
    assert {"advgeom/__init__.pyi", "advgeom/py.typed", "advgeom/report/templates/base.html"} <= wanted
    assert wanted <= shipped
