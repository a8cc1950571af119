import gzip
import hashlib
import io
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from advgeom import AdvgeomError, data
from advgeom.data import arrays, published, torchvision_files

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(6, dtype=np.uint8)
CIFAR_FILES = [f"{name}.bin" for name in torchvision_files.CIFAR_BATCHES]


def idx(array):
    return gzip.compress(
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    )


def cifar_archive():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, label, image in zip(CIFAR_FILES, LABELS, PIXELS, strict=True):
            member = tarfile.TarInfo(f"{published.CIFAR_FOLDERS[0]}/{name}")
            member.size = torchvision_files.CIFAR_RECORD
            archive.addfile(member, io.BytesIO(bytes([label]) + image.tobytes()))
    return packed.getvalue()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Points the published sets at small files on a loopback server, and gives that server's folder."""
    (served := tmp_path / "served").mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("ADVGEOM_DATA", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    gray = dict(
        zip(
            published.IDX_FILES, map(idx, [PIXELS[:5, 0], LABELS[:5], PIXELS[5:, 0], LABELS[5:]]), strict=True
        )
    )
    for name, files in {"mnist": gray, "cifar10": {"cifar.tar.gz": cifar_archive()}}.items():
        for file, content in files.items():
            (served / file).write_bytes(content)
        checksums = {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}
        local = replace(
            published.PUBLISHED[name], address=f"http://127.0.0.1:{server.server_port}/", checksums=checksums
        )
        monkeypatch.setitem(published.PUBLISHED, name, local)
    yield served
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(("name", "channels"), [("mnist", 1), ("cifar10", 3)])
def test_downloads_once(mirror, name, channels):
    data.load(name)
    for file in mirror.iterdir():
        file.unlink()
    loaded = data.load(name)
    assert torch.equal(torch.cat([loaded.x_train, loaded.x_test]), torch.tensor(PIXELS[:, :channels]) / 255)
    assert (loaded.y_train.tolist(), loaded.y_test.tolist()) == ([0, 1, 2, 3, 4], [5])


def test_a_bad_download_is_not_kept(mirror):
    (mirror / published.IDX_FILES[0]).write_bytes(b"a login page")
    with pytest.raises(AdvgeomError, match="checksum is wrong"):
        data.load("mnist")
    assert not list((data.home() / "MNIST/raw").iterdir())
    (mirror / published.IDX_FILES[0]).unlink()
    with pytest.raises(AdvgeomError, match="put that file in"):
        data.load("mnist")


def test_a_damaged_file_is_named(mirror):
    data.load("mnist")
    file = data.home() / "MNIST/raw" / published.IDX_FILES[2]
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(AdvgeomError, match=f"{file.name} is damaged"):
        data.load("mnist")


def test_unpacked_cifar_needs_no_download(mirror):
    (folder := data.home() / published.CIFAR_FOLDERS[0]).mkdir(parents=True)
    for name in CIFAR_FILES:
        (folder / name).write_bytes(bytes([7]) * torchvision_files.CIFAR_RECORD)
    assert data.load("cifar10").y_train.tolist() == [7] * 5


def test_bundled_digits():
    digits = data.load("digits")
    assert (digits.y_train.bincount().tolist(), digits.y_test.bincount().tolist()) == ([400] * 10, [100] * 10)
    assert digits.shape == (1, 28, 28)
    assert not {x.numpy().tobytes() for x in digits.x_train} & {x.numpy().tobytes() for x in digits.x_test}
    assert Path(data.__file__).with_name("digits.npz").stat().st_size < 1.5e6


def test_npz_scales_pixels_and_nothing_else(tmp_path):
    last = PIXELS.transpose(0, 2, 3, 1)
    np.savez(
        tmp_path / "a.npz",
        x_train=last,
        y_train=LABELS,
        x_test=last,
        y_test=LABELS[:, None],
        classes=list("abcdéf"),
    )
    loaded = data.load(tmp_path / "a.npz")
    assert torch.equal(loaded.x_test, torch.tensor(PIXELS) / 255)
    assert (loaded.name, loaded.classes) == ("a", tuple("abcdéf"))
    table = np.arange(12).reshape(6, 2) * 100
    assert data.load((table, LABELS, table, LABELS)).x_train.tolist() == table.tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"x_test": np.ones((6, 3))}, "same shape"),
        ({"x_test": np.ones((0, 2))}, "is empty"),
        ({"x_train": np.full((6, 2), np.nan)}, "NaN"),
        ({"x_train": np.array([{}] * 6)}, "plain arrays"),
        ({"y_train": np.zeros(6, "datetime64[D]")}, "not an array of numbers"),
        ({"y_train": np.arange(6) * 10**9}, "Number the classes from 0"),
        ({"classes": ["one"]}, "name either all"),
    ],
)
def test_bad_npz(tmp_path, change, message):
    arrays = {
        "x_train": np.ones((6, 2)),
        "y_train": LABELS,
        "x_test": np.ones((6, 2)),
        "y_test": LABELS,
    } | change
    np.savez(tmp_path / "bad.npz", **{name: value for name, value in arrays.items() if value is not None})
    with pytest.raises(AdvgeomError, match=message):
        data.load(tmp_path / "bad.npz")


def test_unknown_sources(tmp_path):
    (tmp_path / "table.bin").write_text("a,b")
    for source, message in (
        ("mnits", "one of: digits"),
        (tmp_path / "table.bin", "not an .npz"),
        (3, "a int"),
    ):
        with pytest.raises(AdvgeomError, match=message):
            data.load(source)


def save(root, name, image, **options):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    image.save(root / name, **options)


def test_folder_of_mixed_images(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    save(tmp_path, "train/żaba/a.PNG", Image.new("RGBA", (8, 6), (255, 0, 0, 255)))
    save(tmp_path, "train/żaba/b.png", Image.new("L", (30, 40), 51))
    save(tmp_path, "train/cat/deep.png", Image.fromarray(np.full((6, 8), 13107, np.uint16)))
    save(tmp_path, "val/cat/turned.png", Image.fromarray(PIXELS[0, 0, :8, :6]), exif=turned)
    (tmp_path / "train/cat/._deep.png").write_text("not an image")
    loaded = data.load(tmp_path)
    assert (loaded.classes, loaded.shape, loaded.y_train.tolist()) == (("cat", "żaba"), (3, 6, 8), [0, 1, 1])
    torch.testing.assert_close(loaded.x_train.mean((2, 3)), torch.tensor([[0.2] * 3, [1, 0, 0], [0.2] * 3]))
    torch.testing.assert_close(loaded.x_test[0, 0], torch.tensor(PIXELS[0, 0, :8, :6]).rot90(-1) / 255)


def test_folder_without_splits_and_its_refusals(tmp_path, monkeypatch):
    with pytest.raises(AdvgeomError, match="no images in subfolders"):
        data.load(tmp_path)
    for i in range(10):
        save(tmp_path, f"{i // 5}/{i}.png", Image.new("L", (4, 4), i))
    loaded = data.load(tmp_path)
    assert (loaded.shape, len(loaded.y_train), loaded.y_test.tolist()) == ((1, 4, 4), 8, [0, 1])
    monkeypatch.setattr(arrays, "MAX_VALUES", 100)
    with pytest.raises(AdvgeomError, match="Use fewer images"):
        data.load(tmp_path)
    (tmp_path / "1/broken.jpg").write_text("oops")
    with pytest.raises(AdvgeomError, match=r"broken\.jpg"):
        data.load(tmp_path)


def test_numbered_class_folders_keep_their_numbers(tmp_path):
    for label in ("2", "10"):
        for i in range(5):
            save(tmp_path, f"{label}/{i}.png", Image.new("L", (4, 4), int(label)))
    loaded = data.load(tmp_path)
    assert loaded.y_train.tolist() == (loaded.x_train[:, 0, 0, 0] * 255).round().tolist()


def test_split_folders_are_never_taken_for_classes(tmp_path):
    for split in ("Training", "Testing"):
        for name in ("cat", "dog"):
            (folder := tmp_path / "pets" / split / name).mkdir(parents=True)
            Image.fromarray(np.full((4, 4), 0.5, np.float32)).save(folder / "a.tif")
    pets = data.load(tmp_path / "pets")
    assert pets.classes == ("cat", "dog")
    assert (pets.x_train == 0.5).all()
    (tmp_path / "pets/Testing").rename(tmp_path / "pets/seg_test")
    with pytest.raises(AdvgeomError, match="looks like a split"):
        data.load(tmp_path / "pets")
    (tmp_path / "pets/seg_test").rename(tmp_path / "elsewhere")
    assert data.load(tmp_path / "pets").classes == ("cat", "dog")


def test_every_image_type_is_read_and_every_change_is_named(tmp_path):
    save(tmp_path, "train/cat/a.jfif", Image.new("RGB", (4, 4)), format="JPEG")
    save(tmp_path, "train/cat/b.png", Image.new("L", (8, 8)))
    save(tmp_path, "test/Cat/c.png", Image.new("RGBA", (4, 4)))
    save(tmp_path, "val/cat/d.png", Image.new("RGB", (4, 4)))
    (tmp_path / "train/cat/e.heic").touch()
    loaded = data.load(tmp_path)
    assert (len(loaded.y_train), len(loaded.y_test), loaded.classes) == (2, 1, ("cat",))
    for said in ("1 .heic", "Not used: val", "1 of 3 images are scaled", "gray to colour", "transparency"):
        assert said in " ".join(loaded.notes)
