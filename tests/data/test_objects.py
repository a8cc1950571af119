"""Data sets, loaders, torchvision's files, and inputs that stay on disk."""

import io
import pickle
import shutil
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from advgeom import AdvgeomError, AdvgeomWarning, data
from advgeom.core.rows import Rows, subset
from advgeom.data import folders, sources, torchvision_files
from advgeom.data.objects import labelled

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3, 32, 32), dtype=np.uint8)
X, Y = torch.tensor(PIXELS) / 255, torch.arange(12) % 3


class Items(TensorDataset):
    def __init__(self, item):
        super().__init__(Y)
        self.item = item

    def __getitem__(self, i):
        return self.item(i)


class Endless(IterableDataset):
    def __iter__(self):
        return zip(X, Y.tolist(), strict=True)


FORMS = {
    "arrays": lambda: (X.numpy(), Y.numpy()),
    "dataset": lambda: TensorDataset(X, Y),
    "column of labels": lambda: TensorDataset(X, Y[:, None]),
    "pillow": lambda: Items(lambda i: (Image.fromarray(PIXELS[i].transpose(1, 2, 0)), i % 3)),
    "dicts": lambda: DataLoader(Items(lambda i: {"label": Y[i], "pixel_values": X[i]}), 5),
    "shuffled": lambda: DataLoader(TensorDataset(X, Y), 5, shuffle=True, drop_last=True),
    "batches of one": lambda: DataLoader(TensorDataset(X, Y)),
    "once": lambda: zip(X.split(5), Y.split(5), strict=True),
    "two batches": lambda: list(zip(X.split(6), Y.split(6), strict=True)),
    "iterable": Endless,
    "loaded iterable": lambda: DataLoader(Endless(), 5),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(form):
    before = torch.get_rng_state()
    x, y = labelled(FORMS[form](), "reference")
    rows = torch.tensor([11, 0, 3, 3])
    assert torch.equal(x[rows], X[rows]) and torch.equal(y, Y) and torch.equal(x[:], X)
    assert torch.equal(subset(x, rows)[1:], X[rows[1:]]) and torch.equal(x[2], X[2]) and not len(x[:0])
    both = data.load((FORMS[form](), FORMS[form]()))
    assert torch.equal(both.x_train, X) and torch.equal(both.y_test, Y)
    assert torch.equal(torch.get_rng_state(), before)


def test_one_set_is_split_and_keeps_its_names():
    named = TensorDataset(X, Y)
    named.classes = ["a", "b", "c"]
    found = data.stream(DataLoader(Subset(named, range(12)), 4))
    assert isinstance(found.x_train, Rows) and (found.y_test.tolist(), found.classes) == (
        [0, 1, 2],
        tuple("abc"),
    )
    assert torch.equal(data.load((PIXELS, Y)).x_test, found.x_test[:])


def test_random_augmentation_is_drawn_once_and_the_same_in_every_run():
    first, second = (labelled(Items(lambda i: (torch.rand(4), 0)), "x")[0] for _ in range(2))
    assert torch.equal(first[:], first[:]) and torch.equal(first[:], second[:])


def test_a_memory_map_stays_in_its_file(tmp_path):
    np.save(tmp_path / "x.npy", PIXELS)
    x, _ = labelled((np.load(tmp_path / "x.npy", mmap_mode="r"), Y), "x")
    assert isinstance(x, Rows) and torch.equal(x[:], X)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (iter(()), "read already"),
        (TensorDataset(X), r"\(input, label\) pairs"),
        (Items(lambda i: (X[i, :, : 32 - i], 0)), "Input 1 .* one shape"),
        (Items(lambda i: (X[i] / 0, 0)), "NaN or infinite"),
        (X, "must be a pair"),
    ],
)
def test_bad_objects(source, message):
    with pytest.raises(AdvgeomError, match=message):
        data.load(source)


def test_a_copy_that_cannot_fit_is_refused_at_the_first_input(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=X.nbytes - 1))
    with pytest.raises(AdvgeomError, match="TMPDIR"):
        data.load(Items(lambda i: (X[i], 0) if i == 0 else pytest.fail("read on")))


def test_a_huge_npz_is_refused_by_its_header(tmp_path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 3, 224, 224)}
    np.lib.format.write_array_header_1_0(content := io.BytesIO(), header)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x_train.npy", content.getvalue())
    with pytest.raises(AdvgeomError, match="limit is 8 GB"):
        data.load(tmp_path / "huge.npz")


def test_a_large_folder_is_read_only_where_it_is_indexed(tmp_path, monkeypatch):
    for i, pixels in enumerate(PIXELS):
        (tmp_path / f"c{i // 4}").mkdir(exist_ok=True)
        Image.fromarray(pixels.transpose(1, 2, 0)).save(tmp_path / f"c{i // 4}/{i:02}.png")
    whole = data.stream(tmp_path)
    monkeypatch.setattr(sources, "RESIDENT_VALUES", 0)
    lazy = data.stream(tmp_path)
    assert isinstance(lazy.x_train, Rows) and torch.equal(lazy.x_train[:], whole.x_train)
    Image.new("P", (32, 32)).save(tmp_path / "c0/01.png")
    assert not torch.equal(lazy.x_train[:], whole.x_train)
    (tmp_path / "c0/01.png").write_bytes((tmp_path / "c0/02.png").read_bytes()[:500])
    assert torch.equal(lazy.x_train[1:], whole.x_train[1:])
    with pytest.raises(AdvgeomError, match=r"01\.png cannot be read"):
        lazy.x_train[0]
    (tmp_path / "c0/01.png").unlink()
    assert data.stream(tmp_path, shape=(1, 8, 6)).x_test[:].shape == (3, 1, 8, 6)
    monkeypatch.setattr(folders, "MAX_IMAGE_VALUES", 3000)
    with pytest.raises(AdvgeomError, match="--shape"):
        data.stream(tmp_path)


def write_mnist(root):
    (folder := root / "FashionMNIST/raw").mkdir(parents=True)
    arrays = PIXELS[:10, 0], Y[:10].byte().numpy(), PIXELS[10:, 0], Y[10:].byte().numpy()
    for name, array in zip(torchvision_files.IDX_FILES, arrays, strict=True):
        head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (folder / name.removesuffix(".gz")).write_bytes(head + array.tobytes())


def write_cifar10(root):
    (folder := root / "cifar-10-batches-py").mkdir()
    for name, x, y in zip(torchvision_files.CIFAR_BATCHES, PIXELS.reshape(6, 2, -1), Y.split(2), strict=True):
        (folder / name).write_bytes(pickle.dumps({"data": x, "labels": y.tolist()}, 2))


def write_cifar100(root):
    (folder := root / "cifar-100-python").mkdir()
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": ["apple", "fish", "baby"]}))
    for name, rows in (("train", slice(10)), ("test", slice(10, 12))):
        content = {"data": PIXELS.reshape(12, -1)[rows], "fine_labels": Y[rows].tolist()}
        (folder / name).write_bytes(pickle.dumps(content, 5))


def write_svhn(root):
    for name, rows in (("train", slice(10)), ("test", slice(10, 12))):
        labels = Y[rows, None].numpy()
        savemat(
            root / f"{name}_32x32.mat",
            {"X": PIXELS[rows].transpose(2, 3, 1, 0), "y": labels + 10 * (labels == 0)},
        )


@pytest.mark.parametrize(
    ("write", "name", "first"),
    [
        (write_mnist, "fashion-mnist", "T-shirt"),
        (write_cifar10, "cifar10", "airplane"),
        (write_cifar100, None, "apple"),
        (write_svhn, None, "0"),
    ],
)
def test_torchvisions_folder(tmp_path, monkeypatch, write, name, first):
    write(tmp_path)
    monkeypatch.setenv("ADVGEOM_DATA", str(tmp_path))
    for source in (tmp_path, name or tmp_path):
        found = data.load(source)
        assert torch.equal(torch.cat([found.x_train, found.x_test]), X[:, : found.shape[0]])
        assert torch.equal(torch.cat([found.y_train, found.y_test]), Y) and found.classes[0] == first


def test_a_batch_that_would_run_code_and_a_folder_of_several_sets(tmp_path):
    class Loud:
        def __reduce__(self):
            return pytest.fail, ("the batch ran code",)

    write_cifar10(tmp_path)
    (tmp_path / "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps({"data": Loud()}))
    with pytest.raises(AdvgeomError, match="test_batch is damaged"):
        data.load(tmp_path)
    write_mnist(tmp_path)
    with pytest.raises(AdvgeomError, match="several data sets"):
        data.load(tmp_path)


def test_one_hot_labels_are_not_taken_for_a_batch():
    one_hot = torch.utils.data.TensorDataset(torch.rand(15, 3, 4, 4), torch.eye(3).repeat(5, 1))
    with pytest.raises(AdvgeomError, match="one class index"):
        data.load(one_hot)


def test_a_third_value_is_never_mistaken_for_the_label():
    with pytest.raises(AdvgeomError, match="ambiguous which is the label"):
        data.load(TensorDataset(X, Y.flip(0), Y))
    with_paths = data.load([DataLoader(Items(lambda i: (X[i], Y[i], f"{i}.png")), 5)] * 2)
    assert torch.equal(with_paths.y_test, Y) and "ignored" in with_paths.notes[0]


@pytest.mark.parametrize("form", [lambda x: (x, Y), lambda x: TensorDataset(x, Y)])
def test_bytes_are_pixels_only_if_shaped_like_images(form):
    flags = torch.eye(3, dtype=torch.uint8)[Y]
    for x in (flags, flags[:, None]):
        table = data.load((form(x), form(x)))
        assert torch.equal(table.x_test, x.float()) and "not divided" in table.notes[0]
    with pytest.raises(AdvgeomError, match="uint8"):
        labelled(form(flags), "reference")
    images = data.load([form(torch.tensor(PIXELS).permute(0, 2, 3, 1))] * 2)
    assert torch.equal(images.x_test, X) and "255. They are rearranged from (32, 32, 3)" in images.notes[0]


def test_arrays_past_the_memory_limit_are_refused_before_they_are_copied():
    x, y = np.broadcast_to(np.uint8(0), (10**6, 3, 224, 224)), np.zeros(10**6)
    for attempt in (
        lambda: data.stream((x, y)),
        lambda: data.load((x, y, x, y)),
        lambda: data.Data.from_arrays(x, y, x, y),
    ):
        with pytest.raises(AdvgeomError, match="limit is 8 GB"):
            attempt()


def test_training_takes_flat_bytes_for_pixels_if_they_reach_255():
    flat, flags = PIXELS.reshape(12, -1), PIXELS.reshape(12, -1) // 128
    with pytest.warns(AdvgeomWarning, match="divided by 255"):
        assert torch.equal(sources.load_for_training((flat, Y, flat, Y)).x_train, X.flatten(1))
    assert sources.load_for_training((flags, Y, flags, Y)).x_train.max() == 1
