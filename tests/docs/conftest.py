import pytest


@pytest.fixture
def briefly(monkeypatch, short_square_searches, short_side_stages, blank_panels):
    """The examples must run, but how near their workflows come is for other tests to say."""
    from advgeom.attacks.diagnostics import masking
    from advgeom.workflows.evaluation.methods import Catalogue

    catalogue = Catalogue.of
    monkeypatch.setattr(Catalogue, "of", lambda model, effort, span: catalogue(model, 0.1, span))
    monkeypatch.setattr(masking, "UNBOUNDED_STEPS", 20)
