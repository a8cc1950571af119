"""Files that earlier releases wrote. Add new ones beside them; never regenerate these."""

from pathlib import Path

import pytest
import torch

import advgeom as ag

STORED = Path(__file__).parents[1] / "stored"


def test_stored_principal_curvatures_keep_their_values():
    assert ag.load(STORED / "principal-1.safetensors").rows()[0]["mean"] == pytest.approx(2)


def test_a_stored_network_still_runs():
    network = ag.networks.load(STORED / "network-1.safetensors")
    atom = network.lca.weight[:1].view(1, 1, 4, 4)
    torch.testing.assert_close(network(atom), 0.9 * torch.eye(8)[:1], atol=1e-4, rtol=0)


def test_whole_pickled_models_still_run():
    """The file holds both LCA layers, networks from `build`, and a normalised one from `load_model`."""
    stored = torch.load(STORED / "models-1.pt", weights_only=False)
    assert len(stored["models"]) == 8
    for name, model in stored["models"].items():
        x = stored["x"].clone().requires_grad_()
        output = model(x)
        torch.testing.assert_close(output, stored["outputs"][name], atol=1e-4, rtol=1e-4)
        assert torch.autograd.grad(output.square().sum(), x)[0].any()


def test_stored_runs_still_answer_their_gates():
    audit = ag.load(STORED / "audit-1.safetensors")
    assert audit.summary()["test_accuracy"] == audit.accuracy
    assert audit.shortfalls(accuracy=0, l2=0) == [] and len(audit.shortfalls(accuracy=1.1, l2=100)) == 2
    comparison = ag.load(STORED / "comparison-1.safetensors")
    assert not any("accuracy" in reason for reason in comparison.shortfalls())
    assert comparison[0]["index"] == comparison.indices[0]
