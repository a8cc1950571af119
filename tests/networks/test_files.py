import pytest
import torch

from advgeom import AdvgeomError, networks
from advgeom.core.storage import write_tensors


@pytest.mark.parametrize("name", ["fc", "conv", "vgg"])
def test_a_saved_network_computes_the_same(name, tmp_path):
    network = networks.build(name, shape=[3, 17, 22], classes=4, seed=3).eval()
    networks.save(network, tmp_path / "net")
    x, before = torch.rand(2, 3, 17, 22), torch.get_rng_state()
    loaded = networks.load(tmp_path / "net")
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(loaded(x), network(x))
    assert networks.describe(loaded) == networks.describe(network)


def test_refusals(tmp_path):
    with pytest.raises(AdvgeomError, match="Choose from: fc"):
        networks.build("resnet")
    with pytest.raises(AdvgeomError, match="use the network 'fc'"):
        networks.build("conv", shape=[30], classes=2)
    with pytest.raises(AdvgeomError, match="state dict"):
        networks.save(torch.nn.Linear(2, 2), tmp_path / "net")
    with pytest.raises(AdvgeomError, match="not a network"):
        networks.load(write_tensors(tmp_path / "other", {}, {"kind": "result"}))
