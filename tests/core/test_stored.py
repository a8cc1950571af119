"""Files that earlier releases wrote. Add new ones beside them; never regenerate these."""

from pathlib import Path

import pytest
import torch

import advgeom as ag
from advgeom import report

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("name", ["audit-1", "comparison-1", "neurons-1", "proximity-1", "selectivity-1"])
def test_a_stored_run_still_gives_its_report(name):
    result = ag.load(STORED / f"{name}.safetensors")
    assert result.versions["advgeom"] == "0.1.0"
    assert result.rows()
    assert "advgeom 0.1.0" in report.page(result)


def test_stored_principal_curvatures_keep_their_values():
    assert ag.load(STORED / "principal-1.safetensors").rows()[0]["mean"] == pytest.approx(2)


def test_a_stored_network_still_runs():
    network = ag.networks.load(STORED / "network-1.safetensors")
    atom = network.lca.weight[:1].view(1, 1, 4, 4)
    torch.testing.assert_close(network(atom), 0.9 * torch.eye(8)[:1], atol=1e-4, rtol=0)
