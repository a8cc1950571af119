import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def no_cache():
    """No test finds work that another has left, or touches the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADVGEOM_CACHE_GB", "0")
        yield
