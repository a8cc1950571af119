import math

import pytest
import safetensors.torch
import torch
from toys import A, problem

import advgeom as ag
from advgeom.attacks.result import median
from advgeom.core.storage import write_atomically


@pytest.fixture
def adv():
    return ag.attack(*problem(), A.PGD(0.03), bounds=(torch.zeros(24), 1), seed=3)


def test_results_come_back_whole(adv, tmp_path):
    for result in (adv, ag.calibrate(*problem()), ag.check(*problem(), samples=2)):
        back = ag.load(result.save(tmp_path / "result.safetensors"))
        assert type(back) is type(result)
        assert str(back.rows()) == str(result.rows())
        assert str(back.settings) == str(result.settings)
        assert back.versions["torch"] == torch.__version__
        assert type(result).__name__ in back._repr_html_()


def test_rows_are_plain(adv):
    assert {type(value) for row in adv.rows() for value in row.values()} == {int, float, bool, str}


def test_the_accuracy_curve_counts_failures_as_robust(adv):
    assert adv.accuracy([0, 1e9]).tolist() == [1, pytest.approx(1 - float(adv.success.double().mean()))]
    assert median(torch.tensor([1, 3, 2, math.inf])) == 2.5
    assert median(torch.tensor([1, math.inf])) == math.inf


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:], lambda b: b""]
)
def test_damage_is_detected(adv, tmp_path, damage):
    path = adv.save(tmp_path / "result")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ag.AdvgeomError, match="damaged"):
        ag.load(path)


@pytest.mark.parametrize(
    ("metadata", "message"), [(None, "not written by"), ({"advgeom_format": "99"}, "Upgrade")]
)
def test_foreign_and_future_files_are_named(tmp_path, metadata, message):
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "file", metadata)
    with pytest.raises(ag.AdvgeomError, match=message):
        ag.load(tmp_path / "file")


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    path = write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
