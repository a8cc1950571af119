import gc
import io
import math
from functools import partial

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# Torch, Numba and Matplotlib make millions of objects, and Python's usual threshold has the garbage
# collector look through them so often that it takes a tenth of the time.
gc.set_threshold(50_000)

# Files go to the two processes of `make test` in this order, and the rest follow, so that neither process
# is left alone with a long one. The first files compile different kernels, which the later ones find on disk.
FIRST = [
    "sparse/test_layers.py",
    "manifold/test_neighbours.py",
    "manifold/test_hulls.py",
    "attacks/test_constraints.py",
    "attacks/test_checks.py",
    "workflows/",
    "docs/",
    "runtime/test_interruptions.py",
    "papers/",
    "devices/",
    "report/",
    "attacks/",
]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def place(item):
        starts = (at for at, start in enumerate(FIRST) if item.nodeid.startswith(f"tests/{start}"))
        return next(starts, len(FIRST))

    items.sort(key=place)


def pytest_collection_finish():
    """What the imports made is never garbage, so the collector need not look at it again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def no_cache():
    """No test finds work that another has left, or touches the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADVGEOM_CACHE_GB", "0")
        yield


@pytest.fixture
def short_square_searches(monkeypatch):
    """Keep all stages of `Standard`, but not the thousands of queries that a large input needs."""
    for search, queries in {"LONG_SQUARE": 40, "SHORT_SQUARE": 20, "CONTENDER_SQUARE": 20}.items():
        monkeypatch.setattr(f"advgeom.attacks.standard.method.{search}", queries)


@pytest.fixture
def short_side_stages(monkeypatch):
    """Run the stages around a workflow's attacks, but briefly, for tests that are not about them."""
    # Imported here, since the process that only hands out the tests reads this file before they can start.
    from advgeom.workflows.audit import partial as partial_page
    from advgeom.workflows.compare import stages
    from advgeom.workflows.evaluation.plan import Plan

    plan = Plan(checked=4, check_effort=0.1, gradient_free_steps=100, boundaries=4, rubbish=4)
    monkeypatch.setattr(Plan, "of", lambda *_: plan)
    monkeypatch.setattr(partial_page, "LONG", math.inf)  # A busy machine must not change what is printed.
    monkeypatch.setattr(stages, "SignDescent", partial(stages.SignDescent, steps=20))


@pytest.fixture
def blank_panels(monkeypatch):
    """Write pages and run the code of their panels, but skip the slow rendering, which other tests see."""
    from matplotlib.figure import Figure

    render = Figure.savefig

    def savefig(figure, file, **options):
        if not isinstance(file, io.BytesIO) or options.get("format") != "svg":
            render(figure, file, **options)

    monkeypatch.setattr(Figure, "savefig", savefig)
