"""Reading data, storing results and drawing them, beside the plainest way to move the same bytes."""

import gzip
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import subjects
import torch
from harness import Row, beside_passes, case, timed
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import advgeom as ag
from advgeom import report, workflows

SCRATCH = tempfile.TemporaryDirectory()
FOLDER = Path(SCRATCH.name)


def beside(size, ours, against, theirs):
    return Row(size, timed(ours)[0], against, timed(theirs)[0])


@case("data.load", {"tiny": [50], "table": [40_000]})
def table(_, n):
    data, path = subjects.load_data("table"), FOLDER / "table.csv"
    rows, header = (
        torch.cat([data.x_train, data.y_train[:, None]], 1)[:n],
        ",".join([*map("f{}".format, range(100)), "label"]),
    )
    np.savetxt(path, rows, "%.6g", ",", header=header, comments="")
    yield beside(
        f"CSV, {n:,} rows",
        partial(ag.data.load, path),
        "np.loadtxt",
        partial(np.loadtxt, path, np.float32, delimiter=",", skiprows=1),
    )


@case("data.load", {"fashion": []})
def published(_):
    def plain():
        files = (ag.data.home() / "FashionMNIST").rglob("*.gz")
        return [
            np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8) / np.float32(255) for file in files
        ]

    yield beside("70,000 images", partial(ag.data.load, "fashion-mnist"), "gzip", plain)


@case("data.stream", {"tiny": [20], "fashion": [2000]})
def images(name, n):
    data, root = subjects.load_data("fashion-mnist"), FOLDER / name
    for i, (image, label) in enumerate(zip(data.x_train[:n], data.y_train.tolist(), strict=False)):
        (folder := root / str(label % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image[0]).byte().numpy()).save(folder / f"{i}.png")

    def ours():
        streamed = ag.data.stream(root)
        return streamed.x_train[:], streamed.x_test[:]

    yield beside(
        f"{n:,} PNG files", ours, "Pillow", lambda: [np.array(Image.open(f)) for f in root.glob("*/*")]
    )


@case("natural_patches", {"tiny": [100], "scenes": [100_000]})
def patches(_, n):
    """Whitening takes a Fourier transform of each image and its inverse."""

    def plain():
        for file in sorted((ag.data.home() / "vanhateren").glob("*.im?")):
            image = torch.from_numpy(np.fromfile(file, ">u2").reshape(1024, -1).astype(np.float32))
            torch.fft.irfft2(torch.fft.rfft2(image.log1p()))

    yield beside(f"{n:,} patches", partial(ag.data.natural_patches, n=n), "reading and FFT", plain)


@cache
def audited(name):
    """An audit with little effort: its result is as large as any other's."""
    if name == "224":  # noise, which no image format compresses
        blocks = [nn.Sequential(nn.Conv2d(8, 8, 1), nn.Tanh()) for _ in range(8)]
        model = nn.Sequential(nn.Conv2d(3, 8, 32, 32), *blocks, nn.Flatten(), nn.Linear(392, 3)).eval()
        x = torch.rand(80, 3, 224, 224)
        with torch.no_grad():
            for layer in model.modules():
                if isinstance(layer, nn.Conv2d):
                    nn.init.orthogonal_(layer.weight)
            model[-1].bias -= model(x).mean(0)
            y = model(x).argmax(1)
        return ag.audit(model, (x[16:], y[16:], x[:16], y[:16]), effort=0.1, rubbish=4, k=3)
    sizes = {"tiny": (4, 200), "fashion": (1000, 2000), "transformer": (32, 1000)}[name]
    options = {
        "samples": sizes[0],
        "references": sizes[1],
        "rubbish": min(sizes[0], 200),
        "effort": 0.1,
        "k": 5,
    }
    return ag.audit(subjects.model(name), subjects.data(name), layers="*", **options)


@case("save-load", {"tiny": [], "fashion": []})
def storing(name):
    result, path = audited(name), FOLDER / "result.safetensors"
    tensors = load_file(result.save(path))

    def plain():
        save_file(tensors, copy := FOLDER / "plain.safetensors")
        return [tensor.clone() for tensor in load_file(copy).values()]

    size = f"{path.stat().st_size / 1e6:.1f} MB"
    yield beside(size, lambda: ag.load(result.save(FOLDER / "again.safetensors")), "safetensors", plain)


@case("networks.load", {"tiny": [], "scenes-2560": []})
def network(name):
    path = subjects.file(name)

    def plain():
        return [tensor.clone() for tensor in load_file(path).values()]

    yield beside(f"{path.stat().st_size / 1e6:.1f} MB", partial(ag.networks.load, path), "safetensors", plain)


@case("report.page", {"tiny": [], "fashion": [], "transformer": []}, {"224": []})
def page(name):
    result = audited(name)
    seconds, text = timed(partial(report.page, result))
    size = f"{len(result.labels):,} inputs, {len(next(iter(result.traces.values())).layers)} layers"
    yield Row(size, seconds, note=f"{len(text.encode()) / 1e6:.1f} MB")


@case("report.plot", {"tiny": [], "fashion": []})
def plot(name):
    result = audited(name)
    yield Row(f"{len(result.labels):,} inputs", timed(lambda: result.plot().savefig(FOLDER / "plot.png"))[0])


@case("resumable", {"tiny": [4], "fashion": [256]})
def resumable(name, n):
    attack = partial(ag.attack, *subjects.classified(name, n), ag.attacks.Minimal())

    def saved():
        with ag.resumable(FOLDER / "run"):
            attack()

    saved()
    yield beside(f"{n} inputs", saved, "the attack alone", attack)


def whole(job, name):
    yield beside_passes("4 inputs", partial(job, subjects.model(name), subjects.data(name)))


for title, job in {  # their large inputs are those of the commands
    "audit": lambda model, data: ag.audit(model, data, samples=4, references=200, rubbish=4),
    "compare": lambda model, data: ag.compare([model, model], data, samples=4, references=200),
    "neurons": lambda model, data: ag.neurons(model, data, neurons=2, planes=1, samples=4),
    "layers": lambda model, data: workflows.layers(model, shape=data.shape),
}.items():
    case(title, {"tiny": []}, None, job)(whole)
