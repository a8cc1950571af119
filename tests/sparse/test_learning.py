import pytest
import torch
from torch.nn import functional

import advgeom as ag
from advgeom.sparse import learning


def planted(n=3000, neurons=40, inputs=24):
    truth = functional.normalize(torch.randn(neurons, inputs), dim=1)
    code = torch.zeros(n, neurons).scatter_(1, torch.randint(neurons, (n, 3)), 1 + torch.rand(n, 3))
    return truth, code @ truth + 0.01 * torch.randn(n, inputs)


def likeness(truth, lca):
    return (truth.flatten(1) @ lca.weight.detach().flatten(1).T).amax(1)


@pytest.mark.parametrize("scale", [1, 1e-3, 255])
def test_recovers_a_planted_dictionary_at_any_scale(scale):
    truth, x = planted()
    lca = ag.learn_dictionary(scale * x, 40, batches=200)
    assert likeness(truth, lca).min() > 0.99
    assert torch.allclose(lca.weight.norm(dim=1), torch.ones(40))


def test_the_papers_rule_recovers_most_of_it():
    truth, x = planted(neurons=16)
    lca = ag.learn_dictionary(x, 16, method="paper", batches=300, threshold=0.3, steps=20)
    assert likeness(truth, lca).median() > 0.99


def test_recovers_convolutional_atoms():
    truth = functional.normalize(torch.randn(3, 16), dim=1).view(3, 1, 4, 4)
    x = functional.conv_transpose2d((torch.rand(200, 3, 4, 4) < 0.1).float(), truth, stride=4)
    lca = ag.learn_dictionary(x, 4, kernel_size=4, stride=4, batches=40, batch_size=20)
    assert isinstance(lca, ag.ConvLCA)
    assert likeness(truth, lca).min() > 0.99


@pytest.mark.parametrize("method", ["fast", "paper"])
def test_no_atom_stays_noise(method):
    """The data fill 4 of 200 dimensions, so no atom of noise ever fires."""
    x = functional.pad(torch.randn(5 if method == "fast" else 300, 4), (0, 196))
    lca = ag.learn_dictionary(x, 8, threshold=0.8, method=method, batches=40, batch_size=50)
    assert lca.weight[:, :4].norm(dim=1).min() > 0.9


def test_resumes_to_the_same_atoms(tmp_path, monkeypatch):
    x, file, step, seen = planted(300)[1], tmp_path / "state", learning._Learner._step, []
    state, expected = torch.get_rng_state(), ag.learn_dictionary(x, 12, batches=9)

    def interrupted(self, state, batch):
        seen.append(batch)
        if len(seen) == 5:
            raise KeyboardInterrupt
        step(self, state, batch)

    monkeypatch.setattr(learning, "SAVE_SECONDS", 0)
    monkeypatch.setattr(learning._Learner, "_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ag.learn_dictionary(x, 12, batches=9, checkpoint=file)
    assert torch.equal(ag.learn_dictionary(x, 12, batches=9, checkpoint=file).weight, expected.weight)
    assert seen == [1, 2, 3, 4, 5, 5, 6, 7, 8, 9]
    assert torch.equal(torch.get_rng_state(), state)
    for other in ({"x": x + 1}, {"x": x, "threshold": 0.2}, {"x": x, "seed": 1}):
        with pytest.raises(ag.AdvgeomError, match="other data or settings"):
            ag.learn_dictionary(neurons=12, batches=9, checkpoint=file, **other)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.zeros(9, 4), {}, "all zeros"),
        (torch.zeros(0, 4), {}, "empty"),
        (torch.ones(9, 4, dtype=torch.uint8), {}, "floating point"),
        (torch.ones(9, 4), {"method": "slow"}, "fast, paper"),
        (torch.ones(9, 4), {"kernel_size": 2}, "channels, height"),
        (torch.ones(9, 4), {"hard": True}, "soft threshold"),
        (torch.ones(9, 4), {"threshold": 50, "batches": 5}, "No atom"),
    ],
)
def test_refusals(x, options, message):
    with pytest.raises(ag.AdvgeomError, match=message):
        ag.learn_dictionary(x, 3, **options)
